"""A lower bound of squared distances from short codes, which covers its own rounding.

For centred u and v, and any Q of spectral norm at most one, Cauchy-Schwarz on I - Q^T Q gives

    |u - v|^2 >= |u|^2 + |v|^2 - 2 (Qu . Qv + r(u) r(v)),    r(u)^2 = |u|^2 - |Qu|^2.

A code is [Qu, r(u)], so the bound is one dot product. A poor Q costs time, never accuracy. Codes come in two
parts: the head alone gives the bound of the leading directions, and the tail continues it with the others.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

HEAD = 32  # kHead in csrc/parzen/scan.h


class Codes(NamedTuple):
    head: Tensor  # [n, HEAD]: the leading directions, then the norm of all that they leave out
    tail: Tensor  # [n, width - HEAD]: the other directions, then the norm of all that is still left out
    norm: Tensor  # [n]: |u|^2, lowered by the most that rounding can add to the bound; NaN if out of range

    def part(self, rows: slice | Tensor) -> "Codes":
        return Codes(*(values[rows] for values in self))


def fit(kernels: Any, rows: Tensor, centre: Tensor, width: int, iterations: int) -> Tensor:
    """Roughly the principal directions of rows [n, D], as [width, D] with zero rows where codes hold norms."""
    centred = (rows - centre).float()
    count = width - 2
    directions = centred[torch.arange(count, device=rows.device) * len(rows) // count]
    for _ in range(iterations):
        scores = kernels.rough_product(centred, _unit_rows(directions)).T.contiguous()
        directions = _orthonormal(kernels, kernels.rough_product(_unit_rows(scores), centred.T))
    blank = directions.new_zeros(1, rows.shape[1])
    return torch.cat([directions[: HEAD - 1], blank, directions[HEAD - 1 :], blank])


def _unit_rows(matrix: Tensor) -> Tensor:
    return torch.nn.functional.normalize(matrix, dim=1, eps=1e-30)


def _orthonormal(kernels: Any, matrix: Tensor) -> Tensor:
    rows = _unit_rows(matrix.double())
    gram = kernels.product(rows, None, rows)[0]
    gram.diagonal().add_(1e-9)  # More than the rounding, so the norm stays under one even at a low rank.
    return kernels.product(kernels.invert_cholesky(gram), None, rows.T)[0].float()


def encode(kernels: Any, rows: Tensor, centre: Tensor, basis: Tensor) -> Codes:
    """The codes of rows [n, D]."""
    # Rounding to float32 must come after centring, or it is not relative to u.
    if torch.float64 in (rows.dtype, centre.dtype):
        centred = ((piece.double() - centre).float() for piece in rows.split(max(1, 2**22 // rows.shape[1])))
        codes, norm = map(torch.cat, zip(*(kernels.product(piece, None, basis) for piece in centred)))
    else:
        codes, norm = kernels.product(rows, centre, basis)
    # Each coordinate of Qu is within error * |u|, so the vector is within sqrt(width) times that.
    slack = (2 * math.sqrt(len(basis)) + 2) * kernels.rounding(torch.float32, rows.shape[1]).worst
    head, tail = codes[:, :HEAD].contiguous(), codes[:, HEAD:].contiguous()
    left_out = norm * (1 + slack)
    for part in (head, tail):
        left_out = left_out - torch.linalg.vector_norm(part, dim=1).double().square()
        part[:, -1] = left_out.clamp(min=0).sqrt()
    lowered = norm * (1 - slack - kernels.SCREEN_ERROR) - 1e-30
    return Codes(head, tail, lowered.float().masked_fill(norm > 1e36, torch.nan))


def lower_bounds(kernels: Any, x: Codes, y: Codes) -> tuple[Tensor, Tensor]:
    """[N, M] bounds of the squared distances, from the heads and from the whole codes."""
    from_heads = y.norm[:, None] + x.norm - 2 * kernels.product(y.head, None, x.head)[0]
    left_out = y.head[:, -1:] * x.head[:, -1]
    return from_heads, from_heads + 2 * (left_out - kernels.product(y.tail, None, x.tail)[0])
