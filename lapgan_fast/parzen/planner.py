"""How to meet the error contract at the least cost: the method, and the arithmetic."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast.parzen import index, soundness, tuning
from lapgan_fast.parzen.bounds import Bound, ProjectionBound, QuantisationBound
from lapgan_fast.parzen.facts import Facts
from lapgan_fast.parzen.index import Index
from lapgan_fast.parzen.jobs import Method, Plan
from lapgan_fast.parzen.samples import SampleSet, Statistics, spaced_indices
from lapgan_fast.parzen.terms import Terms


class Prepared(NamedTuple):
    """What a prepared set of samples keeps between calls. Plans count its cost as paid."""

    statistics: Statistics
    index: Index  # type: ignore[assignment]


class Choice(NamedTuple):
    method: Method
    statistics: Statistics | None = None  # for every method but STREAM
    index: Index | None = None  # type: ignore[assignment]  # for a screen


def prepare(samples: SampleSet) -> Prepared | None:
    """None for samples that no call would be quicker on."""
    width = index.code_width(samples, math.inf) if samples.values.numel() >= tuning.LEAST_PREPARED_VALUES else 0
    if not width or not (statistics := samples.measure()).fits_float32:
        return None
    bound = index.fit_projection(samples, statistics.centre, width)
    codes = index.encode(bound, samples.values, samples.device)
    if codes.norm.isnan().any():
        samples.require_finite()
    return Prepared(statistics, Index(bound, codes))


def make_plan(choice: Choice, samples: SampleSet, x: Tensor, terms: Terms, tol: float | None, facts: Facts) -> Plan:
    """With no tol, the plan is for neighbours, whose window is zero."""
    method, weighted = choice.method, terms.log_weight is not None
    in_float64 = (
        torch.float64 in (x.dtype, samples.values.dtype)
        or max(-facts.lowest_query, facts.highest_query) > soundness.MOST_VALUE
        or x.numel() * samples.count <= tuning.SMALL_JOB
        or (choice.statistics is not None and not choice.statistics.fits_float32)
        # Weighted tiles cannot subtract before they scale, and these two never refine a pair that is then too coarse.
        or (weighted and method in (Method.DIRECT, Method.BYTES))
        or (tol is not None and not _float32_suffices(facts, tol, samples.count))
    )
    # For the same reason, only the small exponents of a weighted product are trusted in float32.
    relative = soundness.DOUBLE_RELATIVE_ERROR if in_float64 else 0.0 if weighted else soundness.RELATIVE_ERROR
    return Plan(
        method=method,
        compute_dtype=torch.float64 if in_float64 else torch.float32,
        window=window_of(samples, tol),
        budget=soundness.PRODUCT_SHARE * (tol or 0.0),
        relative=soundness.PRODUCT_RELATIVE_SHARE * relative,
        segments=_segments(method, terms.query_precision.shape[1], samples.count),
    )


def window_of(samples: SampleSet, tol: float | None) -> float:
    return 0.0 if tol is None else soundness.window(max(samples.count, 1), tol)


def _float32_suffices(facts: Facts, tol: float, samples: int) -> bool:
    return (
        soundness.LEAST_PRECISION < facts.lowest_precision <= facts.highest_precision < soundness.MOST_PRECISION
        and facts.lowest_sample_precision > soundness.LEAST_SAMPLE_PRECISION
        and soundness.float32_meets(tol, samples, -facts.lowest_log_weight)
    )


def _segments(method: Method, queries: int, samples: int) -> int:
    """It must not depend on the number of threads, since it sets the order of the sums."""
    if queries >= (tuning.SEGMENTED_SCREEN_QUERIES if method.screens else tuning.SEGMENTED_QUERIES):
        return 1
    most = tuning.MOST_SCREEN_SEGMENTS if method.screens else tuning.MOST_SEGMENTS
    return max(1, min(most, samples // tuning.LEAST_SEGMENT))


def choose(
    samples: SampleSet, prepared: Prepared | None, x: Tensor, terms: Terms, window: float, facts: Facts
) -> Choice:
    """The quickest method for queries x [M, D]."""
    traits, queries = samples.backend.traits(), len(x)
    differences = queries * samples.count * samples.dimensions
    if traits.only_streams or differences <= tuning.TINY_JOB:
        return Choice(Method.STREAM)
    can_prune = math.isfinite(window)
    if prepared and can_prune and queries <= tuning.FEW_QUERIES:
        return Choice(Method.PROJECTED, prepared.statistics, prepared.index)
    few_dimensions = samples.dimensions <= tuning.DIRECT_DIMENSIONS
    if queries <= (1 if few_dimensions else tuning.FEW_QUERIES):
        return Choice(Method.STREAM)

    statistics = prepared.statistics if prepared else samples.measure()
    if few_dimensions:
        return Choice(Method.DIRECT, statistics)
    tiles = _tiles(samples, statistics, x)
    if not can_prune or not statistics.fits_float32 or not (prepared or differences >= traits.least_screened_job):
        return tiles
    if traits.probes:
        screen = _Probe(samples, statistics, x, terms, window).cheapest_screen(prepared, tiles.method)
    else:
        screen = _screen_to_try(samples, statistics, prepared, x, terms, window, facts)
    return Choice(screen.bound.method, statistics, screen) if screen else tiles


def _integer_speedup(samples: SampleSet) -> int:
    return samples.backend.traits().integer_speedup if samples.dimensions <= soundness.MOST_BYTE_DIMENSIONS else 0


def _tiles(samples: SampleSet, statistics: Statistics, x: Tensor) -> Choice:
    has_bytes = x.dtype == samples.values.dtype == torch.uint8
    return Choice(Method.BYTES if has_bytes and _integer_speedup(samples) else Method.DENSE, statistics)


def _screen_to_try(
    samples: SampleSet,
    statistics: Statistics,
    prepared: Prepared | None,
    x: Tensor,
    terms: Terms,
    window: float,
    facts: Facts,
) -> Index | None:
    """For a back end that gives up a screen by itself if too many pairs pass."""
    half_a_typical_distance = statistics.spread**2 * samples.dimensions
    if terms.log_weight is None and window > facts.lowest_precision * half_a_typical_distance:
        return None  # Much is sure to pass so wide a window.
    if prepared:
        return prepared.index
    if width := index.code_width(samples, queries=len(x)):
        return Index.for_one_call(index.fit_projection(samples, statistics.centre, width), samples)
    return _quantised_screen(samples, statistics, x)


def _quantised_screen(samples: SampleSet, statistics: Statistics, x: Tensor) -> Index | None:
    """None where tiles cost little more. Its codes are made chunk by chunk, so a failure wastes only one's."""
    enough_work = len(x) >= tuning.LEAST_QUANTISED_QUERIES and samples.dimensions >= tuning.LEAST_QUANTISED_DIMENSIONS
    if not enough_work or not _integer_speedup(samples) or _tiles(samples, statistics, x).method == Method.BYTES:
        return None
    return Index(QuantisationBound(samples.backend, statistics.centre), None)


def after_failure(failed: Choice, samples: SampleSet, x: Tensor) -> Choice:
    """What to try when too many pairs have passed a screen. Rounded rows bound far more tightly than a projection."""
    assert failed.statistics is not None
    if failed.method == Method.PROJECTED and (screen := _quantised_screen(samples, failed.statistics, x)):
        return Choice(Method.QUANTISED, failed.statistics, screen)
    return _tiles(samples, failed.statistics, x)


class _Probe:
    """A few queries against a pilot of the samples, which tell what each screen would cost for a pair.

    The pilot's best terms are lower than the real ones, so this overstates how many pairs pass.
    """

    def __init__(self, samples: SampleSet, statistics: Statistics, x: Tensor, terms: Terms, window: float) -> None:
        self.samples, self.centre, self.terms, self.queries = samples, statistics.centre, terms, len(x)
        most = min(tuning.MOST_PILOT, tuning.MOST_PILOT_VALUES // samples.dimensions)
        pilot_size = max(tuning.LEAST_PILOT, min(most, samples.count // tuning.SAMPLES_PER_PILOT_ROW))
        # A stride needs no copy. An odd one does not keep to a few classes of a set that cycles through ten.
        stride = samples.count // pilot_size | 1
        self.j = torch.arange(0, samples.count, stride, device=x.device)
        self.pilot = samples.rows(slice(None, None, stride))
        self.i = spaced_indices(len(x), tuning.PROBE_QUERIES, x.device)
        self.probes = x[self.i]
        centred = self.probes.to(self.centre.dtype) - self.centre
        dots, norms = samples.backend.product(self.pilot, self.centre, centred)
        pilot_terms = self._terms(norms[:, None] + centred.square().sum(1) - 2 * dots)
        # The runner-up, since a query may be in the pilot and left out.
        self.cutoff = pilot_terms.topk(min(2, len(self.j)), dim=1).values[:, -1:] - window

    def _terms(self, distance: Tensor) -> Tensor:
        """[S, pilot, probes]"""
        return self.terms.of_pairs(self.i[None], self.j[:, None], distance)

    def _passing(self, candidate: Index) -> list[float]:
        """The share of pairs that passes each stage of a screen."""
        bound = candidate.bound
        stages = bound.lower_bounds(bound.encode(self.probes), candidate.codes_of(self.j, self.pilot))
        ruled_out = [(self._terms(lower) < self.cutoff).all(0) for lower in stages]
        return [1 - int(pairs.sum()) / pairs.numel() for pairs in ruled_out]

    def _refinement_cost(self, share: float) -> float:
        return share * (tuning.REFINEMENT_DIMENSION_COST * self.samples.dimensions + tuning.REFINEMENT_PAIR_COST)

    def _encoding_cost(self, per_value: float) -> float:
        """Of all the queries and samples, shared among their pairs."""
        return per_value * self.samples.dimensions * (1 / self.queries + 1 / self.samples.count)

    def _projection_cost(self, candidate: Index, width: int) -> float:
        past_head, past_tail = self._passing(candidate)
        tails = past_head * (tuning.TAIL_ENTRY_COST * width + tuning.TAIL_PAIR_COST)
        return tuning.HEAD + tuning.COMPARISON_COST + tails + self._refinement_cost(past_tail)

    def _new_projection(self, cost_to_beat: float) -> tuple[float, Bound | None]:
        width = index.code_width(self.samples, self.queries)
        dimensions, encoding = self.samples.dimensions, self._encoding_cost(width)
        fitting = tuning.FIT_OVERHEAD + tuning.FIT_COST * width**2 * dimensions
        at_best = tuning.HEAD + tuning.COMPARISON_COST + self._refinement_cost(tuning.GOOD_PASSING_SHARE)
        if not width or fitting / (self.queries * self.samples.count) + encoding + at_best >= cost_to_beat:
            return math.inf, None
        rough_width = min(tuning.CODE_WIDTHS)
        rough_rows = self.pilot[:: max(1, len(self.pilot) // (4 * rough_width))]
        rough = ProjectionBound.fit(self.samples.backend, rough_rows, self.centre, rough_width, iterations=1)
        if self._passing(Index(rough, None))[-1] > tuning.HOPELESS_SHARE:
            return math.inf, None
        bound = index.quick_to_encode(index.fit_projection(self.samples, self.centre, width))
        return encoding + self._projection_cost(Index(bound, None), width), bound

    def cheapest_screen(self, prepared: Prepared | None, tiles: Method) -> Index | None:
        """None if tiles are cheaper than any."""
        dimensions, speedup = self.samples.dimensions, _integer_speedup(self.samples)
        integer_product = dimensions / speedup if speedup else math.inf
        least_cost = tuning.TILE_COST + (integer_product if tiles == Method.BYTES else dimensions)
        kept: Index | None = None
        if prepared:
            cost = self._projection_cost(prepared.index, index.code_width(self.samples, math.inf))
            if cost < least_cost:
                least_cost, kept = cost, prepared.index

        new: Bound | None = None
        cost = integer_product + tuning.COMPARISON_COST + self._encoding_cost(tuning.QUANTISING_COST)
        if cost < least_cost:
            quantisation = QuantisationBound(self.samples.backend, self.centre)
            cost += self._refinement_cost(self._passing(Index(quantisation, None))[-1])
            if cost < least_cost:
                least_cost, new = cost, quantisation
        if not prepared:
            cost, projection = self._new_projection(least_cost)
            if cost < least_cost:
                new = projection
        return Index.for_one_call(new, self.samples) if new else kept
