"""Precision and recall (Kynkäänniemi et al. 2019), and density and coverage (Naeem et al. 2020).

Every point has a ball that reaches to the k-th nearest other point of its own set.
"""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.evaluation.distances import checked_features
from lapgan_fast.parzen.balls import pairs_within
from lapgan_fast.parzen.functions import nearest
from lapgan_fast.parzen.inputs import ArrayLike
from lapgan_fast.parzen.soundness import BALL_MARGIN

NEIGHBOURS = 5


class PrecisionRecall(NamedTuple):
    precision: float  # the share of samples that lie in a real point's ball
    recall: float  # the share of real points that lie in a sample's ball
    density: float  # the mean number of real balls that hold a sample, over k
    coverage: float  # the share of real points whose ball holds a sample


def squared_radii(points: Tensor, k: int) -> Tensor:
    """[N]. A point is its own nearest neighbour, so one more is asked for."""
    return nearest(points, points, k + 1)[0][:, k]


@dispatch.without_autocast
def precision_recall(samples: ArrayLike, real: ArrayLike, k: int = NEIGHBOURS) -> PrecisionRecall:
    """For features [N, F] and [M, F]. Distances are exact, and no matrix of them is stored."""
    if not isinstance(k, numbers.Integral) or k < 1:
        raise ValueError(f"k must be a positive integer, not {k}")
    samples, real = checked_features({"samples": samples, "real": real}, least_rows=k + 1)
    sample_radii, real_radii = squared_radii(samples, k), squared_radii(real, k)

    is_precise = samples.new_zeros(len(samples), dtype=torch.bool)
    is_covered, is_recalled = real.new_zeros(2, len(real), dtype=torch.bool)
    pairs_in_real_balls = 0
    for real_index, sample_index, distance in pairs_within(real, samples, real_radii):
        is_precise[sample_index], is_covered[real_index] = True, True
        pairs_in_real_balls += len(distance)
        # Many real points show here that they are well inside a sample's ball, and need no second search.
        is_recalled[real_index[distance < sample_radii[sample_index] * (1 - BALL_MARGIN)]] = True
    if len(remaining := (~is_recalled).nonzero()[:, 0]):
        for pairs in pairs_within(samples, real[remaining], sample_radii):
            is_recalled[remaining[pairs.j]] = True

    precision, recall, coverage = (int(flags.sum()) / len(flags) for flags in (is_precise, is_recalled, is_covered))
    return PrecisionRecall(precision, recall, pairs_in_real_balls / (k * len(samples)), coverage)
