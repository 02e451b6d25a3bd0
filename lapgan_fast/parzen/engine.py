"""One set of samples: what is prepared of them, the choice of a plan, and the walk over chunks. No gradients here."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lapgan_fast import backends
from lapgan_fast.parzen import bound, cpu, plan, reference
from lapgan_fast.parzen.bound import Codes
from lapgan_fast.parzen.plan import Job, Method, Plan
from lapgan_fast.parzen.terms import Neighbours, Partial, Terms, closest, merge

Result = TypeVar("Result")

_PILOT = 1024  # samples that stand for all in the centre and in probes
_FITTED = 3072  # samples that the basis is fitted to
_KEPT_CODES = 2**16  # Unless prepared, codes of more samples than this are made chunk by chunk and dropped.


def kernels_for(forced: str, device: torch.device) -> Any:
    name = backends.resolve(forced, device)
    if name in ("cpu", "reference"):
        return cpu if name == "cpu" else reference
    from lapgan_fast.parzen import gpu

    return gpu


def slices(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _spaced(count: int, wanted: int, device: torch.device) -> Tensor:
    return torch.arange(min(wanted, count), device=device) * count // min(wanted, count)


def require_finite(samples: Tensor) -> None:
    for rows in slices(len(samples), max(1, 2**22 // samples.shape[1])):
        if not (finite := samples[rows].isfinite().all(1)).all():
            raise ValueError(f"samples[{rows.start + int(finite.byte().argmin())}] has a value that is not finite")


class Queries(NamedTuple):
    """A call, planned."""

    x: Tensor  # [M, D], with zeros for spoiled rows
    spoiled: Tensor | None  # [M], the rows that were not finite
    terms: Terms
    plan: Plan


class Engine:
    def __init__(self, samples: Tensor, forced: str, prepared: bool = False) -> None:
        """samples is [N, D]. A prepared engine keeps the codes of all samples, and counts their cost as paid."""
        self.samples = samples.detach() if samples.stride(1) == 1 else samples.detach().contiguous()
        self.kernels = kernels_for(forced, samples.device)
        self.prepared = prepared
        self._basis: Tensor | None = None
        self._codes: Codes | None = None
        self._in_range, self._spread = True, 0.0
        if prepared and len(samples) and (width := self._code_width(math.inf)):
            self._fit(width)
            parts = [self._encode(self.samples[rows]) for rows in slices(len(self.samples), _KEPT_CODES)]
            self._codes = Codes(*map(torch.cat, zip(*parts))) if len(parts) > 1 else parts[0]
            if self._codes.norm.isnan().any():
                require_finite(self.samples)

    @property
    def has_codes(self) -> bool:
        return self._codes is not None

    def reading(self, samples: Tensor) -> "Engine":
        """This engine, on equal samples that may lie elsewhere in memory."""
        engine = copy.copy(self)
        engine.samples = samples
        return engine

    @functools.cached_property
    def _pilot(self) -> tuple[Tensor, Tensor]:
        index = _spaced(len(self.samples), min(_PILOT, max(128, 2**23 // self.samples.shape[1])), self.samples.device)
        return index, self.samples[index]

    @functools.cached_property
    def centre(self) -> Tensor:
        """[D]: near the mean. Distances do not depend on it, but the rounding of products and bounds does."""
        rows = self._pilot[1]
        rows = rows[:: max(1, len(rows) // 256)].double()
        mean = rows.mean(0)
        spread = torch.linalg.vector_norm(rows - mean, dim=1).cpu().median().item() / math.sqrt(rows.shape[1])
        if not math.isfinite(largest := torch.linalg.vector_norm(mean, torch.inf).item()):
            require_finite(self.samples)
        self._spread = spread
        self._in_range = (spread == 0 or 1e-9 < spread < 1e9) and largest < 1e12
        # Flat images would make all of a product's terms equal, and their roundings add up instead of cancelling.
        jitter = torch.arange(len(mean), dtype=mean.dtype, device=mean.device).square().sin()
        centre = mean + 0.02 * spread * jitter
        return centre if self.samples.dtype == torch.float64 or not self._in_range else centre.float()

    def _float32_has_range(self) -> bool:
        return self.centre is not None and self._in_range

    def _code_width(self, queries: float) -> int:
        width = 0 if self.kernels is reference else plan.code_width(queries, *self.samples.shape)
        return width if width and self._float32_has_range() else 0

    def _fit(self, width: int) -> None:
        if self._basis is None:
            rows = self.samples[_spaced(len(self.samples), min(_FITTED, 12 * width), self.samples.device)]
            basis = bound.fit(self.kernels, rows, self.centre, width, self.kernels.FIT_ITERATIONS)
            # An outlier may have overflowed, and no basis is a valid one. Refining finds a sample that is not finite.
            self._basis = torch.where(basis.sum().isfinite(), basis, 0)

    def _encode(self, rows: Tensor) -> Codes:
        assert self._basis is not None
        return bound.encode(self.kernels, rows, self.centre, self._basis)

    def _choose(self, x: Tensor, terms: Terms, window: float) -> Method:
        fallback = plan.without_codes(len(x), *self.samples.shape)
        width = self._code_width(math.inf if self.prepared else len(x))
        if not width or math.isinf(window):
            return fallback
        if self.prepared and len(x) <= plan.FEW_QUERIES:
            return Method.SCREEN
        if self.kernels is not cpu:  # On a GPU a probe costs as much as the screen, so the screen is simply tried.
            if not self.prepared and len(x) * self.samples.numel() < self.kernels.PLANNING_COST:
                return fallback
            # Much is sure to pass a window that spans half of a typical squared distance.
            if window > terms.a.min().item() * self._spread**2 * x.shape[1] and terms.b is None:
                return fallback
            self._fit(width)
            return Method.SCREEN

        # A few queries against the pilot. Its best terms are lower than the real ones, so this overstates what passes.
        chosen, (j, pilot) = _spaced(len(x), 16, x.device), self._pilot
        probes = x[chosen].to(self.centre.dtype)
        centred = probes - self.centre
        dots, norms = self.kernels.product(pilot, self.centre, centred)
        distance = norms[:, None] + centred.square().sum(1) - 2 * dots
        # The runner-up, since a query may be in the pilot and left out.
        cutoff = terms.of_pairs(chosen[None], j[:, None], distance).topk(2, dim=1).values[:, 1:] - window

        def passing(x_codes: Codes, y_codes: Codes) -> list[float]:
            bounds = torch.stack(bound.lower_bounds(self.kernels, x_codes, y_codes))
            passed = (terms.of_pairs(chosen[None, None], j[:, None], bounds) >= cutoff[:, None]).any(0)
            return [count / passed[0].numel() for count in passed.sum((1, 2)).tolist()]

        if not self.prepared:  # A rough basis tells in milliseconds whether a good one is worth fitting.
            rough = bound.fit(self.kernels, pilot[::4], self.centre, 2 * bound.HEAD, iterations=1)
            if passing(*(bound.encode(self.kernels, rows, self.centre, rough) for rows in (probes, pilot)))[1] > 0.75:
                return fallback
        self._fit(width)
        shares = passing(self._encode(probes), self._codes.part(j) if self._codes else self._encode(pilot))
        return Method.SCREEN if plan.screening_pays(shares[0], shares[1], width, x.shape[1]) else fallback

    def plan(self, x: Tensor, terms: Terms, tol: float | None) -> Queries:
        """With no tol, for neighbours, whose window is zero."""
        x, spoiled, count = x.detach(), None, max(len(self.samples), 1)
        wide = torch.float64 in (x.dtype, self.samples.dtype) or x.numel() * count <= plan.SMALL_JOB
        if x.is_floating_point() and x.numel():
            largest = torch.stack(torch.aminmax(x)).abs().max().item()
            if not math.isfinite(largest):
                spoiled = ~x.isfinite().all(1)
                x = x.masked_fill(spoiled[:, None], 0)
                largest = x.abs().max().item()
            wide = wide or largest > 1e12
        method = Method.STREAM
        if self.kernels is not reference and len(x) and len(self.samples):
            window = 0.0 if tol is None else plan.make(method, wide, tol, terms, count).window
            imprecise = tol is not None and not plan.float32_suffices(terms, tol, count)
            method = self._choose(x, terms, window)
            wide = wide or imprecise or (method != Method.STREAM and not self._float32_has_range())
        made = plan.make(method, wide, tol or 0.0, terms, count)
        return Queries(x, spoiled, terms, made._replace(window=0.0) if tol is None else made)

    def jobs(self, queries: Queries, floor: Tensor, size: tuple[int, int]) -> Iterator[tuple[slice, slice, Job]]:
        """Chunks of at most `size` queries and samples. Each reads `floor` [S, M] as it then stands."""
        chosen = queries.plan
        centre = self.centre.to(chosen.real) if chosen.method == Method.DENSE else None
        x_codes = y_codes = None
        if chosen.method == Method.SCREEN:
            if self._codes is None and len(self.samples) <= _KEPT_CODES:
                self._codes = self._encode(self.samples)
            x_codes = self._encode(queries.x if queries.x.stride(1) == 1 else queries.x.contiguous())
        for columns in slices(len(self.samples), size[1]):
            y = self.samples[columns]
            if x_codes:
                y_codes = self._codes.part(columns) if self._codes else self._encode(y)
            for rows in slices(len(queries.x), size[0]):
                x = queries.x[rows].to(chosen.real).contiguous()
                codes = (x_codes.part(rows), y_codes) if x_codes and y_codes else None
                yield rows, columns, Job(chosen, x, y, queries.terms.part(rows, columns), floor[:, rows], centre, codes)

    def _guarded(self, queries: Queries, run: Callable[[Queries], Result]) -> tuple[Queries, Result]:
        """A distance that is not finite is a bad sample, or else an overflow that float64 may avoid."""
        for attempt in (queries, queries._replace(plan=queries.plan._replace(real=torch.float64, relative=0.0))):
            try:
                return attempt, run(attempt)
            except plan.ScreenFailed:
                return self._guarded(attempt._replace(plan=attempt.plan._replace(method=Method.DENSE)), run)
            except FloatingPointError:
                pass
            require_finite(self.samples)
        raise ValueError("a squared distance between x and samples overflows float64")

    def _chunk(self, queries: Queries) -> tuple[int, int]:
        return self.kernels.chunk(queries.plan.method, self.samples.shape[1])

    def sums(self, x: Tensor, terms: Terms, tol: float) -> tuple[Queries, Partial]:
        """The sum over all samples, and the plan that gave it. Spoiled rows have a NaN peak and a total of one."""

        def run(queries: Queries) -> Partial:
            peak, total, _ = Partial.empty(terms.a.new_empty(terms.a.shape))
            for rows, columns, job in self.jobs(queries, peak, self._chunk(queries)):
                before = [Partial(peak[:, rows], total[:, rows])] if columns.start else []
                peak[:, rows], total[:, rows], _ = merge([*before, self.kernels.sums(job)])
            if queries.spoiled is not None:
                peak[:, queries.spoiled], total[:, queries.spoiled] = torch.nan, 1
            return Partial(peak, total)

        return self._guarded(self.plan(x, terms, tol), run)

    def nearest(self, x: Tensor, k: int, skip: Tensor | None = None) -> Neighbours:
        """Spoiled rows get NaN distances and indices of -1."""
        terms = Terms(x.new_ones(1, len(x), dtype=torch.float64), skip=skip)

        def run(queries: Queries) -> Neighbours:
            (distance, index), floor = Neighbours.empty(terms.a, len(x), k), terms.a * -torch.inf
            for rows, columns, job in self.jobs(queries, floor, self._chunk(queries)):
                found = self.kernels.neighbours(job, min(k, len(job.y)))
                found = Neighbours(found.distance, found.index + columns.start)
                distance[rows], index[rows] = closest([Neighbours(distance[rows], index[rows]), found], k)
                floor[0, rows] = -distance[rows, -1]
            if queries.spoiled is not None:
                distance[queries.spoiled], index[queries.spoiled] = torch.nan, -1
            return Neighbours(distance, index)

        return self._guarded(self.plan(x, terms, None), run)[1]
