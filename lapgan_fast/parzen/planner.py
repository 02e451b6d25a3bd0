"""How to meet the error contract at the least cost: which method finds the pairs, and in which arithmetic."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast.parzen import index, soundness, tuning
from lapgan_fast.parzen.bounds import QuantisationBound
from lapgan_fast.parzen.index import Index
from lapgan_fast.parzen.jobs import Method, Plan
from lapgan_fast.parzen.probe import Probe
from lapgan_fast.parzen.ranges import Ranges
from lapgan_fast.parzen.samples import SampleSet, Statistics
from lapgan_fast.parzen.terms import Terms


class Prepared(NamedTuple):
    """What a prepared set of samples keeps between calls. Plans count its cost as already paid."""

    statistics: Statistics
    index: Index  # type: ignore[assignment]


class Choice(NamedTuple):
    """A method, with what it needs of the samples."""

    method: Method
    statistics: Statistics | None = None  # STREAM does without them, and so does DIRECT on a small job.
    index: Index | None = None  # type: ignore[assignment]  # for a screen


def prepare(samples: SampleSet) -> Prepared | None:
    """Index the samples for any number of later calls. Return None if that would make no call quicker."""
    if samples.values.numel() < tuning.LEAST_PREPARED_VALUES:
        return None
    width = index.code_width(samples, queries=math.inf)
    if not width:
        return None
    statistics = samples.measure()
    if not statistics.fits_float32:
        return None
    bound = index.fit_projection(samples, statistics.centre, width)
    codes = index.encode(bound, samples.values, samples.device)
    if codes.norm.isnan().any():  # A sample is not finite, or is merely too large to be screened.
        samples.require_finite()
    return Prepared(statistics, Index(bound, codes))


def window_of(samples: SampleSet, tol: float | None) -> float:
    """Return the window in nats. With no tol the call is for neighbours, whose window is zero."""
    return 0.0 if tol is None else soundness.window(max(samples.count, 1), tol)


def choose(
    samples: SampleSet, prepared: Prepared | None, x: Tensor, terms: Terms, window: float, ranges: Ranges
) -> Choice:
    """Return the quickest method for queries x [M, D]."""
    traits = samples.traits
    queries = x.shape[0]
    differences = queries * samples.count * samples.dimensions
    if traits.only_streams or differences <= tuning.TINY_JOB:
        return Choice(Method.STREAM)
    can_prune = math.isfinite(window)
    if prepared and can_prune and queries <= tuning.FEW_QUERIES:
        return Choice(Method.PROJECTED, prepared.statistics, prepared.index)
    has_few_dimensions = samples.dimensions <= tuning.DIRECT_DIMENSIONS
    if queries <= (1 if has_few_dimensions else tuning.FEW_QUERIES):
        return Choice(Method.STREAM)
    # Direct differences need the statistics only to know whether float32 will do, and a small job takes float64.
    if has_few_dimensions and differences <= tuning.SMALL_JOB:
        return Choice(Method.DIRECT)

    statistics = prepared.statistics if prepared else samples.measure()
    if has_few_dimensions:
        return Choice(Method.DIRECT, statistics)
    tile_method = _tile_method(samples, x)
    screen = None
    repays_planning = prepared is not None or differences >= traits.least_screened_job
    if can_prune and statistics.fits_float32 and repays_planning:
        if traits.probes:
            probe = Probe(samples, statistics.centre, x, terms, window)
            screen = probe.cheapest_screen(prepared.index if prepared else None, tile_method)
        else:
            screen = _screen_to_try(samples, statistics, prepared, x, terms, window, ranges)
    return Choice(screen.bound.method if screen else tile_method, statistics, screen)


def after_failure(failed: Choice, samples: SampleSet, x: Tensor) -> Choice:
    """Return what to try when too many pairs have passed a screen."""
    assert failed.statistics is not None
    # Rows that are rounded to bytes give a far tighter bound than a projection does.
    if failed.method == Method.PROJECTED and (screen := _quantised_screen(samples, failed.statistics, x)):
        return Choice(Method.QUANTISED, failed.statistics, screen)
    return Choice(_tile_method(samples, x), failed.statistics)


def make_plan(choice: Choice, samples: SampleSet, x: Tensor, terms: Terms, tol: float | None, ranges: Ranges) -> Plan:
    """Return the arithmetic and the error limits for a chosen method. With no tol, the plan is for neighbours."""
    method = choice.method
    is_weighted = terms.log_weight is not None
    in_float64 = (
        x.numel() * samples.count <= tuning.SMALL_JOB
        or torch.float64 in (x.dtype, samples.values.dtype)
        or max(-ranges.lowest_query, ranges.highest_query) > soundness.MOST_VALUE
        or (choice.statistics is not None and not choice.statistics.fits_float32)
        # A tile keeps the digits of a large exponent by subtracting its least distance before it scales. With weights
        # it cannot, and these two methods never refine a pair whose float32 exponent is then too coarse.
        or (is_weighted and method in (Method.DIRECT, Method.BYTES))
        or (tol is not None and not _float32_suffices(ranges, tol, samples.count))
    )
    if in_float64:
        relative_error = soundness.DOUBLE_RELATIVE_ERROR
    elif is_weighted:  # For the reason above, a weighted product is trusted only where its exponent is small.
        relative_error = 0.0
    else:
        relative_error = soundness.RELATIVE_ERROR
    return Plan(
        method=method,
        compute_dtype=torch.float64 if in_float64 else torch.float32,
        window=window_of(samples, tol),
        budget=soundness.PRODUCT_SHARE * (tol or 0.0),
        relative=soundness.PRODUCT_RELATIVE_SHARE * relative_error,
        segments=_segments(method, x.shape[0], samples.count),
    )


def _float32_suffices(ranges: Ranges, tol: float, samples: int) -> bool:
    """Whether float32 has both the range for these terms and the digits for this tol."""
    return (
        soundness.LEAST_PRECISION < ranges.lowest_precision <= ranges.highest_precision < soundness.MOST_PRECISION
        and ranges.lowest_sample_precision > soundness.LEAST_SAMPLE_PRECISION
        and soundness.float32_meets(tol, samples, weight_range=-ranges.lowest_log_weight)
    )


def _segments(method: Method, queries: int, samples: int) -> int:
    """Return how many segments to cut the samples in. That sets the order of the sums, so it ignores the threads."""
    if method.screens:
        enough_queries, most_segments = tuning.SEGMENTED_SCREEN_QUERIES, tuning.MOST_SCREEN_SEGMENTS
    else:
        enough_queries, most_segments = tuning.SEGMENTED_QUERIES, tuning.MOST_SEGMENTS
    if queries >= enough_queries:
        return 1
    return max(1, min(most_segments, samples // tuning.LEAST_SEGMENT))


def _tile_method(samples: SampleSet, x: Tensor) -> Method:
    """Return the method for rows of many dimensions when no screen pays."""
    has_bytes = x.dtype == samples.values.dtype == torch.uint8
    return Method.BYTES if has_bytes and index.integer_speedup(samples) else Method.DENSE


def _screen_to_try(
    samples: SampleSet,
    statistics: Statistics,
    prepared: Prepared | None,
    x: Tensor,
    terms: Terms,
    window: float,
    ranges: Ranges,
) -> Index | None:
    """Return a screen for a back end that does not probe, and gives a screen up if too many pairs pass."""
    half_a_typical_distance = statistics.spread**2 * samples.dimensions
    if terms.log_weight is None and window > ranges.lowest_precision * half_a_typical_distance:
        return None  # Many pairs are sure to lie inside so wide a window.
    if prepared:
        return prepared.index
    if width := index.code_width(samples, queries=len(x)):
        return Index.for_one_call(index.fit_projection(samples, statistics.centre, width), samples)
    return _quantised_screen(samples, statistics, x)


def _quantised_screen(samples: SampleSet, statistics: Statistics, x: Tensor) -> Index | None:
    """Return a screen of rounded rows, or None where tiles would cost little more."""
    enough_work = len(x) >= tuning.LEAST_QUANTISED_QUERIES and samples.dimensions >= tuning.LEAST_QUANTISED_DIMENSIONS
    if not enough_work or not index.integer_speedup(samples) or _tile_method(samples, x) == Method.BYTES:
        return None
    # The codes are made chunk by chunk, so a screen that fails wastes only one chunk's.
    return Index(QuantisationBound(samples.backend, statistics.centre), codes=None)
