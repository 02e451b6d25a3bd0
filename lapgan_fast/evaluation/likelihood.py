"""Parzen log-likelihoods of held-out images, flat and multi-scale. Every sigma is chosen on validation images."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapgan_fast.cascade import real_pyramid
from lapgan_fast.data.images import Images
from lapgan_fast.evaluation.detail import DetailEstimator
from lapgan_fast.evaluation.level_draws import LevelDraws
from lapgan_fast.level_model import Level
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.estimator import Parzen, Samples
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.pixels import on_one_scale, unit_images
from lapgan_fast.pyramid import filters
from lapgan_fast.pyramid.axes import Size
from lapgan_fast.pyramid.ops import gaussian_pyramid

# Takes a level's number and images [n, C, h, w] of the next coarser level, and draws [n, C, H, W] from them.
Refiner = Callable[[int, Tensor], Tensor]

# Preparing the samples pays only for many queries. Against CIFAR-10's training set on two cores, it lost with 1,500
# validation and test images, broke even with 4,000 and won with 11,000.
_MIN_QUERIES_TO_PREPARE = 4096

# `level_score` runs during training, so it accepts some noise to be quick. A finer level takes fewer images than the
# coarsest, because each of them costs several passes through the generator.
_QUICK_COARSEST_IMAGES = 256
_QUICK_COARSEST_SAMPLES = 2048
_QUICK_FINER_IMAGES = 32
_QUICK_DRAWS = 8


@dataclass(frozen=True)
class Likelihood:
    """The result of `flat_likelihood` and `multiscale_likelihood`."""

    values: Tensor  # [M]: each test image's log-density, in nats
    sigmas: tuple[float, ...]  # one bandwidth, or one for each level from fine to coarse

    def summary(self) -> dict[str, Any]:
        """Return the statistics of the values. With a single image, the two measures of spread are None."""
        count = len(self.values)
        deviation = self.values.std().item() if count > 1 else None
        return {
            "mean": self.values.mean().item(),
            "deviation": deviation,
            "standard_error": None if deviation is None else deviation / math.sqrt(count),
            "sigma": list(self.sigmas),
            "images": count,
        }


def flat_likelihood(samples: Samples, validation: Array, test: Array) -> Likelihood:
    """Return the log-density of test images under a Parzen window: a Gaussian around each of a model's samples.

    - `samples`: images `[N, C, H, W]`, as uint8 or as floats in `[0, 1]`, or features `[N, F]` on any scale. They may
      also come as an iterable of chunks.
    - `validation`: real images or features in the same form, on which the Gaussians' width, sigma, is chosen.
    - `test`: the M real images or features to score.

    The result is for pixels in `[0, 1]`, even if they came as uint8. It has:

    - `values`: `[M]`, each test image's log-density in nats. Higher is better, but blurred samples score well too.
    - `sigmas`: a tuple that holds the chosen sigma.
    - `summary()`: a dictionary of the values' `mean`, `deviation` and `standard_error`, with `sigma` and the number of
      `images`.
    """
    given = {
        "samples": inputs.concatenated(samples),
        "validation": inputs.tensor(validation, "validation"),
        "test": inputs.tensor(test, "test"),
    }
    (samples, validation, test), white = on_one_scale(given)
    unscaled = flat_on_any_scale(samples, validation, test)
    # Dividing the pixels by `white` multiplies their density by `white` in each dimension.
    log_jacobian = math.prod(test.shape[1:]) * math.log(white)
    return Likelihood(values=unscaled.values + log_jacobian, sigmas=(unscaled.sigmas[0] / white,))


def flat_on_any_scale(samples: Samples, validation: Tensor, test: Tensor) -> Likelihood:
    """Return `flat_likelihood` in the units that the values have, without checking or converting their scale."""
    parzen = Parzen(samples, prepare=len(validation) + len(test) >= _MIN_QUERIES_TO_PREPARE)
    sigma = parzen.select_sigma(validation)
    return Likelihood(values=parzen.log_prob(test, sigma), sigmas=(sigma,))


def multiscale_likelihood(
    coarse_samples: Samples,
    refine: Refiner,
    validation: Array,
    test: Array,
    sizes: Sequence[Size],
    *,
    filter: str | filters.Filter = "binomial",
    draws: int = 16,
    sigmas: Sequence[float] | None = None,
) -> Likelihood:
    """Return the log-density of test images under a coarse-to-fine model, scored one pyramid level at a time.

    The coarsest level is a Parzen window around `coarse_samples`. Each finer level is a Parzen window around images
    that `refine` draws from the test image's own coarser level, in the dimensions that reducing the level loses.
    Together they are a normalised density over images. All images are uint8, or floats in `[0, 1]`.

    - `coarse_samples`: the model's samples `[N, C, h, w]` of the coarsest level, or an iterable of chunks of them.
    - `refine`: a function `refine(level, coarse)`. It gets a level's number, where 0 is the finest, and float images
      `[n, C, h, w]` of the next coarser level. It returns one fresh draw of its level for each of them.
    - `validation`: real images `[V, C, H, W]`, on which each level's sigma is chosen.
    - `test`: the real images `[M, C, H, W]` to score.
    - `sizes`: the sizes of the levels below the full one, from fine to coarse, such as `[16, 8]` for 32x32 images.
    - `filter`: the filter that reduces one level to the next.
    - `draws`: how many images `refine` draws for each real image and level.
    - `sigmas`: one bandwidth for each level, from fine to coarse, to use instead of choosing them.

    The result is like that of `flat_likelihood`: `values` `[M]` in nats, `sigmas` from fine to coarse, and `summary()`.
    Compare it only with results for the same sizes and filter, and never with a flat likelihood.
    """

    def checked_refine(level: int, coarse: Tensor) -> Tensor:
        return unit_images(refine(level, coarse), "the result of refine")

    return multiscale_on_any_scale(
        unit_images(inputs.concatenated(coarse_samples), "coarse_samples"),
        checked_refine,
        unit_images(validation, "validation"),
        unit_images(test, "test"),
        sizes,
        filter=filter,
        draws=draws,
        sigmas=sigmas,
    )


@torch.no_grad()
def multiscale_on_any_scale(
    coarse_samples: Samples,
    refine: Refiner,
    validation: Tensor,
    test: Tensor,
    sizes: Sequence[Size],
    *,
    filter: str | filters.Filter,
    draws: int,
    sigmas: Sequence[float] | None = None,
) -> Likelihood:
    """Return `multiscale_likelihood` in the units that the values have, without checking or converting their scale."""
    if draws < 1 or (sigmas is not None and len(sigmas) != len(sizes) + 1):
        raise ValueError(f"draws must be positive, and sigmas must have {len(sizes) + 1} values")
    validation_pyramid = gaussian_pyramid(validation, sizes=sizes, filter=filter)
    test_pyramid = gaussian_pyramid(test, sizes=sizes, filter=filter)

    parzen = Parzen(coarse_samples)
    sigma = parzen.select_sigma(validation_pyramid[-1]) if sigmas is None else sigmas[-1]
    values = parzen.log_prob(test_pyramid[-1], sigma)
    used_sigmas = [sigma]
    for level in reversed(range(len(sizes))):
        fine, coarse = test_pyramid[level : level + 2]
        estimator = DetailEstimator(filter, fine, coarse)
        refine_level = functools.partial(refine, level)
        if sigmas is None:
            validation_fine, validation_coarse = validation_pyramid[level : level + 2]
            distances = estimator.distances_to_draws(validation_fine, validation_coarse, refine_level, draws)
            sigma = estimator.select_sigma(distances)
        else:
            sigma = sigmas[level]
        distances = estimator.distances_to_draws(fine, coarse, refine_level, draws)
        values = values + estimator.log_density(distances, sigma)
        used_sigmas.insert(0, sigma)
    return Likelihood(values=values, sigmas=tuple(used_sigmas))


def level_score(level_model: Level, validation: Images) -> float:
    """Return a quick validation log-likelihood of one level alone, by which training compares its checkpoints.

    The noise is the same at every call, so that only the weights move the score.
    """
    level = level_model.spec.level
    is_coarsest = level_model.spec.coarsest
    draws = LevelDraws(level_model, torch.Generator().manual_seed(0))
    images = validation.spread(_QUICK_COARSEST_IMAGES if is_coarsest else _QUICK_FINER_IMAGES)
    pyramid = real_pyramid(level_model.config, images.tensor(device=level_model.mean.device))
    if is_coarsest:
        samples = torch.cat(list(draws.coarsest(_QUICK_COARSEST_SAMPLES)))
        return flat_on_any_scale(samples, validation=pyramid[level], test=pyramid[level]).values.mean().item()
    fine, coarse = pyramid[level : level + 2]
    estimator = DetailEstimator(level_model.config.filter, fine, coarse)
    distances = estimator.distances_to_draws(fine, coarse, draws.refine, _QUICK_DRAWS)
    return estimator.log_density(distances, estimator.select_sigma(distances)).mean().item()
