"""The Parzen loops on a GPU. `backend.Backend` describes each public function."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lapgan_fast.kernels import launch, marks, parzen
from lapgan_fast.kernels.launch import cdiv, next_power_of_2
from lapgan_fast.parzen import gpu_rows, reference, soundness
from lapgan_fast.parzen.backend import JobShape, Traits
from lapgan_fast.parzen.gpu_rows import row_tile
from lapgan_fast.parzen.gpu_scan import DENSE_SHAPE, PairBatch, Scan
from lapgan_fast.parzen.jobs import Job, Method
from lapgan_fast.parzen.terms import NO_NEIGHBOUR, Neighbours, Pairs, Partial, closest, merge

rounding = gpu_rows.rounding
product = gpu_rows.product
mix = gpu_rows.mix
byte_product = gpu_rows.byte_product
grouped_distances = gpu_rows.grouped_distances
weighted_displacement = gpu_rows.weighted_displacement
checksums = gpu_rows.checksums
# Torch's own kernels serve these.
invert_cholesky = reference.invert_cholesky
mean_and_radii = reference.mean_and_radii
quantise = reference.quantise
rough_product = reference.rough_product

_LEAST_SCREENED_JOB = 3e11  # With fewer multiply-adds, a dense product is done before a screen's launches would be.
_INTEGER_SPEEDUP = 4  # of int8 tensor cores over TF32's, by their data sheets

# Larger jobs take fewer launches. These limits keep a job's tile or marks to about a gigabyte.
_SCREEN_JOB = JobShape(queries=2**14, samples=2**16)  # A screened pair takes only one bit.
_JOB_QUERIES = 2**12
_STREAMED_SAMPLES = 2**20
_JOB_VALUES = 2**26  # The samples of a tile have this many values, within the next two limits on their number.
_LEAST_TILED_SAMPLES = 2**8
_MOST_TILED_SAMPLES = 2**14

# In the second pass each job costs a hundred launches, so jobs are as large as each method's memory for a pair allows.
_PAIR_JOB_QUERIES = 2**14
_TILED_PAIRS = 2**24
_PAIRS_OF_SCREENS = {Method.PROJECTED: 2**30, Method.QUANTISED: 2**27}

# A tile's samples are split so that about this many programs sum it, which fills the GPU even with a few queries.
_ENOUGH_PROGRAMS = 2048
_MOST_SPLITS = 64  # Each split adds a partial sum to merge.
_LEAST_SPLIT_SAMPLES = 256


def traits() -> Traits:
    return Traits(
        only_streams=False,
        integer_speedup=0 if torch.version.hip else _INTEGER_SPEEDUP,
        reads_synchronise=True,
        probes=False,
        least_screened_job=_LEAST_SCREENED_JOB,
        fit_iterations=1,  # A second costs more in launches than it saves in refinement.
        code_rounding=soundness.HALF_CODE_ROUNDING,
    )


def job_shape(method: Method, dimensions: int) -> JobShape:
    if method == Method.PROJECTED:
        return _SCREEN_JOB
    tiled_samples = max(_LEAST_TILED_SAMPLES, min(_MOST_TILED_SAMPLES, _JOB_VALUES // dimensions))
    return JobShape(_JOB_QUERIES, _STREAMED_SAMPLES if method == Method.STREAM else tiled_samples)


def pair_job_shape(method: Method, queries: int, dimensions: int, sigmas: int) -> JobShape:
    most_rows = max(1, _JOB_VALUES // dimensions)
    job_queries = max(1, min(queries, most_rows, _PAIR_JOB_QUERIES))
    most_pairs = _PAIRS_OF_SCREENS.get(method, _TILED_PAIRS // sigmas)
    return JobShape(job_queries, min(most_pairs // job_queries, most_rows))


def sums(job: Job, most_pairs: int) -> tuple[Partial, Pairs | None]:
    scan = Scan(job)
    parts = [_sum_of_batch(job, batch) for batch in scan.refined(scan.raised_floor(k=1))]
    if scan.tile is not None:
        parts += _sums_of_tile(job, scan.tile)
    return merge(parts or [Partial.empty(job.floor.contiguous())]), None


def _sum_of_batch(job: Job, batch: PairBatch) -> Partial:
    sigmas, queries = job.floor.shape
    terms = job.terms.of_pairs(*batch.pairs).contiguous()
    pair_count = terms.shape[1]
    height, width = row_tile(pair_count // queries, widest=1024)
    peak = job.floor.new_empty(sigmas, queries)
    total = job.floor.new_empty(sigmas, queries)
    arguments = (terms, batch.ends, peak, total, batch.first, pair_count, queries)
    programs = sigmas * cdiv(queries, height)
    launch.launch(marks.sum_listed, programs, terms.device, *arguments, QUERIES=height, PAIRS=width)
    return Partial(peak, total)


def _sums_of_tile(job: Job, tile: Tensor) -> list[Partial]:
    """Return a partial sum for each split of the samples of a tile [N, M]."""
    sigmas, queries = job.floor.shape
    samples = len(tile)
    programs_per_split = sigmas * cdiv(queries, DENSE_SHAPE["QUERIES"])
    wanted_splits = min(_MOST_SPLITS, cdiv(_ENOUGH_PROGRAMS, programs_per_split))
    split_samples = max(_LEAST_SPLIT_SAMPLES, next_power_of_2(cdiv(samples, wanted_splits)))
    splits = cdiv(samples, split_samples)
    peak, total = job.floor.new_empty(2, splits, sigmas, queries)
    terms = (job.terms.query_precision, job.terms.sample_precision, job.terms.log_weight)
    arguments = (tile, *terms, peak, total, sigmas, queries, samples, split_samples)
    launch.launch(parzen.sum_tile, splits * programs_per_split, tile.device, *arguments, **DENSE_SHAPE)
    return list(map(Partial, peak, total))


def neighbours(job: Job, k: int) -> Neighbours:
    scan = Scan(job, trusting=False)
    parts = [_nearest_in_batch(batch, k) for batch in scan.refined(scan.raised_floor(k))]
    if len(parts) == 1:
        return parts[0]
    return closest(parts or [Neighbours.empty(job.floor, len(job.x), k)], k)


def _nearest_in_batch(batch: PairBatch, k: int) -> Neighbours:
    """Return each query's k nearest among the batch's pairs, padded where it has fewer."""
    i, j, distance = batch.pairs
    # Two stable sorts put the pairs in the order of their queries, and each query's in the order of distance.
    by_distance = distance.argsort(stable=True)
    order = by_distance[i[by_distance].argsort(stable=True)]
    edges = torch.nn.functional.pad(batch.ends - batch.first, (1, 0)).clamp_(0, len(i))[:, None]
    starts, ends = edges[:-1], edges[1:]
    position = starts + torch.arange(k, device=i.device)
    chosen = order[position.clamp(max=len(i) - 1)]
    missing = position >= ends
    return Neighbours(distance[chosen].masked_fill_(missing, torch.inf), j[chosen].masked_fill_(missing, NO_NEIGHBOUR))


def pairs(job: Job) -> Iterator[Pairs | Tensor]:
    scan = Scan(job, may_fail=False)
    for batch in scan.refined(job.floor):
        yield batch.pairs
    if scan.tile is not None:
        yield scan.tile
