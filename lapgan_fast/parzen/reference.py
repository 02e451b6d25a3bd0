"""The Parzen loops in plain torch: float64 direct differences for every pair, with no screening."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lapgan_fast.parzen.plan import Job, Method
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial, closest


def chunk(method: Method, dimensions: int) -> tuple[int, int]:
    return 64, max(1, 2**16 // dimensions)


def grouped_distances(x: Tensor, y: Tensor) -> Tensor:
    return (x.double()[:, None] - y.double().unflatten(0, (len(x), -1))).square().sum(2)


def pull(x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor) -> Tensor:
    differences = y[j].double() - x[i.repeat_interleave(starts.diff())].double()
    return torch.segment_reduce(weight[:, None] * differences, "sum", offsets=starts)


def _all_pairs(job: Job) -> tuple[Tensor, Tensor, Tensor]:
    """Indices [M, 1] and [1, N], and squared distances [M, N] that are infinite for pairs left out."""
    i, j = (torch.arange(len(rows), device=rows.device) for rows in (job.x, job.y))
    distance = (job.x.double()[:, None] - job.y.double()).square().sum(2)
    if not distance.isfinite().all():
        raise FloatingPointError
    if job.terms.skip is not None:
        distance[job.terms.skip[:, None] == j] = torch.inf
    return i[:, None], j[None], distance


def sums(job: Job) -> Partial:
    terms = job.terms.of_pairs(*_all_pairs(job))
    peak = terms.amax(2)
    return Partial(peak, (terms - peak.nan_to_num(neginf=0)[..., None]).exp().sum(2))


def neighbours(job: Job, k: int) -> Neighbours:
    _, j, distance = _all_pairs(job)
    return closest([Neighbours(distance, j.expand_as(distance))], k)


def pairs(job: Job) -> Iterator[Pairs]:
    distance = _all_pairs(job)[2]
    i, j = distance.isfinite().nonzero(as_tuple=True)
    if len(i):
        yield Pairs(i, j, distance[i, j])
