"""The second pass, which gives the posterior mean and all first derivatives.

Once each query's peak is known, those are weighted sums over the pairs that matter. The pairs come a chunk at a time,
so the M x N matrix is never stored. They come either as a list or as a tile, and `Listed` and `Tiled` give the two
forms the same methods.
"""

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

_GATHERED_VALUES = 2**20  # The differences y - x of listed pairs are held this many values at a time.


class Inputs(NamedTuple, Generic[Value]):
    """Something for each differentiable input of the sum."""

    x: Value
    y: Value
    query_precision: Value
    sample_precision: Value
    log_weight: Value


class Listed:
    """P refined pairs of one job. A tensor with a value for each pair is [..., P].

    `queries` and `samples` index the job's rows that have any pair. Results have an entry for each of those.
    """

    def __init__(self, call: Call, job: Job, pairs: Pairs) -> None:
        self._backend = call.samples.backend
        self._job = job
        self.i, self.j, self.distance = pairs
        self.queries, self._query_starts = runs(self.i)
        sorted_j, self._by_sample = self.j.sort(stable=True)
        self.samples, self._sample_starts = runs(sorted_j)

    def query_sums(self, values: Tensor) -> Tensor:
        """For each query, add up its pairs' values."""
        return reduce_runs(values, self._query_starts)

    def sample_sums(self, values: Tensor) -> Tensor:
        """For each sample, add up its pairs' values [P]."""
        return reduce_runs(values[self._by_sample], self._sample_starts)

    def toward_samples(self, weight: Tensor) -> Tensor:
        """For each query, return the sum of weight * (y - x)."""
        x, y = self._job.x, self._job.y
        return self._backend.weighted_displacement(x, y, self.queries, self._query_starts, self.j, weight)

    def toward_queries(self, weight: Tensor) -> Tensor:
        """For each sample, return the sum of weight * (x - y)."""
        return self._from_samples(self._job.y, self._job.x, weight)

    def mixed_vectors(self, weight: Tensor, vectors: Tensor) -> Tensor:
        """For each sample, return the sum of weight * vectors[i], given a vector [M, D] for each query."""
        zero_origins = torch.zeros_like(vectors[0]).expand_as(self._job.y)
        return self._from_samples(zero_origins, vectors, weight)

    def _from_samples(self, origins: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
        """For each sample, return the sum of weight * (targets[i] - origins[j])."""
        i = self.i[self._by_sample]
        weight = weight[self._by_sample]
        return self._backend.weighted_displacement(origins, targets, self.samples, self._sample_starts, i, weight)

    def along(self, vectors: Tensor) -> Tensor:
        """For each pair, return the dot product of vectors[i] and y - x, given a vector [M, D] for each query."""
        x, y = self._job.x, self._job.y
        dots = []
        for part in slices(len(self.i), _GATHERED_VALUES // x.shape[1]):
            i, j = self.i[part], self.j[part]
            dots.append(ordered_sum(vectors[i] * (y[j].double() - x[i]), 1))
        return torch.cat(dots)


class Tiled:
    """A tile of trusted distances, with the methods of `Listed`. A tensor with a value per pair is [..., N, M]."""

    queries = samples = slice(None)

    def __init__(self, call: Call, job: Job, tile: Tensor) -> None:
        self._backend = call.samples.backend
        self._job = job
        self.distance = tile.double()
        self.i = torch.arange(len(job.x), device=tile.device)[None]
        self.j = torch.arange(len(job.y), device=tile.device)[:, None]
        # Sums of y - x are products of centred rows here. Where a product was trusted, those rows are small enough for
        # its type. Direct differences make no such promise, so their rows are centred in float64.
        if job.centre is None:
            statistics = call.choice.statistics or call.samples.measure()
            self._centre = statistics.centre.double()
        else:
            self._centre = job.centre

    @functools.cached_property
    def _centred_x(self) -> Tensor:
        return self._job.x - self._centre

    @functools.cached_property
    def _centred_y(self) -> Tensor:
        return self._job.y.to(self._centre.dtype) - self._centre

    def query_sums(self, values: Tensor) -> Tensor:
        return ordered_sum(values, -2)

    def sample_sums(self, values: Tensor) -> Tensor:
        return ordered_sum(values, 1)

    def toward_samples(self, weight: Tensor) -> Tensor:
        totals = self.query_sums(weight)[:, None].to(self._centre.dtype)
        return self.mixed_vectors(weight.T, self._centred_y) - totals * self._centred_x

    def toward_queries(self, weight: Tensor) -> Tensor:
        totals = self.sample_sums(weight)[:, None].to(self._centre.dtype)
        return self.mixed_vectors(weight, self._centred_x) - totals * self._centred_y

    def mixed_vectors(self, weight: Tensor, vectors: Tensor) -> Tensor:
        return self._backend.mix(weight.to(self._centre.dtype), vectors.to(self._centre.dtype))

    def along(self, vectors: Tensor) -> Tensor:
        along_y = self._backend.product(self._centred_y, None, vectors.to(self._centre.dtype)).dots
        return along_y - ordered_sum(vectors * self._centred_x, 1)


class Group(NamedTuple):
    """Pairs that matter, all from one chunk."""

    chunk: Chunk
    pairs: Listed | Tiled
    shares: Tensor  # [S, ...]: exp(term - peak) for each pair, or zero where it does not matter


def _found_again(call: Call, floor: Tensor) -> Iterator[tuple[Chunk, Pairs | Tensor]]:
    """Yield the pairs that matter by walking over all chunks again."""
    backend = call.samples.backend
    shape = backend.pair_job_shape(call.plan.method, len(call.x), call.samples.dimensions, len(floor))
    for chunk in call.chunks(floor, shape):
        for found in backend.pairs(chunk.job):
            yield chunk, found


def _kept(call: Call, floor: Tensor, pairs: Pairs) -> Iterator[tuple[Chunk, Pairs | Tensor]]:
    """Yield the pairs that the first pass kept, in square chunks whose size does not depend on the threads."""
    side = max(1, tuning.KEPT_CHUNK_VALUES // call.samples.dimensions)
    row_slices = slices(len(call.x), side)
    column_slices = slices(call.samples.count, side)
    chunk_of_pair = (pairs.j // side) * len(row_slices) + pairs.i // side
    # Each query's samples already rise, so a stable sort leaves every chunk in the order of queries and then samples.
    order = (chunk_of_pair * side + pairs.i % side).argsort(stable=True)
    chunk_numbers, starts = runs(chunk_of_pair[order])
    for chunk_number, members in zip(chunk_numbers.tolist(), order.split(starts.diff().tolist())):
        column_number, row_number = divmod(chunk_number, len(row_slices))
        rows, columns = row_slices[row_number], column_slices[column_number]
        job = call.job(rows, columns, call.samples.rows(columns), floor)
        own_pairs = Pairs(pairs.i[members] - rows.start, pairs.j[members] - columns.start, pairs.distance[members])
        yield Chunk(rows, columns, job), own_pairs


def groups(sums: Sums) -> Iterator[Group]:
    """Yield every pair that matters once, with its share of its query's sum."""
    call = sums.call
    # An infinite floor makes no pair matter to a query that is not finite, or that has no terms.
    floor = sums.peak.nan_to_num(nan=torch.inf, neginf=torch.inf, posinf=torch.inf)
    chunks = _found_again(call, floor) if sums.pairs is None else _kept(call, floor, sums.pairs)
    for chunk, found in chunks:
        job = chunk.job
        pairs = Tiled(call, job, found) if isinstance(found, Tensor) else Listed(call, job, found)
        log_shares = job.terms.of_pairs(pairs.i, pairs.j, pairs.distance).sub_(job.floor[:, pairs.i])
        matters = log_shares >= max(-job.plan.window, soundness.LEAST_EXPONENT)
        if matters.any():
            # A tile is infinite where it holds no pair, and infinity times a share of zero would be NaN.
            pairs.distance = pairs.distance.nan_to_num(posinf=0)
            shares = log_shares.clamp_(min=soundness.LEAST_EXPONENT).exp_().mul_(matters)
            yield Group(chunk, pairs, shares)


def _zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    zeros = like.new_empty(like.shape, dtype=dtype)
    if zeros.is_cpu:
        _core.prefer_huge_pages(zeros.data_ptr(), zeros.nbytes)
    return zeros.zero_()


def posterior(sums: Sums) -> tuple[Tensor, Tensor]:
    """Return the total [1, M] and the displacement [M, D] of a `Partial`.

    The total is summed again from the displacement's own shares, so that their errors cancel in the mean.
    """
    total = torch.zeros_like(sums.peak)
    displacement = _zeros(sums.call.x, torch.float64)
    for chunk, pairs, shares in groups(sums):
        total[:, chunk.rows][:, pairs.queries] += pairs.query_sums(shares)
        displacement[chunk.rows][pairs.queries] += pairs.toward_samples(shares[0])
    if (nonfinite_rows := sums.call.nonfinite_rows) is not None:
        total[:, nonfinite_rows] = 1
        displacement[nonfinite_rows] = torch.nan
    return total, displacement


def gradients(
    sums: Sums, grad_total: Tensor, grad_displacement: Tensor | None, needed: Inputs[bool]
) -> Inputs[Tensor | None]:
    """Return the gradient of each input that needs one, given those of the total [S, M] and displacement [M, D]."""
    call = sums.call
    terms = call.terms
    nonfinite_rows = call.nonfinite_rows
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
        own_grad_displacement = None if grad_displacement is None else grad_displacement[rows].contiguous()
        _add_gradients(grads, group, grad_total[:, rows], own_grad_displacement)
    if grads.x is not None and nonfinite_rows is not None:
        grads.x[nonfinite_rows] = torch.nan
    return Inputs._make(
        grad if grad is None or like is None else grad.to(like.dtype) for grad, like in zip(grads, inputs)
    )


def _add_gradients(
    grads: Inputs[Tensor | None], group: Group, grad_total: Tensor, grad_displacement: Tensor | None
) -> None:
    """Add one group's part to `grads`. The two incoming gradients are those of the chunk's own queries."""
    chunk, pairs, shares = group
    rows, columns, job = chunk
    grad_shares = grad_total[:, pairs.i]
    if grad_displacement is not None:
        grad_shares = grad_shares + pairs.along(grad_displacement)
    grad_terms = shares * grad_shares
    sample_precision = 1 if job.terms.sample_precision is None else job.terms.sample_precision[pairs.j]
    # This is minus the gradient of sample_precision * distance, summed over the bandwidths.
    slope = (grad_terms * job.terms.query_precision[:, pairs.i]).sum(0)
    # Through its distance, each pair adds this times y - x to the gradient of x, and the opposite to that of y.
    attraction = slope * (2 * sample_precision)

    if grads.x is not None:
        grad_x = grads.x[rows]
        grad_x[pairs.queries] += pairs.toward_samples(attraction)
        if grad_displacement is not None:
            grad_x[pairs.queries] -= pairs.query_sums(shares[0])[:, None] * grad_displacement[pairs.queries]
    if grads.y is not None:
        grad_y = pairs.toward_queries(attraction)
        if grad_displacement is not None:
            grad_y += pairs.mixed_vectors(shares[0], grad_displacement)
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
    """Yield the indices i and j of all pairs that matter, in pieces whose differences fit in a few megabytes."""
    for chunk, pairs, shares in groups(sums):
        matters = shares.any(0)
        i = pairs.i.expand_as(matters)[matters]
        j = pairs.j.expand_as(matters)[matters]
        for part in slices(len(i), _GATHERED_VALUES // sums.call.samples.dimensions):
            yield chunk.rows.start + i[part], chunk.columns.start + j[part]
