"""Filters, and the banded matrix that each gives along one axis. Every back end reads these tables."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

BORDERS = ("mirror", "symmetric", "replicate", "zero")
ANY_RATIO = ("box", "linear", "lapgan")
# Binomial, on levels that first lose an odd last row or column. Only the "rvm" loss uses it.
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


@dataclass(frozen=True, eq=False)
class Table:
    """Output i is the sum over k < length[i] of weights[i, k] * input[first[i] + k]."""

    inputs: int
    first: np.ndarray  # [outputs]
    length: np.ndarray  # [outputs]
    weights: np.ndarray  # [outputs, width], float64

    @staticmethod
    def from_entries(outputs: int, inputs: int, row: np.ndarray, column: np.ndarray, value: np.ndarray) -> "Table":
        """From the entries of the matrix, in arrays that broadcast. Entries in one place add up."""
        row, column, value = np.broadcast_arrays(row, column, value)
        row, column, value = row[value != 0], column[value != 0], value[value != 0]
        first, last = np.full(outputs, inputs), np.full(outputs, -1)
        np.minimum.at(first, row, column)
        np.maximum.at(last, row, column)
        length = np.maximum(last - first + 1, 0)
        first = np.minimum(first, inputs - 1)
        weights = np.zeros((outputs, max(length.max(), 1)))
        np.add.at(weights, (row, column - first[row]), value)
        return Table(inputs, first, length, weights)

    def columns(self) -> np.ndarray:
        """[outputs, width]: the input that each weight meets. Padding repeats the last input."""
        return np.minimum(self.first[:, None] + np.arange(self.weights.shape[1]), self.inputs - 1)

    def transposed(self) -> "Table":
        outputs = len(self.first)
        return Table.from_entries(self.inputs, outputs, self.columns(), np.arange(outputs)[:, None], self.weights)

    def dense(self) -> np.ndarray:
        """[outputs, inputs]"""
        matrix = np.zeros((len(self.first), self.inputs))
        np.add.at(matrix, (np.arange(len(matrix))[:, None], self.columns()), self.weights)
        return matrix

    @functools.cached_property
    def exact_in_float32(self) -> bool:
        """Whether two passes over 16-bit integers stay within float32's 24 bits."""
        return bool((self.weights * 16 % 1 == 0).all() and np.abs(self.weights).sum(1).max() <= 1)


@functools.lru_cache(maxsize=1024)
def table(operator: str, transposed: bool, name: str, taps: tuple[float, ...], fine: int, coarse: int) -> Table:
    """The matrix of "reduce", "expand" or "identity" (on the fine side), for a filter as `describe` gives it."""
    if operator == "identity":
        return Table.from_entries(fine, fine, np.arange(fine), np.arange(fine), np.ones(fine))
    if transposed:
        return table(operator, False, name, taps, fine, coarse).transposed()
    check_sizes(name, fine, coarse)
    covered = fine
    if name == CROPPING:
        name, taps, covered = "mirror", _BINOMIAL, 2 * coarse
    if operator == "reduce":
        entries = _strided(taps, name, covered, coarse) if taps else _area(fine, coarse)
        return Table.from_entries(coarse, fine, *entries)
    if taps:
        entries = _spread(taps, name, covered, coarse)
    else:
        entries = _area(coarse, fine) if name == "box" else _interpolated(coarse, fine, corners=name == "lapgan")
    return Table.from_entries(fine, coarse, *entries)


Entries = tuple[np.ndarray, np.ndarray, np.ndarray]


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
