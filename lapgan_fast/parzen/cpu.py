"""The Parzen loops of the native core, behind tensors. `backend.Backend` describes each function."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lapgan_fast import _core, backends
from lapgan_fast._core import parzen as _native
from lapgan_fast.parzen import soundness, tuning
from lapgan_fast.parzen.backend import JobShape, Product, Traits
from lapgan_fast.parzen.jobs import Job, Method, ProjectedCodes, QuantisedCodes, RoundedRows
from lapgan_fast.parzen.soundness import Rounding
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial, merge

_DTYPES: dict[torch.dtype, int | None] = {dtype: position for position, dtype in enumerate(backends.DTYPES)}
_DTYPES[torch.int64] = None

# A block is the queries that share one pass over the samples. Their projected codes fill the second cache, and
# otherwise their values take this many entries of the third.
_PROJECTED_BLOCK, _BLOCK_VALUES = 384, 2**21
_LEAST_BLOCK, _MOST_BLOCK, _BLOCK_STEP = 32, 512, 16
# A job is enough to fill the threads, and done before a Ctrl-C feels ignored.
_SCREENED_BLOCKS, _SCREENED_SAMPLES = 8, 2**16
_JOB_DIMENSIONS, _LEAST_JOB_SAMPLES, _MOST_JOB_SAMPLES, _JOB_VALUES = 256, 2**14, 2**17, 2**24
# The second pass holds a few float64 numbers for each pair of a tile, and for each value of a job's rows.
_PAIR_JOB_QUERIES, _PAIR_JOB_VALUES, _TILED_PAIRS, _SCREENED_PAIRS = 2048, 2**23, 2**21, 2**23


def traits() -> Traits:
    return Traits(
        only_streams=False,
        integer_speedup=_native.integer_speedup(),
        reads_wait=False,
        probes=True,
        least_screened_job=4 * tuning.PROBE_COST,
        fit_iterations=2,
        code_rounding=soundness.float_code_rounding(max(tuning.CODE_WIDTHS)),
    )


def rounding(dtype: torch.dtype, dimensions: int) -> Rounding:
    return soundness.sliced_rounding(torch.finfo(dtype).eps / 2, dimensions)


def _widest_block(method: Method, dimensions: int) -> int:
    if method == Method.PROJECTED:
        return _PROJECTED_BLOCK
    fitting = _BLOCK_VALUES // dimensions // _LEAST_BLOCK * _LEAST_BLOCK
    return max(_LEAST_BLOCK, min(_MOST_BLOCK, fitting))


def job_shape(method: Method, dimensions: int) -> JobShape:
    one_block_each = torch.get_num_threads() * _widest_block(method, dimensions)
    if method == Method.PROJECTED:
        return JobShape(_SCREENED_BLOCKS * one_block_each, _SCREENED_SAMPLES)
    blocks = max(1, min(_SCREENED_BLOCKS, _JOB_DIMENSIONS // dimensions))
    samples = max(_LEAST_JOB_SAMPLES, min(_MOST_JOB_SAMPLES, _JOB_VALUES // dimensions))
    return JobShape(blocks * one_block_each, samples)


def pair_job_shape(method: Method, queries: int, dimensions: int, sigmas: int) -> JobShape:
    most_rows = max(1, _PAIR_JOB_VALUES // dimensions)
    height = max(1, min(queries, most_rows, _PAIR_JOB_QUERIES))
    most_pairs = (_SCREENED_PAIRS if method.screens else _TILED_PAIRS) // sigmas
    return JobShape(height, min(most_pairs // height, most_rows))


def _array(values: Tensor) -> _native.Array:
    """A matrix, or a vector as one row. The core gets only the address, so the caller must keep the tensor."""
    if values.ndim == 1:
        return _native.Array(values.data_ptr(), _DTYPES[values.dtype], 1, values.shape[0], 0, values.stride(0))
    return _native.Array(values.data_ptr(), _DTYPES[values.dtype], *values.shape, *values.stride())


def _optional(values: Tensor | None) -> _native.Array | None:
    return None if values is None else _array(values)


def _empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    result = like.new_empty(shape, dtype=dtype)
    _core.prefer_huge_pages(result.data_ptr(), result.nbytes)
    return result


def _dense_rows(rows: Tensor) -> Tensor:
    return rows if rows.stride(1) == 1 else rows.contiguous()


def product(left: Tensor, centre: Tensor | None, right: Tensor) -> Product:
    left = _dense_rows(left)
    centre = None if centre is None else centre.to(right.dtype)
    out, norms = _empty(left, (len(left), len(right)), right.dtype), _empty(left, (len(left),), torch.float64)
    _native.product(_array(left), _optional(centre), _array(right), _array(out), _array(norms), torch.get_num_threads())
    return Product(out, norms)


def rough_product(left: Tensor, right: Tensor) -> Tensor:
    return product(left, None, right).dots


def mix(weight: Tensor, rows: Tensor) -> Tensor:
    return product(weight, None, rows.T).dots


def quantise(rows: Tensor, centre: Tensor) -> RoundedRows:
    rows = _dense_rows(rows)
    out = RoundedRows(_empty(rows, rows.shape, torch.uint8), *rows.new_empty(3, len(rows), dtype=torch.float64))
    bytes_, scale, norm, error = map(_array, out)
    _native.quantise(_array(rows), _array(centre), bytes_, scale, norm, error, torch.get_num_threads())
    return out


def byte_product(left: Tensor, right: Tensor) -> Tensor:
    out = _empty(left, (len(left), len(right)), torch.float32)
    _native.byte_product(_array(left), _array(right), _array(out), torch.get_num_threads())
    return out


def invert_cholesky(gram: Tensor) -> Tensor:
    result = gram.clone(memory_format=torch.contiguous_format)
    _native.invert_cholesky(_array(result))
    return result


def grouped_distances(x: Tensor, y: Tensor) -> Tensor:
    out = _empty(x, (len(x), len(y) // len(x)), torch.float64)
    _native.grouped_distances(_array(x), _array(y), _array(out), torch.get_num_threads())
    return out


def weighted_displacement(x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor) -> Tensor:
    out = _empty(x, (len(i), x.shape[1]), torch.float64)
    i, starts, j, weight = (values.contiguous() for values in (i, starts, j, weight))
    _native.weighted_displacement(
        _array(x), _array(y), _array(i), _array(starts), _array(j), _array(weight), _array(out), torch.get_num_threads()
    )
    return out


def checksums(y: Tensor, keys: Tensor) -> Tensor:
    out = y.new_empty(len(y), dtype=torch.int64)
    _native.checksums(_array(y), _array(keys), _array(out), torch.get_num_threads())
    return out


def _block(job: Job, threads: int) -> int:
    """The queries in each block. Blocks have equal sizes, and if they are few, a number that the threads share."""
    (queries, dimensions), segments = job.x.shape, job.plan.segments
    blocks = -(-queries // _widest_block(job.plan.method, dimensions))
    tasks = blocks * segments
    if tasks % threads and tasks < 4 * threads:
        blocks += -blocks % -(-threads // segments)
    return -(-queries // (_BLOCK_STEP * blocks)) * _BLOCK_STEP


class _Scan:
    """A job as the core takes it, with the tensors that were made for it."""

    def __init__(self, job: Job) -> None:
        self.job, self.threads = job, torch.get_num_threads()
        self._floor = job.floor.contiguous()
        self.native = _native.Scan(
            x=_array(job.x),
            y=_array(job.y),
            query_precision=_array(job.terms.query_precision),
            sample_precision=_optional(job.terms.sample_precision),
            log_weight=_optional(job.terms.log_weight),
            left_out=_optional(job.terms.left_out),
            floor=_array(self._floor),
            window=job.plan.window,
            block=_block(job, self.threads),
            segments=job.plan.segments,
        )
        if isinstance(job.x_codes, ProjectedCodes) and job.y_codes is not None:
            self.native.use_projected(*(_native.ProjectedCodes(*map(_array, c)) for c in (job.x_codes, job.y_codes)))
        elif isinstance(job.x_codes, QuantisedCodes) and job.y_codes is not None:
            self.native.use_quantised(*(_native.QuantisedCodes(*map(_array, c)) for c in (job.x_codes, job.y_codes)))
        elif job.plan.method == Method.BYTES:
            self._x_bytes = job.x.to(torch.uint8)
            self.native.use_bytes(self._trust(), _array(self._x_bytes))
        elif job.centre is not None:
            self.native.use_dense(self._trust(), _array(job.centre))
        elif job.plan.method == Method.DIRECT:
            self.native.use_direct(self._trust())

    def _trust(self) -> _native.Trust:
        plan = self.job.plan
        worst, likely = rounding(plan.compute_dtype, self.job.x.shape[1])
        return _native.Trust(worst=worst, likely=likely, relative=plan.relative + likely / 2, budget=plan.budget)


class _PairList:
    """Room for the core to list pairs in. It costs nothing until it is touched."""

    def __init__(self, job: Job, capacity: int) -> None:
        self.samples = len(job.y)
        self.distance = job.floor.new_empty(capacity)
        self.index = job.floor.new_empty(capacity, dtype=torch.int64)

    def in_order(self, count: int) -> Pairs:
        index, order = self.index[:count].sort()
        return Pairs(index // self.samples, index % self.samples, self.distance[order])


def sums(job: Job, most_pairs: int) -> tuple[Partial, Pairs | None]:
    scan, (sigmas, queries), segments = _Scan(job), job.floor.shape, job.plan.segments
    peak, total = (job.floor.new_empty(segments * sigmas, queries) for _ in range(2))
    pairs = None
    if most_pairs and not job.plan.method.has_tiles:
        listed = _PairList(job, most_pairs)
        index, distance = _array(listed.index), _array(listed.distance)
        count = scan.native.sums_and_pairs(_array(peak), _array(total), index, distance, scan.threads)
        pairs = listed.in_order(count) if count <= most_pairs else None
    else:
        scan.native.sums(_array(peak), _array(total), scan.threads)
    parts = [Partial(peak, total)] if segments == 1 else [*map(Partial, peak.split(sigmas), total.split(sigmas))]
    return merge(parts), pairs


def neighbours(job: Job, k: int) -> Neighbours:
    scan, queries = _Scan(job), len(job.x)
    distance = job.floor.new_empty(job.plan.segments * queries, k)
    index = torch.empty_like(distance, dtype=torch.int64)
    scan.native.neighbours(_array(distance), _array(index), scan.threads)
    return Neighbours(torch.cat(distance.split(queries), 1), torch.cat(index.split(queries), 1))


def pairs(job: Job) -> Iterator[Pairs | Tensor]:
    scan, listed = _Scan(job), _PairList(job, len(job.x) * len(job.y))
    tile = _empty(job.x, (len(job.y), len(job.x)), job.plan.compute_dtype) if job.plan.method.has_tiles else None
    if count := scan.native.pairs(_array(listed.index), _array(listed.distance), _optional(tile), scan.threads):
        yield listed.in_order(count)
    if tile is not None:
        yield tile
