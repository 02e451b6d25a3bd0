"""The Parzen loops on Triton kernels, with the functions of `cpu`.

A GPU cannot tighten a query's reach as it goes, so it looks twice: once for a promising sample, whose exact term
sets the reach, and once for the pairs within that reach.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lapgan_fast.kernels import distances, launch, parzen
from lapgan_fast.parzen.bound import HEAD
from lapgan_fast.parzen.plan import Job, Method, Rounding
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial, closest, merge
from lapgan_fast.sums import reduce_runs, runs

# TF32 cuts each factor to 10 bits after the point, and the accumulator rounds toward zero.
SCREEN_ERROR = 2 * 2**-10 + 2**-12

_SCREEN = {"SAMPLES": 128, "QUERIES": 64, "num_warps": 8, "num_stages": 3}
_DENSE = {"SAMPLES": 32, "QUERIES": 32, "num_warps": 4}
_ROW_TILE = 1024  # values of pairs that one program refines or pulls at a time
_MOST_LISTED = 2**24  # terms of refined pairs that are held at once


def _product_tile(real: torch.dtype) -> dict[str, Any]:
    if real == torch.float64:
        return {"PRECISION": "ieee", "ROWS": 64, "COLUMNS": 32, "DEPTH": 16, "num_warps": 4, "num_stages": 2}
    # With 128 rows, the three products' operands spill on sm_80.
    return {"PRECISION": "tf32x3", "ROWS": 64, "COLUMNS": 64, "DEPTH": 32, "num_warps": 8, "num_stages": 2}


def rounding(real: torch.dtype, dimensions: int) -> Rounding:
    """Three TF32 products lose 20 units, and tensor cores round toward zero within each stretch of the depth."""
    unit, stretches = torch.finfo(real).eps / 2, dimensions / _product_tile(real)["DEPTH"]
    return Rounding((160 + stretches) * unit, (48 + 2 * stretches**0.5) * unit)


def product(left: Tensor, centre: Tensor | None, right: Tensor) -> tuple[Tensor, Tensor]:
    left, right = left if left.stride(1) == 1 else left.contiguous(), right.contiguous()
    if left.dtype == torch.float64 or right.dtype == torch.float64:
        left = left.to(right.dtype)  # Triton's float64 product takes no narrower loads.
    out, norms = right.new_empty(len(left), len(right)), right.new_empty(len(left), dtype=torch.float64)
    shape = _product_tile(right.dtype)
    programs = cdiv(len(left), shape["ROWS"]) * cdiv(len(right), shape["COLUMNS"])
    operands = (left, None if centre is None else centre.to(right.dtype), right, out, norms)
    launch.launch(distances.product, programs, left.device, *operands, len(left), *right.shape, left.stride(0), **shape)
    return out, norms


def invert_cholesky(gram: Tensor) -> Tensor:
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)


def _row_tile(dimensions: int) -> dict[str, int]:
    depth = 16 if dimensions <= 64 else 256
    return {"PAIRS": _ROW_TILE // depth, "DEPTH": depth, "num_warps": 4}


def _refine(x: Tensor, y: Tensor, i: Tensor | None, j: Tensor | None) -> Tensor:
    i, j = (None if index is None else index.contiguous() for index in (i, j))
    count, shape = len(y) if j is None else len(j), _row_tile(x.shape[1])
    out = x.new_empty(count, dtype=torch.float64)
    sizes = (count, len(y) // len(x) if j is None else 1, x.shape[1], x.stride(0), y.stride(0))
    launch.launch(distances.refine, cdiv(count, shape["PAIRS"]), x.device, x, y, i, j, out, *sizes, **shape)
    return out


def grouped_distances(x: Tensor, y: Tensor) -> Tensor:
    return _refine(x, y, None, None).view(len(x), -1)


def pull(x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor) -> Tensor:
    out, shape = x.new_empty(len(i), x.shape[1], dtype=torch.float64), _row_tile(x.shape[1])
    operands = (x, y, *(values.contiguous() for values in (i, starts, j, weight)), out)
    programs = len(i) * cdiv(x.shape[1], shape["DEPTH"])
    launch.launch(distances.pull, programs, x.device, *operands, x.shape[1], x.stride(0), y.stride(0), **shape)
    return out


def chunk(method: Method, dimensions: int) -> tuple[int, int]:
    """A job's tile and marks take under a gigabyte."""
    if method == Method.SCREEN:
        return 2**13, 2**16
    return 2**12, max(2**8, min(2**14, 2**26 // dimensions)) if method != Method.STREAM else 2**20


class _Scan:
    def __init__(self, job: Job, trusting: bool = True) -> None:
        self.job, self.method, self.trusting = job, job.plan.method, trusting
        self.shape: dict[str, Any] = _SCREEN if self.method == Method.SCREEN else _DENSE
        self.tile: Tensor | None = None
        self.operands: tuple[Tensor | None, ...] = (None,) * 4
        if job.centre is not None:
            centred = job.x - job.centre
            self.tile, y_norms = product(job.y, job.centre, centred)
            self.operands = (
                None,
                None,
                torch.linalg.vector_norm(centred, dim=1, dtype=torch.float64).square(),
                y_norms,
            )
        elif self.method == Method.DIRECT:
            self.tile = job.x.new_empty(len(job.y), len(job.x))
            self.operands = (job.x, job.y.to(job.x.dtype).contiguous(), None, None)

    def _look(self, floor: Tensor, *results: Tensor | None) -> None:
        job, plan = self.job, self.job.plan
        unit = 1 / job.terms.a
        allowed = plan.budget * unit if self.trusting else torch.full_like(unit, -torch.inf)
        limits = torch.stack([unit * (1 - 1e-6), (plan.window - floor) * unit * (1 + 1e-6) + 1e-30, allowed], 1)
        sizes = (len(unit), len(job.x), len(job.y))
        judged = (*job.terms[1:], limits.to(torch.float32 if self.tile is None else plan.real), *results, *sizes)
        programs = cdiv(len(job.x), self.shape["QUERIES"]) * cdiv(len(job.y), self.shape["SAMPLES"])
        if job.codes:
            codes, tail = map(tuple, job.codes), job.codes[0].tail.shape[1]
            launch.launch(parzen.screen, programs, job.x.device, *codes, *judged, tail, HEAD=HEAD, **self.shape)
        else:
            worst, likely = rounding(plan.real, job.x.shape[1])
            # Direct differences need no trust: only an overflow or a NaN makes them doubtful.
            errors = (worst, likely, plan.relative + likely / 2) if self.method == Method.DENSE else (worst, 0.0, 0.0)
            arguments = (*self.operands, self.tile, *judged, job.x.shape[1], *errors)
            launch.launch(parzen.dense, programs, job.x.device, *arguments, **self.shape)

    def raised_floor(self, k: int) -> Tensor:
        """The job's floor, or the k-th largest exact term among promising samples where that is higher."""
        job, bands = self.job, cdiv(len(self.job.y), self.shape["SAMPLES"])
        if self.method == Method.STREAM or (self.method == Method.DIRECT and self.trusting) or bands < k:
            return job.floor
        cost = job.x.new_empty(bands, len(job.x), dtype=torch.float32 if self.tile is None else job.plan.real)
        index = torch.empty_like(cost, dtype=torch.int64)
        self._look(job.floor, cost, index, None)
        cost, band = cost.topk(min(bands, 2 * k + 1), dim=0, largest=False)
        j = index.gather(0, band).clamp(max=len(job.y) - 1)
        i = torch.arange(len(job.x), device=j.device).expand_as(j)
        terms = job.terms.of_pairs(i, j, _refine(job.x, job.y, i.reshape(-1), j.reshape(-1)).view_as(j))
        terms = terms.masked_fill(cost.isinf() | terms.isnan(), -torch.inf)
        return torch.maximum(job.floor, terms.topk(k, dim=1).values[:, -1])

    def refined(self, floor: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Pieces of (i, j, distance), each sorted by i and then j. Afterwards the tile holds what is trusted."""
        job = self.job
        doubtful = job.x.new_empty(len(job.y), len(job.x), dtype=torch.int8)
        if self.method == Method.STREAM:
            samples = torch.arange(len(job.y), device=job.x.device)[:, None]
            doubtful[:] = 1 if job.terms.skip is None else samples != job.terms.skip
        else:
            self._look(floor, None, None, doubtful)
        # A collapsed generator leaves every pair in doubt.
        pieces = max(1, cdiv(int(doubtful.count_nonzero()) * len(floor), _MOST_LISTED))
        for start in range(0, len(job.y), step := cdiv(len(job.y), pieces)):
            j, i = doubtful[start : start + step].nonzero(as_tuple=True)
            i, order = i.sort(stable=True)
            j = j[order] + start
            distance = _refine(job.x, job.y, i, j)
            if not distance.isfinite().all():
                raise FloatingPointError
            yield i, j, distance


def _folded(job: Job, tile: Tensor) -> list[Partial]:
    sigmas, queries = job.terms.a.shape
    blocks = sigmas * cdiv(queries, _DENSE["QUERIES"])
    per_split = max(256, next_power_of_2(cdiv(len(tile), min(64, cdiv(2048, blocks)))))
    peak, total = job.floor.new_empty(2, cdiv(len(tile), per_split), sigmas, queries)
    arguments = (tile, *job.terms[:3], peak, total, sigmas, queries, len(tile), per_split)
    launch.launch(parzen.fold, len(peak) * blocks, tile.device, *arguments, **_DENSE)
    return [*map(Partial, peak, total)]


def sums(job: Job) -> Partial:
    scan, parts = _Scan(job), []
    for i, j, distance in scan.refined(scan.raised_floor(1)):
        parts.append(part := Partial.empty(job.floor.contiguous()))
        if len(i):
            (queries, starts), terms = runs(i), job.terms.of_pairs(i, j, distance)
            part.peak[:, queries] = reduce_runs(terms.T.contiguous(), starts, "max").T
            shares = (terms - part.peak[:, i].nan_to_num(neginf=0)).exp()
            part.total[:, queries] = reduce_runs(shares.T.contiguous(), starts).T
    return merge(parts + ([] if scan.tile is None else _folded(job, scan.tile)))


def neighbours(job: Job, k: int) -> Neighbours:
    scan, parts = _Scan(job, trusting=False), []
    for i, j, distance in scan.refined(scan.raised_floor(k)):
        by_distance = distance.argsort(stable=True)
        order = by_distance[i[by_distance].argsort(stable=True)]
        rank = torch.arange(len(i), device=i.device) - torch.searchsorted(i, i)
        kept, found = rank < k, Neighbours.empty(job.floor, len(job.x), k)
        found.distance[i[kept], rank[kept]], found.index[i[kept], rank[kept]] = distance[order[kept]], j[order[kept]]
        parts.append(found)
    return closest(parts, k)


def pairs(job: Job) -> Pairs:
    scan = _Scan(job)
    i, j, distance = map(torch.cat, zip(*scan.refined(job.floor)))
    i, order = i.sort(stable=True)
    return Pairs(i, j[order], distance[order], scan.tile)
