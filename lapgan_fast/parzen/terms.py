"""The sum that every Parzen call reduces to, and the one way in which parts of it merge."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import _core

NO_NEIGHBOUR: int = _core.parzen.NO_NEIGHBOUR


class Terms(NamedTuple):
    """Query i and sample j give, for bandwidth s, the term

        log_weight[j] - query_precision[s, i] * sample_precision[j] * |x[i] - y[j]|^2

    where the two precisions multiply to 1 / (2 sigma^2). All values are float64.
    """

    query_precision: Tensor  # [S, M]
    sample_precision: Tensor | None = None  # [N], at most 1
    log_weight: Tensor | None = None  # [N], at most 0; given if and only if sample_precision is
    left_out: Tensor | None = None  # [M], the index of a sample that each query ignores

    def part(self, queries: slice, samples: slice) -> "Terms":
        """The terms of these queries and samples, in contiguous tensors."""
        return Terms(
            self.query_precision[:, queries].contiguous(),
            None if self.sample_precision is None else self.sample_precision[samples].contiguous(),
            None if self.log_weight is None else self.log_weight[samples].contiguous(),
            None if self.left_out is None else self.left_out[queries] - samples.start,
        )

    def of_pairs(self, i: Tensor, j: Tensor, distance: Tensor) -> Tensor:
        """[S, ...], for indices and squared distances that broadcast to [...]."""
        return self._with(self.query_precision[:, i], j, distance)

    def of_each_query(self, j: Tensor, distance: Tensor) -> Tensor:
        """[S, M, K], for K samples of each query and their squared distances, both [M, K]."""
        return self._with(self.query_precision[..., None], j, distance)

    def _with(self, query_precision: Tensor, j: Tensor, distance: Tensor) -> Tensor:
        if self.sample_precision is None or self.log_weight is None:
            return -query_precision * distance
        return self.log_weight[j] - query_precision * (self.sample_precision[j] * distance)


class Partial(NamedTuple):
    """sum(exp(terms)) = exp(peak) * total. They stay apart, because log(total) would be lost beside a huge peak."""

    peak: Tensor  # [S, M]; a constant as far as gradients go
    total: Tensor  # [S, M]
    displacement: Tensor | None = None  # [M, D], the sum of exp(term - peak) * (y[j] - x[i])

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
    # Subtracting equal infinities would give NaN, and a NaN peak must not spread to the total.
    scales = torch.where(peaks == peak, 0, peaks - peak).exp().masked_fill(peak.isnan(), 1)
    total = (scales * torch.stack([part.total for part in parts])).sum(0)
    moved = [
        scale[0, :, None] * part.displacement for scale, part in zip(scales, parts) if part.displacement is not None
    ]
    return Partial(peak, total, sum(moved[1:], moved[0]) if moved else None)


class Neighbours(NamedTuple):
    distance: Tensor  # [M, k], squared, float64; infinite where there is no neighbour yet
    index: Tensor  # type: ignore[assignment]  # [M, k]

    @staticmethod
    def empty(like: Tensor, *shape: int) -> "Neighbours":
        index = like.new_full(shape, NO_NEIGHBOUR, dtype=torch.int64)
        return Neighbours(like.new_full(shape, torch.inf), index)


def closest(parts: Sequence[Neighbours], k: int) -> Neighbours:
    """The k nearest of all parts, in order, with ties going to the lower index."""
    index, by_index = torch.cat([part.index for part in parts], 1).sort(dim=1)
    distance = torch.cat([part.distance for part in parts], 1).gather(1, by_index)
    distance, order = distance.sort(dim=1, stable=True)
    return Neighbours(distance[:, :k], index.gather(1, order[:, :k]))


class Pairs(NamedTuple):
    """Pairs whose distances were refined, in the order of their queries and then their samples."""

    i: Tensor  # [P]
    j: Tensor  # [P]
    distance: Tensor  # [P], squared, float64
