"""The Parzen loops of the native core, behind tensors. `backend.Backend` describes each public function."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lapgan_fast import _core, backends
from lapgan_fast._core import parzen as _native
from lapgan_fast.parzen import soundness, tuning
from lapgan_fast.parzen.backend import JobShape, MeanAndRadii, Product, Traits
from lapgan_fast.parzen.jobs import Job, Method, ProjectedCodes, QuantisedCodes, RoundedRows
from lapgan_fast.parzen.soundness import Rounding
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial, merge

# The core's number for each type. It has none for int64, which it uses only for indices.
_DTYPES: dict[torch.dtype, int | None] = {dtype: position for position, dtype in enumerate(backends.DTYPES)}
_DTYPES[torch.int64] = None

# A block is the queries that one thread takes through one pass over the samples. A larger block reads the samples
# fewer times, but must stay in a cache.
_PROJECTED_BLOCK = 384  # So many projected codes fill the L2 cache.
_BLOCK_VALUES = 2**21  # For the other methods, a block has this many values, in the L3 cache,
_LEAST_BLOCK = 32  # and a multiple of this many queries,
_MOST_BLOCK = 512  # up to this many.
_BLOCK_STEP = 16  # Blocks that are evened out stay a multiple of the widest vector of float32.
_ENOUGH_TASKS_PER_THREAD = 4  # With so many, one thread's extra task delays the job too little to even it out.

# A job is large enough to fill the threads, and small enough to end before a Ctrl-C feels ignored.
_MOST_BLOCKS_PER_THREAD = 8
_SCREENED_SAMPLES = 2**16  # The samples of a job with a projected screen.
_ONE_BLOCK_DIMENSIONS = 256  # Other jobs have one block for each thread, and more if rows are shorter than this.
_JOB_VALUES = 2**24  # Their samples have this many values, within the next two limits on their number.
_LEAST_JOB_SAMPLES = 2**14
_MOST_JOB_SAMPLES = 2**17

# These bound the memory of the second pass, which holds a few float64 numbers for each pair and for each value of
# a job's rows. A screen lists few of its pairs, so its jobs may have more.
_PAIR_JOB_QUERIES = 2048
_PAIR_JOB_VALUES = 2**23
_TILED_PAIRS = 2**21
_SCREENED_PAIRS = 2**23


def traits() -> Traits:
    return _traits(_native.integer_speedup())  # The speed-up changes when a test forces an instruction set.


@functools.cache
def _traits(integer_speedup: int) -> Traits:
    return Traits(
        only_streams=False,
        integer_speedup=integer_speedup,
        reads_synchronise=False,
        probes=True,
        least_screened_job=4 * tuning.PROBE_COST,  # A probe that finds no good screen then adds at most a quarter.
        fit_iterations=2,
        code_rounding=soundness.float_code_rounding(max(tuning.CODE_WIDTHS)),
    )


@functools.lru_cache(maxsize=64)
def rounding(dtype: torch.dtype, dimensions: int) -> Rounding:
    return soundness.sliced_rounding(torch.finfo(dtype).eps / 2, dimensions)


def _widest_block(method: Method, dimensions: int) -> int:
    if method == Method.PROJECTED:
        return _PROJECTED_BLOCK
    fitting_queries = _BLOCK_VALUES // dimensions // _LEAST_BLOCK * _LEAST_BLOCK
    return max(_LEAST_BLOCK, min(_MOST_BLOCK, fitting_queries))


def job_shape(method: Method, dimensions: int) -> JobShape:
    one_block_per_thread = torch.get_num_threads() * _widest_block(method, dimensions)
    if method == Method.PROJECTED:
        return JobShape(_MOST_BLOCKS_PER_THREAD * one_block_per_thread, _SCREENED_SAMPLES)
    blocks_per_thread = max(1, min(_MOST_BLOCKS_PER_THREAD, _ONE_BLOCK_DIMENSIONS // dimensions))
    samples = max(_LEAST_JOB_SAMPLES, min(_MOST_JOB_SAMPLES, _JOB_VALUES // dimensions))
    return JobShape(blocks_per_thread * one_block_per_thread, samples)


def pair_job_shape(method: Method, queries: int, dimensions: int, sigmas: int) -> JobShape:
    most_rows = max(1, _PAIR_JOB_VALUES // dimensions)
    job_queries = max(1, min(queries, most_rows, _PAIR_JOB_QUERIES))
    most_pairs = (_SCREENED_PAIRS if method.screens else _TILED_PAIRS) // sigmas
    return JobShape(job_queries, min(most_pairs // job_queries, most_rows))


def _array(values: Tensor) -> _native.Array:
    """Describe a matrix, or a vector as one row. The core gets only the address, so the caller must keep the tensor."""
    if values.ndim == 1:
        return _native.Array(values.data_ptr(), _DTYPES[values.dtype], 1, values.shape[0], 0, values.stride(0))
    return _native.Array(values.data_ptr(), _DTYPES[values.dtype], *values.shape, *values.stride())


def _optional_array(values: Tensor | None) -> _native.Array | None:
    return None if values is None else _array(values)


def _empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate a result that may be large. The first touch of small pages would cost more than our arithmetic."""
    result = like.new_empty(shape, dtype=dtype)
    _core.prefer_huge_pages(result.data_ptr(), result.nbytes)
    return result


def _dense_rows(rows: Tensor) -> Tensor:
    return rows if rows.stride(1) == 1 else rows.contiguous()


def product(left: Tensor, centre: Tensor | None, right: Tensor) -> Product:
    left = _dense_rows(left)
    centre = None if centre is None else centre.to(right.dtype)
    dots = _empty(left, (len(left), len(right)), right.dtype)
    norms = _empty(left, (len(left),), torch.float64)
    threads = torch.get_num_threads()
    _native.product(_array(left), _optional_array(centre), _array(right), _array(dots), _array(norms), threads)
    return Product(dots, norms)


def rough_product(left: Tensor, right: Tensor) -> Tensor:
    return product(left, None, right).dots


def mix(weight: Tensor, rows: Tensor) -> Tensor:
    return product(weight, None, rows.T).dots


def mean_and_radii(rows: Tensor) -> MeanAndRadii:
    mean = rows.new_empty(rows.shape[1], dtype=torch.float64)
    largest_mean, radii = _native.mean_and_radii(_array(rows), _array(mean))
    return MeanAndRadii(mean, largest_mean, radii)


def quantise(rows: Tensor, centre: Tensor) -> RoundedRows:
    rows = _dense_rows(rows)
    scale, norm, error = rows.new_empty(3, len(rows), dtype=torch.float64)
    rounded = RoundedRows(_empty(rows, rows.shape, torch.uint8), scale, norm, error)
    outputs = (_array(rounded.bytes), _array(scale), _array(norm), _array(error))
    _native.quantise(_array(rows), _array(centre), *outputs, torch.get_num_threads())
    return rounded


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


def _block_size(job: Job, threads: int) -> int:
    """Return the queries in each block. Blocks have equal sizes, and if they are few, the threads get equally many."""
    queries, dimensions = job.x.shape
    segments = job.plan.segments
    blocks = math.ceil(queries / _widest_block(job.plan.method, dimensions))
    tasks = blocks * segments
    if tasks % threads and tasks < _ENOUGH_TASKS_PER_THREAD * threads:
        blocks = _round_up(blocks, math.ceil(threads / segments))
    return _round_up(math.ceil(queries / blocks), _BLOCK_STEP)


def _round_up(count: int, step: int) -> int:
    return count + -count % step


class _Scan:
    """A job as the core takes it. The core holds only addresses, so this keeps the tensors that were made for it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.threads = torch.get_num_threads()
        self._floor = job.floor.contiguous()
        self.native = _native.Scan(
            x=_array(job.x),
            y=_array(job.y),
            query_precision=_array(job.terms.query_precision),
            sample_precision=_optional_array(job.terms.sample_precision),
            log_weight=_optional_array(job.terms.log_weight),
            left_out=_optional_array(job.terms.left_out),
            floor=_array(self._floor),
            window=job.plan.window,
            block=_block_size(job, self.threads),
            segments=job.plan.segments,
        )
        x_codes, y_codes = job.x_codes, job.y_codes
        if isinstance(x_codes, ProjectedCodes) and isinstance(y_codes, ProjectedCodes):
            self.native.use_projected(
                _native.ProjectedCodes(*map(_array, x_codes)), _native.ProjectedCodes(*map(_array, y_codes))
            )
        elif isinstance(x_codes, QuantisedCodes) and isinstance(y_codes, QuantisedCodes):
            self.native.use_quantised(
                _native.QuantisedCodes(*map(_array, x_codes)), _native.QuantisedCodes(*map(_array, y_codes))
            )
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
        # The likely error is likely * (n - d / 2). The core takes the part in d as more relative allowance.
        relative = plan.relative + likely / 2
        return _native.Trust(worst, likely, relative, plan.budget)


class _PairList:
    """Room for the core to list pairs in. Pages that it never writes take no memory."""

    def __init__(self, job: Job, capacity: int) -> None:
        self.samples = len(job.y)
        self.distance = job.floor.new_empty(capacity)
        self.index = job.floor.new_empty(capacity, dtype=torch.int64)  # query * samples + sample

    def in_order(self, count: int) -> Pairs:
        """Return the first `count` pairs, sorted, since the threads list them in any order."""
        index, order = self.index[:count].sort()
        return Pairs(index // self.samples, index % self.samples, self.distance[order])


def sums(job: Job, most_pairs: int) -> tuple[Partial, Pairs | None]:
    scan = _Scan(job)
    sigmas, queries = job.floor.shape
    segments = job.plan.segments
    peak = job.floor.new_empty(segments * sigmas, queries)
    total = torch.empty_like(peak)
    pairs = None
    if most_pairs and not job.plan.method.has_tiles:
        listed = _PairList(job, most_pairs)
        outputs = (_array(peak), _array(total), _array(listed.index), _array(listed.distance))
        count = scan.native.sums_and_pairs(*outputs, scan.threads)
        if count <= most_pairs:
            pairs = listed.in_order(count)
    else:
        scan.native.sums(_array(peak), _array(total), scan.threads)
    if segments == 1:
        return Partial(peak, total), pairs
    return merge(list(map(Partial, peak.split(sigmas), total.split(sigmas)))), pairs


def neighbours(job: Job, k: int) -> Neighbours:
    scan = _Scan(job)
    queries = job.x.shape[0]
    distance = job.floor.new_empty(job.plan.segments * queries, k)
    index = torch.empty_like(distance, dtype=torch.int64)
    scan.native.neighbours(_array(distance), _array(index), scan.threads)
    if job.plan.segments == 1:
        return Neighbours(distance, index)
    return Neighbours(torch.cat(distance.split(queries), 1), torch.cat(index.split(queries), 1))


def pairs(job: Job) -> Iterator[Pairs | Tensor]:
    scan = _Scan(job)
    listed = _PairList(job, capacity=len(job.x) * len(job.y))
    tile = _empty(job.x, (len(job.y), len(job.x)), job.plan.compute_dtype) if job.plan.method.has_tiles else None
    count = scan.native.pairs(_array(listed.index), _array(listed.distance), _optional_array(tile), scan.threads)
    if count:
        yield listed.in_order(count)
    if tile is not None:
        yield tile
