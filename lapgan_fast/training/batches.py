"""The real images of each step. They depend on the seed and the step alone, so a resumed run meets the same ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lapgan_fast.config import Config
from lapgan_fast.data.images import Images
from lapgan_fast.level_model import Level
from lapgan_fast.noise import derived_seed
from lapgan_fast.pyramid.ops import gaussian_pyramid

# Images stay on a GPU only if they take less than this share of its free memory, which leaves the rest to the nets.
_RESIDENT_SHARE = 1 / 4
_UPLOAD_VALUES = 2**24  # Images go to a GPU this many values at a time, which bounds the copy that the host holds.
_CORNERS = 4
_ROW, _LABEL, _CORNER = range(3)  # An item of an epoch is an image's row in the data, its label and a corner to crop.


class Batch(NamedTuple):
    """The arguments of a discriminator, with pixels standardised as the nets take them."""

    images: Tensor  # [B, C, H, W]
    low: Tensor | None  # the real images, reduced and enlarged again; None at the coarsest level
    labels: Tensor | None

    def first(self, count: int) -> "Batch":
        return Batch._make(None if values is None else values[:count] for values in self)

    @staticmethod
    def concatenated(one: "Batch", other: "Batch") -> "Batch":
        return Batch._make(None if a is None or b is None else torch.cat([a, b]) for a, b in zip(one, other))


def pixel_statistics(images: Images, config: Config, level: int) -> tuple[Tensor, Tensor]:
    """Return the mean and the deviation [C, H, W] that standardise a level. They are the finest level's, reduced."""
    moments = torch.full((2, config.channels, *config.crop), 0.5)
    if config.pixels != "centred":
        moments = images.moments(config.crop, per_position=config.pixels == "per-position")
    mean, deviation = gaussian_pyramid(moments, sizes=config.sizes[:level], filter=config.filter)[-1]
    return mean, deviation


def shifted(images: Tensor, most: int, random: torch.Generator | None = None) -> Tensor:
    """Move each of the images [B, C, H, W] at random by up to `most` pixels along each axis, and fill in zeros."""
    count, channels, height, width = images.shape
    padded = pad(images, (most,) * 4).permute(0, 2, 3, 1)
    top, left = torch.randint(2 * most + 1, (2, count, 1, 1), generator=random, device=images.device)
    rows = top + torch.arange(height, device=images.device)[:, None]  # [B, H, 1]
    columns = left + torch.arange(width, device=images.device)  # [B, 1, W]
    sources = (rows * padded.shape[2] + columns).view(count, -1, 1)  # each pixel's position in its padded image
    moved = padded.flatten(1, 2).gather(1, sources.expand(-1, -1, channels))
    return moved.view(count, height, width, channels).permute(0, 3, 1, 2)


class Store:
    """The training images in their stored type, which is usually uint8. They are copied to the GPU if they fit."""

    def __init__(self, images: Images, device: torch.device) -> None:
        self.images = images
        self.device = device
        self._resident: Tensor | None = None
        if device.type != "cuda":
            return
        first = images.stored(slice(1))
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if len(images) * first.nbytes < _RESIDENT_SHARE * free_bytes:
            self._resident = first.new_empty(len(images), *first.shape[1:], device=device)
            for part in images.parts(_UPLOAD_VALUES):
                self._resident[part] = images.stored(part)

    def take(self, rows: np.ndarray, rows_on_device: Tensor) -> Tensor:
        """Return these images [B, H, W, C] on the device. The rows come in both places, so neither needs a transfer."""
        if self._resident is None:
            return self.images.stored(rows).to(self.device)
        return self._resident.index_select(0, rows_on_device)


class _Epoch(NamedTuple):
    number: int
    items: np.ndarray  # [epoch_size, 3], shuffled
    items_on_device: Tensor


class Batches:
    """One level's batches, in two halves: `fetch` runs on the host, and `prepare` can be part of a CUDA graph.

    A stream is an endless sequence of shuffled epochs. Streams of different numbers are shuffled independently.
    """

    def __init__(self, store: Store, level_model: Level, random: torch.Generator | None = None) -> None:
        self.images = store.images
        self._store = store
        self._level_model = level_model
        self._config = config = level_model.config
        self._random = random  # for crops, flips and noise; None is the device's default
        self._margins = (config.size[0] - config.crop[0], config.size[1] - config.crop[1])  # the pixels cropped away
        self._crops_corners = config.crops == "corners" and any(self._margins)
        self.epoch_size = len(self.images) * (_CORNERS if self._crops_corners else 1)
        self._latest_epochs: dict[int, _Epoch] = {}  # by stream

    def _epoch(self, stream: int, number: int) -> _Epoch:
        epoch = self._latest_epochs.get(stream)
        if epoch is None or epoch.number != number:
            seed = derived_seed(self._config.seed, self._level_model.spec.level, stream, number)
            order = np.random.default_rng(seed).permutation(self.epoch_size)
            corners, rows = np.divmod(order, len(self.images))
            labels = self.images.label_tensor(rows)
            items = np.stack([rows, np.zeros_like(rows) if labels is None else labels.numpy(), corners], axis=1)
            epoch = _Epoch(number, items, torch.from_numpy(items).to(self._store.device))
            self._latest_epochs[stream] = epoch
        return epoch

    def fetch(self, stream: int, start: int, count: int) -> tuple[Tensor, Tensor]:
        """Return the stored pixels [count, H, W, C] and the items [count, 3] of a stream, from position `start` on."""
        pixels, items = [], []
        end = start + count
        while start < end:  # A batch may run on into the next epoch.
            number, offset = divmod(start, self.epoch_size)
            epoch = self._epoch(stream, number)
            part = slice(offset, offset + end - start)
            rows = epoch.items[part, _ROW]
            items.append(epoch.items_on_device[part])
            pixels.append(self._store.take(rows, items[-1][:, _ROW]))
            start += len(rows)
        if len(items) == 1:
            return pixels[0], items[0]
        return torch.cat(pixels), torch.cat(items)

    def prepare(self, pixels: Tensor, items: Tensor) -> Batch:
        """Crop and mirror what `fetch` returned, reduce it to this level's size, and standardise it."""
        level_model = self._level_model
        level = level_model.spec.level
        images = self.images.scaled(self._cropped(pixels, items[:, _CORNER]))
        if self._config.mirror:
            flipped = torch.rand(len(images), 1, 1, 1, generator=self._random, device=images.device) < 0.5
            images = torch.where(flipped, images.flip(3), images)
        pyramid = gaussian_pyramid(images, sizes=self._config.sizes[: level + 1], filter=self._config.filter)
        low = None
        if not level_model.spec.coarsest:
            coarse = self._corrupted(pyramid[level + 1])
            low = level_model.standardised(level_model.enlarged(coarse))
        labels = None if self.images.labels is None else items[:, _LABEL]
        return Batch(level_model.standardised(pyramid[level]), low, labels)

    def _corrupted(self, coarse: Tensor) -> Tensor:
        """Add noise of a random strength to each image, which readies a refiner for a generator's imperfect images."""
        strongest = self._level_model.settings.coarse_noise
        if not strongest:
            return coarse
        noise = torch.randn(coarse.shape, generator=self._random, device=coarse.device)
        strength = torch.rand(len(coarse), 1, 1, 1, generator=self._random, device=coarse.device)
        # All channels share most of the noise, because a generator's errors are mostly in brightness.
        mostly_brightness = noise[:, :1] + noise / 2
        return torch.addcmul(coarse, mostly_brightness, strength, value=strongest)

    def _cropped(self, pixels: Tensor, corners: Tensor) -> Tensor:
        """Crop each of the images [B, H, W, C], at its corner or at a random place."""
        if not any(self._margins):
            return pixels
        vertical_margin, horizontal_margin = self._margins
        if self._crops_corners:
            top = corners // 2 * vertical_margin
            left = corners % 2 * horizontal_margin
        else:
            top = corners.new_empty(len(corners)).random_(vertical_margin + 1, generator=self._random)
            left = corners.new_empty(len(corners)).random_(horizontal_margin + 1, generator=self._random)
        height, width = self._config.crop
        windows = pixels.unfold(1, height, 1).unfold(2, width, 1).movedim(3, -1)  # [B, top, left, height, width, C]
        return windows[torch.arange(len(pixels), device=pixels.device), top, left]
