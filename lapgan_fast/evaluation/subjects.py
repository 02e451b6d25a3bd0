"""The subjects of an evaluation: runs, other models' samples, and the two controls that show what a score is worth.

Every subject that has images gives them through `samples`, so no score needs to know where they came from.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lapgan_fast.cascade import Cascade
from lapgan_fast.data.images import Images, Size, centre_crop
from lapgan_fast.evaluation.level_draws import LevelDraws
from lapgan_fast.noise import derived_seed
from lapgan_fast.pyramid.ops import gaussian_pyramid, pyr_up

REAL_CONTROL = "control: training images"
# With no cascade to follow, the blurred control keeps a quarter of each side, as the 8x8 level of a 32x32 image does.
_DEFAULT_BLUR_FACTOR = 4


class Pyramid(NamedTuple):
    """The sizes and the filter of a cascade's levels."""

    sizes: tuple[Size, ...]  # from fine to coarse
    filter: str

    @staticmethod
    def default_for(size: Size) -> "Pyramid":
        """Return the pyramid of the controls when no subject is a cascade of several levels."""
        height, width = (math.ceil(side / _DEFAULT_BLUR_FACTOR) for side in size)
        return Pyramid(sizes=(size, (height, width)), filter="linear")

    @property
    def name(self) -> str:
        return f"{self.filter}, " + " > ".join(f"{height}x{width}" for height, width in self.sizes)

    def decompose(self, images: Tensor) -> list[Tensor]:
        """Crop the images to the finest size, and return their Gaussian pyramid."""
        return gaussian_pyramid(centre_crop(images, self.sizes[0]), sizes=self.sizes[1:], filter=self.filter)

    def upsample(self, level: int, coarse: Tensor) -> Tensor:
        """Enlarge images of the next coarser level to the size of `level`."""
        return pyr_up(coarse, self.sizes[level], filter=self.filter)


class Subject(ABC):
    """Anything that gets a row of scores."""

    name: str
    is_control = False
    count: int | None = None  # how many samples it has, or None if it can draw any number


class ImageSubject(Subject):
    """A subject whose samples are images."""

    size: Size

    @abstractmethod
    def samples(self, count: int) -> Iterator[Tensor]:
        """Yield blocks [n, C, H, W] in [0, 1], of at most `count` images in all. They are the same at every call."""


class MultiscaleSubject(ImageSubject):
    """A subject that makes its images level by level, as the multi-scale likelihood needs."""

    pyramid: Pyramid
    is_random = True  # whether `refine` gives another result at each call

    @abstractmethod
    def coarse_samples(self, count: int) -> Iterator[Tensor]:
        """Yield blocks of images of the coarsest level, at most `count` in all."""

    @abstractmethod
    def refine(self, level: int, coarse: Tensor) -> Tensor:
        """Return one draw of `level` for each image of the next coarser level."""


class StoredFeatures(Subject):
    """Another model's samples, given as features [N, F]."""

    def __init__(self, name: str, features: np.ndarray) -> None:
        self.name = name
        self.features = features
        self.count = len(features)


def _blocks(images: Images, count: int, device: torch.device) -> Iterator[Tensor]:
    """Yield at most `count` images from all over the set, in blocks."""
    subset = images.spread(count)
    return (subset.tensor(part, device) for part in subset.parts())


class StoredImages(ImageSubject):
    """Another model's samples, given as images."""

    def __init__(self, name: str, images: Images, device: torch.device) -> None:
        self.name = name
        self.images = images
        self.count = len(images)
        self.size = images.shape[1:]
        self._device = device

    def samples(self, count: int) -> Iterator[Tensor]:
        return (block.clamp_(0, 1) for block in _blocks(self.images, count, self._device))


class TrainedRun(MultiscaleSubject):
    """One of our own cascades."""

    def __init__(self, name: str, cascade: Cascade, seed: int) -> None:
        config = cascade.config
        self.name = name
        self.cascade = cascade
        self.size = config.crop
        self.pyramid = Pyramid(sizes=tuple(config.level_sizes), filter=config.filter)
        self._seed = seed
        generator = torch.Generator().manual_seed(derived_seed(seed))
        self._draws = [LevelDraws(cascade.level_model(level), generator) for level in range(len(cascade.levels))]

    def samples(self, count: int) -> Iterator[Tensor]:
        return self.cascade.stream(count, seed=self._seed)

    def coarse_samples(self, count: int) -> Iterator[Tensor]:
        return self._draws[-1].coarsest(count)

    def refine(self, level: int, coarse: Tensor) -> Tensor:
        return self._draws[level].refine(coarse)


class _Control(MultiscaleSubject):
    """A stand-in for a model that is made of the training images."""

    is_control = True

    def __init__(self, train: Images, pyramid: Pyramid, device: torch.device) -> None:
        self.pyramid = pyramid
        self.size = pyramid.sizes[0]
        self._train = train
        self._device = device

    def coarse_samples(self, count: int) -> Iterator[Tensor]:
        return (self.pyramid.decompose(block)[-1] for block in _blocks(self._train, count, self._device))


class RealControl(_Control):
    """The training images as samples. It refines an image by adding the detail of an unrelated training image."""

    name = REAL_CONTROL

    def __init__(self, train: Images, pyramid: Pyramid, device: torch.device, seed: int) -> None:
        super().__init__(train, pyramid, device)
        self._generator = torch.Generator().manual_seed(derived_seed(seed))

    def samples(self, count: int) -> Iterator[Tensor]:
        return _blocks(self._train, count, self._device)

    def refine(self, level: int, coarse: Tensor) -> Tensor:
        indices = torch.randint(len(self._train), (len(coarse),), generator=self._generator).numpy()
        unrelated = self.pyramid.decompose(self._train.tensor(indices, coarse.device))
        return unrelated[level] + self.pyramid.upsample(level, coarse - unrelated[level + 1])


class BlurredControl(_Control):
    """The training images at the coarsest size, enlarged without any added detail."""

    is_random = False

    def __init__(self, train: Images, pyramid: Pyramid, device: torch.device) -> None:
        super().__init__(train, pyramid, device)
        height, width = pyramid.sizes[-1]
        self.name = f"control: no detail above {height}x{width}"

    def samples(self, count: int) -> Iterator[Tensor]:
        for images in self.coarse_samples(count):
            for level in reversed(range(len(self.pyramid.sizes) - 1)):
                images = self.pyramid.upsample(level, images)
            yield images

    def refine(self, level: int, coarse: Tensor) -> Tensor:
        return self.pyramid.upsample(level, coarse)
