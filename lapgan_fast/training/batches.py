"""The real images of each step. They depend on the seed and the step alone, so a resumed run meets the same ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lapgan_fast.cascade import Level, derived_seed
from lapgan_fast.config import Config
from lapgan_fast.data.images import Images
from lapgan_fast.pyramid.ops import gaussian_pyramid


class Batch(NamedTuple):
    """Standardised for the nets."""

    real: Tensor  # [B, C, H, W]
    low: Tensor | None  # the same, reduced and enlarged again
    labels: Tensor | None


def pixel_statistics(images: Images, config: Config, index: int) -> tuple[Tensor, Tensor]:
    """The mean and the deviation [C, H, W] that standardise a level: the finest level's, reduced."""
    moments = torch.full((2, config.channels, *config.crop), 0.5)
    if config.pixels != "centred":
        moments = images.moments(config.crop, per_position=config.pixels == "per-position")
    mean, deviation = gaussian_pyramid(moments, sizes=config.sizes[:index], filter=config.filter)[-1]
    return mean, deviation


class Batches:
    def __init__(self, images: Images, level: Level) -> None:
        self.images, self.level, self.config = images, level, level.config
        self.slack = (self.config.size[0] - self.config.crop[0], self.config.size[1] - self.config.crop[1])
        self.corners = self.config.crops == "corners" and any(self.slack)
        self.epoch_size = len(images) * (4 if self.corners else 1)
        self._orders: dict[int, tuple[int, np.ndarray]] = {}

    def _order(self, stream: int, epoch: int) -> np.ndarray:
        if self._orders.get(stream, (None,))[0] != epoch:
            seed = derived_seed(self.config.seed, self.level.spec.level, stream, epoch)
            self._orders[stream] = (epoch, np.random.default_rng(seed).permutation(self.epoch_size))
        return self._orders[stream][1]

    def take(self, stream: int, start: int, count: int) -> Batch:
        """Items [start, start + count) of a stream of shuffled epochs. Crops and flips use torch's generator."""
        epochs, places = np.divmod(np.arange(start, start + count), self.epoch_size)
        items = np.concatenate(
            [self._order(stream, epoch)[places[epochs == epoch]] for epoch in range(epochs[0], epochs[-1] + 1)]
        )
        corner, rows = np.divmod(items, len(self.images))
        device, index = self.level.mean.device, self.level.spec.level
        images = self._cropped(self.images.tensor(rows, device), corner)
        if self.config.mirror:
            images = torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, images.flip(3), images)
        levels = gaussian_pyramid(images, sizes=self.config.sizes[: index + 1], filter=self.config.filter)
        low = None if self.level.spec.coarsest else self.level.standardised(self.level.enlarged(levels[-1]))
        return Batch(self.level.standardised(levels[index]), low, self.images.label_tensor(rows, device))

    def _cropped(self, images: Tensor, corner: np.ndarray) -> Tensor:
        if not any(self.slack):
            return images
        if self.corners:
            top, left = (torch.from_numpy(side * slack) for side, slack in zip(np.divmod(corner, 2), self.slack))
        else:
            top, left = (torch.randint(slack + 1, (len(images),)) for slack in self.slack)
        height, width = self.config.crop
        windows = images.permute(0, 2, 3, 1).unfold(1, height, 1).unfold(2, width, 1).movedim(3, -1)
        return windows[torch.arange(len(images)), top, left].permute(0, 3, 1, 2)
