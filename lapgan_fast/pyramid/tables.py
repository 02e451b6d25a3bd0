"""The banded matrices that steps apply along one axis. Every back end reads these tables.

Away from its borders, the matrix of a filter that halves or doubles is periodic. So a long axis stores only the matrix
of a short one, and how many more times its middle rows repeat. A new length then costs neither time nor memory.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lapgan_fast import _core
from lapgan_fast.pyramid import filters

# A short axis has this many fine samples for each tap, and one more if its length is odd. Its borders then reach
# nowhere near its middle, also when the matrix is transposed.
_SAMPLES_PER_TAP = 8
_FEWEST_TAPS = 5  # what a filter counts as having if it has fewer, or is not given by taps
# Matrices that are not periodic grow with their axis. When they have taken this much, all caches start again.
MOST_CACHED_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class Matrix:
    """A banded matrix. Output i is the sum over k < length[i] of weights[i, k] * input[first[i] + k]."""

    inputs: int
    first: np.ndarray  # [outputs], int64
    length: np.ndarray  # [outputs], int64
    weights: np.ndarray  # [outputs, taps], float64

    @staticmethod
    def from_entries(outputs: int, inputs: int, entries: filters.Entries) -> "Matrix":
        row, column, value = np.broadcast_arrays(*entries)
        nonzero = value != 0
        row, column, value = row[nonzero], column[nonzero], value[nonzero]
        first = np.full(outputs, inputs)
        last = np.full(outputs, -1)
        np.minimum.at(first, row, column)
        np.maximum.at(last, row, column)
        length = np.maximum(last - first + 1, 0)
        first = np.minimum(first, inputs - 1)
        taps = max(int(length.max()), 1)
        position = row * taps + column - first[row]
        weights = np.bincount(position, value, minlength=outputs * taps)
        return Matrix(inputs, first, length, weights.reshape(outputs, taps))

    @property
    def outputs(self) -> int:
        return len(self.first)

    @property
    def taps(self) -> int:
        return self.weights.shape[1]

    def columns(self) -> np.ndarray:
        """Return the input that each weight multiplies, as [outputs, taps]. Padding repeats the last input."""
        return np.minimum(self.first[:, None] + np.arange(self.taps), self.inputs - 1)

    def transposed(self) -> "Matrix":
        entries = (self.columns(), np.arange(self.outputs)[:, None], self.weights)
        return Matrix.from_entries(self.inputs, self.outputs, entries)

    def dense(self) -> np.ndarray:
        """Return the whole matrix, [outputs, inputs]."""
        matrix = np.zeros((self.outputs, self.inputs))
        np.add.at(matrix, (np.arange(self.outputs)[:, None], self.columns()), self.weights)
        return matrix

    @functools.cached_property
    def exact_in_float32(self) -> bool:
        """Whether applying it to integers needs at most four more bits than they have."""
        in_sixteenths = (self.weights * 16 % 1 == 0).all()
        never_grows = np.abs(self.weights).sum(1).max() <= 1
        return bool(in_sixteenths and never_grows)

    @functools.cached_property
    def native(self) -> _core.Table:
        addresses = [values.ctypes.data for values in (self.first, self.length, self.weights)]
        return _core.Table(self.inputs, self.outputs, self.taps, *addresses)


class Table(NamedTuple):
    """A matrix for an axis of any length, stored as the matrix of a short axis.

    The `period` stored rows from row `seam` on come `repeats` more times, each time `advance` inputs further on.
    """

    stored: Matrix
    seam: int = 0
    period: int = 1
    advance: int = 1
    repeats: int = 0

    @property
    def inputs(self) -> int:
        return self.stored.inputs + self.repeats * self.advance

    @property
    def outputs(self) -> int:
        return self.stored.outputs + self.repeats * self.period

    def unrolled(self) -> Matrix:
        """Return the matrix with all its repeats written out."""
        outputs = np.arange(self.outputs)
        skipped = np.clip((outputs - self.seam) // self.period, 0, self.repeats)
        rows = outputs - skipped * self.period
        stored = self.stored
        return Matrix(
            self.inputs, stored.first[rows] + skipped * self.advance, stored.length[rows], stored.weights[rows]
        )

    def native(self) -> _core.StretchedTable:
        return _core.StretchedTable(self.stored.native, self.seam, self.period, self.advance, self.repeats)


_ONE = Matrix(1, np.zeros(1, np.int64), np.ones(1, np.int64), np.ones((1, 1)))


def identity(length: int) -> Table:
    return Table(_ONE, repeats=length - 1)


def table(operator: str, transposed: bool, name: str, taps: tuple[float, ...], fine: int, coarse: int) -> Table:
    """Return the table of "reduce" or "expand" between two lengths, for a filter as `filters.describe` gives it."""
    filters.check_sizes(name, fine, coarse)
    short_axis = _SAMPLES_PER_TAP * max(len(taps), _FEWEST_TAPS)
    repeats = max(fine - short_axis, 0) // 2
    if not filters.repeats_every_two(operator, name, fine, coarse):
        repeats = 0
    stored = _matrix(operator, transposed, name, taps, fine - 2 * repeats, coarse - repeats)
    halves = (operator == "reduce") != transposed
    period, advance = (1, 2) if halves else (2, 1)
    seam = stored.outputs // 4 * 2  # an even row near the middle
    return Table(stored, seam, period, advance, repeats)


class _Budget:
    """Bounds the bytes in the caches that hold matrices, where lru_cache alone would bound only their number."""

    def __init__(self) -> None:
        self.spent = 0
        self.clear_caches: list[Callable[[], None]] = []

    def spend(self, size: int) -> None:
        if self.spent + size > MOST_CACHED_BYTES:
            self.spent = 0
            for clear in self.clear_caches:
                clear()
        self.spent += size


budget = _Budget()


@functools.lru_cache(maxsize=1024)
def _matrix(operator: str, transposed: bool, name: str, taps: tuple[float, ...], fine: int, coarse: int) -> Matrix:
    if transposed:
        matrix = _matrix(operator, False, name, taps, fine, coarse).transposed()
    else:
        outputs, inputs = (coarse, fine) if operator == "reduce" else (fine, coarse)
        matrix = Matrix.from_entries(outputs, inputs, filters.entries(operator, name, taps, fine, coarse))
    budget.spend(matrix.first.nbytes + matrix.length.nbytes + matrix.weights.nbytes)
    return matrix


budget.clear_caches.append(_matrix.cache_clear)
