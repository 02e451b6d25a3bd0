"""Filters, and the entries of the matrix that each gives along one axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

BORDERS = ("mirror", "symmetric", "replicate", "zero")
ANY_RATIO = ("box", "linear", "lapgan")
# Binomial, on levels that first lose an odd last row or column. Only a preset of the loss uses it.
CROPPING = "binomial, cropped to even"
_BINOMIAL = (1.0, 4.0, 6.0, 4.0, 1.0)


@dataclass(frozen=True, init=False)
class Filter:
    """A separable filter that halves and doubles sizes.

    Reducing correlates with `taps`, scaled to sum to one, and keeps the even samples. Expanding spreads each
    coarse sample by the same taps, with the even and the odd ones each scaled to sum to one.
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


def describe(filter: str | Filter) -> tuple[str, tuple[float, ...]]:
    """A filter as plain values that a registered op can take: (name, ()) or (border, taps)."""
    if isinstance(filter, Filter):
        return filter.border, filter.taps
    if filter == "binomial":
        return "mirror", _BINOMIAL
    if filter not in ANY_RATIO:
        raise ValueError(f"filter must be binomial, {', '.join(ANY_RATIO)} or an lf.Filter, not {filter!r}")
    return filter, ()


def check_sizes(name: str, fine: int, coarse: int) -> None:
    """Raise unless the filter joins these two lengths."""
    if coarse < 1 or coarse > fine:
        raise ValueError(f"a side of {coarse} cannot be the coarser level of a side of {fine}")
    if name in BORDERS and coarse != (fine + 1) // 2:
        raise ValueError(
            f"this filter joins a side of n to one of ceil(n / 2), not {fine} to {coarse}; "
            f"the filters {', '.join(ANY_RATIO)} take any ratio"
        )


def keeps_constants(name: str) -> bool:
    """Whether a flat image stays flat at every level."""
    return name != "zero"


def repeats_every_two(operator: str, name: str, fine: int, coarse: int) -> bool:
    """Whether, away from the borders, the matrix is the same after every two fine samples and one coarse sample."""
    if name in ANY_RATIO:
        return fine == 2 * coarse and (name, operator) != ("lapgan", "expand")
    return True


Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # rows, columns and values, in arrays that broadcast


def entries(operator: str, name: str, taps: tuple[float, ...], fine: int, coarse: int) -> Entries:
    """Of the matrix of "reduce" or "expand", for a filter as `describe` gives it. Entries in one place add up."""
    if name == CROPPING:
        name, taps, fine = "mirror", _BINOMIAL, 2 * coarse
    if operator == "reduce":
        return _strided(taps, name, fine, coarse) if taps else _area(fine, coarse)
    if taps:
        return _spread(taps, name, fine, coarse)
    return _area(coarse, fine) if name == "box" else _interpolated(coarse, fine, corners=name == "lapgan")


def _folded(index: np.ndarray, size: int, border: str) -> tuple[np.ndarray, np.ndarray]:
    """Where indices past the ends of an axis land, and whether they count."""
    if border in ("replicate", "zero"):
        inside = np.clip(index, 0, size - 1)
        return inside, (inside == index) | (border == "replicate")
    repeats_edge = border == "symmetric"
    period = 2 * size if repeats_edge else max(2 * size - 2, 1)
    return np.minimum(index % period, period - repeats_edge - index % period), np.ones(index.shape, bool)


def _strided(taps: tuple[float, ...], border: str, fine: int, coarse: int) -> Entries:
    row = np.arange(coarse)[:, None]
    column, counts = _folded(2 * row + np.arange(len(taps)) - len(taps) // 2, fine, border)
    return row, column, counts * np.array(taps) / math.fsum(taps)


def _spread(taps: tuple[float, ...], border: str, fine: int, coarse: int) -> Entries:
    gains = [math.fsum(taps[0::2]), math.fsum(taps[1::2])]
    if 0 in gains:
        raise ValueError(f"taps {taps} cannot expand: the even and the odd ones must each have a nonzero sum")
    row = np.arange(fine)[:, None]
    position = row - np.arange(len(taps)) + len(taps) // 2  # on the fine grid, where coarse samples are the even ones
    if border == "mirror":
        column, counts = _folded(position, 2 * coarse, border)
        column = column // 2
    else:
        column, counts = _folded(position // 2, coarse, border)
    return row, column, (counts & (position % 2 == 0)) * np.array(taps) / np.resize(gains, len(taps))


def _area(inputs: int, outputs: int) -> Entries:
    # In units of 1 / (inputs * outputs) of the axis, every edge is an integer.
    row = np.arange(outputs)[:, None]
    column = row * inputs // outputs + np.arange(inputs // outputs + 2)
    overlap = np.minimum((row + 1) * inputs, (column + 1) * outputs) - np.maximum(row * inputs, column * outputs)
    return row, column, np.maximum(overlap, 0) / inputs


def _interpolated(inputs: int, outputs: int, corners: bool) -> Entries:
    row = np.arange(outputs)[:, None]
    if corners:
        position, unit = row * (inputs - 1), max(outputs - 1, 1)
    else:
        position, unit = (2 * row + 1) * inputs - outputs, 2 * outputs
    left, past = np.divmod(position, unit)
    return row, np.clip(left + np.arange(2), 0, inputs - 1), np.hstack([unit - past, past]) / unit
