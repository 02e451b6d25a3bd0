"""The scores of a subject's pixels: the two likelihoods, the sliced Wasserstein distance, and memorisation."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lapgan_fast import image_output, terminal
from lapgan_fast.data.images import Images, Size, centre_crop, spread_indices
from lapgan_fast.data.splits import Data
from lapgan_fast.evaluation import wasserstein
from lapgan_fast.evaluation.counts import Counts
from lapgan_fast.evaluation.encoders import FeatureNetwork
from lapgan_fast.evaluation.likelihood import flat_on_any_scale, multiscale_on_any_scale
from lapgan_fast.evaluation.memorisation import Memorisation, memorisation
from lapgan_fast.evaluation.subjects import ImageSubject, LayeredSubject, Pyramid
from lapgan_fast.parzen.inputs import concatenated

_CHUNK_VALUES = 2**26
_GRID_IMAGES, _GRID_COLUMNS = 48, 8
_CLOSEST_SHOWN, _OTHERS_SHOWN = 4, 4
_RANK_NAMES = ("Nearest training image", "Second nearest", "Third nearest")

Rows = dict[str, Image.Image]  # pictures of one row each, by their labels


@dataclass
class ImageScores:
    scores: dict[str, Any]
    grid: Image.Image
    neighbours: dict[str, Rows]  # by the space in which they are near


class _Units:
    """Between pixels in [0, 1] and the units of a likelihood, at each level of a pyramid."""

    def __init__(self, train: Images, pyramid: Pyramid, z_scored: bool, device: torch.device) -> None:
        moments = torch.tensor([0.0, 1.0])[:, None, None, None].expand(2, train.shape[0], *pyramid.sizes[0])
        if z_scored:
            moments = train.moments(pyramid.sizes[0], per_position=True)
        self._levels = pyramid.levels(moments.to(device))

    def apply(self, images: Tensor, index: int = 0) -> Tensor:
        mean, deviation = self._levels[index]
        return (images.contiguous() - mean) / deviation

    def undo(self, values: Tensor, index: int) -> Tensor:
        mean, deviation = self._levels[index]
        return values * deviation + mean


@dataclass
class ImageJudge:
    """What all subjects' images are measured against."""

    data: Data
    crop: Size
    counts: Counts
    z_scored: bool
    device: torch.device
    neighbour_network: FeatureNetwork | None

    def score(self, subject: ImageSubject) -> ImageScores:
        count = min(self.counts.compared, self.counts.samples, len(self.data.test))
        samples = torch.cat([centre_crop(block, self.crop) for block in subject.samples(count)])[:count].clamp_(0, 1)
        grid = image_output.grid(samples[spread_indices(len(samples), _GRID_IMAGES)], _GRID_COLUMNS)
        found = ImageScores({"flat": self._flat(subject)}, grid, {})
        if min(self.crop) >= wasserstein.SIDE:
            distances = wasserstein.sliced_wasserstein(samples, self._real(self.data.test, len(samples)))
            found.scores["swd"] = distances | {"images": len(samples)}
        if not subject.is_control and len(self.data.test) > 1:
            for key, space, checked in self._memorisation(samples):
                found.scores[key], found.neighbours[space] = (
                    checked.summary() | self._about(key),
                    self._neighbour_rows(samples, checked),
                )
        return found

    def multiscale(self, subject: LayeredSubject) -> dict[str, Any]:
        pyramid, counts = subject.pyramid, self.counts
        units = _Units(self.data.train, pyramid, self.z_scored, self.device)

        def refine(index: int, coarse: Tensor) -> Tensor:
            return units.apply(subject.refine(index, units.undo(coarse, index + 1)), index)

        coarse = concatenated(units.apply(block, -1) for block in subject.coarse_samples(counts.samples))
        # Each of these images costs a pass through the generators for every draw, so fewer choose the sigmas.
        validation = units.apply(self._real(self.data.validation, counts.validation // 5, pyramid.sizes[0]))
        test = units.apply(self._real(self.data.test, counts.multiscale_test, pyramid.sizes[0]))
        draws = counts.draws if subject.is_random else 1
        result = multiscale_on_any_scale(
            coarse, refine, validation, test, pyramid.sizes[1:], filter=pyramid.filter, draws=draws
        )
        return result.summary() | {"samples": len(coarse), "draws": draws, "pyramid": pyramid.name}

    def _about(self, key: str) -> dict[str, str]:
        network = self.neighbour_network
        return {"encoder": network.name} if network is not None and key == "feature_memorisation" else {}

    def _real(self, images: Images, count: int, crop: Sequence[int] | None = None) -> Tensor:
        return centre_crop(images.spread(count).tensor(device=self.device), crop or self.crop).contiguous()

    def _training_chunks(self) -> Iterator[Tensor]:
        for part in self.data.train.parts(_CHUNK_VALUES):
            yield centre_crop(self.data.train.tensor(part, self.device), self.crop).contiguous()

    @functools.cached_property
    def _flat_units(self) -> _Units:
        return _Units(self.data.train, Pyramid((self.crop,), "linear"), self.z_scored, self.device)

    def _flat(self, subject: ImageSubject) -> dict[str, Any]:
        counts, units = self.counts, self._flat_units
        blocks = terminal.track_rows(subject.samples(counts.samples), f"Sampling {subject.name}", counts.samples)
        samples = concatenated(units.apply(centre_crop(block, self.crop)) for block in blocks)
        validation = units.apply(self._real(self.data.validation, counts.validation))
        test = units.apply(self._real(self.data.test, counts.test))
        return flat_on_any_scale(samples, validation, test).summary() | {"samples": len(samples)}

    def _memorisation(self, samples: Tensor) -> Iterator[tuple[str, str, Memorisation]]:
        """The key of each check, its space, and its result."""
        held_out = self._real(self.data.test, 2 * self.counts.compared)
        yield "memorisation", "pixels", memorisation(samples, self._training_chunks(), held_out)
        if (network := self.neighbour_network) is not None:
            train = (network(chunk, cached=True) for chunk in self._training_chunks())
            found = memorisation(network(samples), train, network(held_out, cached=True))
            yield "feature_memorisation", f"the features of {network.name}", found

    def _neighbour_rows(self, samples: Tensor, found: Memorisation) -> Rows:
        # Copies come first, since a moved or mirrored one need not be near in pixels.
        by_distance = found.distance[:, 0].argsort()
        closest = by_distance[(found.original[by_distance] < 0).argsort(stable=True)][:_CLOSEST_SHOWN].cpu()
        shown = torch.cat([closest, torch.from_numpy(spread_indices(len(samples), _OTHERS_SHOWN))])
        original, index = found.original.cpu()[shown], found.index.cpu()[shown]
        index[:, 0] = torch.where(original < 0, index[:, 0], original)
        rows = {"Sample": samples[shown]}
        for name, indices in zip(_RANK_NAMES, index.T):
            rows[name] = centre_crop(self.data.train.tensor(indices.numpy()), self.crop)
        return {name: image_output.grid(images, len(images)) for name, images in rows.items()}
