"""The sum that every Parzen call reduces to, the forms of its results, and the one way in which parts of it merge."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import _core

# The index of a neighbour that has not been found. It sorts after every real index.
NO_NEIGHBOUR: int = _core.parzen.NO_NEIGHBOUR


# Each of torch's ops takes microseconds even when it changes nothing, and a small call would be made of little else.
# These three skip theirs when they can.
def take(values: Tensor, part: slice, dim: int = 0) -> Tensor:
    """Return this part of the values along dimension 0 or 1."""
    if part == slice(0, values.shape[dim]):
        return values
    return values[:, part] if dim else values[part]


def concatenate(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def detached(values: Tensor) -> Tensor:
    return values.detach() if values.requires_grad else values


class Terms(NamedTuple):
    """Query i and sample j give, for bandwidth s, the term

        log_weight[j] - query_precision[s, i] * sample_precision[j] * |x[i] - y[j]|^2

    where the two precisions multiply to 1 / (2 sigma^2). All but `left_out` are float64.
    """

    query_precision: Tensor  # [S, M]
    sample_precision: Tensor | None = None  # [N], at most 1
    log_weight: Tensor | None = None  # [N], at most 0; given if and only if sample_precision is
    left_out: Tensor | None = None  # [M], the index of a sample that each query ignores

    def part(self, queries: slice, samples: slice) -> "Terms":
        """Return the terms of these queries and samples, in contiguous tensors."""
        query_precision, sample_precision, log_weight, left_out = self
        if sample_precision is not None and log_weight is not None:
            sample_precision = take(sample_precision, samples).contiguous()
            log_weight = take(log_weight, samples).contiguous()
        if left_out is not None:
            left_out = take(left_out, queries)
            left_out = left_out - samples.start if samples.start else left_out.contiguous()
        return Terms(take(query_precision, queries, dim=1).contiguous(), sample_precision, log_weight, left_out)

    def of_pairs(self, i: Tensor, j: Tensor, distance: Tensor) -> Tensor:
        """Return the terms [S, ...] of pairs whose indices and squared distances broadcast to [...]."""
        return self._evaluate(self.query_precision[:, i], j, distance)

    def of_each_query(self, j: Tensor, distance: Tensor) -> Tensor:
        """Return the terms [S, M, K] of K samples for each query, given their indices and squared distances [M, K]."""
        return self._evaluate(self.query_precision[..., None], j, distance)

    def _evaluate(self, query_precision: Tensor, j: Tensor, distance: Tensor) -> Tensor:
        if self.sample_precision is None or self.log_weight is None:
            return -query_precision * distance
        return self.log_weight[j] - query_precision * (self.sample_precision[j] * distance)


class Partial(NamedTuple):
    """A sum of exp(term) over some samples, held as exp(peak) * total.

    The two stay apart, because log(total) would be lost in the rounding of a huge peak.
    """

    peak: Tensor  # [S, M]; a constant as far as gradients go
    total: Tensor  # [S, M]
    displacement: Tensor | None = None  # [M, D], the sum of exp(term - peak) * (y[j] - x[i])

    @staticmethod
    def empty(like: Tensor) -> "Partial":
        """Return the sum over no samples, with the shape [S, M] of `like`."""
        return Partial(torch.full_like(like, -torch.inf), torch.zeros_like(like))

    def log(self) -> Tensor:
        return self.peak + self.total.log()


def merge(parts: Sequence[Partial]) -> Partial:
    """Add up parts, in the order given. Segments, chunks and ranks all merge here."""
    if len(parts) == 1:
        return parts[0]
    peaks = torch.stack([part.peak for part in parts])
    totals = torch.stack([part.total for part in parts])
    peak = peaks.amax(0)
    # Subtracting equal infinities would give NaN, and a NaN peak must not spread to the total.
    below_peak = torch.where(peaks == peak, 0, peaks - peak)
    scales = below_peak.exp().masked_fill(peak.isnan(), 1)
    total = (scales * totals).sum(0)
    displacement = None
    for scale, part in zip(scales, parts):
        if part.displacement is not None:
            scaled = scale[0, :, None] * part.displacement
            displacement = scaled if displacement is None else displacement + scaled
    return Partial(peak, total, displacement)


class Neighbours(NamedTuple):
    distance: Tensor  # [M, k], squared, float64; infinite where there is no neighbour yet
    index: Tensor  # type: ignore[assignment]  # [M, k]

    @staticmethod
    def empty(like: Tensor, *shape: int) -> "Neighbours":
        """Return neighbours of this shape, none of which is found yet, on the device of the float64 `like`."""
        index = like.new_full(shape, NO_NEIGHBOUR, dtype=torch.int64)
        return Neighbours(like.new_full(shape, torch.inf), index)


def closest(parts: Sequence[Neighbours], k: int) -> Neighbours:
    """Return the k nearest of all parts, in order, with ties going to the lower index."""
    index = concatenate([part.index for part in parts], dim=1)
    distance = concatenate([part.distance for part in parts], dim=1)
    if index.shape[1] == 1:
        return Neighbours(distance, index)
    # Sorting by index first leaves the ties of the stable sort by distance in that order.
    index, by_index = index.sort(dim=1)
    distance, by_distance = distance.gather(1, by_index).sort(dim=1, stable=True)
    return Neighbours(distance[:, :k], index.gather(1, by_distance[:, :k]))


class Pairs(NamedTuple):
    """P pairs whose distances were refined, in the order of their queries and then their samples."""

    i: Tensor  # [P], the queries' indices
    j: Tensor  # [P], the samples' indices
    distance: Tensor  # [P], squared, float64
