"""Precision and recall (Kynkäänniemi et al. 2019), and density and coverage (Naeem et al. 2020)."""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.evaluation.feature_checks import checked_features
from lapgan_fast.parzen.balls import pairs_within
from lapgan_fast.parzen.functions import nearest
from lapgan_fast.parzen.inputs import ArrayLike
from lapgan_fast.parzen.soundness import BALL_MARGIN

DEFAULT_K = 5  # as in Naeem et al.


class PrecisionRecall(NamedTuple):
    """The result of `precision_recall`, which describes the fields."""

    precision: float
    recall: float
    density: float
    coverage: float


def _squared_radii(points: Tensor, k: int) -> Tensor:
    """Return the squared distance [N] from each point to its k-th nearest other point."""
    squared_distances, _ = nearest(points, points, k + 1)  # The nearest of all is the point itself.
    return squared_distances[:, k]


def _share(flags: Tensor) -> float:
    return int(flags.sum()) / len(flags)


@dispatch.without_autocast
def precision_recall(samples: ArrayLike, real: ArrayLike, k: int = DEFAULT_K) -> PrecisionRecall:
    """Measure how realistic and how varied samples are, by precision, recall, density and coverage.

    Each point gets a ball that reaches to the k-th nearest other point of its own set. Distances are exact, and no
    matrix of them is stored.

    - `samples`: features `[N, F]` of generated images, on any scale.
    - `real`: features `[M, F]` of real images.
    - `k`: the neighbour that sets a ball's radius. N and M must both be larger.

    The result is a named tuple of four floats, and higher is better for each:

    - `precision`: the share of samples that lie in some real point's ball.
    - `recall`: the share of real points that lie in some sample's ball.
    - `density`: the mean number of real balls that hold a sample, divided by k. Real data scores about 1.
    - `coverage`: the share of real points whose ball holds a sample.
    """
    if not isinstance(k, numbers.Integral) or k < 1:
        raise ValueError(f"k must be a positive integer, not {k}")
    samples, real = checked_features({"samples": samples, "real": real}, min_rows=k + 1)
    sample_radii = _squared_radii(samples, k)
    real_radii = _squared_radii(real, k)

    is_precise = samples.new_zeros(len(samples), dtype=torch.bool)
    is_covered = real.new_zeros(len(real), dtype=torch.bool)
    is_recalled = torch.zeros_like(is_covered)
    pairs_in_real_balls = 0
    for real_index, sample_index, squared_distance in pairs_within(real, samples, real_radii):
        is_precise[sample_index] = True
        is_covered[real_index] = True
        pairs_in_real_balls += len(squared_distance)
        # The same pairs show that many real points are inside a sample's ball by more than any rounding error. Those
        # points can skip the second search.
        is_well_inside = squared_distance < sample_radii[sample_index] * (1 - BALL_MARGIN)
        is_recalled[real_index[is_well_inside]] = True

    undecided = (~is_recalled).nonzero()[:, 0]
    if len(undecided):
        for pairs in pairs_within(samples, real[undecided], sample_radii):
            is_recalled[undecided[pairs.j]] = True

    return PrecisionRecall(
        precision=_share(is_precise),
        recall=_share(is_recalled),
        density=pairs_in_real_balls / (k * len(samples)),
        coverage=_share(is_covered),
    )
