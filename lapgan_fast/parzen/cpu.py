"""The Parzen loops of the native core, behind tensors. `gpu` and `reference` have the same functions."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import _core, backends
from lapgan_fast.parzen.plan import Job, Method, Rounding
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial, closest, merge

SCREEN_ERROR = 320 * 2**-24  # of a float32 dot product of codes, relative to the norms
FIT_ITERATIONS = 2
_SLICE = 256  # kSlice in csrc/parzen/product.h


def rounding(real: torch.dtype, dimensions: int) -> Rounding:
    unit, slices = torch.finfo(real).eps / 2, dimensions / _SLICE
    likely = max(4 + 12 * min(slices, 1) ** 0.5, 2 * slices**0.5)
    return Rounding((min(dimensions, _SLICE) + slices + 32) * unit, likely * unit)


def _matrix(x: Tensor) -> _core.Matrix:
    return _core.Matrix(x.data_ptr(), backends.DTYPES.index(x.dtype), *x.shape, *x.stride())


def _empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    result = like.new_empty(shape, dtype=dtype)
    _core.prefer_huge_pages(result.data_ptr(), result.nbytes)
    return result


def product(left: Tensor, centre: Tensor | None, right: Tensor) -> tuple[Tensor, Tensor]:
    """(left - centre) @ right.T in right's type, and the float64 squared norms of the rows of left - centre."""
    left = left if left.stride(1) == 1 else left.contiguous()
    centre = None if centre is None else centre.to(right.dtype)
    out, norms = _empty(left, (len(left), len(right)), right.dtype), _empty(left, (len(left),), torch.float64)
    centre_address = 0 if centre is None else centre.data_ptr()
    _core.product(
        _matrix(left), centre_address, _matrix(right), out.data_ptr(), norms.data_ptr(), torch.get_num_threads()
    )
    return out, norms


def mix(weight: Tensor, rows: Tensor) -> Tensor:
    """weight @ rows, where a row of zero weight costs no digits, however large it is."""
    return product(weight, None, rows.T)[0]


def rough_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T, where a few digits are enough."""
    return product(left, None, right)[0]


def invert_cholesky(gram: Tensor) -> Tensor:
    result = gram.clone(memory_format=torch.contiguous_format)
    _core.invert_cholesky(result.data_ptr(), len(result))
    return result


def grouped_distances(x: Tensor, y: Tensor) -> Tensor:
    """[M, N] squared distances from each row of x [M, D] to its own N rows of y [M * N, D], in x's arithmetic."""
    out = _empty(x, (len(x), len(y) // len(x)), torch.float64)
    _core.grouped_distances(_matrix(x), _matrix(y), out.data_ptr(), torch.get_num_threads())
    return out


def pull(x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor) -> Tensor:
    """[R, D] float64: for each run r of pairs, the sum of weight * (y[j] - x[i[r]])."""
    out = _empty(x, (len(i), x.shape[1]), torch.float64)
    i, starts, j, weight = (values.contiguous() for values in (i, starts, j, weight))
    addresses = (i.data_ptr(), starts.data_ptr(), j.data_ptr(), weight.data_ptr(), out.data_ptr())
    _core.pull(_matrix(x), _matrix(y), len(i), *addresses, torch.get_num_threads())
    return out


def checksums(y: Tensor, keys: Tensor) -> Tensor:
    """[N] int64: for each row of y, the sum of its words times their int32 keys, wrapping around."""
    out = y.new_empty(len(y), dtype=torch.int64)
    _core.checksums(_matrix(y), keys.data_ptr(), out.data_ptr(), torch.get_num_threads())
    return out


def _widest_block(method: Method, dimensions: int) -> int:
    """Queries that share a pass over the samples. Their codes fill the second cache, or their values the third."""
    return 384 if method == Method.SCREEN else max(32, min(512, 2**21 // dimensions // 32 * 32))


def chunk(method: Method, dimensions: int) -> tuple[int, int]:
    """The queries and samples of one job: enough to fill the threads, and done before a Ctrl-C feels ignored."""
    per_turn = torch.get_num_threads() * _widest_block(method, dimensions)
    if method == Method.SCREEN:
        return 8 * per_turn, 2**16
    return per_turn * max(1, 256 // max(dimensions, 32)), max(2**14, 2**24 // max(dimensions, 128))


def _scan(job: Job, **results: Any) -> None:
    plan, threads = job.plan, torch.get_num_threads()
    # Blocks of equal size, in a number that the threads share evenly.
    blocks = -(-len(job.x) // _widest_block(plan.method, job.x.shape[1]))
    if blocks * plan.segments % threads and blocks * plan.segments < 4 * threads:
        blocks += -blocks % -(-threads // plan.segments)
    error = rounding(plan.real, job.x.shape[1])
    fields = {
        **job.terms._asdict(),
        **error._asdict(),
        "method": int(plan.method),
        "sigmas": len(job.terms.a),
        "floor": job.floor.contiguous(),
        "window": plan.window,
        "centre": job.centre,
        "relative": plan.relative + error.likely / 2,
        "budget": plan.budget,
        "block": -(-len(job.x) // (16 * blocks)) * 16,
        "segments": plan.segments,
        **results,
    }
    for side, codes in zip("xy", job.codes or ()):
        fields |= {f"{side}_{name}": values for name, values in codes._asdict().items()} | {"tail": codes.tail.shape[1]}
    given = {name: v.data_ptr() if isinstance(v, Tensor) else v for name, v in fields.items() if v is not None}
    if not _core.scan(_matrix(job.x), _matrix(job.y), threads, **given):
        raise FloatingPointError


def sums(job: Job) -> Partial:
    """Raises FloatingPointError, as do `neighbours` and `pairs`, where a distance is not finite."""
    peak, total, _ = Partial.empty(job.floor.new_empty(job.plan.segments, *job.floor.shape))
    _scan(job, peak=peak, sum=total)
    return merge([*map(Partial, peak, total)])


def neighbours(job: Job, k: int) -> Neighbours:
    distance, index = Neighbours.empty(job.floor, job.plan.segments, len(job.x), k)
    _scan(job, neighbours=k, distance=distance, index=index)
    return closest([*map(Neighbours, distance, index)], k)


def pairs(job: Job) -> Iterator[Pairs | Tensor]:
    """The pairs that matter, each either listed or in a tile [N, M] of trusted distances that is elsewhere infinite.

    The job's floor must be the largest term itself.
    """
    # Room for every pair costs nothing until it is touched.
    distance = job.floor.new_empty(len(job.x) * len(job.y))
    index, count = torch.empty_like(distance, dtype=torch.int64), distance.new_zeros((), dtype=torch.int64)
    tiled = job.plan.method in (Method.DIRECT, Method.DENSE)
    tile = _empty(job.x, (len(job.y), len(job.x)), job.plan.real) if tiled else None
    _scan(job, pairs=count, distance=distance, index=index, tile=tile)
    index, order = index[: int(count)].sort()
    if len(index):
        yield Pairs(index // len(job.y), index % len(job.y), distance[order])
    if tile is not None:
        yield tile
