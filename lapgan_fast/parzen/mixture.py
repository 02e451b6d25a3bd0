"""A mixture of Gaussians, expressed as the sum of terms that the engine computes.

The engine knows rows, precisions and unnormalised weights. This module turns images into rows and bandwidths into
precisions, merges the ranks' results, and normalises them.
"""

import math
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import checks, dispatch
from lapgan_fast.backends import choice
from lapgan_fast.parzen import autograd, inputs
from lapgan_fast.parzen.inputs import ArrayLike, Sigma
from lapgan_fast.parzen.preparation import Preparation
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.parzen.shards import Shards
from lapgan_fast.parzen.terms import Neighbours, Partial, Terms
from lapgan_fast.sums import ordered_sum

# An empty shard has no smallest sigma and no largest log-weight. These finite values stand in for them.
_HUGE_SIGMA = 1e100
_LEAST_LOG_WEIGHT = -1e300
_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2

Value = TypeVar("Value", bound=Tensor | float)


class Bandwidths(NamedTuple):
    """The sigma of a pair is the product of its query's factor and its sample's."""

    # [S or 1, M or 1]. A plain number stays one, because arithmetic on the host saves a launch for each step.
    per_query: Tensor | float
    per_sample: Tensor | None = None  # [N]


class LogWeights(NamedTuple):
    """The samples' log-weights, shifted so that the largest over all ranks is zero. Both are None without weights."""

    own_shard: Tensor | None = None
    all_shards: Tensor | None = None


def log_normaliser(sigma: Value, dimensions: float) -> Value:
    """Return the log of a Gaussian's normalising constant, (sigma * sqrt(2 pi)) ** dimensions."""
    log_sigma = sigma.log() if isinstance(sigma, Tensor) else math.log(sigma)
    return dimensions * (log_sigma + _HALF_LOG_TWO_PI)  # type: ignore[return-value]


class Mixture:
    """This rank's samples [N, ...]. The methods take checked queries x [M, ...], and answer for all ranks' samples."""

    def __init__(self, samples: Tensor, device: torch.device, group: Any) -> None:
        self.samples = samples
        self.device = device
        self.dimensions = math.prod(samples.shape[1:])
        self.shards = Shards(samples.shape[0], device, group)
        if self.shards.total == 0:
            raise ValueError("samples is empty")
        self.preparation: Preparation | None = None
        # A distance does not depend on the order of a row's values, so rows take the axes in the order of the samples'
        # memory and need no copy. Ranks exchange rows, so they keep the logical order, which they are sure to share.
        self.axes = list(range(samples.ndim))
        if samples.ndim > 2 and group is None and not is_compiling():
            self.axes[1:] = sorted(self.axes[1:], key=samples.stride, reverse=True)

    def prepare(self, owns_samples: bool) -> None:
        """Index the samples, and check that they are finite. Under a torch.func transform the first call does both."""
        self.preparation = Preparation(owns_samples)
        if not dispatch.transforming():
            sample_set = self.sample_set()
            if self.preparation.current(sample_set) is None:  # Making an index would have checked the samples.
                sample_set.require_finite()

    def sample_set(self) -> SampleSet:
        return SampleSet(self._rows(self.samples), self.device, choice.override)

    def samples_at(self, indices: Tensor) -> Tensor:
        """Return, on our device, the samples at these positions among those of all ranks."""
        if self.shards.group is None:
            return self._own_samples_at(indices)
        result = self.samples.new_empty(len(indices), *self.samples.shape[1:], device=self.device)
        start = 0
        for rank, count in enumerate(self.shards.counts):
            in_shard = (start <= indices) & (indices < start + count)
            own_indices = indices[in_shard] - start if rank == self.shards.rank else indices[:0]
            result[in_shard] = self.shards.broadcast(self._own_samples_at(own_indices), rank, int(in_shard.sum()))
            start += count
        return result

    def bandwidths(self, sigma: Sigma, queries: int) -> Bandwidths:
        """Check a user's `sigma` for this many queries."""
        is_sharded = self.shards.group is not None
        if inputs.is_valid_number(sigma) and not is_sharded:
            return Bandwidths(float(sigma))  # type: ignore[arg-type]
        count = self.samples.shape[0]
        given = inputs.sigma(sigma, queries, count, self.device)
        is_per_sample = given.shape[1] != 1
        if is_sharded:  # A rank with one sample has a sigma of [1, 1] either way, so it must ask the others.
            answers = self.shards.concatenated(given.new_full((count,), is_per_sample))
            is_per_sample = bool(answers.any())
        if is_per_sample:
            return Bandwidths(per_query=given.new_ones(1, 1), per_sample=given[0])
        return Bandwidths(per_query=given.T)

    def swept_bandwidths(self, sigmas: ArrayLike) -> Bandwidths:
        """Check a user's sequence of S scalar bandwidths."""
        given = inputs.bandwidths(sigmas, self.device, "sigmas")
        if given.ndim != 1 or given.shape[0] == 0:
            raise ValueError(f"sigmas must be a non-empty 1-D sequence, not of shape {list(given.shape)}")
        return Bandwidths(per_query=given.unsqueeze(1))

    def log_weights(self, given: ArrayLike | None) -> LogWeights:
        """Check a user's log-weights for this rank's samples."""
        if given is None:
            return LogWeights()
        count = self.samples.shape[0]
        own_shard = inputs.log_weights(given, [(count,), (1, count)], self.device).flatten()
        all_shards = self.shards.concatenated(own_shard)
        largest = all_shards.detach().max()
        checks.require(largest > -torch.inf, "log_weights gives every sample zero weight")
        return LogWeights(own_shard - largest, all_shards - largest)

    def log_density(self, x: Tensor, sigma: Bandwidths, tol: float | None, log_weights: ArrayLike | None) -> Tensor:
        """Return the log-densities [S, M]."""
        weights = self.log_weights(log_weights)
        log_sum = self.kernel_sum(x, sigma, tol, weights.own_shard).log()
        if weights.all_shards is None:
            return self.normalised(log_sum, sigma, math.log(self.shards.total))
        return self.normalised(log_sum, sigma, ordered_sum(weights.all_shards.exp(), 0).log())

    def normalised(self, log_sum: Tensor, sigma: Bandwidths, log_total_weight: Tensor | float) -> Tensor:
        """Turn the log of a `kernel_sum` [S, M] into log-densities."""
        return log_sum - (log_total_weight + log_normaliser(sigma.per_query, self.dimensions))

    def posterior_mean(self, x: Tensor, sigma: Bandwidths, tol: float | None, log_weights: ArrayLike | None) -> Tensor:
        """Return the posterior means, in the shape of x."""
        weights = self.log_weights(log_weights)
        _, total, displacement = self.kernel_sum(x, sigma, tol, weights.own_shard, with_displacement=True)
        assert displacement is not None
        rows = torch.addcdiv(self._rows(x), displacement, total[0, :, None])
        permuted = rows.view([x.shape[axis] for axis in self.axes])
        mean = permuted.movedim(list(range(x.ndim)), self.axes)
        return mean.to(x.dtype if x.is_floating_point() else torch.float32)

    def kernel_sum(
        self,
        x: Tensor,
        sigma: Bandwidths,
        tol: float | None,
        log_weight: Tensor | None,
        left_out: Tensor | None = None,
        with_displacement: bool = False,
    ) -> Partial:
        """Return each query's sum of weight * exp(-distance / (2 sigma^2)) over the samples of all ranks.

        Of a Gaussian's normaliser, only the factor `sigma.per_sample ** -D` is included, since it differs by sample.
        `left_out` [M] gives the index, within this shard, of a sample that each query ignores.
        """
        terms, log_scale = self._terms(x.shape[0], sigma, log_weight, left_out)
        x_rows = self.shards.replicated(self._rows(x))
        y_rows = self._rows(self.samples)
        options = autograd.SumOptions(
            tol=inputs.tolerance(tol, x, y_rows),
            with_displacement=with_displacement,
            backend_override=choice.override,
            preparation_number=self._preparation_number(),
        )
        own_sum = autograd.parzen_sum(x_rows, y_rows, terms, options)
        if log_scale is not None:
            own_sum = own_sum._replace(peak=own_sum.peak + log_scale)
        return self.shards.merged(own_sum)

    def nearest(self, x: Tensor, k: int, left_out: Tensor | None = None) -> Neighbours:
        """Return each query's k nearest among the samples of all ranks. `left_out` is as for `kernel_sum`."""
        y_rows = self._rows(self.samples)
        found = autograd.nearest(self._rows(x), y_rows, k, left_out, choice.override, self._preparation_number())
        return self.shards.closest(found)

    def _terms(
        self, queries: int, sigma: Bandwidths, log_weight: Tensor | None, left_out: Tensor | None
    ) -> tuple[Terms, Tensor | None]:
        """Return the terms, and the constant that was taken off all of them, if any.

        The engine wants sample precisions of at most one and log-weights of at most zero, so both are rescaled.
        """
        if isinstance(sigma.per_query, Tensor):
            query_precision = 0.5 / self.shards.replicated(sigma.per_query).square()
        else:
            precision = 0.5 / sigma.per_query**2
            query_precision = torch.full((1, queries), precision, dtype=torch.float64, device=self.device)

        sample_precision = None
        if sigma.per_sample is not None:
            log_heights = -self.dimensions * sigma.per_sample.log()
            log_weight = log_heights if log_weight is None else log_heights + log_weight
            narrowest = torch.cat([sigma.per_sample.detach(), query_precision.new_full((1,), _HUGE_SIGMA)]).min()
            query_precision = query_precision / narrowest.square()
            sample_precision = (narrowest / sigma.per_sample).square()

        log_scale = None
        if log_weight is not None:
            log_scale = torch.cat([log_weight.detach(), log_weight.new_full((1,), _LEAST_LOG_WEIGHT)]).max()
            log_weight = log_weight - log_scale
            if sample_precision is None:
                sample_precision = torch.ones_like(log_weight)

        if isinstance(sigma.per_query, Tensor):
            query_precision = query_precision.expand(-1, queries)
        return Terms(query_precision, sample_precision, log_weight, left_out), log_scale

    def _rows(self, values: Tensor) -> Tensor:
        """Flatten queries or samples [n, ...] to rows [n, D]."""
        return values if values.ndim == 2 else inputs.rows(values.permute(self.axes))

    def _own_samples_at(self, indices: Tensor) -> Tensor:
        return self.samples[indices.to(self.samples.device)].to(self.device)

    def _preparation_number(self) -> int:
        return 0 if self.preparation is None else self.preparation.number
