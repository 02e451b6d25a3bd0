"""The first pass of a call: its walk over chunks of queries and samples, and its retries. It knows no gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lapgan_fast.parzen import planner, progress, tuning
from lapgan_fast.parzen.backend import JobShape
from lapgan_fast.parzen.index import encode
from lapgan_fast.parzen.jobs import Codes, Job, Method, Plan, ScreenFailed, codes_of_rows, slices
from lapgan_fast.parzen.planner import Choice, Prepared
from lapgan_fast.parzen.ranges import Ranges, read_ranges
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial, Terms, closest, detached, merge, take

Result = TypeVar("Result")


class Chunk(NamedTuple):
    """A job, and where it lies in the M x N matrix of the call's pairs."""

    rows: slice  # of the queries
    columns: slice  # of the samples
    job: Job


class Call(NamedTuple):
    """Queries against a set of samples, with the plan for them."""

    samples: SampleSet
    x: Tensor  # [M, D], with zeros in place of the rows that were not finite
    terms: Terms
    tol: float | None  # None for neighbours
    ranges: Ranges
    choice: Choice
    plan: Plan
    distances_are_finite: bool  # Whether that is known before they are computed.
    nonfinite_rows: Tensor | None = None  # a mask [M] of the queries that were not finite, if there were any
    read_scalar: Callable[[Tensor], float] = Tensor.item  # `guessing` replaces it.

    def job(
        self,
        rows: slice,
        columns: slice,
        y: Tensor,
        floor: Tensor,
        x_codes: Codes | None = None,
        y_codes: Codes | None = None,
    ) -> Job:
        """Return the job of one chunk. `y` and `y_codes` are the chunk's; `floor` and `x_codes` are all queries'."""
        dtype = self.plan.compute_dtype
        centre = None
        if self.plan.method in (Method.DENSE, Method.BYTES) and self.choice.statistics:
            centre = self.choice.statistics.centre.to(dtype)
        return Job(
            plan=self.plan,
            x=take(self.x, rows).to(dtype).contiguous(),
            y=y,
            terms=self.terms.part(rows, columns),
            floor=take(floor, rows, dim=1),
            centre=centre,
            x_codes=None if x_codes is None else codes_of_rows(x_codes, rows),
            y_codes=y_codes,
            read_scalar=self.read_scalar,
            distances_are_finite=self.distances_are_finite,
        )

    def chunks(self, floor: Tensor, shape: JobShape) -> Iterator[Chunk]:
        """Yield chunks of at most this shape. Each views `floor` [S, M], which the caller may raise as it goes."""
        index = self.choice.index if self.plan.method.screens else None
        x_codes = encode(index.bound, self.x, self.x.device) if index else None
        width = self.samples.most_rows(shape.samples)
        if index and index.codes is None:
            width = min(width, tuning.MOST_KEPT_CODE_BYTES // index.bound.code_bytes())
        for columns in slices(self.samples.count, width):
            y = self.samples.rows(columns)
            y_codes = index.codes_of(columns, y) if index else None
            for rows in slices(self.x.shape[0], shape.queries):
                yield Chunk(rows, columns, self.job(rows, columns, y, floor, x_codes, y_codes))
                progress.advance((rows.stop - rows.start) * (columns.stop - columns.start))

    def job_shape(self) -> JobShape:
        return self.samples.backend.job_shape(self.plan.method, self.samples.dimensions)

    def is_only_chunk(self, rows: slice, columns: slice) -> bool:
        return rows == slice(0, self.x.shape[0]) and columns == slice(0, self.samples.count)


class Sums(NamedTuple):
    """The result of a first pass, with all that a second pass needs."""

    call: Call  # with the plan that succeeded, if there were retries
    peak: Tensor  # [S, M]; NaN for a query that was not finite
    total: Tensor  # [S, M]; one for such a query
    pairs: Pairs | None  # All that matter, if they were asked for and are few. They are in order within each chunk.


def plan_call(samples: SampleSet, prepared: Prepared | None, x: Tensor, terms: Terms, tol: float | None) -> Call:
    """Plan a call for queries x [M, D]. With no tol, the plan is for finding neighbours."""
    x = detached(x)
    ranges = read_ranges(x, terms, samples.traits.reads_synchronise)
    if ranges.queries_are_finite:
        return plan_with_ranges(samples, prepared, x, terms, tol, ranges)
    nonfinite_rows = ~x.isfinite().all(1)
    x = x.masked_fill(nonfinite_rows[:, None], 0)
    ranges = read_ranges(x, terms, samples.traits.reads_synchronise)
    return plan_with_ranges(samples, prepared, x, terms, tol, ranges)._replace(nonfinite_rows=nonfinite_rows)


def plan_with_ranges(
    samples: SampleSet, prepared: Prepared | None, x: Tensor, terms: Terms, tol: float | None, ranges: Ranges
) -> Call:
    """Plan a call for finite queries whose ranges are known."""
    choice = planner.choose(samples, prepared, x, terms, planner.window_of(samples, tol), ranges)
    plan = planner.make_plan(choice, samples, x, terms, tol, ranges)
    # Prepared samples are finite, and float64 has the range for any distance between rows of narrower types.
    distances_are_finite = prepared is not None and torch.float64 not in (x.dtype, samples.values.dtype)
    return Call(samples, x, terms, tol, ranges, choice, plan, distances_are_finite)


def _with_retries(call: Call, run: Callable[..., Result], *arguments: object) -> Result:
    """Return `run(call, *arguments)`, with another method if a screen fails, and in float64 if float32 overflows."""
    try:
        return run(call, *arguments)
    except ScreenFailed:
        choice = planner.after_failure(call.choice, call.samples, call.x)
        plan = planner.make_plan(choice, call.samples, call.x, call.terms, call.tol, call.ranges)
    except FloatingPointError:
        # A distance that is not finite means a bad sample, or else an overflow that float64 may avoid.
        call.samples.require_finite()
        if call.plan.compute_dtype == torch.float64:
            raise ValueError("a squared distance between x and samples overflows float64") from None
        choice = call.choice
        plan = call.plan._replace(compute_dtype=torch.float64, relative=0.0)
    return _with_retries(call._replace(choice=choice, plan=plan), run, *arguments)


def sums(call: Call, keep_pairs: bool = False) -> Sums:
    """Return each query's sum over all samples. With `keep_pairs`, try to keep the pairs for a second pass."""
    return _with_retries(call, _sums, keep_pairs)


def _sums(call: Call, keep_pairs: bool) -> Sums:
    precision = call.terms.query_precision
    peak = precision.new_full(precision.shape, -torch.inf)
    total = torch.empty_like(peak) if call.samples.count else torch.zeros_like(peak)  # The first chunks write it all.
    kept: list[Pairs] | None = [] if keep_pairs else None
    # The room is for the whole call, so whether it suffices does not depend on the chunks, or on the threads.
    room = max(tuning.LEAST_KEPT_PAIRS, tuning.KEPT_PAIRS_PER_QUERY * call.x.shape[0])
    # The peak so far is each chunk's floor, so later chunks can drop more.
    for rows, columns, job in call.chunks(floor=peak, shape=call.job_shape()):
        part, pairs = call.samples.backend.sums(job, 0 if kept is None else room)
        if call.is_only_chunk(rows, columns):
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
        peak[:, call.nonfinite_rows] = torch.nan
        total[:, call.nonfinite_rows] = 1
    all_pairs = Pairs._make(torch.cat(field) for field in zip(*kept)) if kept else None
    return Sums(call, peak, total, all_pairs)


def distance_terms(x: Tensor, left_out: Tensor | None = None) -> Terms:
    """Return terms with a precision of one, so that each is minus the squared distance."""
    return Terms(x.new_ones(1, x.shape[0], dtype=torch.float64), left_out=left_out)


def nearest(call: Call, k: int) -> Neighbours:
    """Return the k nearest samples, for a call with `distance_terms`. A query that is not finite gets NaN and -1."""
    return _with_retries(call, _nearest, k)


def _nearest(call: Call, k: int) -> Neighbours:
    floor = torch.full_like(call.terms.query_precision, -torch.inf)
    distance, index = Neighbours.empty(floor, call.x.shape[0], k)
    for rows, columns, job in call.chunks(floor, call.job_shape()):
        count = job.y.shape[0]
        found = call.samples.backend.neighbours(job, min(k, count))
        if call.is_only_chunk(rows, columns) and k <= count:
            distance, index = closest([found], k)
        else:
            earlier = Neighbours(distance[rows], index[rows])
            found = Neighbours(found.distance, found.index + columns.start)
            distance[rows], index[rows] = closest([earlier, found], k)
            floor[0, rows] = -distance[rows, -1]
    if call.nonfinite_rows is not None:
        distance[call.nonfinite_rows] = torch.nan
        index[call.nonfinite_rows] = -1
    return Neighbours(distance.contiguous(), index.contiguous())
