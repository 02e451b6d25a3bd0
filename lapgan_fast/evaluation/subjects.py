"""What gets scored: runs, other models' samples, and the two controls that show what a score is worth.

Every subject that has images gives them through `samples`, so no score needs to know where they came from.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lapgan_fast.cascade import Cascade, derived_seed
from lapgan_fast.config import Config
from lapgan_fast.data.images import Images, Size, centre_crop
from lapgan_fast.evaluation.likelihood import drawing
from lapgan_fast.pyramid.ops import gaussian_pyramid, pyr_up

REAL_CONTROL = "control: training images"
_DRAWN_AT_ONCE = 256


class Pyramid(NamedTuple):
    """A cascade's levels, or those that stand in for them."""

    sizes: tuple[Size, ...]  # from fine to coarse
    filter: str

    @staticmethod
    def of(config: Config) -> "Pyramid":
        return Pyramid(tuple(config.level_sizes), config.filter)

    @staticmethod
    def quartering(size: Size) -> "Pyramid":
        return Pyramid((size, (-(-size[0] // 4), -(-size[1] // 4))), "linear")

    @property
    def name(self) -> str:
        return f"{self.filter}, " + " > ".join(f"{height}x{width}" for height, width in self.sizes)

    def levels(self, images: Tensor) -> list[Tensor]:
        return gaussian_pyramid(centre_crop(images, self.sizes[0]), sizes=self.sizes[1:], filter=self.filter)

    def enlarged(self, index: int, coarse: Tensor) -> Tensor:
        return pyr_up(coarse, self.sizes[index], filter=self.filter)


class Subject(ABC):
    name: str
    is_control = False
    count: int | None = None  # of its samples, unless it can draw any number


class ImageSubject(Subject):
    size: Size

    @abstractmethod
    def samples(self, count: int) -> Iterator[Tensor]:
        """Blocks [n, C, H, W] in [0, 1], of at most `count` images in all. They are the same at every call."""


class LayeredSubject(ImageSubject):
    """One that makes images level by level, as the multi-scale likelihood needs."""

    pyramid: Pyramid
    is_random = True  # whether `refine` differs from call to call

    @abstractmethod
    def coarse_samples(self, count: int) -> Iterator[Tensor]: ...

    @abstractmethod
    def refine(self, index: int, coarse: Tensor) -> Tensor:
        """A draw of this level for each image of the next coarser one."""


class StoredFeatures(Subject):
    def __init__(self, name: str, features: np.ndarray) -> None:
        self.name, self.features, self.count = name, features, len(features)


def _blocks(images: Images, count: int, device: torch.device) -> Iterator[Tensor]:
    some = images.spread(count)
    return (some.tensor(part, device) for part in some.parts())


class StoredImages(ImageSubject):
    def __init__(self, name: str, images: Images, device: torch.device) -> None:
        self.name, self.images, self.device = name, images, device
        self.count, self.size = len(images), images.shape[1:]

    def samples(self, count: int) -> Iterator[Tensor]:
        return (block.clamp_(0, 1) for block in _blocks(self.images, count, self.device))


class Trained(LayeredSubject):
    def __init__(self, name: str, cascade: Cascade, seed: int) -> None:
        self.name, self.cascade, self.seed = name, cascade, seed
        self.size, self.pyramid = cascade.config.crop, Pyramid.of(cascade.config)
        source = torch.Generator().manual_seed(derived_seed(seed))
        self._draws = [drawing(cascade.level(index), source) for index in range(len(cascade.levels))]

    def samples(self, count: int) -> Iterator[Tensor]:
        return self.cascade.stream(count, seed=self.seed)

    def coarse_samples(self, count: int) -> Iterator[Tensor]:
        return (self._draws[-1](min(_DRAWN_AT_ONCE, count - start)) for start in range(0, count, _DRAWN_AT_ONCE))

    def refine(self, index: int, coarse: Tensor) -> Tensor:
        return self._draws[index](coarse)


class RealImages(LayeredSubject):
    """Training images as samples. As a refiner it offers the detail of unrelated training images."""

    name, is_control = REAL_CONTROL, True

    def __init__(self, train: Images, pyramid: Pyramid, seed: int, device: torch.device) -> None:
        self.train, self.pyramid, self.size, self.device = train, pyramid, pyramid.sizes[0], device
        self._source = torch.Generator().manual_seed(derived_seed(seed))

    def samples(self, count: int) -> Iterator[Tensor]:
        return _blocks(self.train, count, self.device)

    def coarse_samples(self, count: int) -> Iterator[Tensor]:
        return (self.pyramid.levels(block)[-1] for block in _blocks(self.train, count, self.device))

    def refine(self, index: int, coarse: Tensor) -> Tensor:
        rows = torch.randint(len(self.train), (len(coarse),), generator=self._source).numpy()
        other = self.pyramid.levels(self.train.tensor(rows, coarse.device))
        return other[index] + self.pyramid.enlarged(index, coarse - other[index + 1])


class NoDetail(RealImages):
    """Real images of the coarsest size, only enlarged."""

    is_random = False

    def __init__(self, train: Images, pyramid: Pyramid, seed: int, device: torch.device) -> None:
        super().__init__(train, pyramid, seed, device)
        self.name = "control: no detail above {}x{}".format(*pyramid.sizes[-1])

    def samples(self, count: int) -> Iterator[Tensor]:
        for images in self.coarse_samples(count):
            for index in reversed(range(len(self.pyramid.sizes) - 1)):
                images = self.pyramid.enlarged(index, images)
            yield images

    def refine(self, index: int, coarse: Tensor) -> Tensor:
        return self.pyramid.enlarged(index, coarse)
