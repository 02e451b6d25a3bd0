"""A mixture's own samples as its queries, each of which ignores itself."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import checks
from lapgan_fast.parzen import tuning
from lapgan_fast.parzen.inputs import ArrayLike
from lapgan_fast.parzen.jobs import slices
from lapgan_fast.parzen.mixture import Bandwidths, Mixture
from lapgan_fast.parzen.samples import spaced_indices
from lapgan_fast.parzen.terms import concatenate, take
from lapgan_fast.sums import ordered_sum


class _Batch(NamedTuple):
    """Some of one rank's samples, as the queries of every rank."""

    positions: slice  # among the samples of all ranks
    x: Tensor
    left_out: Tensor  # Their indices within our own shard, which are out of its range for another rank's samples.


def log_density(mixture: Mixture, sigma: Bandwidths, tol: float | None, log_weights: ArrayLike | None) -> Tensor:
    """Return [S, N]: the log-density of each sample of all ranks under the others."""
    weights = mixture.log_weights(log_weights)
    _require_two_samples(mixture)
    log_sums = []
    for positions, x, left_out in _batches(mixture):
        batch_sigma = sigma
        if isinstance(sigma.per_query, Tensor) and sigma.per_query.shape[1] != 1:
            batch_sigma = sigma._replace(per_query=sigma.per_query[:, positions])
        log_sums.append(mixture.kernel_sum(x, batch_sigma, tol, weights.own_shard, left_out).log())
    log_sum = concatenate(log_sums, dim=1)
    if weights.all_shards is None:
        return mixture.normalised(log_sum, sigma, math.log(mixture.shards.total - 1))
    return mixture.normalised(log_sum, sigma, _log_weight_of_others(weights.all_shards))


def nearest_distances(mixture: Mixture, count: int) -> Tensor:
    """Return the squared distance to the nearest other sample, for at most `count` samples from all over the set."""
    _require_two_samples(mixture)
    chosen = spaced_indices(mixture.shards.total, count, mixture.device)
    distances = []
    for part in slices(chosen.shape[0], _batch_size(mixture)):
        positions = take(chosen, part)
        found = mixture.nearest(mixture.samples_at(positions), k=1, left_out=positions - mixture.shards.start)
        distances.append(found.distance[:, 0])
    return concatenate(distances)


def _require_two_samples(mixture: Mixture) -> None:
    if mixture.shards.total < 2:
        raise ValueError("leaving one out needs at least two samples")


def _batch_size(mixture: Mixture) -> int:
    """Return how many samples may be queries at once. Samples that are streamed may not all fit on the device."""
    if mixture.device == mixture.samples.device:
        return mixture.shards.total
    return max(1, tuning.MOST_COPIED_VALUES // mixture.dimensions)


def _batches(mixture: Mixture) -> Iterator[_Batch]:
    shards = mixture.shards
    shard_start = 0
    for rank, count in enumerate(shards.counts):
        for part in slices(count, _batch_size(mixture)):
            own_rows = take(mixture.samples, part).to(mixture.device)
            x = shards.broadcast(own_rows, rank, count=part.stop - part.start)
            positions = slice(shard_start + part.start, shard_start + part.stop)
            left_out = torch.arange(positions.start - shards.start, positions.stop - shards.start, device=x.device)
            yield _Batch(positions, x, left_out)
        shard_start += count


def _log_weight_of_others(log_weights: Tensor) -> Tensor:
    """Return [N]: the log of the total weight without each sample's own. The largest log-weight must be zero.

    Subtracting a weight from the total can cancel only for the heaviest sample, so its others are summed directly.
    """
    is_heaviest = torch.arange(len(log_weights), device=log_weights.device) == log_weights.argmax()
    lighter = log_weights.masked_fill(is_heaviest, -torch.inf)
    runner_up = lighter.detach().max()
    checks.require(runner_up > -torch.inf, "leaving one out needs log_weights with two samples of nonzero weight")
    without_heaviest = runner_up + ordered_sum((lighter - runner_up).exp(), 0).log()
    total = ordered_sum(log_weights.exp(), 0)
    return torch.where(is_heaviest, without_heaviest, (total - lighter.exp()).log())
