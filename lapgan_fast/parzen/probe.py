"""Estimating from a few pairs which screen would be cheapest for a call. Costs are per pair, in `tuning`'s unit."""

import math

import torch
from torch import Tensor

from lapgan_fast.parzen import index, tuning
from lapgan_fast.parzen.bounds import Bound, ProjectionBound, QuantisationBound
from lapgan_fast.parzen.index import Index
from lapgan_fast.parzen.jobs import Method
from lapgan_fast.parzen.samples import SampleSet, spaced_indices
from lapgan_fast.parzen.terms import Terms


class Probe:
    """A few of the queries against the pilot, which is an evenly spaced subset of the samples.

    A query's best term in the pilot is lower than its real peak, so a probe overstates how many pairs pass a screen.
    """

    def __init__(self, samples: SampleSet, centre: Tensor, x: Tensor, terms: Terms, window: float) -> None:
        self.samples = samples
        self.centre = centre
        self.terms = terms
        self.query_count = len(x)  # of the whole call

        largest_pilot = min(tuning.MOST_PILOT, tuning.MOST_PILOT_VALUES // samples.dimensions)
        pilot_size = max(tuning.LEAST_PILOT, min(largest_pilot, samples.count // tuning.SAMPLES_PER_PILOT_ROW))
        # A stride needs no copy. It is odd so that it does not keep to a few classes of a set that cycles through ten.
        stride = (samples.count // pilot_size) | 1
        self.j = torch.arange(0, samples.count, stride, device=x.device)
        self.pilot = samples.rows(slice(None, None, stride))
        self.i = spaced_indices(len(x), tuning.PROBE_QUERIES, x.device)
        self.x = x[self.i]

        centred = self.x.to(centre.dtype) - centre
        dots, pilot_norms = samples.backend.product(self.pilot, centre, centred)
        distance = pilot_norms[:, None] + centred.square().sum(1) - 2 * dots
        # The second best term stands for the peak, since a query may itself be in the pilot, and be left out.
        best_two = self._terms(distance).topk(min(2, len(self.j)), dim=1).values
        self.cutoff = best_two[:, -1:] - window

    def cheapest_screen(self, prepared_index: Index | None, tile_method: Method) -> Index | None:
        """Return the index of the cheapest screen, or None if tiles are cheaper than any."""
        dimensions = self.samples.dimensions
        speedup = index.integer_speedup(self.samples)
        integer_product_cost = dimensions / speedup if speedup else math.inf
        least_cost = tuning.TILE_COST + (integer_product_cost if tile_method == Method.BYTES else dimensions)

        best_index: Index | None = None
        if prepared_index:
            cost = self._projection_cost(prepared_index, index.code_width(self.samples, queries=math.inf))
            if cost < least_cost:
                least_cost = cost
                best_index = prepared_index

        new_bound: Bound | None = None
        cost = integer_product_cost + tuning.COMPARISON_COST + self._encoding_cost(tuning.QUANTISING_COST)
        if cost < least_cost:
            quantisation = QuantisationBound(self.samples.backend, self.centre)
            (passing,) = self._passing_shares(Index(quantisation, codes=None))
            cost += self._refinement_cost(passing)
            if cost < least_cost:
                least_cost = cost
                new_bound = quantisation

        if not prepared_index:
            cost, projection = self._new_projection(cost_to_beat=least_cost)
            if cost < least_cost:
                new_bound = projection
        return Index.for_one_call(new_bound, self.samples) if new_bound else best_index

    def _terms(self, distance: Tensor) -> Tensor:
        """Return the terms [S, pilot, queries] for squared distances [pilot, queries]."""
        return self.terms.of_pairs(self.i[None], self.j[:, None], distance)

    def _passing_shares(self, candidate: Index) -> list[float]:
        """Return the share of pairs that passes each stage of a screen."""
        bound = candidate.bound
        shares = []
        for lower_bound in bound.lower_bounds(bound.encode(self.x), candidate.codes_of(self.j, self.pilot)):
            ruled_out = (self._terms(lower_bound) < self.cutoff).all(0)
            shares.append(1 - int(ruled_out.sum()) / ruled_out.numel())
        return shares

    def _refinement_cost(self, passing_share: float) -> float:
        one_refinement = tuning.REFINEMENT_DIMENSION_COST * self.samples.dimensions + tuning.REFINEMENT_PAIR_COST
        return passing_share * one_refinement

    def _encoding_cost(self, cost_per_value: float) -> float:
        """Return the cost of encoding all the queries and samples, shared among their pairs."""
        return cost_per_value * self.samples.dimensions * (1 / self.query_count + 1 / self.samples.count)

    def _projection_cost(self, candidate: Index, width: int) -> float:
        """Return the cost of screening with projected codes that already exist, and of refining what passes."""
        passing_head, passing_tail = self._passing_shares(candidate)
        head_cost = tuning.HEAD + tuning.COMPARISON_COST
        tail_cost = passing_head * (tuning.TAIL_ENTRY_COST * width + tuning.TAIL_PAIR_COST)
        return head_cost + tail_cost + self._refinement_cost(passing_tail)

    def _new_projection(self, cost_to_beat: float) -> tuple[float, Bound | None]:
        """Fit a projection and return it with its cost, unless one of two quick checks shows that it cannot pay."""
        width = index.code_width(self.samples, self.query_count)
        whole_fitting_cost = tuning.FIT_OVERHEAD + tuning.FIT_COST * width**2 * self.samples.dimensions
        fitting_cost = whole_fitting_cost / (self.query_count * self.samples.count)
        encoding_cost = self._encoding_cost(cost_per_value=width)
        best_screening_cost = tuning.HEAD + tuning.COMPARISON_COST + self._refinement_cost(tuning.GOOD_PASSING_SHARE)
        if not width or fitting_cost + encoding_cost + best_screening_cost >= cost_to_beat:
            return math.inf, None

        rough_width = min(tuning.CODE_WIDTHS)
        stride = max(1, len(self.pilot) // (tuning.ROUGH_FITTED_PER_DIRECTION * rough_width))
        rough = ProjectionBound.fit(self.samples.backend, self.pilot[::stride], self.centre, rough_width, iterations=1)
        if self._passing_shares(Index(rough, codes=None))[-1] > tuning.HOPELESS_SHARE:
            return math.inf, None

        # The fitting is paid for by now, so it no longer counts against this screen.
        bound = index.quick_to_encode(index.fit_projection(self.samples, self.centre, width))
        return encoding_cost + self._projection_cost(Index(bound, codes=None), width), bound
