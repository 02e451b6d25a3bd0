"""The samples that lie inside a ball around each query, found by the same screens as a Parzen sum's."""

from collections.abc import Iterator

from torch import Tensor

from lapgan_fast.backends import choice
from lapgan_fast.parzen import engine, soundness, tuning
from lapgan_fast.parzen.jobs import slices
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.parzen.terms import Pairs


def pairs_within(x: Tensor, y: Tensor, squared_radius: Tensor) -> Iterator[Pairs]:
    """Yield every pair of finite rows x [M, D] and y [N, D] whose squared distance is under `squared_radius` [M].

    The radii are float64, and the comparison is strict. Near a radius, distances have the same bits as those of
    `nearest`. So a sample that is a copy of the neighbour which set the radius is never inside.
    """
    samples = SampleSet(y, x.device, choice.override)
    call = engine.plan_call(samples, None, x, engine.distance_terms(x), tol=None)
    outer = squared_radius * (1 + soundness.BALL_MARGIN)
    inner = squared_radius * (1 - soundness.BALL_MARGIN)
    shape = samples.backend.pair_job_shape(call.plan.method, len(x), samples.dimensions, sigmas=1)
    # A term is minus a distance, so with this floor and no window the pairs that matter are those in the outer ball.
    for rows, columns, job in call.chunks(floor=-outer[None], shape=shape):
        for found in samples.backend.pairs(job):
            if isinstance(found, Tensor):
                i, j = (outer[rows, None] >= found.T).nonzero(as_tuple=True)
                found = Pairs(i, j, found[j, i].double())
            i = found.i + rows.start
            j = found.j + columns.start
            distance = found.distance
            # Between the two balls, rounding could put a pair on the wrong side, so float64 decides.
            borderline = (distance >= inner[i]).nonzero()[:, 0]
            for part in slices(len(borderline), tuning.ENCODED_VALUES // samples.dimensions):
                which = borderline[part]
                x_rows = x[i[which]].double().contiguous()
                distance[which] = samples.backend.grouped_distances(x_rows, samples.rows(j[which]))[:, 0]
            inside = distance < squared_radius[i]
            yield Pairs(i[inside], j[inside], distance[inside])
