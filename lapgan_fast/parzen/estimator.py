"""The public Parzen calls. Queries are [M, ...] and samples [N, ...]; log-densities are float64 nats."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import checks, dispatch
from lapgan_fast.backends import choice
from lapgan_fast.parzen import autograd, inputs
from lapgan_fast.parzen.engine import require_finite
from lapgan_fast.parzen.inputs import Array, Sigma
from lapgan_fast.parzen.preparation import Preparation
from lapgan_fast.parzen.selection import best_sigma
from lapgan_fast.parzen.shards import Shards
from lapgan_fast.parzen.terms import Partial, Terms
from lapgan_fast.sums import ordered_sum

Samples = Array | Iterable[Array]

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


class Parzen:
    """A mixture of isotropic Gaussians around samples, prepared once for many calls.

    `samples` is an array, a memory map, or an iterable of chunks. An array is not copied, and each call answers for
    its values at that time, which costs one read of it. With `copy`, or from chunks, the samples are our own and
    need no such check. With a process `group`, `samples` is this rank's shard, every rank makes the same calls, and
    per-sample arguments cover the shard alone.

    `sigma` is a scalar, [M, 1] (per query) or [1, N] (per sample). `log_weights` is [N] and need not be normalised.
    A log-density is within `tol + 1e-6 * d2 / (2 sigma^2)` of the truth, for the d2 of its largest term; `tol`
    defaults to 1e-4. For float64 inputs both constants are 1e-12.
    """

    @dispatch.profiled
    def __init__(self, samples: Samples, *, group: Any = None, prepare: bool = True, copy: bool = False) -> None:
        borrowed = inputs.is_one_array(samples)
        self.samples = inputs.copied(samples) if copy and borrowed else inputs.joined(samples)  # type: ignore[arg-type]
        self._shards = Shards(self.samples, group)
        if self._shards.total == 0:
            raise ValueError("samples is empty")
        # Distances ignore the order of a row's values, so rows follow the samples' memory and need no copy. Ranks
        # exchange rows, and keep to the one order that they are sure to share.
        self._axes = list(range(self.samples.ndim))
        if group is None and not is_compiling():
            self._axes[1:] = sorted(self._axes[1:], key=self.samples.stride, reverse=True)
        self._preparation = Preparation(copy or not borrowed) if prepare and not is_compiling() else None
        if self._preparation is not None and not dispatch.transforming():
            rows = self._sample_rows()
            if not self._preparation.engine(rows, choice.forced).has_codes:  # Making codes has checked the samples.
                require_finite(rows)

    @dispatch.profiled
    def log_prob(self, x: Array, sigma: Sigma, *, tol: float | None = None, log_weights: Array | None = None) -> Tensor:
        """[M]"""
        x = self._queries(x)
        return self._log_density(x, self._sigma(sigma, x.shape[0]), tol, log_weights)[0]

    @dispatch.profiled
    def sweep(
        self, x: Array, sigmas: Sequence[float] | Array, *, tol: float | None = None, log_weights: Array | None = None
    ) -> Tensor:
        """[S, M]: the log-density at each of S scalar bandwidths, in one pass."""
        return self._log_density(self._queries(x), self._sigmas(sigmas), tol, log_weights)

    @dispatch.profiled
    def mean(self, x: Array, sigma: Sigma, *, tol: float | None = None, log_weights: Array | None = None) -> Tensor:
        """The mean of the samples under each query's posterior, shaped and typed as x (float32 for uint8)."""
        x = self._queries(x)
        weights = self._log_weights(log_weights)[0]
        _, total, pull = self._sum(x, self._sigma(sigma, x.shape[0]), tol, weights, with_pull=True)
        assert pull is not None
        mean = torch.addcdiv(self._rows(x), pull, total[0, :, None]).view([x.shape[axis] for axis in self._axes])
        mean = mean.movedim(list(range(x.ndim)), self._axes)
        return mean.to(x.dtype if x.is_floating_point() else torch.float32)

    @dispatch.profiled
    def nearest(self, x: Array, k: int = 1) -> tuple[Tensor, Tensor]:
        """Float64 squared distances and indices, both [M, k], nearest first, ties to the lower index. No gradient."""
        if not isinstance(k, int) and hasattr(k, "__index__"):
            k = k.__index__()
        if not isinstance(k, int) or not 1 <= k <= self._shards.total:
            raise ValueError(f"k must be an integer between 1 and the {self._shards.total} samples, not {k}")
        return self._nearest(self._queries(x), k, None)

    @dispatch.profiled
    def leave_one_out(self, sigma: Sigma, *, tol: float | None = None, log_weights: Array | None = None) -> Tensor:
        """[N]: the log-density of each sample under all the others. Duplicates count as others."""
        return self._left_out(self._sigma(sigma, self._shards.total), tol, log_weights)[0]

    @dispatch.profiled
    def select_sigma(
        self, x: Array | None = None, *, tol: float | None = None, log_weights: Array | None = None
    ) -> float:
        """The bandwidth that maximises the mean log-density of validation rows x, or else of `leave_one_out`."""

        def score(sigmas: Tensor) -> Tensor:
            if x is None:
                values = self._left_out(self._sigmas(sigmas), tol, log_weights)
            else:
                values = self.sweep(x, sigmas, tol=tol, log_weights=log_weights)
            return values.mean(1)

        with torch.no_grad():
            found = (
                [self._nearest(rows, 1, skip) for _, rows, skip in self._turns()] if x is None else [self.nearest(x)]
            )
            return best_sigma(
                score, torch.cat([distance[:, 0] for distance, _ in found]), math.prod(self.samples.shape[1:])
            )

    def _rows(self, values: Tensor) -> Tensor:
        return inputs.rows(values.permute(self._axes))

    def _sample_rows(self) -> Tensor:
        return self._rows(self.samples)

    def _queries(self, x: Array) -> Tensor:
        x = inputs.tensor(x, "x")
        inputs.check_match(x, self.samples, self.samples.shape[1:])
        return x

    def _sigma(self, sigma: Sigma, queries: int) -> tuple[Tensor, Tensor | None]:
        """The bandwidths [S or 1, M or 1] that the queries bring, and those [N] that the samples do, if any."""
        count = self.samples.shape[0]
        given = inputs.sigma(sigma, queries, count, self.samples.device)
        per_sample = given.shape[1] != 1
        if self._shards.group is not None:  # A shard of one cannot tell from its own [1, 1].
            per_sample = bool(self._shards.concatenated(given.new_full((count,), per_sample)).any())
        return (given.new_ones(1, 1), given[0]) if per_sample else (given.T, None)

    def _sigmas(self, sigmas: Sequence[float] | Array) -> tuple[Tensor, None]:
        given = inputs.bandwidths(sigmas, self.samples.device, "sigmas")
        if given.ndim != 1 or given.shape[0] == 0:
            raise ValueError(f"sigmas must be a non-empty 1-D sequence, not of shape {list(given.shape)}")
        return given[:, None], None

    def _log_weights(self, log_weights: Array | None) -> tuple[Tensor | None, Tensor | None]:
        """Ours and all ranks', shifted so that the largest is zero."""
        if log_weights is None:
            return None, None
        count = self.samples.shape[0]
        ours = inputs.log_weights(log_weights, [(count,), (1, count)], self.samples.device).flatten()
        everyone = self._shards.concatenated(ours)
        largest = everyone.detach().max()
        checks.require(largest > -torch.inf, "log_weights gives every sample zero weight")
        return ours - largest, everyone - largest

    def _sum(
        self,
        x: Tensor,
        sigma: tuple[Tensor, Tensor | None],
        tol: float | None,
        c: Tensor | None,
        skip: Tensor | None = None,
        with_pull: bool = False,
    ) -> Partial:
        """Of weight * exp(-d2 / (2 sigma^2)), over all ranks. Only a sample's own sigma^-D is included."""
        (of_queries, of_samples), y = sigma, self._sample_rows()
        a, b, offset = 0.5 / self._shards.replicated(of_queries).square(), None, None
        if of_samples is not None:
            c = -y.shape[1] * of_samples.log() + (0 if c is None else c)
            narrowest = torch.cat([of_samples.detach(), a.new_full((1,), 1e100)]).min()
            a, b = a / narrowest.square(), (narrowest / of_samples).square()
        if c is not None:
            offset = torch.cat([c.detach(), a.new_full((1,), -1e300)]).max()  # Finite, even for an empty shard.
            b, c = torch.ones_like(c) if b is None else b, c - offset
        terms = Terms(a.expand(-1, x.shape[0]), b, c, skip)
        tol = inputs.tolerance(tol, x, y)
        rows = self._shards.replicated(self._rows(x))
        part = autograd.parzen_sum(rows, y, terms, tol, with_pull, choice.forced, self._number())
        return self._shards.merged(part if offset is None else Partial(part.peak + offset, part.total, part.pull))

    def _number(self) -> int:
        return self._preparation.number if self._preparation is not None else 0

    def _log_density(
        self, x: Tensor, sigma: tuple[Tensor, Tensor | None], tol: float | None, log_weights: Array | None
    ) -> Tensor:
        ours, everyone = self._log_weights(log_weights)
        weight = sigma[0].new_full((), self._shards.total) if everyone is None else ordered_sum(everyone.exp(), 0)
        return self._sum(x, sigma, tol, ours).log() - weight.log() - self._log_volume(sigma[0])

    def _log_volume(self, sigma: Tensor) -> Tensor:
        return math.prod(self.samples.shape[1:]) * (sigma.log() + HALF_LOG_TWO_PI)

    def _nearest(self, x: Tensor, k: int, skip: Tensor | None) -> tuple[Tensor, Tensor]:
        found = autograd.nearest(self._rows(x), self._sample_rows(), k, skip, choice.forced, self._number())
        distance, index = self._shards.closest(found)
        return distance, index

    def _turns(self) -> Iterable[tuple[slice, Tensor, Tensor]]:
        """Each rank's samples as queries: their place among all, their rows, and their indices among ours."""
        if self._shards.total < 2:
            raise ValueError("leaving one out needs at least two samples")
        start = 0
        for rank, count in enumerate(self._shards.counts):
            skip = torch.arange(count, device=self.samples.device) + (start - self._shards.start)
            if count:
                yield slice(start, start + count), self._shards.of_rank(self.samples, rank), skip
            start += count

    def _left_out(self, sigma: tuple[Tensor, Tensor | None], tol: float | None, log_weights: Array | None) -> Tensor:
        ours, everyone = self._log_weights(log_weights)
        of_queries = sigma[0].expand(-1, self._shards.total)
        sums = [
            self._sum(rows, (of_queries[:, at], sigma[1]), tol, ours, skip).log() for at, rows, skip in self._turns()
        ]
        others = math.log(self._shards.total - 1) if everyone is None else _log_weight_of_others(everyone)
        return torch.cat(sums, 1) - others - self._log_volume(sigma[0])


def _log_weight_of_others(log_weights: Tensor) -> Tensor:
    """[N], given a largest of zero. Only for that one can subtracting from the total cancel, so it is summed apart."""
    largest = torch.arange(len(log_weights), device=log_weights.device) == log_weights.argmax()
    rest = log_weights.masked_fill(largest, -torch.inf)
    second = rest.detach().max()
    checks.require(second > -torch.inf, "leaving one out needs log_weights with two samples of nonzero weight")
    without_largest = second + ordered_sum((rest - second).exp(), 0).log()
    return torch.where(largest, without_largest, (ordered_sum(log_weights.exp(), 0) - rest.exp()).log())


@dispatch.profiled
def parzen_log_prob(
    x: Array, samples: Samples, sigma: Sigma, *, tol: float | None = None, log_weights: Array | None = None
) -> Tensor:
    """[M]: `logsumexp(-cdist(x, samples)**2 / (2 sigma**2), 1) - log(N) - D log(sigma sqrt(2 pi))`. See `Parzen`."""
    return Parzen(samples, prepare=False).log_prob(x, sigma, tol=tol, log_weights=log_weights)


@dispatch.profiled
def parzen_sweep(
    x: Array,
    samples: Samples,
    sigmas: Sequence[float] | Array,
    *,
    tol: float | None = None,
    log_weights: Array | None = None,
) -> Tensor:
    """[S, M]: `parzen_log_prob` at each of S scalar bandwidths, in one pass."""
    return Parzen(samples, prepare=False).sweep(x, sigmas, tol=tol, log_weights=log_weights)


@dispatch.profiled
def parzen_mean(
    x: Array, samples: Samples, sigma: Sigma, *, tol: float | None = None, log_weights: Array | None = None
) -> Tensor:
    """Shaped as x: `softmax(-cdist(x, samples)**2 / (2 sigma**2), 1) @ samples`."""
    return Parzen(samples, prepare=False).mean(x, sigma, tol=tol, log_weights=log_weights)


@dispatch.profiled
def nearest(x: Array, samples: Samples, k: int = 1) -> tuple[Tensor, Tensor]:
    """Exact float64 squared distances and indices, both [M, k], nearest first. Ties go to the lower index."""
    return Parzen(samples, prepare=False).nearest(x, k)
