"""The samples that lie inside a ball around each query, found by the same screens as a Parzen sum's."""

from collections.abc import Iterator

from torch import Tensor

from lapgan_fast.backends import choice
from lapgan_fast.parzen import engine, soundness, tuning
from lapgan_fast.parzen.jobs import slices
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.parzen.terms import Pairs


def pairs_within(x: Tensor, y: Tensor, squared_radius: Tensor) -> Iterator[Pairs]:
    """Every pair of finite rows x [M, D] and y [N, D] that is strictly closer than its query's float64 radius [M].

    Near the radius, distances have the same bits as those of `nearest`. So a sample that is a copy of the neighbour
    which set the radius is never inside.
    """
    samples = SampleSet(y, x.device, choice.forced)
    call = engine.plan_call(samples, None, x, engine.distance_terms(x), tol=None)
    # The floor of the terms is where the ball ends.
    outer, inner = (squared_radius * (1 + margin) for margin in (soundness.BALL_MARGIN, -soundness.BALL_MARGIN))
    shape = samples.backend.pair_job_shape(call.plan.method, len(x), samples.dimensions, sigmas=1)
    for rows, columns, job in call.chunks(-outer[None], shape):
        for found in samples.backend.pairs(job):
            if isinstance(found, Tensor):
                i, j = (outer[rows, None] >= found.T).nonzero(as_tuple=True)
                found = Pairs(i, j, found[j, i].double())
            i, j, distance = found.i + rows.start, found.j + columns.start, found.distance
            doubtful = (distance >= inner[i]).nonzero()[:, 0]
            for part in slices(len(doubtful), tuning.ENCODED_VALUES // samples.dimensions):
                ours, theirs = x[i[doubtful[part]]].double().contiguous(), samples.rows(j[doubtful[part]])
                distance[doubtful[part]] = samples.backend.grouped_distances(ours, theirs)[:, 0]
            inside = distance < squared_radius[i]
            yield Pairs(i[inside], j[inside], distance[inside])
