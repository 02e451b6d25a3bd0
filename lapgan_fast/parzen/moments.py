"""The second pass: once each query's peak is known, the posterior mean and all gradients are weighted sums over
the pairs that matter. The pairs come a chunk at a time, so M x N is never stored."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import _core
from lapgan_fast.parzen import reference
from lapgan_fast.parzen.engine import Engine, Queries, slices
from lapgan_fast.parzen.plan import Job, Method
from lapgan_fast.sums import ordered_sum, reduce_runs, runs


class Listed:
    """Refined pairs. Values of pairs are [..., P]."""

    def __init__(self, engine: Engine, job: Job, i: Tensor, j: Tensor, distance: Tensor) -> None:
        self.kernels, self.job, self.i, self.j, self.distance = engine.kernels, job, i, j, distance
        self.queries, self.query_starts = runs(i)
        sorted_j, self.by_sample = j.sort(stable=True)
        self.samples, self.sample_starts = runs(sorted_j)

    def query_sums(self, values: Tensor) -> Tensor:
        return reduce_runs(values, self.query_starts)

    def sample_sums(self, values: Tensor) -> Tensor:
        return reduce_runs(values[self.by_sample], self.sample_starts)

    def pull_queries(self, weight: Tensor) -> Tensor:
        """For each query, the sum of weight * (y - x)."""
        return self.kernels.pull(self.job.x, self.job.y, self.queries, self.query_starts, self.j, weight)

    def pull_samples(self, weight: Tensor, vectors: Tensor | None = None) -> Tensor:
        """For each sample, the sum of weight * (x - y), or of weight times a vector [M, D] for each query."""
        y, x = (self.job.y, self.job.x) if vectors is None else (torch.zeros_like(vectors[0]), vectors)
        order = self.by_sample
        return self.kernels.pull(
            y.expand_as(self.job.y), x, self.samples, self.sample_starts, self.i[order], weight[order]
        )

    def along(self, vectors: Tensor) -> Tensor:
        """For each pair, vectors[i] . (y - x)."""
        x, y = self.job.x, self.job.y
        pieces = [(self.i[part], self.j[part]) for part in slices(len(self.i), max(1, 2**20 // x.shape[1]))]
        return torch.cat([ordered_sum(vectors[i] * (y[j].double() - x[i]), 1) for i, j in pieces])


class Tiled:
    """A trusted tile, with the methods of Listed. Values of pairs are [..., N, M]."""

    queries = samples = slice(None)

    def __init__(self, engine: Engine, job: Job, tile: Tensor) -> None:
        self.kernels, self.distance = engine.kernels, tile.double()
        self.i = torch.arange(len(job.x), device=tile.device)[None]
        self.j = torch.arange(len(job.y), device=tile.device)[:, None]
        # Trust in a product means that the centred values are small. Direct tiles have no such promise.
        centre = engine.centre.double() if job.centre is None else job.centre
        self.x, self.y = job.x - centre, job.y.to(centre.dtype) - centre

    def _mixed(self, weight: Tensor, rows: Tensor) -> Tensor:
        return self.kernels.mix(weight.to(self.x.dtype), rows.to(self.x.dtype))

    def query_sums(self, values: Tensor) -> Tensor:
        return ordered_sum(values, -2)

    def sample_sums(self, values: Tensor) -> Tensor:
        return ordered_sum(values, 1)

    def pull_queries(self, weight: Tensor) -> Tensor:
        return self._mixed(weight.T, self.y) - self.query_sums(weight)[:, None].to(self.x.dtype) * self.x

    def pull_samples(self, weight: Tensor, vectors: Tensor | None = None) -> Tensor:
        if vectors is not None:
            return self._mixed(weight, vectors)
        return self._mixed(weight, self.x) - self.sample_sums(weight)[:, None].to(self.x.dtype) * self.y

    def along(self, vectors: Tensor) -> Tensor:
        return self.kernels.product(self.y, None, vectors.to(self.y.dtype))[0] - ordered_sum(vectors * self.x, 1)


class Group(NamedTuple):
    rows: slice
    columns: slice
    job: Job
    pairs: Listed | Tiled
    shares: Tensor  # [S, ...]: exp(term - peak)


def groups(engine: Engine, queries: Queries, peak: Tensor) -> Iterator[Group]:
    method, dimensions = queries.plan.method, queries.x.shape[1]
    larger = 8 if peak.is_cuda else 1  # Each group costs a GPU a hundred launches.
    most_rows = max(1, larger * 2**23 // dimensions)
    height = max(1, min(len(queries.x), most_rows, larger * 2048))
    most_pairs = larger * (2**23 if method == Method.SCREEN else 2**21) // len(peak)
    if peak.is_cuda and method == Method.SCREEN:
        most_pairs = 2**30  # A GPU holds a bit for each, and lists them in pieces.
    if engine.kernels is reference:
        most_pairs = 2**22 // dimensions  # The reference holds every difference.
    # An infinite floor keeps a spoiled row, or one with no terms, out of every pair's reach.
    floor = peak.nan_to_num(nan=torch.inf, neginf=torch.inf, posinf=torch.inf)
    for rows, columns, job in engine.jobs(queries, floor, (height, max(1, min(most_pairs // height, most_rows)))):
        for found in engine.kernels.pairs(job):
            pairs = Tiled(engine, job, found) if isinstance(found, Tensor) else Listed(engine, job, *found)
            below = job.terms.of_pairs(pairs.i, pairs.j, pairs.distance).sub_(job.floor[:, pairs.i])
            matters = below >= -min(job.plan.window, 700)
            if matters.any():
                pairs.distance = pairs.distance.nan_to_num(posinf=0)
                yield Group(rows, columns, job, pairs, below.clamp_(min=-700).exp_().mul_(matters))


def _zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    zeros = like.new_empty(like.shape, dtype=dtype)
    if zeros.is_cpu:
        _core.prefer_huge_pages(zeros.data_ptr(), zeros.nbytes)
    return zeros.zero_()


def posterior(engine: Engine, queries: Queries, peak: Tensor) -> tuple[Tensor, Tensor]:
    """The total [1, M] and the pull [M, D] of a Partial, from the very same shares."""
    total, pull = torch.zeros_like(peak), _zeros(queries.x, torch.float64)
    for rows, _, _, pairs, shares in groups(engine, queries, peak):
        total[:, rows][:, pairs.queries] += pairs.query_sums(shares)
        pull[rows][pairs.queries] += pairs.pull_queries(shares[0])
    if queries.spoiled is not None:
        total[:, queries.spoiled], pull[queries.spoiled] = 1, torch.nan
    return total, pull


def gradients(
    engine: Engine, queries: Queries, peak: Tensor, of_total: Tensor, of_pull: Tensor | None, needed: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of x, samples, a, b and c, where needed, from those of the total and of the pull."""
    originals = (queries.x, engine.samples, *queries.terms[:3])
    of_x, of_y, of_a, of_b, of_c = results = [
        _zeros(original, torch.promote_types(original.dtype, torch.float32)) if need and original is not None else None
        for original, need in zip(originals, needed)
    ]
    if queries.spoiled is not None:
        of_total = of_total.masked_fill(queries.spoiled, 0)
        of_pull = None if of_pull is None else of_pull.masked_fill(queries.spoiled[:, None], 0)
    for rows, columns, job, pairs, shares in groups(engine, queries, peak):
        of_shares = of_total[:, rows][:, pairs.i]
        vectors = None if of_pull is None else of_pull[rows].contiguous()
        of_terms = shares * (of_shares if vectors is None else of_shares + pairs.along(vectors))
        b = None if job.terms.b is None else job.terms.b[pairs.j]
        slope = (of_terms * job.terms.a[:, pairs.i]).sum(0)  # minus the gradient of b * distance
        weight = slope * (2 if b is None else 2 * b)
        if of_x is not None:
            of_x[rows][pairs.queries] += pairs.pull_queries(weight)
            if vectors is not None:
                of_x[rows][pairs.queries] -= pairs.query_sums(shares[0])[:, None] * vectors[pairs.queries]
        if of_y is not None:
            of_y[columns][pairs.samples] += pairs.pull_samples(weight)
            if vectors is not None:
                of_y[columns][pairs.samples] += pairs.pull_samples(shares[0], vectors)
        if of_a is not None:
            of_a[:, rows][:, pairs.queries] -= pairs.query_sums(of_terms * (pairs.distance * (1 if b is None else b)))
        if of_b is not None:
            of_b[columns][pairs.samples] -= pairs.sample_sums(slope * pairs.distance)
        if of_c is not None:
            of_c[columns][pairs.samples] += pairs.sample_sums(of_terms.sum(0))
    if of_x is not None and queries.spoiled is not None:
        of_x[queries.spoiled] = torch.nan
    return [
        result if result is None or like is None else result.to(like.dtype) for result, like in zip(results, originals)
    ]


def listed_pairs(engine: Engine, queries: Queries, peak: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The indices of all pairs that matter, in pieces whose differences fit in a few megabytes."""
    for rows, columns, _, pairs, shares in groups(engine, queries, peak):
        matters = shares.any(0)
        i, j = pairs.i.expand_as(matters)[matters], pairs.j.expand_as(matters)[matters]
        for part in slices(len(i), max(1, 2**20 // queries.x.shape[1])):
            yield rows.start + i[part], columns.start + j[part]
