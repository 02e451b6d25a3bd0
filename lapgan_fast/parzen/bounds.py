"""Lower bounds of squared distances, from codes of the rows. Each bound covers its own rounding.

A bound of rows u and v is always norm(u) + norm(v) - 2 code(u) . code(v), so screening a pair takes one dot product.
Poor codes cost time, never accuracy. docs/parzen-errors.md has the proofs.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from lapgan_fast.parzen import soundness, tuning
from lapgan_fast.parzen.backend import Backend
from lapgan_fast.parzen.jobs import Method, ProjectedCodes, QuantisedCodes
from lapgan_fast.parzen.tuning import HEAD


class Bound(Protocol):
    method: ClassVar[Method]

    def code_bytes(self) -> int:
        """Return the size of one row's code."""

    def encode(self, rows: Tensor) -> Any:
        """Return the codes of rows [n, D]."""

    def lower_bounds(self, x: Any, y: Any) -> list[Tensor]:
        """Return bounds [N, M] from the codes of queries and samples, one for each stage of the screen.

        Only probes and tests call this. The back ends compute the same bounds inside their loops.
        """


def _lowered(norm: Tensor, rounding: float, penalty: Tensor | float = 0.0) -> Tensor:
    """Return squared norms [n] in float32, less all that errors can add to a bound.

    A norm that is too large for float32's arithmetic becomes NaN, which lets every pair of its row pass the screen.
    """
    lowered = norm * (1 - rounding) - (penalty + soundness.FLOAT_UNDERFLOW)
    return lowered.float().masked_fill_(norm > soundness.MOST_CODE_NORM, torch.nan)


class _ShrunkRows(NamedTuple):
    """Centred rows that were rounded to bytes, and then made a little shorter.

    The squared distance between two such rows, less both their penalties, is at most that between the true rows.
    """

    bytes: Tensor  # [n, D], uint8
    scale: Tensor  # [n], float32: a shrunk row is scale * (bytes - BYTE_ZERO)
    norm: Tensor  # [n], float64: its squared norm
    penalty: Tensor  # [n], float64


def _round_and_shrink(backend: Backend, rows: Tensor, centre: Tensor) -> _ShrunkRows:
    rounded = backend.quantise(rows, centre.double() if rows.dtype == torch.float64 else centre)
    kept = 1 - tuning.QUANTISATION_SLACK
    return _ShrunkRows(
        bytes=rounded.bytes,
        scale=(rounded.scale * math.sqrt(kept)).float(),
        norm=rounded.norm * kept,
        penalty=rounded.error.square() * (2 / tuning.QUANTISATION_SLACK),
    )


@dataclass(frozen=True)
class QuantisationBound:
    """A bound from every dimension, rounded to a byte. It is within a few percent of the distance on most data."""

    method: ClassVar[Method] = Method.QUANTISED
    backend: Backend
    centre: Tensor

    def code_bytes(self) -> int:
        return len(self.centre)

    def encode(self, rows: Tensor) -> QuantisedCodes:
        shrunk = _round_and_shrink(self.backend, rows, self.centre)
        norm = _lowered(shrunk.norm, soundness.QUANTISED_ROUNDING, shrunk.penalty)
        return QuantisedCodes(shrunk.bytes, shrunk.scale, norm)

    def lower_bounds(self, x: QuantisedCodes, y: QuantisedCodes) -> list[Tensor]:
        dots = self.backend.byte_product(y.bytes, x.bytes) * y.scale[:, None] * x.scale
        return [y.norm[:, None] + x.norm - 2 * dots]


@dataclass(frozen=True)
class ProjectionBound:
    """A bound from a few principal directions Q, and from the norm r of the residual that they leave out.

    For any Q of spectral norm at most one,

        |u - v|^2 >= |u|^2 + |v|^2 - 2 (Qu . Qv + r(u) r(v)),    r(u)^2 = |u|^2 - |Qu|^2.

    A code's head alone gives the bound of the leading directions, and its tail continues with the others.
    """

    method: ClassVar[Method] = Method.PROJECTED
    backend: Backend
    centre: Tensor
    basis: Tensor  # [width, D], with a row of zeros at each of the two entries where a code holds a residual's norm

    @classmethod
    def fit(cls, backend: Backend, rows: Tensor, centre: Tensor, width: int, iterations: int) -> "ProjectionBound":
        """Fit the directions to rows [n, D], by this many iterations of the power method."""
        centred = (rows - centre).float()
        count = width - 2  # The head and the tail each end in a residual's norm.
        starting_rows = torch.arange(count, device=rows.device) * len(rows) // count
        directions = centred[starting_rows]
        for _ in range(iterations):
            scores = backend.rough_product(centred, _unit_rows(directions)).T.contiguous()
            directions = backend.rough_product(_unit_rows(scores), centred.T)
            directions = _orthonormal(backend, directions)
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
        error = self.backend.rounding(torch.float32, rows.shape[1]).worst
        return self._codes(coordinates, norm, error)

    def _codes(self, coordinates: Tensor, norm: Tensor, error: float, penalty: Tensor | float = 0.0) -> ProjectedCodes:
        """Return codes from the rows' coordinates [n, width] and float64 squared norms [n].

        Each coordinate must be within `error` times the length of its row.
        """
        slack = (2 * math.sqrt(len(self.basis)) + 2) * error
        head = coordinates[:, :HEAD].contiguous()
        tail = coordinates[:, HEAD:].contiguous()
        squared_residual = norm * (1 + slack)
        for part in (head, tail):
            length = torch.linalg.vector_norm(part, dim=1)
            squared_residual.addcmul_(length, length, value=-1)  # This subtraction cancels, so it is in float64.
            torch.sqrt(squared_residual.clamp(min=0), out=part[:, -1])
        rounding = slack + self.backend.traits().code_rounding
        return ProjectedCodes(head, tail, _lowered(norm, rounding, penalty))

    def lower_bounds(self, x: ProjectedCodes, y: ProjectedCodes) -> list[Tensor]:
        from_heads = y.norm[:, None] + x.norm - 2 * self.backend.product(y.head, None, x.head).dots
        # The tail takes the place of the head's last entry, which is the norm of the head's residual.
        head_residuals = y.head[:, -1:] * x.head[:, -1]
        tail_dots = self.backend.product(y.tail, None, x.tail).dots
        return [from_heads, from_heads + 2 * (head_residuals - tail_dots)]


@dataclass(frozen=True)
class ByteProjectionBound(ProjectionBound):
    """The same bound of rows that were first rounded to bytes, so that projecting them is an integer product.

    The basis is bytes too, and Q is `whitening` @ (basis - BYTE_ZERO).
    """

    whitening: Tensor  # [width, width]

    @classmethod
    def rounded(cls, exact: ProjectionBound) -> "ByteProjectionBound":
        """Return the bound whose basis is that of `exact`, rounded to bytes."""
        backend = exact.backend
        basis = backend.quantise(exact.basis, torch.zeros_like(exact.basis[0]))
        # For any B of spectral norm under two, (3 - B B^T) B / 2 has a norm of at most one. It is much nearer to
        # orthonormal than B. The norm of B is at most one more than that of its rounding errors.
        # Dividing B by this keeps its norm under two, with a tenth to spare.
        divisor = max(1, math.hypot(*basis.error.tolist()) + 0.1)
        scale = basis.scale / divisor
        rows = (basis.bytes.double() - soundness.BYTE_ZERO) * scale[:, None]
        whitening = -0.5 * backend.product(rows, None, rows).dots
        whitening.diagonal().add_(1.5)
        return cls(backend, exact.centre, basis.bytes, (whitening * scale).float())

    def encode(self, rows: Tensor) -> ProjectedCodes:
        shrunk = _round_and_shrink(self.backend, rows, self.centre)
        dots = self.backend.byte_product(shrunk.bytes, self.basis)
        coordinates = self.backend.product(dots, None, self.whitening).dots.mul_(shrunk.scale[:, None])
        error = soundness.WHITENING_GAIN * self.backend.rounding(torch.float32, len(self.basis)).worst
        return self._codes(coordinates, shrunk.norm, error, shrunk.penalty)


def _unit_rows(matrix: Tensor) -> Tensor:
    return torch.nn.functional.normalize(matrix, dim=1, eps=soundness.FLOAT_UNDERFLOW)


def _orthonormal(backend: Backend, matrix: Tensor) -> Tensor:
    """Return nearly orthonormal float32 rows that span those of `matrix`, with a spectral norm under one."""
    rows = _unit_rows(matrix.double())
    gram = backend.product(rows, None, rows).dots
    gram.diagonal().add_(soundness.GRAM_RIDGE)
    return backend.product(backend.invert_cholesky(gram), None, rows.T).dots.float()
