"""The Parzen loops in plain torch and float64, with no screening. `backend.Backend` describes each function."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lapgan_fast.parzen import soundness
from lapgan_fast.parzen.backend import JobShape, MeanAndRadii, Product, Traits
from lapgan_fast.parzen.jobs import Job, Method, RoundedRows
from lapgan_fast.parzen.soundness import Rounding
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial

# A job holds every difference y - x of its pairs in float64, so these bound its memory.
_JOB_QUERIES = 64
_JOB_DIFFERENCES = 2**22


def traits() -> Traits:
    return Traits(
        only_streams=True,
        integer_speedup=0,
        reads_synchronise=False,
        probes=False,
        least_screened_job=0,
        fit_iterations=1,
        code_rounding=0,
    )


def rounding(dtype: torch.dtype, dimensions: int) -> Rounding:
    # The product is in float64, and is then rounded once to `dtype`.
    worst, likely = soundness.chained_rounding(dimensions)
    return Rounding(worst + torch.finfo(dtype).eps, likely + torch.finfo(dtype).eps)


def job_shape(method: Method, dimensions: int) -> JobShape:
    return JobShape(_JOB_QUERIES, _JOB_DIFFERENCES // _JOB_QUERIES // dimensions)


def pair_job_shape(method: Method, queries: int, dimensions: int, sigmas: int) -> JobShape:
    return job_shape(method, dimensions)


def product(left: Tensor, centre: Tensor | None, right: Tensor) -> Product:
    left = left.double() if centre is None else left.double() - centre
    return Product((left @ right.double().T).to(right.dtype), torch.linalg.vecdot(left, left))


def rough_product(left: Tensor, right: Tensor) -> Tensor:
    return (left @ right.T).float()


def mix(weight: Tensor, rows: Tensor) -> Tensor:
    return product(weight, None, rows.T).dots


def mean_and_radii(rows: Tensor) -> MeanAndRadii:
    rows = rows.to(torch.float64, copy=True)
    mean = rows.mean(0)
    largest_mean = torch.linalg.vector_norm(mean, torch.inf).item()
    radii = torch.linalg.vector_norm(rows.sub_(mean), dim=1)
    return MeanAndRadii(mean, largest_mean, radii.tolist())


def quantise(rows: Tensor, centre: Tensor) -> RoundedRows:
    centred = rows.double() - centre
    largest = centred.abs().amax(1, keepdim=True).clamp(min=soundness.FLOAT_UNDERFLOW)
    scale = largest / (soundness.BYTE_ZERO - 1)
    integers = (centred / scale).round()
    rounded = integers * scale
    error = torch.linalg.vector_norm(centred - rounded, dim=1)
    return RoundedRows((integers + soundness.BYTE_ZERO).byte(), scale[:, 0], rounded.square().sum(1), error)


def byte_product(left: Tensor, right: Tensor) -> Tensor:
    return ((left.double() - soundness.BYTE_ZERO) @ (right.double() - soundness.BYTE_ZERO).T).float()


def invert_cholesky(gram: Tensor) -> Tensor:
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)


def grouped_distances(x: Tensor, y: Tensor) -> Tensor:
    groups = y.double().unflatten(0, (len(x), -1))
    return (x.double()[:, None] - groups).square().sum(2)


def weighted_displacement(x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor) -> Tensor:
    query_of_pair = i.repeat_interleave(starts.diff())
    differences = y[j].double() - x[query_of_pair].double()
    return torch.segment_reduce(weight[:, None] * differences, "sum", offsets=starts)


def words_of(y: Tensor) -> Tensor:
    """View the bits of rows [N, D] as integers of at most 32 bits."""
    return y.view({1: torch.uint8, 2: torch.int16}.get(y.element_size(), torch.int32))


def checksums(y: Tensor, keys: Tensor) -> Tensor:
    pieces = words_of(y).split(max(1, _JOB_DIFFERENCES // y.shape[1]))
    return torch.cat([(words.long() * keys).sum(1) for words in pieces])


def _all_pairs(job: Job) -> tuple[Tensor, Tensor, Tensor]:
    """Return indices [M, 1] and [1, N], and squared distances [M, N] that are infinite for pairs left out."""
    i = torch.arange(len(job.x), device=job.x.device)
    j = torch.arange(len(job.y), device=job.y.device)
    distance = (job.x.double()[:, None] - job.y.double()).square().sum(2)
    if not distance.isfinite().all():
        raise FloatingPointError
    if job.terms.left_out is not None:
        distance[job.terms.left_out[:, None] == j] = torch.inf
    return i[:, None], j[None], distance


def sums(job: Job, most_pairs: int) -> tuple[Partial, Pairs | None]:
    terms = job.terms.of_pairs(*_all_pairs(job))
    peak = terms.amax(2)
    finite_peak = peak.nan_to_num(neginf=0)  # A query with no terms gets a total of zero, and not NaN.
    total = (terms - finite_peak[..., None]).exp().sum(2)
    return Partial(peak, total), None


def neighbours(job: Job, k: int) -> Neighbours:
    _, j, distance = _all_pairs(job)
    return Neighbours(distance, j.expand_as(distance))


def pairs(job: Job) -> Iterator[Pairs | Tensor]:
    _, _, distance = _all_pairs(job)
    i, j = distance.isfinite().nonzero(as_tuple=True)
    if len(i):
        yield Pairs(i, j, distance[i, j])
