"""What gets scored: trained cascades, and the two controls that show what a score is worth."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from lapgan_fast.cascade import Cascade, derived_seed
from lapgan_fast.data.images import Images
from lapgan_fast.evaluation.likelihood import drawing
from lapgan_fast.pyramid.ops import pyr_up


class Subject(Protocol):
    name: str
    cascade: Cascade  # whose levels and filter it follows

    def samples(self, count: int) -> Iterator[Tensor]: ...

    def coarse_samples(self, count: int) -> Iterator[Tensor]: ...

    def refine(self, index: int, coarse: Tensor) -> Tensor: ...


class Trained:
    def __init__(self, name: str, cascade: Cascade, seed: int) -> None:
        self.name, self.cascade, self.seed = name, cascade, seed
        source = torch.Generator().manual_seed(derived_seed(seed))
        self._draws = [drawing(cascade.level(index), source) for index in range(len(cascade.levels))]

    def samples(self, count: int) -> Iterator[Tensor]:
        return self.cascade.stream(count, seed=self.seed)

    def coarse_samples(self, count: int) -> Iterator[Tensor]:
        return (self._draws[-1](min(256, count - start)) for start in range(0, count, 256))

    def refine(self, index: int, coarse: Tensor) -> Tensor:
        return self._draws[index](coarse)


class RealImages:
    """Training images as samples. As a refiner it offers the detail of unrelated training images."""

    name = "control: training images"

    def __init__(self, train: Images, cascade: Cascade, seed: int) -> None:
        self.train, self.cascade, self._source = train, cascade, torch.Generator().manual_seed(derived_seed(seed))

    def _levels(self, count: int) -> Iterator[list[Tensor]]:
        some = self.train.spread(count)
        return (self.cascade.pyramid(some.tensor(part, self.cascade.device)) for part in some.parts())

    def samples(self, count: int) -> Iterator[Tensor]:
        return (levels[0] for levels in self._levels(count))

    def coarse_samples(self, count: int) -> Iterator[Tensor]:
        return (levels[-1] for levels in self._levels(count))

    def _enlarged(self, index: int, coarse: Tensor) -> Tensor:
        return pyr_up(coarse, self.cascade.config.level_sizes[index], filter=self.cascade.config.filter)

    def refine(self, index: int, coarse: Tensor) -> Tensor:
        rows = torch.randint(len(self.train), (len(coarse),), generator=self._source).numpy()
        other = self.cascade.pyramid(self.train.tensor(rows, coarse.device))
        return other[index] + self._enlarged(index, coarse - other[index + 1])


class NoDetail(RealImages):
    """Real images of the coarsest size, only enlarged."""

    def __init__(self, train: Images, cascade: Cascade, seed: int) -> None:
        super().__init__(train, cascade, seed)
        self.name = "control: no detail above {}x{}".format(*cascade.config.level_sizes[-1])

    def samples(self, count: int) -> Iterator[Tensor]:
        for images in self.coarse_samples(count):
            for index in reversed(range(len(self.cascade.config.sizes))):
                images = self._enlarged(index, images)
            yield images

    def refine(self, index: int, coarse: Tensor) -> Tensor:
        return self._enlarged(index, coarse)
