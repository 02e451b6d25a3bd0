"""Draws from one level of a cascade, as the likelihoods need them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lapgan_fast.level_model import Level, LevelSampler

# Images of the coarsest level are drawn in batches of this many. Changing it changes which noise each image gets.
_BATCH_SIZE = 256


class LevelDraws:
    """Draws images from a level, with noise and classes from `generator`.

    Classes are drawn with their frequencies in the training set. Giving the model a test image's own class would leak
    that class into the likelihood.
    """

    def __init__(self, level_model: Level, generator: torch.Generator) -> None:
        self._level_model = level_model
        self._generator = generator
        self._class_counts = torch.tensor(level_model.config.class_counts, dtype=torch.float64)
        self._sampler = LevelSampler(level_model)

    def coarsest(self, count: int) -> Iterator[Tensor]:
        """Yield `count` images of the coarsest level, in batches."""
        for start in range(0, count, _BATCH_SIZE):
            yield self._draw(min(_BATCH_SIZE, count - start), coarse=None)

    def refine(self, coarse: Tensor) -> Tensor:
        """Return one image of this level for each image of the next coarser level."""
        return self._draw(len(coarse), coarse)

    def _draw(self, count: int, coarse: Tensor | None) -> Tensor:
        labels = None
        if len(self._class_counts):
            labels = torch.multinomial(self._class_counts, count, replacement=True, generator=self._generator)
            labels = labels.to(self._level_model.mean.device)
        noise = self._level_model.noise(count, self._generator)
        return self._sampler(noise, coarse, labels)
