"""The `Parzen` class. Queries are [M, ...] and samples [N, ...]; log-densities are float64 nats."""

import math
import numbers
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import checks, dispatch
from lapgan_fast.backends import choice
from lapgan_fast.parzen import autograd, inputs, storage, tuning
from lapgan_fast.parzen.backend import backend_for
from lapgan_fast.parzen.inputs import ArrayLike, Sigma
from lapgan_fast.parzen.jobs import slices
from lapgan_fast.parzen.preparation import Preparation
from lapgan_fast.parzen.samples import SampleSet, spaced_indices
from lapgan_fast.parzen.selection import best_sigma
from lapgan_fast.parzen.shards import Shards
from lapgan_fast.parzen.terms import Neighbours, Partial, Terms
from lapgan_fast.sums import ordered_sum

Samples = ArrayLike | Iterable[ArrayLike]
Device = torch.device | str | None

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2
# Finite stand-ins for the least sigma and the greatest log-weight of a shard that is empty.
_HUGE_SIGMA, _LEAST_LOG_WEIGHT = 1e100, -1e300


class _Bandwidths(NamedTuple):
    """A pair's sigma is the product of the two."""

    of_queries: Tensor  # [S or 1, M or 1]
    of_samples: Tensor | None = None  # [N]


class _Turn(NamedTuple):
    """Some of the samples as queries."""

    place: slice  # among those of all ranks
    x: Tensor
    left_out: Tensor  # their indices among our own


class Parzen:
    """A mixture of isotropic Gaussians around samples, prepared once for many calls.

    `samples` is an array, a memory map, a DataFrame, nested lists, or an iterable of chunks. An array of floats or
    uint8 is not copied, and each call answers for its values at that time, which costs one read of it. With `copy`,
    or from chunks, the samples are our own and need no such check. Given a GPU as `device`, samples on the CPU stay
    there, and each call streams them to it. With a process `group`, `samples` is this rank's shard, every rank makes
    the same calls, and per-sample arguments cover the shard alone.

    `sigma` is a scalar, [M, 1, ...] (per query) or [1, N] (per sample). `log_weights` is [N] and need not be
    normalised. A log-density is within `tol + 1e-6 * d2 / (2 sigma^2)` of the truth, for the d2 of its largest term;
    `tol` defaults to 1e-4. For float64 inputs both constants are 1e-12.
    """

    @dispatch.profiled
    def __init__(
        self, samples: Samples, *, group: Any = None, prepare: bool = True, copy: bool = False, device: Device = None
    ) -> None:
        self._columns = inputs.Columns()
        borrowed, samples = inputs.is_one_array(samples), self._columns.noted(samples)
        self.samples = inputs.copied(samples) if copy and borrowed else inputs.concatenated(samples)  # type: ignore[arg-type]
        self.device = self.samples.device if device is None else _indexed(device)
        if self.samples.device != self.device and not self.samples.is_cpu:
            self.samples = self.samples.to(self.device)
        self._shards = Shards(self.samples.shape[0], self.device, group)
        if self._shards.total == 0:
            raise ValueError("samples is empty")
        # Distances ignore the order of a row's values, so rows follow the samples' memory and need no copy. Ranks
        # exchange rows, and keep to the one order that they are sure to share.
        self._axes = list(range(self.samples.ndim))
        if group is None and not is_compiling():
            self._axes[1:] = sorted(self._axes[1:], key=self.samples.stride, reverse=True)
        self._preparation = Preparation(copy or not borrowed) if prepare and not is_compiling() else None
        if self._preparation is not None and not dispatch.transforming():
            sample_set = self._sample_set()
            if self._preparation.of(sample_set) is None:  # Making codes would have checked the samples.
                sample_set.require_finite()

    @dispatch.profiled
    def log_prob(
        self, x: ArrayLike, sigma: Sigma, *, tol: float | None = None, log_weights: ArrayLike | None = None
    ) -> Tensor:
        """[M]"""
        x = self._queries(x)
        if inputs.is_valid_number(sigma) and log_weights is None and self._shards.group is None:
            return self._plain_log_density(x, float(sigma), tol)  # type: ignore[arg-type]
        return self._log_density(x, self._sigma(sigma, x.shape[0]), tol, log_weights)[0]

    @dispatch.profiled
    def sweep(
        self, x: ArrayLike, sigmas: ArrayLike, *, tol: float | None = None, log_weights: ArrayLike | None = None
    ) -> Tensor:
        """[S, M]: the log-density at each of S scalar bandwidths, in one pass."""
        return self._log_density(self._queries(x), self._sigmas(sigmas), tol, log_weights)

    @dispatch.profiled
    def mean(
        self, x: ArrayLike, sigma: Sigma, *, tol: float | None = None, log_weights: ArrayLike | None = None
    ) -> Tensor:
        """The mean of the samples under each query's posterior, shaped and typed as x (float32 for uint8)."""
        x = self._queries(x)
        ours, _ = self._log_weights(log_weights)
        _, total, displacement = self._sum(x, self._sigma(sigma, x.shape[0]), tol, ours, with_displacement=True)
        assert displacement is not None
        mean = torch.addcdiv(self._rows(x), displacement, total[0, :, None])
        mean = mean.view([x.shape[axis] for axis in self._axes]).movedim(list(range(x.ndim)), self._axes)
        return mean.to(x.dtype if x.is_floating_point() else torch.float32)

    @dispatch.profiled
    def nearest(self, x: ArrayLike, k: int = 1) -> tuple[Tensor, Tensor]:
        """Float64 squared distances and indices, both [M, k], nearest first, ties to the lower index. No gradient."""
        if not isinstance(k, int) and hasattr(k, "__index__"):
            k = k.__index__()
        if not isinstance(k, int) or not 1 <= k <= self._shards.total:
            raise ValueError(f"k must be an integer between 1 and the {self._shards.total} samples, not {k}")
        distance, index = self._nearest(self._queries(x), k, None)
        return distance, index

    @dispatch.profiled
    def leave_one_out(self, sigma: Sigma, *, tol: float | None = None, log_weights: ArrayLike | None = None) -> Tensor:
        """[N]: the log-density of each sample under all the others. Duplicates count as others."""
        return self._left_out(self._sigma(sigma, self._shards.total), tol, log_weights)[0]

    @dispatch.profiled
    @torch.no_grad()
    def select_sigma(
        self, x: ArrayLike | None = None, *, tol: float | None = None, log_weights: ArrayLike | None = None
    ) -> float:
        """The bandwidth that maximises the mean log-density of validation rows x, or else of `leave_one_out`."""
        queries = None if x is None else self._queries(x)

        def score(sigmas: Tensor) -> Tensor:
            if queries is None:
                return self._left_out(self._sigmas(sigmas), tol, log_weights).mean(1)
            return self._log_density(queries, self._sigmas(sigmas), tol, log_weights).mean(1)

        # A few queries give a good enough start, unless all of those have a twin among the samples.
        nearest = self._nearest_distances(queries, tuning.STARTING_QUERIES)
        if not nearest.any():
            nearest = self._nearest_distances(queries, self._shards.total if queries is None else len(queries))
        return best_sigma(score, nearest, self.samples.shape[1:].numel())

    @dispatch.profiled
    def sample(self, n: int, sigma: Sigma, seed: int | None = None, *, log_weights: ArrayLike | None = None) -> Tensor:
        """[n, ...]: draws from the mixture, typed as the samples (float32 for uint8, still on the scale of 0 to 255).

        `sigma` is a scalar, [n, 1, ...] (per draw) or [1, N] (per sample). With no seed, torch's own generator is used.
        """
        if not isinstance(n, numbers.Integral) or n < 0:
            raise ValueError(f"n must be an integer that is not negative, not {n}")
        bandwidths, (_, log_weights_of_all) = self._sigma(sigma, n), self._log_weights(log_weights)
        if seed is None:  # All ranks must draw alike.
            seed = int(self._shards.of_rank(torch.randint(2**62, (1,), device="cpu").to(self.device), rank=0, count=1))
        generator = torch.Generator().manual_seed(seed)
        chosen = _drawn_indices(n, self._shards.total, log_weights_of_all, generator).to(self.device)
        scale = bandwidths.of_queries[0]
        if bandwidths.of_samples is not None:
            scale = self._shards.concatenated(bandwidths.of_samples)[chosen]
        centres = self._rows_at(chosen)
        compute_dtype = torch.promote_types(centres.dtype, torch.float32)
        noise = torch.randn(centres.shape, generator=generator, dtype=compute_dtype, device="cpu").to(self.device)
        draws = centres + scale.to(compute_dtype).view(-1, *[1] * (centres.ndim - 1)) * noise
        return draws.to(centres.dtype) if centres.is_floating_point() else draws

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the samples, and what is prepared of them, to one file. A rank writes its own shard."""
        prepared = (self._preparation or Preparation(owns_samples=False)).of(self._sample_set())
        storage.save(
            Path(path), storage.Stored(self.samples.permute(self._axes), self._axes, self._columns.names, prepared)
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, group: Any = None, device: Device = None) -> "Parzen":
        """From a file of `save`. The samples are mapped into memory, not read into it, and no code is run."""
        device = _indexed(device or "cpu")
        stored = storage.load(Path(path), device, backend_for(choice.forced, device))
        samples = stored.samples.movedim(list(range(len(stored.axes))), stored.axes)
        parzen = cls(samples, group=group, prepare=False, device=device)
        parzen._columns, parzen._preparation = inputs.Columns(stored.columns), Preparation(owns_samples=True)
        # Codes follow the order of a row's values, which ranks may have changed.
        if stored.prepared is not None and parzen._axes == stored.axes:
            parzen._preparation.keep(parzen._sample_set(), stored.prepared)
        return parzen

    def _rows(self, values: Tensor) -> Tensor:
        return values if values.ndim == 2 else inputs.rows(values.permute(self._axes))

    def _sample_set(self) -> SampleSet:
        return SampleSet(self._rows(self.samples), self.device, choice.forced)

    def _rows_at(self, indices: Tensor) -> Tensor:
        """The samples at these positions among those of all ranks, on our device."""
        if self._shards.group is None:
            return self.samples[indices.to(self.samples.device)].to(self.device)
        result = self.samples.new_empty(len(indices), *self.samples.shape[1:], device=self.device)
        start = 0
        for rank, count in enumerate(self._shards.counts):
            theirs = (start <= indices) & (indices < start + count)
            own = indices[theirs] - start if rank == self._shards.rank else indices[:0]
            rows = self.samples[own.to(self.samples.device)].to(self.device)
            result[theirs] = self._shards.of_rank(rows, rank, int(theirs.sum()))
            start += count
        return result

    def _queries(self, given: ArrayLike) -> Tensor:
        self._columns.check(given, "x")
        x = inputs.tensor(given, "x")
        if self.device != self.samples.device:
            x = x.to(self.device)
        inputs.check_match(x, self.samples, self.samples.shape[1:], self.device)
        return x

    def _sigma(self, sigma: Sigma, queries: int) -> _Bandwidths:
        count = self.samples.shape[0]
        given = inputs.sigma(sigma, queries, count, self.device)
        per_sample = given.shape[1] != 1
        if self._shards.group is not None:  # A shard of one cannot tell from its own [1, 1].
            per_sample = bool(self._shards.concatenated(given.new_full((count,), per_sample)).any())
        return _Bandwidths(given.new_ones(1, 1), given[0]) if per_sample else _Bandwidths(given.T)

    def _sigmas(self, sigmas: ArrayLike) -> _Bandwidths:
        given = inputs.bandwidths(sigmas, self.device, "sigmas")
        if given.ndim != 1 or given.shape[0] == 0:
            raise ValueError(f"sigmas must be a non-empty 1-D sequence, not of shape {list(given.shape)}")
        return _Bandwidths(given[:, None])

    def _log_weights(self, log_weights: ArrayLike | None) -> tuple[Tensor | None, Tensor | None]:
        """Ours and all ranks', shifted so that the largest is zero."""
        if log_weights is None:
            return None, None
        count = self.samples.shape[0]
        ours = inputs.log_weights(log_weights, [(count,), (1, count)], self.device).flatten()
        everyone = self._shards.concatenated(ours)
        largest = everyone.detach().max()
        checks.require(largest > -torch.inf, "log_weights gives every sample zero weight")
        return ours - largest, everyone - largest

    def _sum(
        self,
        x: Tensor,
        sigma: _Bandwidths,
        tol: float | None,
        log_weight: Tensor | None,
        left_out: Tensor | None = None,
        with_displacement: bool = False,
    ) -> Partial:
        """Of weight * exp(-d2 / (2 sigma^2)), over all ranks. Only a sample's own sigma^-D is included."""
        query_precision = 0.5 / self._shards.replicated(sigma.of_queries).square()
        sample_precision = offset = None
        if sigma.of_samples is not None:
            log_weight = -math.prod(self.samples.shape[1:]) * sigma.of_samples.log() + (
                0 if log_weight is None else log_weight
            )
            narrowest = torch.cat([sigma.of_samples.detach(), query_precision.new_full((1,), _HUGE_SIGMA)]).min()
            query_precision = query_precision / narrowest.square()
            sample_precision = (narrowest / sigma.of_samples).square()
        if log_weight is not None:
            offset = torch.cat([log_weight.detach(), log_weight.new_full((1,), _LEAST_LOG_WEIGHT)]).max()
            log_weight = log_weight - offset
            sample_precision = torch.ones_like(log_weight) if sample_precision is None else sample_precision
        terms = Terms(query_precision.expand(-1, x.shape[0]), sample_precision, log_weight, left_out)
        part = self._own_sum(x, terms, tol, with_displacement)
        return self._shards.merged(part if offset is None else part._replace(peak=part.peak + offset))

    def _own_sum(self, x: Tensor, terms: Terms, tol: float | None, with_displacement: bool = False) -> Partial:
        rows, y = self._shards.replicated(self._rows(x)), self._rows(self.samples)
        tol = inputs.tolerance(tol, x, y)
        return autograd.parzen_sum(rows, y, terms, tol, with_displacement, choice.forced, self._preparation_number())

    def _plain_log_density(self, x: Tensor, sigma: float, tol: float | None) -> Tensor:
        """[M], as `_log_density` gives it. With one known sigma and no weights, the host works out the constants."""
        precision = torch.full((1, x.shape[0]), 0.5 / sigma**2, dtype=torch.float64, device=self.device)
        log_volume = math.prod(self.samples.shape[1:]) * (math.log(sigma) + HALF_LOG_TWO_PI)
        return self._own_sum(x, Terms(precision), tol).log()[0] - (math.log(self._shards.total) + log_volume)

    def _preparation_number(self) -> int:
        return self._preparation.number if self._preparation is not None else 0

    def _log_density(self, x: Tensor, sigma: _Bandwidths, tol: float | None, log_weights: ArrayLike | None) -> Tensor:
        ours, everyone = self._log_weights(log_weights)
        weight = (
            sigma.of_queries.new_full((), self._shards.total) if everyone is None else ordered_sum(everyone.exp(), 0)
        )
        return self._sum(x, sigma, tol, ours).log() - weight.log() - self._log_volume(sigma.of_queries)

    def _log_volume(self, sigma: Tensor) -> Tensor:
        return math.prod(self.samples.shape[1:]) * (sigma.log() + HALF_LOG_TWO_PI)

    def _nearest(self, x: Tensor, k: int, left_out: Tensor | None) -> Neighbours:
        y = self._rows(self.samples)
        found = autograd.nearest(self._rows(x), y, k, left_out, choice.forced, self._preparation_number())
        return self._shards.closest(found)

    def _nearest_distances(self, x: Tensor | None, count: int) -> Tensor:
        """Squared, for at most `count` rows from all over x, or else of the samples to the others."""
        if x is not None:
            return self._nearest(x[spaced_indices(len(x), count, x.device)] if len(x) else x, 1, None).distance[:, 0]
        self._require_two_samples()
        chosen = spaced_indices(self._shards.total, count, self.device)
        pieces = chosen.split(self._most_queries())
        return torch.cat(
            [self._nearest(self._rows_at(piece), 1, piece - self._shards.start).distance[:, 0] for piece in pieces]
        )

    def _require_two_samples(self) -> None:
        if self._shards.total < 2:
            raise ValueError("leaving one out needs at least two samples")

    def _most_queries(self) -> int:
        """How many of the samples may be queries at once. Those that are streamed may not all fit on the device."""
        if self.device == self.samples.device:
            return self._shards.total
        return max(1, tuning.MOST_COPIED_VALUES // self.samples.shape[1:].numel())

    def _turns(self) -> Iterator[_Turn]:
        self._require_two_samples()
        start = 0
        for rank, count in enumerate(self._shards.counts):
            for part in slices(count, self._most_queries()):
                place = slice(start + part.start, start + part.stop)
                x = self._shards.of_rank(self.samples[part].to(self.device), rank, part.stop - part.start)
                yield _Turn(place, x, torch.arange(place.start, place.stop, device=self.device) - self._shards.start)
            start += count

    def _left_out(self, sigma: _Bandwidths, tol: float | None, log_weights: ArrayLike | None) -> Tensor:
        ours, everyone = self._log_weights(log_weights)
        of_queries = sigma.of_queries.expand(-1, self._shards.total)
        sums = [
            self._sum(x, _Bandwidths(of_queries[:, place], sigma.of_samples), tol, ours, left_out).log()
            for place, x, left_out in self._turns()
        ]
        others = math.log(self._shards.total - 1) if everyone is None else _log_weight_of_others(everyone)
        return torch.cat(sums, 1) - others - self._log_volume(sigma.of_queries)


def _indexed(device: torch.device | str) -> torch.device:
    """As a tensor on it would name it: "cuda" becomes the current GPU."""
    return torch.empty(0, device=device).device


def _drawn_indices(n: int, total: int, log_weights: Tensor | None, generator: torch.Generator) -> Tensor:
    if log_weights is None:
        return torch.randint(total, (n,), generator=generator, device="cpu")
    # torch.multinomial takes at most 2^24 weights.
    cumulative = log_weights.detach().cpu().exp().cumsum(0)
    uniform = torch.rand(n, generator=generator, dtype=torch.float64, device="cpu")
    return torch.searchsorted(cumulative / cumulative[-1], uniform, right=True)


def _log_weight_of_others(log_weights: Tensor) -> Tensor:
    """[N], given a largest of zero. Only for that one can subtracting from the total cancel, so it is summed apart."""
    largest = torch.arange(len(log_weights), device=log_weights.device) == log_weights.argmax()
    rest = log_weights.masked_fill(largest, -torch.inf)
    second = rest.detach().max()
    checks.require(second > -torch.inf, "leaving one out needs log_weights with two samples of nonzero weight")
    without_largest = second + ordered_sum((rest - second).exp(), 0).log()
    return torch.where(largest, without_largest, (ordered_sum(log_weights.exp(), 0) - rest.exp()).log())
