"""The numbers that the error contract rests on. docs/parzen-errors.md derives them.

Changing one may make results wrong. Those that the C++ loops also need are defined in csrc/parzen/soundness.h, and
those that only affect speed are in `tuning`.
"""

import math
from typing import NamedTuple

from lapgan_fast import _core

# The C++ headers describe these.
BYTE_ZERO: int = _core.parzen.BYTE_ZERO
FLOAT_MARGIN: float = _core.parzen.FLOAT_MARGIN
FLOAT_UNDERFLOW: float = _core.parzen.FLOAT_UNDERFLOW
MOST_BYTE_DIMENSIONS: int = _core.parzen.MOST_BYTE_DIMENSIONS
SLICE: int = _core.parzen.SLICE

# The unit roundoff, which is the largest relative error of one rounding, of float16, float32 and float64.
HALF_UNIT = 2.0**-11
FLOAT_UNIT = 2.0**-24
DOUBLE_UNIT = 2.0**-53

# The contract: a log-density is within tol + RELATIVE_ERROR * (the dominant term's exponent).
DEFAULT_TOL = 1e-4
RELATIVE_ERROR = 1e-6
# The same two for float64 inputs.
DOUBLE_TOL = 1e-12
DOUBLE_RELATIVE_ERROR = 1e-12

# How tol is split.
PRUNING_SHARE = 1 / 4  # for the terms that are dropped
PRODUCT_SHARE = 1 / 4  # for distances that are taken from a product without being refined
FLOAT_SHARE = 1 / 2  # for float32's other rounding
# The part of the relative error that a trusted product may use. The rest is for scaling and exponentiating it.
PRODUCT_RELATIVE_SHARE = 0.8
# Float32's exponentials, and their sum, add as much error as this many more nats of exponent would.
SUMMATION_NATS = 3

# Within these limits, float32 has the range for the centred values, their squares, and the factors that scale those.
# Outside them a call runs in float64.
LEAST_SPREAD = 1e-9
MOST_SPREAD = 1e9
MOST_VALUE = 1e12
LEAST_PRECISION = 1e-20
MOST_PRECISION = 1e20
LEAST_SAMPLE_PRECISION = 1e-10
# With a larger squared norm, a bound's float32 arithmetic could overflow. All of such a row's pairs are refined.
MOST_CODE_NORM = 1e36
# A distance within this share of a ball's radius is computed again in float64. A trusted distance errs far less.
BALL_MARGIN = 1e-4
# The exponential of less than this is negligible in float64, and slow to compute.
LEAST_EXPONENT = -700

# This is added to the diagonal of a Gram matrix of unit rows. It exceeds the rounding, so the basis that results has a
# spectral norm under one even at a low rank.
GRAM_RIDGE = 1e-9
# The rounding of a bound from an exact integer product, as a share of the sum of the squared norms.
QUANTISED_ROUNDING = 64 * FLOAT_UNIT
# A rounded basis has a norm under 2 and its whitening at most 3 / 2, so they magnify an error by less than this.
WHITENING_GAIN = 3
# The rounding of a dot product of float16 codes: a unit for each factor, and half a unit for an accumulator that
# rounds toward zero.
HALF_CODE_ROUNDING = 2.5 * HALF_UNIT
# The roundings of a product that do not grow with its depth: centring, the norms, and combining them into a distance.
FIXED_ROUNDINGS = 32


class Rounding(NamedTuple):
    """How far a product's squared distance d is from the truth, where n is the sum of the centred squared norms."""

    worst: float  # never more than worst * n
    likely: float  # in practice under likely * (n - d / 2): several deviations of independent roundings


def sliced_rounding(unit: float, dimensions: int) -> Rounding:
    """Return the rounding of the CPU's product, which adds up each slice of a row and then the slices' sums."""
    slices = dimensions / SLICE
    worst = min(dimensions, SLICE) + slices + FIXED_ROUNDINGS
    # Independent roundings grow with the root of their number. The factors are estimates that the tests check.
    within_slice = 4 + 12 * math.sqrt(min(slices, 1))
    across_slices = 2 * math.sqrt(slices)
    return Rounding(worst * unit, max(within_slice, across_slices) * unit)


def chained_rounding(dimensions: int) -> Rounding:
    """Return the rounding of a library's float64 product, which may add all terms in one chain."""
    fixed = 16
    return Rounding(worst=(fixed + dimensions) * DOUBLE_UNIT, likely=(fixed + 2 * math.sqrt(dimensions)) * DOUBLE_UNIT)


def tensor_core_rounding(stretches: float) -> Rounding:
    """Return the rounding of a GPU's product, whose tensor cores add up a row in this many stretches.

    The constant parts cover the 20 units that its three float16 products lose, and the tensor cores' rounding toward
    zero within a stretch. The other parts are for adding the stretches' sums.
    """
    return Rounding(worst=(160 + 2 * stretches) * FLOAT_UNIT, likely=(24 + 2 * math.sqrt(stretches)) * FLOAT_UNIT)


def float_code_rounding(width: int) -> float:
    """Return the rounding of a bound from float32 codes of this width, as a share of the sum of the squared norms."""
    return (width + 2 * FIXED_ROUNDINGS) * FLOAT_UNIT


def window(samples: int, tol: float) -> float:
    """Return how many nats below a query's peak a term must lie to be dropped. A tol of zero drops none."""
    return math.log(samples / PRUNING_SHARE) - math.log(tol) if tol else math.inf


def float32_meets(tol: float, samples: int, weight_range: float) -> bool:
    """Whether tol covers float32's error on the terms that count, whose exponents may exceed the dominant one's.

    `weight_range` is the largest log-weight less the smallest.
    """
    return RELATIVE_ERROR * (math.log(samples) + weight_range + SUMMATION_NATS) <= FLOAT_SHARE * tol
