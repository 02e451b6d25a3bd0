"""The walk of one call over chunks of queries and samples, and its retries. No gradients here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lapgan_fast.parzen import facts, planner, progress, tuning
from lapgan_fast.parzen.backend import JobShape
from lapgan_fast.parzen.facts import Facts
from lapgan_fast.parzen.index import encode
from lapgan_fast.parzen.jobs import Job, Method, Plan, ScreenFailed, codes_of_rows, slices
from lapgan_fast.parzen.planner import Choice, Prepared
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial, Terms, closest, merge

Result = TypeVar("Result")


class Chunk(NamedTuple):
    rows: slice  # of the queries
    columns: slice  # of the samples
    job: Job


@dataclass(frozen=True)
class Call:
    """Queries against a set of samples, planned."""

    samples: SampleSet
    x: Tensor  # [M, D], with zeros in place of the rows that were not finite
    terms: Terms
    tol: float | None  # None for neighbours
    facts: Facts
    choice: Choice
    plan: Plan
    distances_are_finite: bool  # for certain
    nonfinite_rows: Tensor | None = None  # [M], if there were any
    read: Callable[[Tensor], float] = Tensor.item

    def job(self, rows: slice, columns: slice, y: Tensor, floor: Tensor) -> Job:
        """With no codes. `y` is the samples of these columns, and `floor` [S, M] is for all queries."""
        dtype, statistics = self.plan.compute_dtype, self.choice.statistics
        centred = self.plan.method in (Method.DENSE, Method.BYTES)
        centre = statistics.centre.to(dtype) if centred and statistics else None
        x = self.x[rows].to(dtype).contiguous()
        terms = self.terms.part(rows, columns)
        return Job(self.plan, x, y, terms, floor[:, rows], centre, None, None, self.read, self.distances_are_finite)

    def chunks(self, floor: Tensor, shape: JobShape) -> Iterator[Chunk]:
        """Each reads `floor` [S, M] as it then stands."""
        index = self.choice.index if self.plan.method.screens else None
        x_codes = encode(index.bound, self.x, self.x.device) if index else None
        width = self.samples.most_rows(shape.samples)
        if index and index.codes is None:
            width = min(width, tuning.MOST_KEPT_CODE_BYTES // index.bound.code_bytes())
        for columns in slices(self.samples.count, width):
            y = self.samples.rows(columns)
            y_codes = index.codes_of(columns, y) if index else None
            for rows in slices(self.x.shape[0], shape.queries):
                job = self.job(rows, columns, y, floor)
                if x_codes is not None:
                    job = job._replace(x_codes=codes_of_rows(x_codes, rows), y_codes=y_codes)
                yield Chunk(rows, columns, job)
                progress.advance(job.x.shape[0] * y.shape[0])

    def job_shape(self) -> JobShape:
        return self.samples.backend.job_shape(self.plan.method, self.samples.dimensions)


class Sums(NamedTuple):
    """The result of a first pass, with all that a second pass needs."""

    call: Call  # as it was in the end carried out
    peak: Tensor  # [S, M]; NaN for a row that was not finite
    total: Tensor  # [S, M]; one for such a row
    pairs: Pairs | None  # all that matter, if they were asked for and are few; they are in order within each chunk


def plan_call(samples: SampleSet, prepared: Prepared | None, x: Tensor, terms: Terms, tol: float | None) -> Call:
    """For queries x [M, D]. With no tol, it is for neighbours."""
    x, reads_wait = x.detach(), samples.backend.traits().reads_wait
    if (found := facts.read(x, terms, reads_wait)).queries_are_finite:
        return planned(samples, prepared, x, terms, tol, found)
    nonfinite_rows = ~x.isfinite().all(1)
    x = x.masked_fill(nonfinite_rows[:, None], 0)
    call = planned(samples, prepared, x, terms, tol, facts.read(x, terms, reads_wait))
    return replace(call, nonfinite_rows=nonfinite_rows)


def planned(
    samples: SampleSet, prepared: Prepared | None, x: Tensor, terms: Terms, tol: float | None, found: Facts
) -> Call:
    """For finite queries, whose facts are known."""
    choice = planner.choose(samples, prepared, x, terms, planner.window_of(samples, tol), found)
    plan = planner.make_plan(choice, samples, x, terms, tol, found)
    # Prepared samples are finite, and float64 has the range for any distance between rows of narrower types.
    distances_are_finite = prepared is not None and torch.float64 not in (x.dtype, samples.values.dtype)
    return Call(samples, x, terms, tol, found, choice, plan, distances_are_finite)


def _with_retries(call: Call, run: Callable[[Call], Result]) -> Result:
    try:
        return run(call)
    except ScreenFailed:
        choice = planner.after_failure(call.choice, call.samples, call.x)
        plan = planner.make_plan(choice, call.samples, call.x, call.terms, call.tol, call.facts)
    except FloatingPointError:
        # A distance that is not finite is a bad sample, or else an overflow that float64 may avoid.
        call.samples.require_finite()
        if call.plan.compute_dtype == torch.float64:
            raise ValueError("a squared distance between x and samples overflows float64") from None
        choice, plan = call.choice, call.plan._replace(compute_dtype=torch.float64, relative=0.0)
    return _with_retries(replace(call, choice=choice, plan=plan), run)


def sums(call: Call, keep_pairs: bool = False) -> Sums:
    """The sum over all samples."""
    return _with_retries(call, lambda attempt: _sums(attempt, keep_pairs))


def _sums(call: Call, keep_pairs: bool) -> Sums:
    precision = call.terms.query_precision
    peak = precision.new_full(precision.shape, -torch.inf)
    total = torch.empty_like(peak) if call.samples.count else torch.zeros_like(peak)  # The first chunks write it all.
    # The room is for the whole call, so whether it suffices does not depend on the chunks, or on the threads.
    room = max(tuning.LEAST_KEPT_PAIRS, tuning.KEPT_PAIRS_PER_QUERY * len(call.x))
    kept: list[Pairs] | None = [] if keep_pairs else None
    for rows, columns, job in call.chunks(peak, call.job_shape()):
        part, pairs = call.samples.backend.sums(job, 0 if kept is None else room)
        if part.peak.shape == peak.shape and len(job.y) == call.samples.count:  # The only chunk needs no copy.
            peak, total, _ = part
        else:
            earlier = [Partial(peak[:, rows], total[:, rows])] if columns.start else []
            peak[:, rows], total[:, rows], _ = merge([*earlier, part])
        if kept is not None and pairs is not None and len(pairs.i) < room:
            kept.append(Pairs(pairs.i + rows.start, pairs.j + columns.start, pairs.distance))
            room -= len(pairs.i)
        else:
            kept = None
    if call.nonfinite_rows is not None:
        peak[:, call.nonfinite_rows], total[:, call.nonfinite_rows] = torch.nan, 1
    return Sums(call, peak, total, Pairs(*map(torch.cat, zip(*kept))) if kept else None)


def distance_terms(x: Tensor, left_out: Tensor | None = None) -> Terms:
    """With a precision of one, a term is minus the squared distance."""
    return Terms(x.new_ones(1, len(x), dtype=torch.float64), left_out=left_out)


def nearest(call: Call, k: int) -> Neighbours:
    """For a call with `distance_terms`. Rows that are not finite get NaN distances and indices of -1."""
    return _with_retries(call, lambda attempt: _nearest(attempt, k))


def _nearest(call: Call, k: int) -> Neighbours:
    floor = torch.full_like(call.terms.query_precision, -torch.inf)
    distance, index = Neighbours.empty(floor, len(call.x), k)
    for rows, columns, job in call.chunks(floor, call.job_shape()):
        found = call.samples.backend.neighbours(job, min(k, len(job.y)))
        found = Neighbours(found.distance, found.index + columns.start)
        distance[rows], index[rows] = closest([Neighbours(distance[rows], index[rows]), found], k)
        floor[0, rows] = -distance[rows, -1]
    if call.nonfinite_rows is not None:
        distance[call.nonfinite_rows], index[call.nonfinite_rows] = torch.nan, -1
    return Neighbours(distance, index)
