"""The sum that every Parzen call reduces to, and the one way in which parts of it merge."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Terms(NamedTuple):
    """Query i and sample j give, for bandwidth s, the term c[j] - a[s, i] * b[j] * |x[i] - y[j]|^2. All float64."""

    a: Tensor  # [S, M]
    b: Tensor | None = None  # [N], at most 1
    c: Tensor | None = None  # [N], at most 0; given with b
    skip: Tensor | None = None  # [M], the index of a sample that each query leaves out

    def part(self, queries: slice | Tensor, samples: slice) -> "Terms":
        b, c = (None if values is None else values[samples].contiguous() for values in (self.b, self.c))
        skip = None if self.skip is None else self.skip[queries] - samples.start
        return Terms(self.a[:, queries].contiguous(), b, c, skip)

    def of_pairs(self, i: Tensor, j: Tensor, distance: Tensor) -> Tensor:
        """[S, ...], for indices and squared distances that broadcast to [...]."""
        if self.b is None or self.c is None:
            return -self.a[:, i] * distance
        return self.c[j] - self.a[:, i] * (self.b[j] * distance)


class Partial(NamedTuple):
    """sum(exp(terms)) = exp(peak) * total. They stay apart because a huge peak would swallow log(total)."""

    peak: Tensor  # [S, M]; a constant as far as gradients go
    total: Tensor  # [S, M]
    pull: Tensor | None = None  # [M, D], the sum of exp(term - peak) * (y[j] - x[i])

    @staticmethod
    def empty(like: Tensor) -> "Partial":
        return Partial(torch.full_like(like, -torch.inf), torch.zeros_like(like))

    def log(self) -> Tensor:
        return self.peak + self.total.log()


def merge(parts: Sequence[Partial]) -> Partial:
    """Add up parts, in the order given. Segments, chunks and ranks all merge here."""
    if len(parts) == 1:
        return parts[0]
    peaks = torch.stack([part.peak for part in parts])
    peak = peaks.amax(0)
    scales = torch.where(peaks == peak, 0, peaks - peak).exp().masked_fill(peak.isnan(), 1)
    total = (scales * torch.stack([part.total for part in parts])).sum(0)
    pulls = [scale[0, :, None] * part.pull for scale, part in zip(scales, parts) if part.pull is not None]
    return Partial(peak, total, sum(pulls[1:], pulls[0]) if pulls else None)


class Neighbours(NamedTuple):
    distance: Tensor  # [M, k], squared, float64; infinite where there is no neighbour yet
    index: Tensor  # type: ignore[assignment]  # [M, k]

    @staticmethod
    def empty(like: Tensor, *shape: int) -> "Neighbours":
        return Neighbours(like.new_full(shape, torch.inf), like.new_full(shape, 2**62, dtype=torch.int64))


def closest(parts: Sequence[Neighbours], k: int) -> Neighbours:
    """The k nearest of all parts, in order, with ties going to the lower index."""
    index, by_index = torch.cat([part.index for part in parts], 1).sort(dim=1)
    distance = torch.cat([part.distance for part in parts], 1).gather(1, by_index)
    distance, order = distance.sort(dim=1, stable=True)
    return Neighbours(distance[:, :k], index.gather(1, order[:, :k]))


class Pairs(NamedTuple):
    """Refined pairs."""

    i: Tensor  # [P], sorted
    j: Tensor  # [P]
    distance: Tensor  # [P], squared, float64
