"""The second pass: once each query's peak is known, the posterior mean and all gradients are weighted sums over
the pairs that matter. The pairs come a chunk at a time, so M x N is never stored."""

import functools
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from lapgan_fast import _core
from lapgan_fast.parzen import soundness, tuning
from lapgan_fast.parzen.engine import Call, Chunk, Sums
from lapgan_fast.parzen.jobs import Job, slices
from lapgan_fast.parzen.terms import Pairs
from lapgan_fast.sums import ordered_sum, reduce_runs, runs

Value = TypeVar("Value")

_GATHERED_VALUES = 2**20  # Differences of listed pairs that are held at once.


class Inputs(NamedTuple, Generic[Value]):
    """Something for each differentiable input of the sum."""

    x: Value
    y: Value
    query_precision: Value
    sample_precision: Value
    log_weight: Value


class Listed:
    """Refined pairs. Values of pairs are [..., P]."""

    def __init__(self, call: Call, job: Job, pairs: Pairs) -> None:
        self._backend, self._job = call.samples.backend, job
        self.i, self.j, self.distance = pairs
        self.queries, self._query_starts = runs(self.i)
        sorted_j, self._by_sample = self.j.sort(stable=True)
        self.samples, self._sample_starts = runs(sorted_j)

    def query_sums(self, values: Tensor) -> Tensor:
        return reduce_runs(values, self._query_starts)

    def sample_sums(self, values: Tensor) -> Tensor:
        return reduce_runs(values[self._by_sample], self._sample_starts)

    def toward_samples(self, weight: Tensor) -> Tensor:
        """For each query, the sum of weight * (y - x)."""
        x, y = self._job.x, self._job.y
        return self._backend.weighted_displacement(x, y, self.queries, self._query_starts, self.j, weight)

    def toward_queries(self, weight: Tensor) -> Tensor:
        """For each sample, the sum of weight * (x - y)."""
        return self._from_samples(self._job.y, self._job.x, weight)

    def mixed_vectors(self, weight: Tensor, vectors: Tensor) -> Tensor:
        """For each sample, the sum of weight * vectors[i], given a vector [M, D] for each query."""
        return self._from_samples(torch.zeros_like(vectors[0]).expand_as(self._job.y), vectors, weight)

    def _from_samples(self, origins: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
        i, weight = self.i[self._by_sample], weight[self._by_sample]
        return self._backend.weighted_displacement(origins, targets, self.samples, self._sample_starts, i, weight)

    def along(self, vectors: Tensor) -> Tensor:
        """For each pair, vectors[i] . (y - x)."""
        x, y = self._job.x, self._job.y
        pieces = [(self.i[part], self.j[part]) for part in slices(len(self.i), _GATHERED_VALUES // x.shape[1])]
        return torch.cat([ordered_sum(vectors[i] * (y[j].double() - x[i]), 1) for i, j in pieces])


class Tiled:
    """A trusted tile, with the methods of Listed. Values of pairs are [..., N, M]."""

    queries = samples = slice(None)

    def __init__(self, call: Call, job: Job, tile: Tensor) -> None:
        self._backend, self._job, self.distance = call.samples.backend, job, tile.double()
        self.i = torch.arange(len(job.x), device=tile.device)[None]
        self.j = torch.arange(len(job.y), device=tile.device)[:, None]
        # Where a product was trusted, the centred values are small. Direct tiles make no such promise.
        assert call.choice.statistics is not None
        self._centre = call.choice.statistics.centre.double() if job.centre is None else job.centre

    @functools.cached_property
    def _x(self) -> Tensor:
        return self._job.x - self._centre

    @functools.cached_property
    def _y(self) -> Tensor:
        return self._job.y.to(self._centre.dtype) - self._centre

    def query_sums(self, values: Tensor) -> Tensor:
        return ordered_sum(values, -2)

    def sample_sums(self, values: Tensor) -> Tensor:
        return ordered_sum(values, 1)

    def toward_samples(self, weight: Tensor) -> Tensor:
        totals = self.query_sums(weight)[:, None].to(self._centre.dtype)
        return self.mixed_vectors(weight.T, self._y) - totals * self._x

    def toward_queries(self, weight: Tensor) -> Tensor:
        totals = self.sample_sums(weight)[:, None].to(self._centre.dtype)
        return self.mixed_vectors(weight, self._x) - totals * self._y

    def mixed_vectors(self, weight: Tensor, vectors: Tensor) -> Tensor:
        return self._backend.mix(weight.to(self._centre.dtype), vectors.to(self._centre.dtype))

    def along(self, vectors: Tensor) -> Tensor:
        along_y = self._backend.product(self._y, None, vectors.to(self._centre.dtype)).dots
        return along_y - ordered_sum(vectors * self._x, 1)


class Group(NamedTuple):
    """Pairs that matter, all from one chunk."""

    chunk: Chunk
    pairs: Listed | Tiled
    shares: Tensor  # [S, ...]: exp(term - peak)


def _found_again(call: Call, floor: Tensor) -> Iterator[tuple[Chunk, Pairs | Tensor]]:
    backend = call.samples.backend
    shape = backend.pair_job_shape(call.plan.method, len(call.x), call.samples.dimensions, len(floor))
    for chunk in call.chunks(floor, shape):
        yield from ((chunk, found) for found in backend.pairs(chunk.job))


def _kept(call: Call, floor: Tensor, pairs: Pairs) -> Iterator[tuple[Chunk, Pairs | Tensor]]:
    """The pairs that the first pass kept, in chunks whose sizes do not depend on the threads."""
    step = max(1, tuning.KEPT_CHUNK_VALUES // call.samples.dimensions)
    row_slices, column_slices = slices(len(call.x), step), slices(call.samples.count, step)
    chunk_of_pair = pairs.j // step * len(row_slices) + pairs.i // step
    # Each query's samples already rise, so a stable sort leaves every chunk in the order of queries and then samples.
    order = (chunk_of_pair * step + pairs.i % step).argsort(stable=True)
    numbers, starts = runs(chunk_of_pair[order])
    for number, members in zip(numbers.tolist(), order.split(starts.diff().tolist())):
        columns, rows = column_slices[number // len(row_slices)], row_slices[number % len(row_slices)]
        chunk = Chunk(rows, columns, call.job(rows, columns, call.samples.rows(columns), floor))
        yield chunk, Pairs(pairs.i[members] - rows.start, pairs.j[members] - columns.start, pairs.distance[members])


def groups(sums: Sums) -> Iterator[Group]:
    call = sums.call
    # An infinite floor keeps a row that is not finite, or has no terms, out of every pair's reach.
    floor = sums.peak.nan_to_num(nan=torch.inf, neginf=torch.inf, posinf=torch.inf)
    for chunk, found in _found_again(call, floor) if sums.pairs is None else _kept(call, floor, sums.pairs):
        job = chunk.job
        pairs = Tiled(call, job, found) if isinstance(found, Tensor) else Listed(call, job, found)
        below_peak = job.terms.of_pairs(pairs.i, pairs.j, pairs.distance).sub_(job.floor[:, pairs.i])
        matters = below_peak >= max(-job.plan.window, soundness.LEAST_EXPONENT)
        if matters.any():
            pairs.distance = pairs.distance.nan_to_num(posinf=0)
            yield Group(chunk, pairs, below_peak.clamp_(min=soundness.LEAST_EXPONENT).exp_().mul_(matters))


def _zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    zeros = like.new_empty(like.shape, dtype=dtype)
    if zeros.is_cpu:
        _core.prefer_huge_pages(zeros.data_ptr(), zeros.nbytes)
    return zeros.zero_()


def posterior(sums: Sums) -> tuple[Tensor, Tensor]:
    """The total [1, M] and the displacement [M, D] of a Partial, from the very same shares."""
    total, displacement = torch.zeros_like(sums.peak), _zeros(sums.call.x, torch.float64)
    for chunk, pairs, shares in groups(sums):
        total[:, chunk.rows][:, pairs.queries] += pairs.query_sums(shares)
        displacement[chunk.rows][pairs.queries] += pairs.toward_samples(shares[0])
    if (nonfinite_rows := sums.call.nonfinite_rows) is not None:
        total[:, nonfinite_rows], displacement[nonfinite_rows] = 1, torch.nan
    return total, displacement


def gradients(
    sums: Sums, grad_total: Tensor, grad_displacement: Tensor | None, needed: Inputs[bool]
) -> Inputs[Tensor | None]:
    """The gradients of the inputs that need one."""
    call, terms, nonfinite_rows = sums.call, sums.call.terms, sums.call.nonfinite_rows
    inputs = Inputs(call.x, call.samples.values, terms.query_precision, terms.sample_precision, terms.log_weight)
    grads: Inputs[Tensor | None] = Inputs._make(
        _zeros(values, torch.promote_types(values.dtype, torch.float32)) if need and values is not None else None
        for values, need in zip(inputs, needed)
    )
    if nonfinite_rows is not None:
        grad_total = grad_total.masked_fill(nonfinite_rows, 0)
        if grad_displacement is not None:
            grad_displacement = grad_displacement.masked_fill(nonfinite_rows[:, None], 0)
    for group in groups(sums):
        rows = group.chunk.rows
        vectors = None if grad_displacement is None else grad_displacement[rows].contiguous()
        _add_gradients(grads, group, grad_total[:, rows], vectors)
    if grads.x is not None and nonfinite_rows is not None:
        grads.x[nonfinite_rows] = torch.nan
    return Inputs._make(
        grad if grad is None or like is None else grad.to(like.dtype) for grad, like in zip(grads, inputs)
    )


def _add_gradients(grads: Inputs[Tensor | None], group: Group, grad_total: Tensor, vectors: Tensor | None) -> None:
    """`grad_total` and `vectors`, the gradient of the displacement, are those of the group's own queries."""
    (rows, columns, job), pairs, shares = group
    grad_shares = grad_total[:, pairs.i] if vectors is None else grad_total[:, pairs.i] + pairs.along(vectors)
    grad_terms = shares * grad_shares
    sample_precision = 1 if job.terms.sample_precision is None else job.terms.sample_precision[pairs.j]
    slope = (grad_terms * job.terms.query_precision[:, pairs.i]).sum(0)  # Minus the gradient of the scaled distance.
    attraction = slope * (2 * sample_precision)

    if grads.x is not None:
        grads.x[rows][pairs.queries] += pairs.toward_samples(attraction)
        if vectors is not None:
            grads.x[rows][pairs.queries] -= pairs.query_sums(shares[0])[:, None] * vectors[pairs.queries]
    if grads.y is not None:
        grad_y = pairs.toward_queries(attraction)
        if vectors is not None:
            grad_y += pairs.mixed_vectors(shares[0], vectors)
        # The samples, and so their gradient, may lie on another device than the queries.
        samples = pairs.samples.to(grads.y.device) if isinstance(pairs.samples, Tensor) else pairs.samples
        grads.y[columns][samples] += grad_y.to(grads.y.device)
    if grads.query_precision is not None:
        scaled_distance = pairs.distance * sample_precision
        grads.query_precision[:, rows][:, pairs.queries] -= pairs.query_sums(grad_terms * scaled_distance)
    if grads.sample_precision is not None:
        grads.sample_precision[columns][pairs.samples] -= pairs.sample_sums(slope * pairs.distance)
    if grads.log_weight is not None:
        grads.log_weight[columns][pairs.samples] += pairs.sample_sums(grad_terms.sum(0))


def listed_pairs(sums: Sums) -> Iterator[tuple[Tensor, Tensor]]:
    """The indices of all pairs that matter, in pieces whose differences fit in a few megabytes."""
    for chunk, pairs, shares in groups(sums):
        matters = shares.any(0)
        i, j = pairs.i.expand_as(matters)[matters], pairs.j.expand_as(matters)[matters]
        for part in slices(len(i), _GATHERED_VALUES // sums.call.samples.dimensions):
            yield chunk.rows.start + i[part], chunk.columns.start + j[part]
