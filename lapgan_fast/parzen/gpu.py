"""The Parzen loops on Triton kernels, with the functions of `cpu`.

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
from lapgan_fast.parzen.bound import HEAD, Codes
from lapgan_fast.parzen.plan import Job, Method, Rounding, ScreenFailed
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial, closest, merge
from lapgan_fast.sums import reduce_runs

# float16 rounds each factor to 10 bits after the point, and the accumulator rounds toward zero.
SCREEN_ERROR = 2 * 2**-11 + 2**-12
# Multiply-adds that a dense product gets through while the host plans a screen.
PLANNING_COST = 3e11
FIT_ITERATIONS = 1  # A second costs more in launches than it saves in refinement.

_SCREEN = {"QUERIES": 64, "SAMPLES": 128, "num_warps": 4, "num_stages": 2}
_PRODUCT = {"ROWS": 64, "COLUMNS": 128, "DEPTH": 32, "num_warps": 4, "num_stages": 3}
_DENSE = {"SAMPLES": 32, "QUERIES": 32, "num_warps": 4}
_MOST_PASSING = 1 / 64  # of all pairs: refining one costs as much as 64 in a dense tile
_FEW_MARKED = 2**16  # pairs that are quicker to refine than to start again
_ROW_TILE = 1024  # values that one program takes at a time, in the kernels that walk along rows
_MOST_SPLIT = 2**28  # values whose halves are held at once
_MOST_LISTED = 2**24  # refined pairs that are held at once, with up to four terms each


def rounding(real: torch.dtype, dimensions: int) -> Rounding:
    """Three float16 products lose 20 units, and tensor cores round toward zero within each stretch of the depth."""
    unit, stretches = torch.finfo(real).eps / 2, dimensions / _PRODUCT["DEPTH"]
    if real == torch.float64:  # cuBLAS may add all terms in one chain.
        return Rounding((16 + dimensions) * unit, (16 + 2 * dimensions**0.5) * unit)
    return Rounding((160 + 2 * stretches) * unit, (24 + 2 * stretches**0.5) * unit)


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


def product(left: Tensor, centre: Tensor | None, right: Tensor) -> tuple[Tensor, Tensor]:
    if right.dtype == torch.float64:  # No setting of torch changes the rounding of this type.
        left = left.double() if centre is None else left.double() - centre
        return left @ right.T, torch.linalg.vecdot(left, left)
    out, theirs, norms = right.new_empty(len(left), len(right)), _split(right, None)[:2], []
    height = max(1, _MOST_SPLIT // left.shape[1])
    for rows, part in zip(left.split(height), out.split(height)):
        halves, scales, squares = _split(rows, centre)
        programs = cdiv(len(rows), _PRODUCT["ROWS"]) * cdiv(len(right), _PRODUCT["COLUMNS"])
        arguments = (halves, scales, *theirs, part, *part.shape, halves.shape[2])
        launch.launch(products.product, programs, left.device, *arguments, **_PRODUCT)
        norms.append(squares)
    return out, norms[0] if len(norms) == 1 else torch.cat(norms)


def mix(weight: Tensor, rows: Tensor) -> Tensor:
    # A product keeps the digits near each column's largest value, so the rows' sizes move into their weights.
    sizes = torch.linalg.vector_norm(rows, torch.inf, 1).clamp_(min=1e-30)
    return product(weight * sizes, None, rows.T / sizes)[0]


def rough_product(left: Tensor, right: Tensor) -> Tensor:
    return (left @ right.T).float()


def invert_cholesky(gram: Tensor) -> Tensor:
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)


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


def pull(x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor) -> Tensor:
    out, (height, width) = x.new_empty(len(i), x.shape[1], dtype=torch.float64), _row_tile(x.shape[1])
    operands = (x, y, *(values.contiguous() for values in (i, starts, j, weight)), out)
    programs, sizes = len(i) * cdiv(x.shape[1], width), (x.shape[1], x.stride(0), y.stride(0))
    launch.launch(distances.pull, programs, x.device, *operands, *sizes, PAIRS=height, DEPTH=width)
    return out


def checksums(y: Tensor, keys: Tensor) -> Tensor:
    words = y.view({1: torch.uint8, 2: torch.int16}.get(y.element_size(), torch.int32))
    out, (height, width) = y.new_empty(len(y), dtype=torch.int64), _row_tile(words.shape[1])
    arguments = (words, keys, out, *words.shape, words.stride(0))
    launch.launch(checksum_kernels.checksums, cdiv(len(y), height), y.device, *arguments, ROWS=height, DEPTH=width)
    return out


def chunk(method: Method, dimensions: int) -> tuple[int, int]:
    """A job's tile and marks take about a gigabyte at most."""
    if method == Method.SCREEN:
        return 2**14, 2**16
    return 2**12, max(2**8, min(2**14, 2**26 // dimensions)) if method != Method.STREAM else 2**20


def _in_float16(codes: Codes) -> tuple[Tensor, Tensor, Tensor]:
    """Whole codes, each scaled to a largest entry of one, the scales, and the norms."""
    whole = torch.cat([codes.head, codes.tail], 1)
    whole[:, HEAD - 1] = 0  # The tail replaces the head's last entry.
    scale = torch.linalg.vector_norm(whole, torch.inf, 1, keepdim=True).clamp_(min=1e-30)
    return torch.div(whole, scale, out=torch.empty_like(whole, dtype=torch.float16)), scale[:, 0], codes.norm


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
    def __init__(self, job: Job, trusting: bool = True, may_fail: bool = True) -> None:
        self.job, self.method, self.trusting, self.may_fail = job, job.plan.method, trusting, may_fail
        self.shape: dict[str, Any] = _SCREEN if self.method == Method.SCREEN else _DENSE
        self.tile: Tensor | None = None
        self.rows: tuple[Tensor, Tensor] | None = None
        self.norms: tuple[Tensor, Tensor] | None = None
        self.codes = [_in_float16(codes) for codes in job.codes or ()]
        if job.centre is not None:
            centred = job.x - job.centre
            self.tile, y_norms = product(job.y, job.centre, centred)
            self.norms = (torch.linalg.vector_norm(centred, dim=1, dtype=torch.float64).square(), y_norms)
        elif self.method == Method.DIRECT:
            self.tile = job.x.new_empty(len(job.y), len(job.x))
            self.rows = (job.x, job.y.to(job.x.dtype).contiguous())

    def _look(self, floor: Tensor, *results: Tensor | None) -> None:
        job, plan = self.job, self.job.plan
        unit = 1 / job.terms.a
        allowed = plan.budget * unit if self.trusting else torch.full_like(unit, -torch.inf)
        worst, likely = rounding(plan.real, job.x.shape[1])
        reach = plan.window - floor
        if self.norms and self.trusting:
            # A pair out of reach stays in the tile, so the sum loses not its term but only that term's error.
            error = likely * (self.norms[0] + self.norms[1].max()) * job.terms.a
            reach += error.nan_to_num(1).clamp(1e-9, 1).log()
        limits = torch.stack([unit * (1 - 1e-6), reach * unit * (1 + 1e-6) + 1e-30, allowed], 1)
        limits = limits.to(torch.float32 if self.tile is None else plan.real)
        judged = (len(job.x), len(job.y), len(unit), *job.terms[1:], limits, *results)
        programs = cdiv(len(job.x), self.shape["QUERIES"]) * cdiv(len(job.y), self.shape["SAMPLES"])
        if job.codes:
            width = self.codes[0][0].shape[1]
            depths = {"WIDTH": width, "DEPTH": 32 if width % 128 else 64}
            launch.launch(parzen.screen, programs, job.x.device, *self.codes, judged, **depths, **self.shape)
        else:
            # Direct differences need no trust: only an overflow or a NaN makes them doubtful.
            errors = (worst, likely, plan.relative + likely / 2) if self.method == Method.DENSE else (worst, 0.0, 0.0)
            rows, norms = self.rows or (None, None), self.norms or (None, None)
            arguments = (*rows, *norms, self.tile, judged, job.x.shape[1], *errors)
            launch.launch(parzen.dense, programs, job.x.device, *arguments, **self.shape)

    def raised_floor(self, k: int) -> Tensor:
        """The job's floor, or the k-th largest exact term among promising samples where that is higher."""
        job, bands = self.job, cdiv(len(self.job.y), self.shape["SAMPLES"])
        if self.method == Method.STREAM or (self.method == Method.DIRECT and self.trusting) or bands < k:
            return job.floor
        cost, width = job.x.new_empty(len(job.x), bands, dtype=torch.float32), self.shape["SAMPLES"]
        self._look(job.floor, cost, None)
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
                if job.terms.skip is not None:
                    pair = pair[pair % len(job.y) != job.terms.skip[pair // len(job.y)]]
                yield pair // len(job.y), pair % len(job.y)
            return
        words = job.x.new_empty(len(job.x), cdiv(len(job.y), 32), dtype=torch.int32)
        self._look(floor, None, words)
        affordable = max(_MOST_PASSING * len(job.x) * len(job.y), _FEW_MARKED)
        yield from _listed(words, most, affordable if self.method == Method.SCREEN and self.may_fail else math.inf)

    def refined(self, floor: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Pieces of (i, j, distance), in the order of i and then j. Afterwards the tile holds what is trusted."""
        for i, j in self._doubtful(floor):
            if len(i):
                yield i, j, (distance := _refine(self.job.x, self.job.y, i, j))
                # Only now, so that the caller's launches overlap the refinement.
                if not math.isfinite(distance.max().item()):
                    raise FloatingPointError


def _folded(job: Job, tile: Tensor) -> list[Partial]:
    sigmas, queries = job.terms.a.shape
    blocks = sigmas * cdiv(queries, _DENSE["QUERIES"])
    per_split = max(256, next_power_of_2(cdiv(len(tile), min(64, cdiv(2048, blocks)))))
    peak, total = job.floor.new_empty(2, cdiv(len(tile), per_split), sigmas, queries)
    arguments = (tile, *job.terms[:3], peak, total, sigmas, queries, len(tile), per_split)
    launch.launch(parzen.fold, len(peak) * blocks, tile.device, *arguments, **_DENSE)
    return [*map(Partial, peak, total)]


def sums(job: Job) -> Partial:
    scan, parts, queries = _Scan(job), [], torch.arange(len(job.x) + 1, device=job.x.device)
    for i, j, distance in scan.refined(scan.raised_floor(1)):
        starts, terms = torch.searchsorted(i, queries), job.terms.of_pairs(i, j, distance)
        peak = reduce_runs(terms, starts, "max")
        parts.append(Partial(peak, reduce_runs((terms - peak.nan_to_num(neginf=0)[:, i]).exp_(), starts)))
    parts += [] if scan.tile is None else _folded(job, scan.tile)
    return merge(parts or [Partial.empty(job.floor.contiguous())])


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
