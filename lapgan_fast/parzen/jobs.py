"""What the engine hands to a back end: a plan, and with it some queries and some samples."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast.parzen.terms import Terms


class Method(Enum):
    """How the pairs that matter are found. The package's docstring defines the words."""

    STREAM = auto()  # Refine every pair.
    DIRECT = auto()  # Add up tiles of direct differences.
    DENSE = auto()  # Add up tiles of a centred product, refining the pairs that it cannot be trusted for.
    BYTES = auto()  # Add up tiles of an exact integer product, for uint8.
    PROJECTED = auto()  # Screen with a ProjectionBound, and refine the pairs that may matter.
    QUANTISED = auto()  # The same with a QuantisationBound.

    @property
    def screens(self) -> bool:
        return self in (Method.PROJECTED, Method.QUANTISED)

    @property
    def has_tiles(self) -> bool:
        return self in (Method.DIRECT, Method.DENSE, Method.BYTES)


class ScreenFailed(Exception):
    """So many pairs passed a screen that another method is quicker than refining them."""


class Plan(NamedTuple):
    """The method of a call, its arithmetic, and the errors that it may make."""

    method: Method
    compute_dtype: torch.dtype
    window: float  # Terms that are more than this many nats below a query's peak may be dropped.
    # A term from a product is trusted if its likely error is at most `budget` nats plus `relative` times its exponent.
    budget: float
    relative: float
    segments: int  # The samples are cut in this many parts, so that a few queries still give every thread work.


class RoundedRows(NamedTuple):
    """Centred rows as bytes. Each lies within the Euclidean distance `error` of scale * (bytes - BYTE_ZERO)."""

    bytes: Tensor  # [n, D], uint8
    scale: Tensor  # [n], float64
    norm: Tensor  # [n], float64: the squared norm of the rounded row
    error: Tensor  # [n], float64; NaN for a row that is not finite


class ProjectedCodes(NamedTuple):
    """The codes of n rows under a `bounds.ProjectionBound`, in float32."""

    head: Tensor  # [n, HEAD]: the leading directions, then the norm of all that they leave out
    tail: Tensor  # [n, width - HEAD]: the other directions, then the norm of all that is still left out
    norm: Tensor  # [n]: the squared norm, lowered by the most that errors can add to the bound; NaN if out of range


class QuantisedCodes(NamedTuple):
    """The codes of n rows under a `bounds.QuantisationBound`."""

    bytes: Tensor  # [n, D], uint8
    scale: Tensor  # [n], float32
    norm: Tensor  # [n], as in ProjectedCodes


Codes = ProjectedCodes | QuantisedCodes


def codes_of_rows(codes: Codes, rows: slice | Tensor) -> Codes:
    return type(codes)(*(values[rows] for values in codes))


class Job(NamedTuple):
    """Some queries against some samples, which a back end takes in one call."""

    plan: Plan
    x: Tensor  # [M, D] of the plan's type
    y: Tensor  # [N, D]
    terms: Terms
    floor: Tensor  # [S, M], a lower bound of each query's peak
    centre: Tensor | None  # [D] of the plan's type, for DENSE and BYTES
    x_codes: Codes | None  # for a screen
    y_codes: Codes | None
    # A back end calls this in place of Tensor.item, so that `guessing` can read its own scalars in the same transfer.
    read_scalar: Callable[[Tensor], float]
    distances_are_finite: bool  # If so, a back end need not wait to check it.


def slices(count: int, step: int) -> list[slice]:
    """Cut range(count) into slices of `step` items, or of one if `step` is zero. The last may be shorter."""
    step = max(step, 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
