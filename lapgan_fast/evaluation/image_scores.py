"""The scores of a subject's pixels: the two likelihoods, the sliced Wasserstein distance, and memorisation."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lapgan_fast import image_output, terminal
from lapgan_fast.data.images import Images, Size, centre_crop, spread_indices
from lapgan_fast.data.splits import Data
from lapgan_fast.evaluation.counts import Counts
from lapgan_fast.evaluation.encoders import FeatureNetwork
from lapgan_fast.evaluation.likelihood import flat_on_any_scale, multiscale_on_any_scale
from lapgan_fast.evaluation.memorisation import Memorisation, memorisation
from lapgan_fast.evaluation.subjects import ImageSubject, MultiscaleSubject, Pyramid
from lapgan_fast.evaluation.wasserstein import PATCH_SIDE, sliced_wasserstein
from lapgan_fast.parzen.inputs import concatenated

# The search for copies reads the training set in chunks of this many values, which is 256 MiB as floats.
_TRAINING_CHUNK_VALUES = 2**26
# In the multi-scale likelihood, each validation image costs a pass through the generators for every draw. So it chooses
# its sigmas on this many times fewer images than the flat likelihood does.
_MULTISCALE_VALIDATION_DIVISOR = 5

# The layout of the report's pictures.
_GRID_IMAGES = 48
_GRID_COLUMNS = 8
_CLOSEST_SAMPLES_SHOWN = 4
_OTHER_SAMPLES_SHOWN = 4
_NEIGHBOUR_LABELS = ("Nearest training image", "Second nearest", "Third nearest")

PictureRows = dict[str, Image.Image]  # Each picture is one row of images, and its key is its label.


@dataclass
class ImageScores:
    """A subject's scores on pixels, and its pictures for the report."""

    scores: dict[str, Any]  # under their keys in `--json`
    grid: Image.Image
    neighbours: dict[str, PictureRows]  # by the space in which they were sought


class _Standardiser:
    """Converts between pixels in [0, 1] and the units of a likelihood, at each level of a pyramid.

    Unless `z_scored` is set, the mean is zero and the deviation is one.
    """

    def __init__(self, train: Images, pyramid: Pyramid, z_scored: bool, device: torch.device) -> None:
        if z_scored:
            moments = train.moments(pyramid.sizes[0], per_position=True)
        else:
            shape = (train.shape[0], *pyramid.sizes[0])
            moments = torch.stack([torch.zeros(shape), torch.ones(shape)])
        self._moments = pyramid.decompose(moments.to(device))  # [2, C, H, W] at each level

    def apply(self, images: Tensor, level: int = 0) -> Tensor:
        mean, deviation = self._moments[level]
        return (images.contiguous() - mean) / deviation

    def undo(self, values: Tensor, level: int) -> Tensor:
        mean, deviation = self._moments[level]
        return values * deviation + mean


@dataclass
class ImageScorer:
    """Scores the images of any subject against the same real data."""

    data: Data
    crop: Size
    counts: Counts
    z_scored: bool
    device: torch.device
    neighbour_network: FeatureNetwork | None  # If given, copies are sought in its features too.

    def score(self, subject: ImageSubject) -> ImageScores:
        """Return every score on pixels except the multi-scale likelihood."""
        count = min(self.counts.compared, self.counts.samples, len(self.data.test))
        samples = torch.cat([centre_crop(block, self.crop) for block in subject.samples(count)])
        samples = samples[:count].clamp_(0, 1)
        grid = image_output.grid(samples[spread_indices(len(samples), _GRID_IMAGES)], _GRID_COLUMNS)
        result = ImageScores(scores={"flat": self._flat_likelihood(subject)}, grid=grid, neighbours={})
        if min(self.crop) >= PATCH_SIDE:
            real = self._real_images(self.data.test, len(samples), self.crop)
            result.scores["swd"] = sliced_wasserstein(samples, real) | {"images": len(samples)}
        if not subject.is_control and len(self.data.test) > 1:
            self._add_memorisation(samples, result)
        return result

    def multiscale_likelihood(self, subject: MultiscaleSubject) -> dict[str, Any]:
        pyramid = subject.pyramid
        standardiser = _Standardiser(self.data.train, pyramid, self.z_scored, self.device)

        def refine(level: int, coarse: Tensor) -> Tensor:
            fine = subject.refine(level, standardiser.undo(coarse, level + 1))
            return standardiser.apply(fine, level)

        coarse_blocks = subject.coarse_samples(self.counts.samples)
        coarse_samples = concatenated(standardiser.apply(block, level=-1) for block in coarse_blocks)
        validation_count = self.counts.validation // _MULTISCALE_VALIDATION_DIVISOR
        validation = standardiser.apply(self._real_images(self.data.validation, validation_count, pyramid.sizes[0]))
        test = standardiser.apply(self._real_images(self.data.test, self.counts.multiscale_test, pyramid.sizes[0]))
        draws = self.counts.draws if subject.is_random else 1
        likelihood = multiscale_on_any_scale(
            coarse_samples, refine, validation, test, pyramid.sizes[1:], filter=pyramid.filter, draws=draws
        )
        return likelihood.summary() | {"samples": len(coarse_samples), "draws": draws, "pyramid": pyramid.name}

    def _real_images(self, images: Images, count: int, crop: Size) -> Tensor:
        subset = images.spread(count).tensor(device=self.device)
        return centre_crop(subset, crop).contiguous()

    def _training_chunks(self) -> Iterator[Tensor]:
        for part in self.data.train.parts(_TRAINING_CHUNK_VALUES):
            yield centre_crop(self.data.train.tensor(part, self.device), self.crop).contiguous()

    @functools.cached_property
    def _flat_standardiser(self) -> _Standardiser:
        single_level = Pyramid(sizes=(self.crop,), filter="linear")
        return _Standardiser(self.data.train, single_level, self.z_scored, self.device)

    def _flat_likelihood(self, subject: ImageSubject) -> dict[str, Any]:
        counts = self.counts
        standardise = self._flat_standardiser.apply
        blocks = terminal.track_rows(subject.samples(counts.samples), f"Sampling {subject.name}", counts.samples)
        samples = concatenated(standardise(centre_crop(block, self.crop)) for block in blocks)
        validation = standardise(self._real_images(self.data.validation, counts.validation, self.crop))
        test = standardise(self._real_images(self.data.test, counts.test, self.crop))
        return flat_on_any_scale(samples, validation, test).summary() | {"samples": len(samples)}

    def _add_memorisation(self, samples: Tensor, result: ImageScores) -> None:
        # The check splits the held-out images in two, and each half should be as large as the samples.
        held_out = self._real_images(self.data.test, 2 * self.counts.compared, self.crop)
        check = memorisation(samples, self._training_chunks(), held_out)
        result.scores["memorisation"] = check.summary()
        result.neighbours["pixels"] = self._neighbour_rows(samples, check)

        network = self.neighbour_network
        if network is not None:
            train_features = (network(chunk, cached=True) for chunk in self._training_chunks())
            check = memorisation(network(samples), train_features, network(held_out, cached=True))
            result.scores["feature_memorisation"] = check.summary() | {"encoder": network.name}
            result.neighbours[f"the features of {network.name}"] = self._neighbour_rows(samples, check)

    def _neighbour_rows(self, samples: Tensor, check: Memorisation) -> PictureRows:
        """Return pictures of the most suspicious samples and of some others, above their nearest training images."""
        # Copies come first whatever their distance, since a shifted or mirrored one need not be near in pixels.
        by_distance = check.distance[:, 0].argsort()
        is_no_copy = check.original[by_distance] < 0
        closest = by_distance[is_no_copy.argsort(stable=True)][:_CLOSEST_SAMPLES_SHOWN].cpu()
        others = torch.from_numpy(spread_indices(len(samples), _OTHER_SAMPLES_SHOWN))
        shown = torch.cat([closest, others])

        # For the same reason, a copy's original replaces its nearest neighbour.
        original = check.original.cpu()[shown]
        neighbours = check.index.cpu()[shown]
        neighbours[:, 0] = torch.where(original < 0, neighbours[:, 0], original)

        rows = {"Sample": samples[shown]}
        for label, indices in zip(_NEIGHBOUR_LABELS, neighbours.T):
            rows[label] = centre_crop(self.data.train.tensor(indices.numpy()), self.crop)
        return {label: image_output.grid(images, len(images)) for label, images in rows.items()}
