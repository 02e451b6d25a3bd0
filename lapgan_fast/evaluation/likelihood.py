"""Parzen log-likelihoods of held-out images, flat and multi-scale. Every sigma is chosen on validation images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapgan_fast.cascade import Level, LevelSampler, real_pyramid
from lapgan_fast.data.images import Images
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.conditional import log_density, squared_distances
from lapgan_fast.parzen.estimator import Parzen, Samples
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.parzen.selection import best_sigma
from lapgan_fast.pixels import on_one_scale, unit_images
from lapgan_fast.pyramid import filters, tables
from lapgan_fast.pyramid.axes import Size
from lapgan_fast.pyramid.ops import gaussian_pyramid

# From a level's index and images [n, C, h, w] of the next coarser level to one fresh draw [n, C, H, W] for each.
Refiner = Callable[[int, Tensor], Tensor]

_BATCH_PIXELS = 2**17


@dataclass(frozen=True)
class Likelihood:
    values: Tensor  # [M], nats
    sigmas: tuple[float, ...]  # one, or one per level from fine to coarse

    def summary(self) -> dict[str, Any]:
        count = len(self.values)
        deviation = self.values.std().item() if count > 1 else None
        error = None if deviation is None else deviation / math.sqrt(count)
        mean = self.values.mean().item()
        return {
            "mean": mean,
            "deviation": deviation,
            "standard_error": error,
            "sigma": list(self.sigmas),
            "images": count,
        }


def flat_likelihood(samples: Samples, validation: Array, test: Array) -> Likelihood:
    """The log-density of test images under Gaussians around the samples, for pixels in [0, 1], also if given uint8."""
    sets = {"validation": inputs.tensor(validation, "validation"), "test": inputs.tensor(test, "test")}
    (samples, validation, test), white = on_one_scale({"samples": inputs.concatenated(samples), **sets})
    found = flat_on_any_scale(samples, validation, test)
    return Likelihood(found.values + math.prod(test.shape[1:]) * math.log(white), (found.sigmas[0] / white,))


def flat_on_any_scale(samples: Samples, validation: Tensor, test: Tensor) -> Likelihood:
    """`flat_likelihood` in the units that the values have."""
    parzen = Parzen(samples)
    sigma = parzen.select_sigma(validation)
    return Likelihood(parzen.log_prob(test, sigma), (sigma,))


class _Detail:
    """The part of an image that reducing it loses: its projection on the null space of the reduction R."""

    def __init__(self, filter: str | filters.Filter, fine: Tensor, coarse: Tensor) -> None:
        name, taps = filters.describe(filter)
        self.projectors, self.log_jacobian = [], 0.0
        for axis, other in ((-2, -1), (-1, -2)):
            matrix = tables.table("reduce", False, name, taps, fine.shape[axis], coarse.shape[axis]).unrolled().dense()
            _, singular, row_space = np.linalg.svd(matrix, full_matrices=False)
            if singular[-1] < 1e-10:
                raise ValueError("this filter's reduction is singular, so coarse images have no density")
            # In float64, because autocast and TF32 would round float32 products.
            self.projectors.append(torch.tensor(row_space.T @ row_space, device=fine.device))
            self.log_jacobian += math.prod(fine.shape[1:-2]) * coarse.shape[other] * np.log(singular).sum()
        self.dimensions = fine[0].numel() - coarse[0].numel()

    def of(self, images: Tensor) -> Tensor:
        rows, columns = self.projectors
        images = images.to(rows.dtype).contiguous()
        return images - rows @ (images @ columns)

    def distances(self, fine: Tensor, coarse: Tensor, refine: Callable[[Tensor], Tensor], draws: int) -> Tensor:
        """[M, draws], squared, between the detail of each image and that of its draws. Draws are made and dropped."""
        batch = max(1, _BATCH_PIXELS // math.prod(fine.shape[-2:]))
        width = min(draws, batch)
        rows = []
        for real, low in zip(fine.split(batch // width), coarse.split(batch // width)):
            parts, detail = [], self.of(real)
            for count in [min(width, draws - start) for start in range(0, draws, width)]:
                made = self.of(refine(low.repeat_interleave(count, 0)))
                parts.append(squared_distances(detail, made.unflatten(0, (-1, count))))
            rows.append(torch.cat(parts, 1))
        return torch.cat(rows)

    def sigma(self, distances: Tensor) -> float:
        def score(sigmas: Tensor) -> Tensor:
            return log_density(distances, sigmas.to(distances.device)[:, None, None], self.dimensions).mean(1)

        return best_sigma(score, distances.amin(1), self.dimensions)

    def log_density(self, distances: Tensor, sigma: float) -> Tensor:
        return log_density(distances, distances.new_tensor(sigma), self.dimensions) + self.log_jacobian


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
    """A normalised density over images in [0, 1] that scores each level given the true coarser one.

    `sizes` names the coarser levels, and `coarse_samples` are a model's samples of the last. Each finer level is a
    Parzen window, in the dimensions that its reduction loses, around `draws` images from `refine`, which is given
    floats. `sigmas`, fine to coarse, replaces their choice on the validation images.
    """
    return multiscale_on_any_scale(
        unit_images(inputs.concatenated(coarse_samples), "coarse_samples"),
        lambda level, coarse: unit_images(refine(level, coarse), "the result of refine"),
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
    """`multiscale_likelihood` in the units that the values have."""
    if draws < 1 or (sigmas is not None and len(sigmas) != len(sizes) + 1):
        raise ValueError(f"draws must be positive, and sigmas must have {len(sizes) + 1} values")
    tuning, scored = (gaussian_pyramid(images, sizes=sizes, filter=filter) for images in (validation, test))
    parzen = Parzen(coarse_samples)
    chosen = [parzen.select_sigma(tuning[-1]) if sigmas is None else sigmas[-1]]
    values = parzen.log_prob(scored[-1], chosen[0])
    for index in reversed(range(len(sizes))):
        detail = _Detail(filter, *scored[index : index + 2])

        def distances(levels: list[Tensor], index: int = index, detail: _Detail = detail) -> Tensor:
            return detail.distances(levels[index], levels[index + 1], lambda low: refine(index, low), draws)

        chosen.insert(0, detail.sigma(distances(tuning)) if sigmas is None else sigmas[index])
        values = values + detail.log_density(distances(scored), chosen[0])
    return Likelihood(values, tuple(chosen))


def drawing(level: Level, source: torch.Generator) -> Callable[[Tensor | int], Tensor]:
    """Draws a level from coarser images, or a count of them at the coarsest.

    Classes are drawn too: telling the model a test image's class would leak it into the likelihood.
    """
    counts = torch.tensor(level.config.class_counts, dtype=torch.float64)
    sampler = LevelSampler(level)

    def draw(coarse: Tensor | int) -> Tensor:
        count, low = (coarse, None) if isinstance(coarse, int) else (len(coarse), coarse)
        labels = torch.multinomial(counts, count, True, generator=source).to(level.mean.device) if len(counts) else None
        return sampler(level.noise(count, source), low, labels)

    return draw


def level_score(level: Level, validation: Images) -> float:
    """A quick validation likelihood of one level alone, to compare its checkpoints by. The noise is always the same."""
    index = level.spec.level
    draw = drawing(level, torch.Generator().manual_seed(0))
    some = validation.spread(256 if level.spec.coarsest else 32)
    real = real_pyramid(level.config, some.tensor(device=level.mean.device))
    if level.spec.coarsest:
        samples = torch.cat([draw(256) for _ in range(8)])
        return flat_on_any_scale(samples, real[index], real[index]).values.mean().item()
    detail = _Detail(level.config.filter, *real[index : index + 2])
    distances = detail.distances(real[index], real[index + 1], draw, draws=8)
    return detail.log_density(distances, detail.sigma(distances)).mean().item()
