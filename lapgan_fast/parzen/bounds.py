"""Lower bounds of squared distances, from codes of the rows. Each bound covers its own rounding.

A bound of rows u and v is always norm(u) + norm(v) - 2 code(u) . code(v), so screening a pair takes one dot product.
Poor codes cost time, never accuracy. docs/parzen-errors.md has the proofs.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from lapgan_fast.parzen import soundness, tuning
from lapgan_fast.parzen.backend import Backend
from lapgan_fast.parzen.jobs import Method, ProjectedCodes, QuantisedCodes, RoundedRows
from lapgan_fast.parzen.tuning import HEAD


class Bound(Protocol):
    method: ClassVar[Method]

    def code_bytes(self) -> int:
        """Of one row."""

    def encode(self, rows: Tensor) -> Any:
        """The codes of rows [n, D]."""

    def lower_bounds(self, x: Any, y: Any) -> list[Tensor]:
        """[N, M] bounds from two sets of codes, for each stage of the screen."""


def _lowered(norm: Tensor, rounding: float, penalty: Tensor | float = 0.0) -> Tensor:
    """Squared norms [n] in float32, less all that errors can add to a bound. A NaN lets every pair pass."""
    lowered = norm * (1 - rounding) - (penalty + soundness.FLOAT_UNDERFLOW)
    return lowered.float().masked_fill_(norm > soundness.MOST_CODE_NORM, torch.nan)


def _shrunk(rounded: RoundedRows) -> tuple[Tensor, Tensor, Tensor]:
    """The scales and squared norms of the rounded rows made a little shorter, and a penalty for each.

    The squared distance between two such rows, less their penalties, is at most that between the true rows.
    """
    kept = 1 - tuning.QUANTISATION_SLACK
    penalty = rounded.error.square() * (2 / tuning.QUANTISATION_SLACK)
    return (rounded.scale * math.sqrt(kept)).float(), rounded.norm * kept, penalty


@dataclass(frozen=True)
class QuantisationBound:
    """Every dimension, rounded to a byte. It is within a few percent of the distance on most data."""

    method: ClassVar[Method] = Method.QUANTISED
    backend: Backend
    centre: Tensor

    def code_bytes(self) -> int:
        return len(self.centre)

    def encode(self, rows: Tensor) -> QuantisedCodes:
        rounded = self.backend.quantise(rows, self.centre.double() if rows.dtype == torch.float64 else self.centre)
        scale, norm, penalty = _shrunk(rounded)
        return QuantisedCodes(rounded.bytes, scale, _lowered(norm, soundness.QUANTISED_ROUNDING, penalty))

    def lower_bounds(self, x: QuantisedCodes, y: QuantisedCodes) -> list[Tensor]:
        dots = self.backend.byte_product(y.bytes, x.bytes) * y.scale[:, None] * x.scale
        return [y.norm[:, None] + x.norm - 2 * dots]


@dataclass(frozen=True)
class ProjectionBound:
    """A few principal directions Q, and the norm r of what they leave out. For any Q of spectral norm at most one,

        |u - v|^2 >= |u|^2 + |v|^2 - 2 (Qu . Qv + r(u) r(v)),    r(u)^2 = |u|^2 - |Qu|^2.

    A code's head alone gives the bound of the leading directions, and its tail continues with the others.
    """

    method: ClassVar[Method] = Method.PROJECTED
    backend: Backend
    centre: Tensor
    basis: Tensor  # [width, D], with zero rows where a code holds a norm

    @classmethod
    def fit(cls, backend: Backend, rows: Tensor, centre: Tensor, width: int, iterations: int) -> "ProjectionBound":
        """To rows [n, D], by the power method."""
        centred, count = (rows - centre).float(), width - 2
        directions = centred[torch.arange(count, device=rows.device) * len(rows) // count]
        for _ in range(iterations):
            scores = backend.rough_product(centred, _unit_rows(directions)).T.contiguous()
            directions = _orthonormal(backend, backend.rough_product(_unit_rows(scores), centred.T))
        blank = directions.new_zeros(1, rows.shape[1])
        basis = torch.cat([directions[: HEAD - 1], blank, directions[HEAD - 1 :], blank])
        # An outlier may have overflowed. A basis of zeros is valid too, and refining finds a sample that is not finite.
        return cls(backend, centre, torch.where(basis.sum().isfinite(), basis, 0))

    def code_bytes(self) -> int:
        return 4 * len(self.basis)

    def encode(self, rows: Tensor) -> ProjectedCodes:
        if torch.float64 in (rows.dtype, self.centre.dtype):
            # Rounding to float32 must come after centring, or its error is not relative to the centred row.
            coordinates, norm = self.backend.product((rows.double() - self.centre).float(), None, self.basis)
        else:
            coordinates, norm = self.backend.product(rows, self.centre, self.basis)
        return self._codes(coordinates, norm, self.backend.rounding(torch.float32, rows.shape[1]).worst)

    def _codes(self, coordinates: Tensor, norm: Tensor, error: float, penalty: Tensor | float = 0.0) -> ProjectedCodes:
        """Each coordinate [n, width] must be within `error` times the length of its row."""
        slack = (2 * math.sqrt(len(self.basis)) + 2) * error
        head, tail = coordinates[:, :HEAD].contiguous(), coordinates[:, HEAD:].contiguous()
        left_out = norm * (1 + slack)
        for part in (head, tail):
            length = torch.linalg.vector_norm(part, dim=1)
            left_out.addcmul_(length, length, value=-1)  # in float64
            torch.sqrt(left_out.clamp(min=0), out=part[:, -1])
        return ProjectedCodes(head, tail, _lowered(norm, slack + self.backend.traits().code_rounding, penalty))

    def lower_bounds(self, x: ProjectedCodes, y: ProjectedCodes) -> list[Tensor]:
        from_heads = y.norm[:, None] + x.norm - 2 * self.backend.product(y.head, None, x.head).dots
        left_out = y.head[:, -1:] * x.head[:, -1]
        return [from_heads, from_heads + 2 * (left_out - self.backend.product(y.tail, None, x.tail).dots)]


@dataclass(frozen=True)
class ByteProjectionBound(ProjectionBound):
    """The same bound of rows that were first rounded to bytes, so that projecting them is an integer product.

    The basis is bytes too, and Q is `whitening` @ (basis - BYTE_ZERO).
    """

    whitening: Tensor  # [width, width]

    @classmethod
    def rounded(cls, exact: ProjectionBound) -> "ByteProjectionBound":
        backend = exact.backend
        basis = backend.quantise(exact.basis, torch.zeros_like(exact.basis[0]))
        # For any B of spectral norm under two, (3 - B B^T) B / 2 has a norm of at most one. It is much nearer to
        # orthonormal than B. The norm of B is at most one more than that of its rounding errors.
        scale = basis.scale / max(1, math.hypot(*basis.error.tolist()) + 0.1)
        rows = (basis.bytes.double() - soundness.BYTE_ZERO) * scale[:, None]
        whitening = -0.5 * backend.product(rows, None, rows).dots
        whitening.diagonal().add_(1.5)
        return cls(backend, exact.centre, basis.bytes, (whitening * scale).float())

    def encode(self, rows: Tensor) -> ProjectedCodes:
        rounded = self.backend.quantise(rows, self.centre.double() if rows.dtype == torch.float64 else self.centre)
        scale, norm, penalty = _shrunk(rounded)
        dots = self.backend.byte_product(rounded.bytes, self.basis)
        coordinates = self.backend.product(dots, None, self.whitening).dots.mul_(scale[:, None])
        error = soundness.WHITENING_GAIN * self.backend.rounding(torch.float32, len(self.basis)).worst
        return self._codes(coordinates, norm, error, penalty)


def _unit_rows(matrix: Tensor) -> Tensor:
    return torch.nn.functional.normalize(matrix, dim=1, eps=soundness.FLOAT_UNDERFLOW)


def _orthonormal(backend: Backend, matrix: Tensor) -> Tensor:
    rows = _unit_rows(matrix.double())
    gram = backend.product(rows, None, rows).dots
    gram.diagonal().add_(soundness.GRAM_RIDGE)
    return backend.product(backend.invert_cholesky(gram), None, rows.T).dots.float()
