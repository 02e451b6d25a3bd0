"""The Parzen loops on Triton kernels. `backend.Backend` describes each function.

A GPU cannot tighten a query's reach as it goes, so it looks twice: once for a promising sample, whose exact term
sets the reach, and once for the pairs within that reach.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lapgan_fast.kernels import checksums as checksum_kernels
from lapgan_fast.kernels import distances, launch, marks, parzen, products
from lapgan_fast.parzen import reference, soundness
from lapgan_fast.parzen.backend import JobShape, Product, Traits
from lapgan_fast.parzen.jobs import Job, Method, ProjectedCodes, ScreenFailed
from lapgan_fast.parzen.soundness import Rounding
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial, closest, merge
from lapgan_fast.parzen.tuning import HEAD
from lapgan_fast.sums import reduce_runs

# Torch's own kernels serve these.
byte_product, invert_cholesky = reference.byte_product, reference.invert_cholesky
quantise, rough_product = reference.quantise, reference.rough_product

_LEAST_SCREENED_JOB = 3e11
_SCREEN = {"QUERIES": 64, "SAMPLES": 128, "num_warps": 4, "num_stages": 2}
_PRODUCT = {"ROWS": 64, "COLUMNS": 128, "DEPTH": 32, "num_warps": 4, "num_stages": 3}
_DENSE = {"SAMPLES": 32, "QUERIES": 32, "num_warps": 4}
_MOST_PASSING = 1 / 64  # of all pairs: refining one costs as much as 64 in a dense tile
_FEW_MARKED = 2**16  # pairs that are quicker to refine than to start again
_ROW_TILE = 1024  # values that one program takes at a time, in the kernels that walk along rows
_MOST_SPLIT = 2**28  # values whose halves are held at once
_MOST_LISTED = 2**24  # refined pairs that are held at once, with up to four terms each
# A job's tile or marks take about a gigabyte at most. A screened pair takes one bit.
_SCREEN_JOB, _JOB_QUERIES, _STREAMED_SAMPLES = JobShape(2**14, 2**16), 2**12, 2**20
_LEAST_TILED_SAMPLES, _MOST_TILED_SAMPLES, _JOB_VALUES = 2**8, 2**14, 2**26
# In the second pass each job costs a hundred launches, so jobs are large.
_PAIR_JOB_QUERIES, _TILED_PAIRS, _SCREENED_PAIRS = 2**14, 2**24, 2**30
_LEAST_ERROR = 1e-9  # nats; a product's error is never assumed to be smaller


def traits() -> Traits:
    return Traits(
        only_streams=False,
        integer_speedup=0,
        probes=False,
        least_screened_job=_LEAST_SCREENED_JOB,
        fit_iterations=1,  # A second costs more in launches than it saves in refinement.
        code_rounding=soundness.HALF_CODE_ROUNDING,
    )


def rounding(dtype: torch.dtype, dimensions: int) -> Rounding:
    if dtype == torch.float64:
        return soundness.chained_rounding(dimensions)
    return soundness.tensor_core_rounding(dimensions / _PRODUCT["DEPTH"])


def _split(rows: Tensor, centre: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The halves, the scales and the squared norms."""
    rows, (count, depth) = rows if rows.stride(1) == 1 else rows.contiguous(), rows.shape
    padded, (height, width) = cdiv(depth, _PRODUCT["DEPTH"]) * _PRODUCT["DEPTH"], _row_tile(depth, 1024)
    shapes = {torch.float16: (count, 2, padded), torch.float32: (count,), torch.float64: (count,)}
    halves, scales, norms = (rows.new_empty(shape, dtype=dtype) for dtype, shape in shapes.items())
    arguments = (rows, None if centre is None else centre.float(), halves, scales, norms, count, depth, padded)
    launch.launch(
        products.split, cdiv(count, height), rows.device, *arguments, rows.stride(0), ROWS=height, DEPTH=width
    )
    return halves, scales, norms


def product(left: Tensor, centre: Tensor | None, right: Tensor) -> Product:
    if right.dtype == torch.float64:  # No setting of torch changes the rounding of this type.
        return reference.product(left, centre, right)
    out, norms = right.new_empty(len(left), len(right)), []
    right_halves, right_scales, _ = _split(right, None)
    height = max(1, _MOST_SPLIT // left.shape[1])
    for rows, part in zip(left.split(height), out.split(height)):
        halves, scales, squares = _split(rows, centre)
        programs = cdiv(len(rows), _PRODUCT["ROWS"]) * cdiv(len(right), _PRODUCT["COLUMNS"])
        arguments = (halves, scales, right_halves, right_scales, part, *part.shape, halves.shape[2])
        launch.launch(products.product, programs, left.device, *arguments, **_PRODUCT)
        norms.append(squares)
    return Product(out, norms[0] if len(norms) == 1 else torch.cat(norms))


def mix(weight: Tensor, rows: Tensor) -> Tensor:
    # A product keeps the digits near each column's largest value, so the rows' sizes move into their weights.
    sizes = torch.linalg.vector_norm(rows, torch.inf, 1).clamp_(min=soundness.FLOAT_UNDERFLOW)
    return product(weight * sizes, None, rows.T / sizes).dots


def _row_tile(length: int, widest: int = 256) -> tuple[int, int]:
    """The rows of a program, and the values of each that it takes at a time."""
    width = 16 if length <= 64 else widest
    return _ROW_TILE // width, width


def _refine(x: Tensor, y: Tensor, i: Tensor | None, j: Tensor | None) -> Tensor:
    i, j = (None if index is None else index.contiguous() for index in (i, j))
    count, (height, width) = len(y) if j is None else len(j), _row_tile(x.shape[1])
    out = x.new_empty(count, dtype=torch.float64)
    sizes = (count, len(y) // len(x) if j is None else 1, x.shape[1], x.stride(0), y.stride(0))
    launch.launch(distances.refine, cdiv(count, height), x.device, x, y, i, j, out, *sizes, PAIRS=height, DEPTH=width)
    return out


def grouped_distances(x: Tensor, y: Tensor) -> Tensor:
    return _refine(x, y, None, None).view(len(x), -1)


def weighted_displacement(x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor) -> Tensor:
    out, (height, width) = x.new_empty(len(i), x.shape[1], dtype=torch.float64), _row_tile(x.shape[1])
    operands = (x, y, *(values.contiguous() for values in (i, starts, j, weight)), out)
    programs, sizes = len(i) * cdiv(x.shape[1], width), (x.shape[1], x.stride(0), y.stride(0))
    launch.launch(distances.weighted_displacement, programs, x.device, *operands, *sizes, PAIRS=height, DEPTH=width)
    return out


def checksums(y: Tensor, keys: Tensor) -> Tensor:
    words = reference.words_of(y)
    out, (height, width) = y.new_empty(len(y), dtype=torch.int64), _row_tile(words.shape[1])
    arguments = (words, keys, out, *words.shape, words.stride(0))
    launch.launch(checksum_kernels.checksums, cdiv(len(y), height), y.device, *arguments, ROWS=height, DEPTH=width)
    return out


def job_shape(method: Method, dimensions: int) -> JobShape:
    if method.screens:
        return _SCREEN_JOB
    tiled_samples = max(_LEAST_TILED_SAMPLES, min(_MOST_TILED_SAMPLES, _JOB_VALUES // dimensions))
    return JobShape(_JOB_QUERIES, tiled_samples if method.has_tiles else _STREAMED_SAMPLES)


def pair_job_shape(method: Method, queries: int, dimensions: int, sigmas: int) -> JobShape:
    most_rows = max(1, _JOB_VALUES // dimensions)
    height = max(1, min(queries, most_rows, _PAIR_JOB_QUERIES))
    most_pairs = _SCREENED_PAIRS if method.screens else _TILED_PAIRS // sigmas
    return JobShape(height, min(most_pairs // height, most_rows))


def _in_float16(codes: ProjectedCodes) -> parzen.HalfCodes:
    """Whole codes, each scaled to a largest entry of one."""
    whole = torch.cat([codes.head, codes.tail], 1)
    whole[:, HEAD - 1] = 0  # The tail replaces the head's last entry.
    scale = torch.linalg.vector_norm(whole, torch.inf, 1, keepdim=True).clamp_(min=soundness.FLOAT_UNDERFLOW)
    entries = torch.div(whole, scale, out=torch.empty_like(whole, dtype=torch.float16))
    return parzen.HalfCodes(entries, scale[:, 0], codes.norm)


def _listed(words: Tensor, most: int, affordable: float) -> Iterator[tuple[Tensor, Tensor]]:
    """The (i, j) of the set bits of words [M, N / 32], `most` at a time. More than `affordable` fail the screen."""
    (height, width), ends = _row_tile(words.shape[1], 512), words.new_empty(len(words), dtype=torch.int64)
    programs, shape = cdiv(len(words), height), {"QUERIES": height, "WORDS": width, "num_warps": 8}
    launch.launch(marks.count, programs, words.device, words, ends, *words.shape, **shape)
    if (count := int(ends.cumsum_(0)[-1])) > affordable:
        raise ScreenFailed
    for first in range(0, count, most):
        i, j = (ends.new_empty(min(most, count - first)) for _ in "ij")
        launch.launch(marks.expand, programs, words.device, words, ends, i, j, first, len(i), *words.shape, **shape)
        yield i, j


class _Scan:
    """Without `trusting`, every pair that matters is refined. With `may_fail`, a poor screen raises ScreenFailed."""

    def __init__(self, job: Job, trusting: bool = True, may_fail: bool = True) -> None:
        self.job, self.method, self.trusting, self.may_fail = job, job.plan.method, trusting, may_fail
        self.shape: dict[str, Any] = _SCREEN if self.method.screens else _DENSE
        self.codes = [_in_float16(codes) for codes in (job.x_codes, job.y_codes) if isinstance(codes, ProjectedCodes)]
        self.tile: Tensor | None = None
        self.x_norms: Tensor | None = None
        self.y_norms: Tensor | None = None
        self.direct_rows: tuple[Tensor | None, Tensor | None] = (None, None)
        if job.centre is not None:
            centred = job.x - job.centre
            self.tile, self.y_norms = product(job.y, job.centre, centred)
            self.x_norms = torch.linalg.vector_norm(centred, dim=1, dtype=torch.float64).square()
        elif self.method == Method.DIRECT:
            self.tile = job.x.new_empty(len(job.y), len(job.x))
            self.direct_rows = (job.x, job.y.to(job.x.dtype).contiguous())

    def _problem(self, floor: Tensor) -> parzen.Problem:
        job, plan, terms = self.job, self.job.plan, self.job.terms
        per_nat = 1 / terms.query_precision
        allowed = plan.budget * per_nat if self.trusting else torch.full_like(per_nat, -torch.inf)
        reach_in_nats = plan.window - floor
        if self.x_norms is not None and self.y_norms is not None and self.trusting:
            # A pair out of reach stays in the tile, so the sum loses not its term but only that term's error.
            likely = rounding(plan.compute_dtype, job.x.shape[1]).likely
            error = likely * (self.x_norms + self.y_norms.max()) * terms.query_precision
            reach_in_nats += error.nan_to_num(1).clamp(_LEAST_ERROR, 1).log()
        reach = reach_in_nats * per_nat * (1 + soundness.FLOAT_MARGIN) + soundness.FLOAT_UNDERFLOW
        limits = torch.stack([per_nat * (1 - soundness.FLOAT_MARGIN), reach, allowed])
        per_nat, reach, allowed = limits.to(torch.float32 if self.tile is None else plan.compute_dtype)
        return parzen.Problem(
            queries=len(job.x),
            samples=len(job.y),
            sigmas=len(per_nat),
            sample_precision=terms.sample_precision,
            log_weight=terms.log_weight,
            left_out=terms.left_out,
            per_nat=per_nat,
            reach=reach,
            allowed=allowed,
        )

    def _launch(self, floor: Tensor, out: Tensor, find_candidates: bool) -> None:
        """Fills `out` with each band's best candidate, or else with a mark for each pair that must be refined."""
        job, problem = self.job, self._problem(floor)
        programs = cdiv(len(job.x), self.shape["QUERIES"]) * cdiv(len(job.y), self.shape["SAMPLES"])
        constants = {"FIND_CANDIDATES": find_candidates, **self.shape}
        if self.codes:
            width = self.codes[0].entries.shape[1]
            constants |= {"WIDTH": width, "DEPTH": 32 if width % 128 else 64}
            launch.launch(parzen.screen, programs, job.x.device, *self.codes, problem, out, **constants)
            return
        worst, likely = rounding(job.plan.compute_dtype, job.x.shape[1])
        # Direct differences need no trust: only an overflow or a NaN makes them doubtful.
        errors = (worst, 0.0, 0.0) if self.method == Method.DIRECT else (worst, likely, job.plan.relative + likely / 2)
        operands = (*self.direct_rows, self.x_norms, self.y_norms, self.tile, problem, out, job.x.shape[1])
        launch.launch(
            parzen.dense, programs, job.x.device, *operands, *errors, UNDERFLOW=soundness.FLOAT_UNDERFLOW, **constants
        )

    def raised_floor(self, k: int) -> Tensor:
        """The job's floor, or the k-th largest exact term among promising samples where that is higher."""
        job, bands = self.job, cdiv(len(self.job.y), self.shape["SAMPLES"])
        if self.method == Method.STREAM or (self.method == Method.DIRECT and self.trusting) or bands < k:
            return job.floor
        cost, width = job.x.new_empty(len(job.x), bands, dtype=torch.float32), self.shape["SAMPLES"]
        self._launch(job.floor, cost, find_candidates=True)
        cost, band = cost.topk(min(bands, 2 * k + 1), largest=False)
        j = torch.add(cost.view(torch.int32) & width - 1, band, alpha=width).clamp(max=len(job.y) - 1)
        i = torch.arange(len(job.x), device=j.device)[:, None].expand_as(j)
        terms = job.terms.of_pairs(i, j, _refine(job.x, job.y, i.reshape(-1), j.reshape(-1)).view_as(j))
        terms = terms.masked_fill((cost >= parzen.NO_COST.value) | terms.isnan(), -torch.inf)
        return torch.maximum(job.floor, terms.amax(2) if k == 1 else terms.topk(k).values[..., -1])

    def _doubtful(self, floor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pieces of (i, j). There are several when a collapsed generator leaves every pair in doubt."""
        job, device, most = self.job, self.job.x.device, max(_MOST_LISTED // cdiv(len(floor), 4), 1)
        if self.method == Method.STREAM:
            for start in range(0, count := len(job.x) * len(job.y), most):
                pair = torch.arange(start, min(start + most, count), device=device)
                if job.terms.left_out is not None:
                    pair = pair[pair % len(job.y) != job.terms.left_out[pair // len(job.y)]]
                yield pair // len(job.y), pair % len(job.y)
            return
        words = job.x.new_empty(len(job.x), cdiv(len(job.y), 32), dtype=torch.int32)
        self._launch(floor, words, find_candidates=False)
        affordable = max(_MOST_PASSING * len(job.x) * len(job.y), _FEW_MARKED)
        yield from _listed(words, most, affordable if self.method.screens and self.may_fail else math.inf)

    def refined(self, floor: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Pieces of (i, j, distance), in the order of i and then j. Afterwards the tile holds what is trusted."""
        for i, j in self._doubtful(floor):
            if len(i):
                yield i, j, (distance := _refine(self.job.x, self.job.y, i, j))
                # Only now, so that the caller's launches overlap the refinement.
                if not math.isfinite(distance.max().item()):
                    raise FloatingPointError


def _folded(job: Job, tile: Tensor) -> list[Partial]:
    sigmas, queries = job.floor.shape
    blocks = sigmas * cdiv(queries, _DENSE["QUERIES"])
    per_split = max(256, next_power_of_2(cdiv(len(tile), min(64, cdiv(2048, blocks)))))
    peak, total = job.floor.new_empty(2, cdiv(len(tile), per_split), sigmas, queries)
    terms = (job.terms.query_precision, job.terms.sample_precision, job.terms.log_weight)
    arguments = (tile, *terms, peak, total, sigmas, queries, len(tile), per_split)
    launch.launch(parzen.fold, len(peak) * blocks, tile.device, *arguments, **_DENSE)
    return [*map(Partial, peak, total)]


def sums(job: Job, most_pairs: int) -> tuple[Partial, Pairs | None]:
    scan, parts, queries = _Scan(job), [], torch.arange(len(job.x) + 1, device=job.x.device)
    for i, j, distance in scan.refined(scan.raised_floor(1)):
        starts, terms = torch.searchsorted(i, queries), job.terms.of_pairs(i, j, distance)
        peak = reduce_runs(terms, starts, "max")
        parts.append(Partial(peak, reduce_runs((terms - peak.nan_to_num(neginf=0)[:, i]).exp_(), starts)))
    parts += [] if scan.tile is None else _folded(job, scan.tile)
    return merge(parts or [Partial.empty(job.floor.contiguous())]), None


def neighbours(job: Job, k: int) -> Neighbours:
    scan, parts = _Scan(job, trusting=False), []
    for i, j, distance in scan.refined(scan.raised_floor(k)):
        by_distance = distance.argsort(stable=True)
        order = by_distance[i[by_distance].argsort(stable=True)]
        rank = torch.arange(len(i), device=i.device) - torch.searchsorted(i, i)
        kept, found = rank < k, Neighbours.empty(job.floor, len(job.x), k)
        found.distance[i[kept], rank[kept]], found.index[i[kept], rank[kept]] = distance[order[kept]], j[order[kept]]
        parts.append(found)
    return closest(parts or [Neighbours.empty(job.floor, len(job.x), k)], k)


def pairs(job: Job) -> Iterator[Pairs | Tensor]:
    scan = _Scan(job, may_fail=False)
    yield from map(Pairs._make, scan.refined(job.floor))
    if scan.tile is not None:
        yield scan.tile
