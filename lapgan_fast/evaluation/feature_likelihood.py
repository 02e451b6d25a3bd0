"""The feature likelihood divergence, FLD (Jiralerspong et al. 2023).

Each sample becomes the centre of a Gaussian, whose variance is fitted to the training set. A sample that copies a
training point gets a very narrow Gaussian, which is then of no use for the test set. So the score is low only for
samples that are realistic, varied and new.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.evaluation.feature_checks import checked_features
from lapgan_fast.evaluation.mixture_fit import fit_log_variances, mixture_log_density
from lapgan_fast.parzen.inputs import ArrayLike

# These two are the settings of the authors' code.
_MAX_SAMPLES = 10_000
_SCORE_SCALE = 100  # Scores are nats per dimension, times this.


class FeatureLikelihood(NamedTuple):
    """The result of `feature_likelihood`, which describes the fields."""

    fld: float
    gap: float


def feature_likelihood(samples: ArrayLike, train: ArrayLike, test: ArrayLike, seed: int = 0) -> FeatureLikelihood:
    """Return the feature likelihood divergence (FLD), which punishes samples that are unrealistic, alike or copied.

    Each sample becomes the centre of a Gaussian, whose variance is fitted to the training set. The loss of a set is its
    mean negative log-density under that mixture, in nats per dimension, times 100.

    - `samples`: features `[N, F]` of generated images, on any scale. A random subset is used if there are more than
      10,000, or more than half as many as `train` has.
    - `train`: features `[T, F]` of the images that the model learnt from. Only copies of these can be noticed.
    - `test`: features `[M, F]` of real images that the model has not seen. A feature that is constant here is ignored.
    - `seed`: chooses the subset of samples, the batches of the fit, and the real points of the baseline.

    The result is a named tuple of two floats:

    - `fld`: the test set's loss, less its loss when as many real points take the samples' place. Lower is better, and
      unseen real data scores about zero.
    - `gap`: the training set's loss less the test set's. Fitting alone makes it a little negative, and copying makes it
      far more so.
    """
    samples, train, test = checked_features({"samples": samples, "train": train, "test": test})
    return FeatureLikelihoodScorer(train, test, seed).score(samples)


class FeatureLikelihoodScorer:
    """Scores any number of sets of samples against one training and test set, and reuses the baseline between them."""

    def __init__(self, train: Tensor, test: Tensor, seed: int) -> None:
        deviation, self._mean = torch.std_mean(test, 0)
        self._varies = deviation > 0  # A feature that is constant in the test set cannot be standardised.
        if not self._varies.any():
            raise ValueError("the test features are all equal")
        self._deviation = deviation[self._varies]
        self._seed = seed
        self._train = self._standardised(train)
        self._test = self._standardised(test)
        self._baselines: dict[int, float] = {}  # by the number of centres
        # The baseline takes its centres from the training set, and needs at least as many other points to fit them to.
        # More samples than it has centres would have an advantage, and real data would score below zero.
        self.max_samples = min(_MAX_SAMPLES, len(train) // 2)

    # Fitting needs gradients, whichever mode the caller is in.
    @dispatch.without_autocast
    @torch.inference_mode(False)
    @torch.enable_grad()
    def score(self, samples: Tensor) -> FeatureLikelihood:
        generator = torch.Generator().manual_seed(self._seed)
        order = torch.randperm(len(samples), generator=generator, device="cpu")
        centres = self._standardised(samples[order[: self.max_samples]])
        log_variances = fit_log_variances(centres, self._train, generator)
        train_loss = _loss(self._train, centres, log_variances)
        test_loss = _loss(self._test, centres, log_variances)
        return FeatureLikelihood(fld=test_loss - self._baseline(len(centres)), gap=train_loss - test_loss)

    def _standardised(self, features: Tensor) -> Tensor:
        centred = features.to(self._mean) - self._mean
        return centred[:, self._varies].div_(self._deviation)

    def _baseline(self, count: int) -> float:
        """Return the test loss when `count` training points stand in for the samples, and are fitted to the others."""
        if count not in self._baselines:
            generator = torch.Generator().manual_seed(self._seed + 1)
            order = torch.randperm(len(self._train), generator=generator, device="cpu")
            centres = self._train[order[:count]]
            others = self._train[order[count:]]
            log_variances = fit_log_variances(centres, others, generator)
            self._baselines[count] = _loss(self._test, centres, log_variances)
        return self._baselines[count]


def _loss(points: Tensor, centres: Tensor, log_variances: Tensor) -> float:
    mean_log_density = mixture_log_density(points, centres, log_variances).mean().item()
    return -_SCORE_SCALE * mean_log_density / points.shape[1]
