"""The Parzen loops on a GPU. `backend.Backend` describes each function."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lapgan_fast.kernels import launch, marks, parzen
from lapgan_fast.kernels.launch import cdiv, next_power_of_2
from lapgan_fast.parzen import gpu_rows, reference, soundness
from lapgan_fast.parzen.backend import JobShape, Traits
from lapgan_fast.parzen.gpu_rows import row_tile
from lapgan_fast.parzen.gpu_scan import DENSE_SHAPE, Piece, Scan
from lapgan_fast.parzen.jobs import Job, Method
from lapgan_fast.parzen.terms import NO_NEIGHBOUR, Neighbours, Pairs, Partial, closest, merge

rounding, product, mix, byte_product = gpu_rows.rounding, gpu_rows.product, gpu_rows.mix, gpu_rows.byte_product
grouped_distances, weighted_displacement = gpu_rows.grouped_distances, gpu_rows.weighted_displacement
checksums = gpu_rows.checksums
# Torch's own kernels serve these.
invert_cholesky, quantise, rough_product = reference.invert_cholesky, reference.quantise, reference.rough_product

_LEAST_SCREENED_JOB = 3e11
_INTEGER_SPEEDUP = 4  # of int8 tensor cores over TF32's, by their data sheets
# A job's tile or marks take about a gigabyte at most. A screened pair takes one bit.
_SCREEN_JOB, _JOB_QUERIES, _STREAMED_SAMPLES = JobShape(2**14, 2**16), 2**12, 2**20
_LEAST_TILED_SAMPLES, _MOST_TILED_SAMPLES, _JOB_VALUES = 2**8, 2**14, 2**26
# In the second pass each job costs a hundred launches, so jobs are large.
_PAIR_JOB_QUERIES, _TILED_PAIRS, _SCREENED_PAIRS, _QUANTISED_PAIRS = 2**14, 2**24, 2**30, 2**27


def traits() -> Traits:
    return Traits(
        only_streams=False,
        integer_speedup=0 if torch.version.hip else _INTEGER_SPEEDUP,
        reads_wait=True,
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
    height = max(1, min(queries, most_rows, _PAIR_JOB_QUERIES))
    of_screens = {Method.PROJECTED: _SCREENED_PAIRS, Method.QUANTISED: _QUANTISED_PAIRS}
    most_pairs = of_screens.get(method, _TILED_PAIRS // sigmas)
    return JobShape(height, min(most_pairs // height, most_rows))


def sums(job: Job, most_pairs: int) -> tuple[Partial, Pairs | None]:
    scan = Scan(job)
    parts = [_folded_list(job, piece) for piece in scan.refined(scan.raised_floor(1))]
    parts += [] if scan.tile is None else _folded_tile(job, scan.tile)
    return merge(parts or [Partial.empty(job.floor.contiguous())]), None


def _folded_list(job: Job, piece: Piece) -> Partial:
    terms, (sigmas, queries) = job.terms.of_pairs(*piece.pairs).contiguous(), job.floor.shape
    height, width = row_tile(terms.shape[1] // queries, widest=1024)
    peak, total = job.floor.new_empty(sigmas, queries), job.floor.new_empty(sigmas, queries)
    arguments = (terms, piece.ends, peak, total, piece.first, terms.shape[1], queries)
    programs = sigmas * cdiv(queries, height)
    launch.launch(marks.fold_listed, programs, terms.device, *arguments, QUERIES=height, PAIRS=width)
    return Partial(peak, total)


def _folded_tile(job: Job, tile: Tensor) -> list[Partial]:
    sigmas, queries = job.floor.shape
    blocks = sigmas * cdiv(queries, DENSE_SHAPE["QUERIES"])
    per_split = max(256, next_power_of_2(cdiv(len(tile), min(64, cdiv(2048, blocks)))))
    peak, total = job.floor.new_empty(2, cdiv(len(tile), per_split), sigmas, queries)
    terms = (job.terms.query_precision, job.terms.sample_precision, job.terms.log_weight)
    arguments = (tile, *terms, peak, total, sigmas, queries, len(tile), per_split)
    launch.launch(parzen.fold, len(peak) * blocks, tile.device, *arguments, **DENSE_SHAPE)
    return [*map(Partial, peak, total)]


def neighbours(job: Job, k: int) -> Neighbours:
    scan = Scan(job, trusting=False)
    parts = [_nearest_listed(piece, k) for piece in scan.refined(scan.raised_floor(k))]
    if len(parts) == 1:
        return parts[0]
    return closest(parts or [Neighbours.empty(job.floor, len(job.x), k)], k)


def _nearest_listed(piece: Piece, k: int) -> Neighbours:
    i, j, distance = piece.pairs
    by_distance = distance.argsort(stable=True)
    order = by_distance[i[by_distance].argsort(stable=True)]
    edges = torch.nn.functional.pad(piece.ends - piece.first, (1, 0)).clamp_(0, len(i))[:, None]
    place = edges[:-1] + torch.arange(k, device=i.device)
    chosen, missing = order[place.clamp(max=len(i) - 1)], place >= edges[1:]
    return Neighbours(distance[chosen].masked_fill_(missing, torch.inf), j[chosen].masked_fill_(missing, NO_NEIGHBOUR))


def pairs(job: Job) -> Iterator[Pairs | Tensor]:
    scan = Scan(job, may_fail=False)
    yield from (piece.pairs for piece in scan.refined(job.floor))
    if scan.tile is not None:
        yield scan.tile
