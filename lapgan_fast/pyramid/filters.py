"""Filters, and the entries of the matrix that each gives along one axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

BORDERS = ("mirror", "symmetric", "replicate", "zero")
# The binomial filter on levels that first lose an odd last row or column. Only the loss's "rvm" preset uses it.
CROPPING = "binomial, cropped to even"
_BINOMIAL_TAPS = (1.0, 4.0, 6.0, 4.0, 1.0)

# A sparse matrix, as arrays of rows, columns and values that broadcast together. Entries in one place add up.
Entries = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True, init=False)
class Filter:
    """A separable filter of your own, for the `filter` argument of any pyramid function.

    It reduces a side of `n` to `ceil(n / 2)` and expands it back. Reducing correlates the image with the taps, scaled
    to sum to one, and keeps the even samples. Expanding spreads each coarse sample by the same taps, with the even
    and the odd taps each scaled to sum to one. `Filter([1, 4, 6, 4, 1])` is the default filter, `"binomial"`.

    - `taps`: an odd number of finite values whose sum is not zero. To expand, neither the even nor the odd ones may
      sum to zero. They are constants, so a tensor that needs a gradient is refused.
    - `border`: how a row `a b c` continues past its start. `"mirror"` gives `c b | a b c`, `"symmetric"` gives
      `b a | a b c`, `"replicate"` gives `a a | a b c`, and `"zero"` gives `0 0 | a b c`.
    """

    taps: tuple[float, ...]
    border: str

    def __init__(self, taps: Sequence[float], border: str = "mirror") -> None:
        taps = taps if hasattr(taps, "__len__") else list(taps)
        if any([getattr(tap, "requires_grad", False) for tap in [taps, *taps]]):
            raise ValueError("taps cannot be learned: a Filter keeps their values and gives no gradient; detach them")
        values = tuple([float(tap) for tap in taps])
        if len(values) % 2 == 0 or not all([math.isfinite(value) for value in values]):
            raise ValueError(f"taps must be an odd number of finite values, not {values}")
        if sum(values) == 0:
            raise ValueError("taps must not sum to zero")
        if border not in BORDERS:
            raise ValueError(f"border must be one of {', '.join(BORDERS)}, not {border!r}")
        object.__setattr__(self, "taps", values)
        object.__setattr__(self, "border", border)


class Resampler(NamedTuple):
    """A filter that can go between any two lengths.

    `reduce` and `expand` take the lengths (inputs, outputs), and return a matrix [outputs, inputs] whose rows each sum
    to one.
    """

    reduce: Callable[[int, int], Entries]
    expand: Callable[[int, int], Entries]
    # The operators whose matrix, at a ratio of exactly two, repeats after every two fine samples and reaches no farther
    # than five. A long axis then needs no table of its own. Leaving an operator out costs only time and memory.
    periodic: tuple[str, ...] = ()


def _folded(index: np.ndarray, size: int, border: str) -> tuple[np.ndarray, np.ndarray]:
    """Return where indices past the ends of an axis land, and whether each one counts. Zero padding does not."""
    if border in ("replicate", "zero"):
        inside = np.clip(index, 0, size - 1)
        return inside, (inside == index) | (border == "replicate")
    repeats_edge = border == "symmetric"
    period = 2 * size if repeats_edge else max(2 * size - 2, 1)
    in_period = index % period
    reflected = period - repeats_edge - in_period
    return np.minimum(in_period, reflected), np.ones(index.shape, bool)


def _reduce_by_taps(taps: tuple[float, ...], border: str, fine: int, coarse: int) -> Entries:
    row = np.arange(coarse)[:, None]
    position = 2 * row + np.arange(len(taps)) - len(taps) // 2
    column, counts = _folded(position, fine, border)
    return row, column, counts * np.array(taps) / math.fsum(taps)


def _expand_by_taps(taps: tuple[float, ...], border: str, fine: int, coarse: int) -> Entries:
    phase_sums = [math.fsum(taps[0::2]), math.fsum(taps[1::2])]
    if 0 in phase_sums:
        raise ValueError(f"taps {taps} cannot expand: the even and the odd ones must each have a nonzero sum")
    row = np.arange(fine)[:, None]
    position = row - np.arange(len(taps)) + len(taps) // 2  # on the fine grid, where coarse samples are the even ones
    if border == "mirror":  # As in OpenCV, it is the fine grid that is mirrored.
        column, counts = _folded(position, 2 * coarse, border)
        column = column // 2
    else:
        column, counts = _folded(position // 2, coarse, border)
    meets_a_sample = counts & (position % 2 == 0)
    return row, column, meets_a_sample * np.array(taps) / np.resize(phase_sums, len(taps))


def _area(inputs: int, outputs: int) -> Entries:
    """Each output is the mean of the inputs under it, weighted by how much of it they cover."""
    # In units of 1 / (inputs * outputs) of the axis, every edge is an integer.
    row = np.arange(outputs)[:, None]
    column = row * inputs // outputs + np.arange(inputs // outputs + 2)
    overlap = np.minimum((row + 1) * inputs, (column + 1) * outputs) - np.maximum(row * inputs, column * outputs)
    return row, column, np.maximum(overlap, 0) / inputs


def _linear_between_centres(inputs: int, outputs: int) -> Entries:
    """Linear interpolation, as torch's with align_corners=False."""
    row = np.arange(outputs)[:, None]
    return _interpolated(row, position=(2 * row + 1) * inputs - outputs, unit=2 * outputs, inputs=inputs)


def _linear_between_corners(inputs: int, outputs: int) -> Entries:
    """Linear interpolation, as torch's with align_corners=True."""
    row = np.arange(outputs)[:, None]
    return _interpolated(row, position=row * (inputs - 1), unit=max(outputs - 1, 1), inputs=inputs)


def _interpolated(row: np.ndarray, position: np.ndarray, unit: int, inputs: int) -> Entries:
    """Each output lies at `position / unit` among the inputs. Keeping both as integers avoids rounding."""
    left, past_left = np.divmod(position, unit)
    column = np.clip(left + np.arange(2), 0, inputs - 1)
    return row, column, np.hstack([unit - past_left, past_left]) / unit


# Every filter that has a name. To add one, add a line here: all back ends and all derivatives follow from its matrices.
NAMED: dict[str, Filter | Resampler] = {
    "binomial": Filter(_BINOMIAL_TAPS),
    "box": Resampler(_area, _area, periodic=("reduce", "expand")),
    "linear": Resampler(_area, _linear_between_centres, periodic=("reduce", "expand")),
    "lapgan": Resampler(_area, _linear_between_corners, periodic=("reduce",)),
}
ANY_RATIO = tuple(name for name, filter in NAMED.items() if isinstance(filter, Resampler))


def describe(filter: str | Filter) -> tuple[str, tuple[float, ...]]:
    """Return a filter as plain values that a registered op can take: (border, taps), or (name, ()) for a Resampler."""
    if isinstance(filter, Filter):
        return filter.border, filter.taps
    if not isinstance(filter, str) or filter not in NAMED:
        raise ValueError(f"filter must be {', '.join(NAMED)} or an lf.Filter, not {filter!r}")
    named = NAMED[filter]
    return (named.border, named.taps) if isinstance(named, Filter) else (filter, ())


# The functions below take a filter's `name` and `taps` as `describe` returns them. `fine` and `coarse` are the lengths
# of one axis at two neighbouring levels, and `operator` is "reduce" or "expand".


def check_sizes(name: str, fine: int, coarse: int) -> None:
    """Raise a ValueError unless the filter can go between these two lengths."""
    if coarse < 1 or coarse > fine:
        raise ValueError(f"a side of {coarse} cannot be the coarser level of a side of {fine}")
    if name in BORDERS and coarse != (fine + 1) // 2:
        raise ValueError(
            f"this filter joins a side of n to one of ceil(n / 2), not {fine} to {coarse}; "
            f"the filters {', '.join(ANY_RATIO)} take any ratio"
        )


def keeps_constants(name: str) -> bool:
    """Whether a flat image stays flat at every level. Only a border of zeros darkens it."""
    return name != "zero"


def repeats_every_two(operator: str, name: str, fine: int, coarse: int) -> bool:
    """Whether, away from the borders, the matrix is the same after every two fine samples and one coarse sample."""
    named = NAMED.get(name)
    if isinstance(named, Resampler):
        return fine == 2 * coarse and operator in named.periodic
    return True


def entries(operator: str, name: str, taps: tuple[float, ...], fine: int, coarse: int) -> Entries:
    """Return the entries of the operator's matrix: [coarse, fine] to reduce, and [fine, coarse] to expand."""
    named = NAMED.get(name)
    if isinstance(named, Resampler):
        return named.reduce(fine, coarse) if operator == "reduce" else named.expand(coarse, fine)
    if name == CROPPING:
        return entries(operator, "mirror", _BINOMIAL_TAPS, 2 * coarse, coarse)
    build = _reduce_by_taps if operator == "reduce" else _expand_by_taps
    return build(taps, name, fine, coarse)
