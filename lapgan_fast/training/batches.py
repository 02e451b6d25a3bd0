"""The real images of each step. They depend on the seed and the step alone, so a resumed run meets the same ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lapgan_fast.cascade import Level, derived_seed
from lapgan_fast.config import Config
from lapgan_fast.data.images import Images
from lapgan_fast.pyramid.ops import gaussian_pyramid


class Batch(NamedTuple):
    """Standardised for the nets."""

    images: Tensor  # [B, C, H, W]
    low: Tensor | None  # the real images, reduced and enlarged again
    labels: Tensor | None

    def first(self, count: int) -> "Batch":
        return Batch._make(None if values is None else values[:count] for values in self)

    @staticmethod
    def concatenated(one: "Batch", other: "Batch") -> "Batch":
        return Batch._make(None if a is None or b is None else torch.cat([a, b]) for a, b in zip(one, other))


def pixel_statistics(images: Images, config: Config, index: int) -> tuple[Tensor, Tensor]:
    """The mean and the deviation [C, H, W] that standardise a level: the finest level's, reduced."""
    moments = torch.full((2, config.channels, *config.crop), 0.5)
    if config.pixels != "centred":
        moments = images.moments(config.crop, per_position=config.pixels == "per-position")
    mean, deviation = gaussian_pyramid(moments, sizes=config.sizes[:index], filter=config.filter)[-1]
    return mean, deviation


def shifted(images: Tensor, most: int, random: torch.Generator | None = None) -> Tensor:
    """Each of [B, C, H, W] moved by up to `most` pixels along each axis, with zeros behind it."""
    count, channels, height, width = images.shape
    padded = pad(images, (most,) * 4).permute(0, 2, 3, 1)
    top, left = torch.randint(2 * most + 1, (2, count, 1, 1), generator=random, device=images.device)
    rows, columns = (torch.arange(side, device=images.device) for side in (height, width))
    places = ((top + rows[:, None]) * padded.shape[2] + left + columns).view(count, -1, 1).expand(-1, -1, channels)
    return padded.flatten(1, 2).gather(1, places).view(count, height, width, channels).permute(0, 3, 1, 2)


class Store:
    """Training images as they are stored, usually as bytes: on the GPU if they fit, and else where they are."""

    def __init__(self, images: Images, device: torch.device) -> None:
        self.images, self.device, self._resident = images, device, None
        value = images.stored(slice(1))
        if device.type == "cuda" and len(images) * value.nbytes < torch.cuda.mem_get_info(device)[0] / 4:
            self._resident = value.new_empty(len(images), *value.shape[1:], device=device)
            for part in images.parts(2**24):
                self._resident[part] = images.stored(part)

    def take(self, rows: np.ndarray, rows_on_device: Tensor) -> Tensor:
        if self._resident is None:
            return self.images.stored(rows).to(self.device)
        return self._resident.index_select(0, rows_on_device)


class Batches:
    """`fetch` needs the host, and `prepare` only the device, so that it can be part of a CUDA graph."""

    def __init__(self, store: Store, level: Level, random: torch.Generator | None = None) -> None:
        self._random = random  # for crops, flips and noise; None is the device's default
        self.store, self.images, self.level, self.config = store, store.images, level, level.config
        self.slack = (self.config.size[0] - self.config.crop[0], self.config.size[1] - self.config.crop[1])
        self.corners = self.config.crops == "corners" and any(self.slack)
        self.epoch_size = len(self.images) * (4 if self.corners else 1)
        self._epochs: dict[int, tuple[int, np.ndarray, Tensor]] = {}

    def _epoch(self, stream: int, epoch: int) -> tuple[np.ndarray, Tensor]:
        """[items, 3], on the host and on the device: each item's row, label and corner."""
        if self._epochs.get(stream, (None,))[0] != epoch:
            seed = derived_seed(self.config.seed, self.level.spec.level, stream, epoch)
            corner, rows = np.divmod(np.random.default_rng(seed).permutation(self.epoch_size), len(self.images))
            labels = self.images.label_tensor(rows)
            items = np.stack([rows, 0 * rows if labels is None else labels.numpy(), corner], 1)
            self._epochs[stream] = (epoch, items, torch.from_numpy(items).to(self.store.device))
        return self._epochs[stream][1:]

    def fetch(self, stream: int, start: int, count: int) -> tuple[Tensor, Tensor]:
        """Stored pixels [B, H, W, C] and items [B, 3], at [start, start + count) of a stream of shuffled epochs."""
        parts = []
        while count:
            epoch, place = divmod(start, self.epoch_size)
            on_host, on_device = self._epoch(stream, epoch)
            rows, items = on_host[place : place + count, 0], on_device[place : place + count]
            parts.append((self.store.take(rows, items[:, 0]), items))
            start, count = start + len(rows), count - len(rows)
        pixels, items = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts))
        return pixels, items

    def prepare(self, pixels: Tensor, items: Tensor) -> Batch:
        images, index = self.images.scaled(self._cropped(pixels, items[:, 2])), self.level.spec.level
        if self.config.mirror:
            flipped = torch.rand(len(images), 1, 1, 1, generator=self._random, device=images.device) < 0.5
            images = torch.where(flipped, images.flip(3), images)
        levels = gaussian_pyramid(images, sizes=self.config.sizes[: index + 1], filter=self.config.filter)
        low = None
        if not self.level.spec.coarsest:
            low = self.level.standardised(self.level.enlarged(self._corrupted(levels[-1])))
        return Batch(self.level.standardised(levels[index]), low, None if self.images.labels is None else items[:, 1])

    def _corrupted(self, coarse: Tensor) -> Tensor:
        """Noise of a random strength, mostly in brightness, as a generator's errors are."""
        if not self.level.settings.coarse_noise:
            return coarse
        noise = torch.randn(coarse.shape, generator=self._random, device=coarse.device)
        strength = torch.rand(len(coarse), 1, 1, 1, generator=self._random, device=coarse.device)
        return torch.addcmul(coarse, noise[:, :1] + noise / 2, strength, value=self.level.settings.coarse_noise)

    def _cropped(self, pixels: Tensor, corner: Tensor) -> Tensor:
        if not any(self.slack):
            return pixels
        if self.corners:
            top, left = corner // 2 * self.slack[0], corner % 2 * self.slack[1]
        else:
            top, left = (
                corner.new_empty(len(corner)).random_(slack + 1, generator=self._random) for slack in self.slack
            )
        height, width = self.config.crop
        windows = pixels.unfold(1, height, 1).unfold(2, width, 1).movedim(3, -1)
        return windows[torch.arange(len(pixels), device=pixels.device), top, left]
