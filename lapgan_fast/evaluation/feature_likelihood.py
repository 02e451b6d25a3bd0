"""The feature likelihood divergence, FLD (Jiralerspong et al. 2023), with the settings of its authors' code.

Each sample gets a Gaussian, whose variance is fitted to the training set. A sample that copies a training point gets
a very narrow one, which is then of no use for the test set. So the score falls with quality, variety and novelty.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import dispatch, terminal
from lapgan_fast.evaluation.distances import checked_features
from lapgan_fast.parzen.balls import pairs_within
from lapgan_fast.parzen.functions import nearest, parzen_log_prob
from lapgan_fast.parzen.inputs import ArrayLike
from lapgan_fast.parzen.terms import Pairs

MOST_SAMPLES, BATCH_SIZE, EPOCHS, LEARNING_RATE = 10_000, 10_000, 50, 0.5
LOG_VARIANCE_RANGE = (-40, 20)
NEAREST_OFFSET = 1e-3  # It keeps the first variance of an exact copy above zero.
# While fitting, one more Gaussian at the training set's mean catches the points that no sample is near. Distances to
# it are shortened by this factor.
BACKGROUND_NEARNESS = 0.9
SCALE = 100  # of the scores, which are in nats per dimension

# A pair with less than exp(-this) of a training point's likelihood gives a gradient far under Adam's epsilon.
_WINDOW = 16.0
# A list of pairs reaches this much further than it must, in squared distance, so that it lasts for many steps.
_SPARE_REACH = 1.1
# With more pairs than this for each point, listing them is no quicker than a Parzen pass at each step.
_MOST_PAIRS_PER_POINT = 512


class FeatureLikelihood(NamedTuple):
    fld: float  # Lower is better. As many unseen real points would score about zero.
    gap: float  # The training set's loss less the test set's. Well below zero, the samples are too close to the former.


def _log_density(points: Tensor, centres: Tensor, log_variance: Tensor) -> Tensor:
    """[M] on the CPU, where the variances are fitted."""
    return parzen_log_prob(points, centres, (log_variance / 2).exp()[None].to(points.device), tol=1e-4).cpu()


def _log_gaussian(distance: Tensor, log_variance: Tensor, dimensions: int) -> Tensor:
    return -0.5 * distance * (-log_variance).exp() - dimensions / 2 * (log_variance + math.log(2 * math.pi))


class _Batch:
    """Training points, with a list of the centres that are near enough to matter to each, whatever their variances.

    No variance makes a Gaussian higher at squared distance d than the variance d / D does. That turns a point's
    log-likelihood into a radius beyond which no centre counts. The radii are checked at every step.
    """

    def __init__(self, points: Tensor, centres: Tensor, training_mean: Tensor) -> None:
        self.points, self.centres, self.dimensions = points, centres, points.shape[1]
        self.background_distance = (BACKGROUND_NEARNESS * (points - training_mean)).square().sum(1).double().cpu()
        self._listed_radius = torch.zeros_like(self.background_distance)
        no_indices = torch.empty(0, dtype=torch.int64, device="cpu")
        self._pairs: Pairs | None = Pairs(no_indices, no_indices, no_indices.double())  # None once they are too many

    def log_likelihood(self, log_variance: Tensor, background_log_variance: Tensor) -> Tensor:
        """[B], differentiable."""
        background = _log_gaussian(self.background_distance, background_log_variance, self.dimensions)
        if self._pairs is not None and self._listed_radius.any():
            values = self._from_pairs(self._pairs, log_variance, background)
            if not self._extend_list(values.detach()):
                return values
            if self._pairs is not None:
                return self._from_pairs(self._pairs, log_variance, background)
        values = torch.logaddexp(_log_density(self.points, self.centres, log_variance), background)
        if self._pairs is not None:
            self._extend_list(values.detach())
        return values

    def _from_pairs(self, pairs: Pairs, log_variance: Tensor, background: Tensor) -> Tensor:
        slope = -0.5 * (-log_variance).exp()
        height = _log_gaussian(slope.new_zeros(()), log_variance, self.dimensions) - math.log(len(self.centres))
        with torch.no_grad():
            terms = torch.addcmul(height.index_select(0, pairs.j), slope.index_select(0, pairs.j), pairs.distance)
            peak = background.scatter_reduce(0, pairs.i, terms, "amax")
            matters = (terms > (peak - _WINDOW).index_select(0, pairs.i)).nonzero()[:, 0]
        # Few of the listed pairs matter at any one step, and only those go through autograd.
        i, j, distance = (values[matters] for values in pairs)
        shares = (height.index_select(0, j) + slope.index_select(0, j) * distance - peak[i]).exp()
        return peak + (background - peak).exp().index_add(0, i, shares).log()

    def _extend_list(self, log_likelihood: Tensor) -> bool:
        """Given lower bounds [B]. Returns whether any point's list was too short."""
        assert self._pairs is not None
        least_height = log_likelihood - _WINDOW + math.log(len(self.centres))
        radius = self.dimensions / (2 * math.pi) * (-2 * least_height / self.dimensions - 1).exp()
        is_short = radius > self._listed_radius
        if not len(short := is_short.nonzero()[:, 0]):
            return False
        self._listed_radius[short] = _SPARE_REACH * radius[short]
        parts = [Pairs._make(values[~is_short[self._pairs.i]] for values in self._pairs)]
        room = _MOST_PAIRS_PER_POINT * len(self.points) - len(parts[0].i)
        for i, j, distance in pairs_within(
            self.points[short], self.centres, self._listed_radius[short].to(self.points.device)
        ):
            parts.append(Pairs(short[i.cpu()], j.cpu(), distance.cpu()))
            if (room := room - len(i)) < 0:
                break
        self._pairs = Pairs._make(map(torch.cat, zip(*parts))) if room >= 0 else None
        return True


def _fitted_log_variance(centres: Tensor, train: Tensor, generator: torch.Generator) -> Tensor:
    """[N] float64, on the CPU."""
    dimensions, mean = centres.shape[1], train.mean(0)
    to_nearest = nearest(centres, train)[0][:, 0].cpu()
    log_variance = ((to_nearest + NEAREST_OFFSET) / dimensions).log().requires_grad_()
    background_log_variance = log_variance.new_zeros(()).requires_grad_()
    optimizer = torch.optim.Adam([log_variance, background_log_variance], LEARNING_RATE)
    order = torch.randperm(len(train), generator=generator, device="cpu")
    batches = [_Batch(train[rows], centres, mean) for rows in order.split(BATCH_SIZE)]
    for batch in terminal.track(EPOCHS * batches, "Fitting FLD"):
        optimizer.zero_grad()
        loss = -batch.log_likelihood(log_variance, background_log_variance).mean() / dimensions
        loss.backward()
        optimizer.step()
        log_variance.detach().clamp_(*LOG_VARIANCE_RANGE)
    return log_variance.detach()


class FeatureLikelihoodJudge:
    """Scores sets of samples against one training and test set, whose own score it computes once for each size."""

    def __init__(self, train: Tensor, test: Tensor, seed: int) -> None:
        deviation, self._mean = torch.std_mean(test, 0)
        self._varies = deviation > 0  # A feature that is constant in the test set has no scale.
        if not self._varies.any():
            raise ValueError("the test features are all equal")
        self._deviation, self._seed = deviation[self._varies], seed
        self._train, self._test = self._standardised(train), self._standardised(test)
        self._baselines: dict[int, float] = {}

    def _standardised(self, features: Tensor) -> Tensor:
        return (features.to(self._mean) - self._mean)[:, self._varies].div_(self._deviation)

    def _loss(self, points: Tensor, centres: Tensor, log_variance: Tensor) -> float:
        return -SCALE * _log_density(points, centres, log_variance).mean().item() / points.shape[1]

    def _baseline(self, size: int) -> float:
        """The test loss when some training points stand in for the samples, and are fitted to the others."""
        size = min(size, len(self._train) // 2)
        if size not in self._baselines:
            generator = torch.Generator().manual_seed(self._seed + 1)
            order = torch.randperm(len(self._train), generator=generator, device="cpu")
            centres, others = self._train[order[:size]], self._train[order[size:]]
            self._baselines[size] = self._loss(self._test, centres, _fitted_log_variance(centres, others, generator))
        return self._baselines[size]

    @dispatch.without_autocast
    @torch.inference_mode(False)
    @torch.enable_grad()
    def score(self, samples: Tensor) -> FeatureLikelihood:
        generator = torch.Generator().manual_seed(self._seed)
        chosen = torch.randperm(len(samples), generator=generator, device="cpu")[:MOST_SAMPLES]
        centres = self._standardised(samples[chosen])
        log_variance = _fitted_log_variance(centres, self._train, generator)
        train_loss, test_loss = (self._loss(points, centres, log_variance) for points in (self._train, self._test))
        return FeatureLikelihood(fld=test_loss - self._baseline(len(centres)), gap=train_loss - test_loss)


def feature_likelihood(samples: ArrayLike, train: ArrayLike, test: ArrayLike, seed: int = 0) -> FeatureLikelihood:
    """FLD and its generalisation gap, for features [N, F]. `train` is what the model learnt from, and `test` is not.

    At most 10,000 of the samples are used. The seed chooses those, the batches, and the real points of the baseline.
    """
    samples, train, test = checked_features({"samples": samples, "train": train, "test": test})
    return FeatureLikelihoodJudge(train, test, seed).score(samples)
