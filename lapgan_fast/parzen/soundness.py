"""The numbers that the error contract rests on. docs/parzen-errors.md derives them.

Changing one may make results wrong. Those that the C++ loops also need are defined in csrc/parzen/soundness.h, and
those that only affect speed are in `tuning`.
"""

import math
from typing import NamedTuple

from lapgan_fast import _core

BYTE_ZERO: int = _core.parzen.BYTE_ZERO
FLOAT_MARGIN: float = _core.parzen.FLOAT_MARGIN
FLOAT_UNDERFLOW: float = _core.parzen.FLOAT_UNDERFLOW
MOST_BYTE_DIMENSIONS: int = _core.parzen.MOST_BYTE_DIMENSIONS
SLICE: int = _core.parzen.SLICE

# The relative error of one rounding.
HALF_UNIT, FLOAT_UNIT, DOUBLE_UNIT = 2.0**-11, 2.0**-24, 2.0**-53

# The contract: a log-density is within tol + RELATIVE_ERROR * (the dominant term's exponent).
DEFAULT_TOL, RELATIVE_ERROR = 1e-4, 1e-6
DOUBLE_TOL, DOUBLE_RELATIVE_ERROR = 1e-12, 1e-12
# How tol is split: for the terms that are dropped, for products that are trusted, and for float32's other rounding.
PRUNING_SHARE, PRODUCT_SHARE, FLOAT_SHARE = 1 / 4, 1 / 4, 1 / 2
# The part of the relative error that a trusted product may use. The rest is for scaling and exponentiating it.
PRODUCT_RELATIVE_SHARE = 0.8
# Float32's exponentials and sums of them err by as much as this many more nats of exponent would.
SUMMATION_NATS = 3

# Where float32 has the range for the centred values, their squares, and the factors that scale those.
LEAST_SPREAD, MOST_SPREAD, MOST_VALUE = 1e-9, 1e9, 1e12
LEAST_PRECISION, MOST_PRECISION, LEAST_SAMPLE_PRECISION = 1e-20, 1e20, 1e-10
# With a larger squared norm, a bound's float32 arithmetic could overflow. All of such a row's pairs are refined.
MOST_CODE_NORM = 1e36
# A distance within this share of a ball's radius is computed again in float64. A trusted distance errs far less.
BALL_MARGIN = 1e-4
# exp of less than this is negligible in float64, and slow to compute.
LEAST_EXPONENT = -700

# Added to the diagonal of a Gram matrix of unit rows. It exceeds the rounding, so the basis that results has a norm
# under one even at a low rank.
GRAM_RIDGE = 1e-9
# The rounding of a bound from an exact integer product, as a share of the sum of the squared norms.
QUANTISED_ROUNDING = 64 * FLOAT_UNIT
# A rounded basis has a norm under 2 and its whitening at most 3 / 2, so they magnify an error by less than this.
WHITENING_GAIN = 3
# A dot product of float16 codes rounds each factor, and its accumulator rounds toward zero.
HALF_CODE_ROUNDING = 2.5 * HALF_UNIT
# A product's roundings that do not grow with its depth: centring, the norms, and their combination into a distance.
FIXED_ROUNDINGS = 32


class Rounding(NamedTuple):
    """How far a product's squared distance d is from the truth, where n is the sum of the centred squared norms."""

    worst: float  # never more than worst * n
    likely: float  # in practice under likely * (n - d / 2): several deviations of independent roundings


def sliced_rounding(unit: float, dimensions: int) -> Rounding:
    """Of the CPU's product, which adds up slices of a row and then the slices' sums."""
    slices = dimensions / SLICE
    worst = min(dimensions, SLICE) + slices + FIXED_ROUNDINGS
    within_slice, across_slices = 4 + 12 * math.sqrt(min(slices, 1)), 2 * math.sqrt(slices)
    return Rounding(worst * unit, max(within_slice, across_slices) * unit)


def chained_rounding(dimensions: int) -> Rounding:
    """Of a library's float64 product, which may add all terms in one chain."""
    return Rounding((16 + dimensions) * DOUBLE_UNIT, (16 + 2 * math.sqrt(dimensions)) * DOUBLE_UNIT)


def tensor_core_rounding(stretches: float) -> Rounding:
    """Three float16 products lose 20 units, and tensor cores round toward zero within each stretch of a row."""
    return Rounding((160 + 2 * stretches) * FLOAT_UNIT, (24 + 2 * math.sqrt(stretches)) * FLOAT_UNIT)


def float_code_rounding(width: int) -> float:
    """Of a bound from float32 codes of this width, as a share of the sum of the squared norms."""
    return (width + 2 * FIXED_ROUNDINGS) * FLOAT_UNIT


def window(samples: int, tol: float) -> float:
    """How many nats below a query's largest term all others can be dropped."""
    return math.log(samples / PRUNING_SHARE) - math.log(tol) if tol else math.inf


def float32_meets(tol: float, samples: int, weight_range: float) -> bool:
    """Whether tol covers float32's error on the terms that count, whose exponents may exceed the dominant one's.

    `weight_range` is the largest log-weight less the smallest.
    """
    return RELATIVE_ERROR * (math.log(samples) + weight_range + SUMMATION_NATS) <= FLOAT_SHARE * tol
