"""`Images`: a set of images of one size, which stays as it is stored and is converted a chunk at a time."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

Size = tuple[int, int]  # height, width
PixelRange = tuple[float, float]  # the stored values of black and of white

UNLABELLED = -1
# Standardising divides by the deviation, which is zero at a position that never changes, such as a white border.
LEAST_DEVIATION = 0.02

# The values in a chunk, which is 16 MiB as float32. Larger chunks need fewer calls and more memory.
_CHUNK_VALUES = 2**22
# `moments` works in float64 and holds the squares too, so its chunks are smaller.
_MOMENT_CHUNK_VALUES = 2**20
# More images would make the moments more exact and a run slower to start.
_MOMENT_IMAGES = 50_000
# In photographs, a few percent of the pixels equal their neighbour. In digits and icons, most do. The two are so far
# apart that a few images tell which kind a set is.
_PLAIN_BACKGROUND_SHARE = 1 / 3
_BACKGROUND_IMAGES = 64
# Stored fingerprints depend on this count, so it must not change.
_FINGERPRINT_IMAGES = 1000

_PER_ROW_FIELDS = ("pixels", "labels", "file_names", "known_hashes", "source_sizes")


def centre_crop(images: Tensor, size: Sequence[int]) -> Tensor:
    """Return a view [..., height, width] of the centre of images [..., H, W]."""
    height, width = size
    top = (images.shape[-2] - height) // 2
    left = (images.shape[-1] - width) // 2
    return images[..., top : top + height, left : left + width]


def size_text(size: Size) -> str:
    """Return a size as messages write it, such as "32x48" for a height of 32."""
    return f"{size[0]}x{size[1]}"


def image_hash(pixels: bytes | memoryview) -> int:
    """Return a 64-bit hash of one image's uint8 pixels [H, W, C]."""
    return int.from_bytes(hashlib.sha256(pixels).digest()[:8], "little")


def spread_indices(total: int, count: int) -> np.ndarray:
    """Return at most `count` rising indices below `total`: one at random from each of `count` equal stretches.

    The first `count` indices would miss classes of a set that is sorted by class, and every k-th index would miss
    classes of a set that cycles through them. NumPy keeps this generator's stream fixed, so the choice never changes.
    """
    count = min(count, total)
    edges = np.arange(count + 1) * total // max(count, 1)
    return np.random.RandomState(0).randint(edges[:-1], edges[1:], dtype=np.int64)


@dataclass(frozen=True)
class Images:
    """A set of images, which may be only some of the N rows of its arrays.

    A subset shares the arrays of the whole set, so it copies no pixels. An `index` counts the images of the set, and a
    row counts the entries of the arrays. `rows` turns the first into the second.
    """

    pixels: np.ndarray  # [N, H, W, C], often a memory map
    labels: np.ndarray | None = None  # [N], positions in the data set's list of classes
    range: PixelRange = (0, 255)
    chosen: np.ndarray | None = None  # the rows that belong to this set, or None if all do
    file_names: Sequence[str] | None = None  # [N], relative to the source's folder
    known_hashes: np.ndarray | None = None  # [N], if the hashes were computed while decoding
    source_sizes: np.ndarray | None = None  # [N, 2], the height and width of each picture before it was scaled

    def __len__(self) -> int:
        return len(self.pixels if self.chosen is None else self.chosen)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape (C, H, W) of one image, as `tensor` returns it."""
        _, height, width, channels = self.pixels.shape
        return channels, height, width

    @property
    def is_bytes(self) -> bool:
        """Whether the pixels are stored as uint8, with black at 0 and white at 255."""
        return self.pixels.dtype == np.uint8 and self.range == (0, 255)

    def rows(self, index: np.ndarray | slice = slice(None)) -> np.ndarray | slice:
        """Return the rows of the arrays that hold these images of the set."""
        return index if self.chosen is None else self.chosen[index]

    def subset(self, index: np.ndarray) -> "Images":
        """Return these images as a set of their own."""
        return replace(self, chosen=index if self.chosen is None else self.chosen[index])

    def slice_or_subset(self, rows: np.ndarray) -> "Images":
        """Return the images in these rising rows of a whole set.

        Adjacent rows become a slice of each array, which callers can then use in place, with no gathering.
        """
        are_adjacent = rows[-1] - rows[0] + 1 == len(rows)
        if not are_adjacent:
            return self.subset(rows)
        span = slice(rows[0], rows[-1] + 1)
        fields: dict[str, Any] = {name: getattr(self, name) for name in _PER_ROW_FIELDS}
        return replace(self, **{name: values[span] for name, values in fields.items() if values is not None})

    def spread(self, count: int) -> "Images":
        """Return at most `count` images that represent the whole set, however it is ordered."""
        return self.subset(spread_indices(len(self), count))

    def parts(self, values: int = _CHUNK_VALUES) -> Iterator[slice]:
        """Yield slices that cut the set into chunks of about this many values."""
        step = max(1, values // self.pixels[0].size)
        return (slice(start, start + step) for start in range(0, len(self), step))

    def names(self) -> list[str]:
        """Return a name for each image, for messages: that of its file, or else its position in the source."""
        rows = np.arange(len(self.pixels))[self.rows()].tolist()
        if self.file_names is None:
            return [f"image {row}" for row in rows]
        return [self.file_names[row] for row in rows]

    def sizes_in_source(self) -> list[Size]:
        """Return the size of each image before it was scaled, or its present size if that was not recorded."""
        if self.source_sizes is None:
            return [self.shape[1:]] * len(self)
        return [(height, width) for height, width in self.source_sizes[self.rows()].tolist()]

    @functools.cached_property
    def hashes(self) -> np.ndarray:
        """The uint64 hash [n] of each image. Images that are equal as bytes hash alike, however they are stored."""
        if self.known_hashes is not None:
            return self.known_hashes[self.rows()]
        images = (image for part in self.parts() for image in self.as_bytes(part))
        return np.fromiter((image_hash(image.data) for image in images), np.uint64, len(self))

    def tensor(self, index: np.ndarray | slice = slice(None), device: torch.device | str = "cpu") -> Tensor:
        """Return float32 [n, C, H, W] in channels-last memory, with black at 0 and white at 1."""
        return self.scaled(self.stored(index).to(device))

    def stored(self, index: np.ndarray | slice) -> Tensor:
        """Return uint8 or float32 [n, H, W, C], on the scale that the set is stored in."""
        pixels = self.pixels[self.rows(index)]
        dtype = np.uint8 if pixels.dtype == np.uint8 else np.float32
        return torch.from_numpy(np.require(pixels, dtype, ["C_CONTIGUOUS", "WRITEABLE"]))

    def scaled(self, stored: Tensor) -> Tensor:
        """Turn a result of `stored` into one of `tensor`, on the device where it lies."""
        black, white = self.range
        values = stored.to(torch.float32, copy=True)
        if black:
            values.sub_(black)
        return values.div_(white - black).permute(0, 3, 1, 2)

    def as_bytes(self, index: np.ndarray | slice) -> np.ndarray:
        """Return uint8 [n, H, W, C], with black at 0 and white at 255."""
        if self.is_bytes:
            return np.ascontiguousarray(self.pixels[self.rows(index)])
        rounded = self.tensor(index).mul_(255).round_().clamp_(0, 255).byte()
        return rounded.permute(0, 2, 3, 1).contiguous().numpy()

    def label_tensor(
        self, index: np.ndarray | slice = slice(None), device: torch.device | str = "cpu"
    ) -> Tensor | None:
        """Return the labels [n] of these images, or None if the set has none."""
        return None if self.labels is None else torch.tensor(self.labels[self.rows(index)], device=device)

    def moments(self, crop: Size, per_position: bool) -> Tensor:
        """Return the mean and the standard deviation of centre crops, as [2, C, H, W].

        Unless they are taken `per_position`, each is the same throughout a channel.
        """
        sample = self.spread(_MOMENT_IMAGES)
        sums = torch.zeros(2, self.shape[0], *crop, dtype=torch.float64)
        for part in sample.parts(_MOMENT_CHUNK_VALUES):
            values = centre_crop(sample.tensor(part), crop).double()
            sums += torch.stack([values.sum(0), values.square().sum(0)])
        if not per_position:
            sums = sums.mean((2, 3), keepdim=True).expand_as(sums)
        mean, mean_square = sums / len(sample)
        variance = (mean_square - mean.square()).clamp(min=LEAST_DEVIATION**2)
        return torch.stack([mean, variance.sqrt()]).float()

    def has_plain_backgrounds(self) -> bool:
        """Return whether over a third of the pixels equal their right neighbour, as in digits and icons."""
        sample = self.spread(_BACKGROUND_IMAGES).tensor()
        difference = sample.diff(dim=3).abs().amax(1)
        equals_neighbour = difference < 0.5 / 255
        return bool(equals_neighbour.float().mean() > _PLAIN_BACKGROUND_SHARE)

    def fingerprint(self) -> str:
        """Return a hash of the count, the shape and some evenly spaced images.

        Runs and studies of format 1 store it, so the result must never change.
        """
        count = min(len(self), _FINGERPRINT_IMAGES)
        sample = self.subset(np.arange(count) * len(self) // count)
        digest = hashlib.sha256(str((len(self), self.shape)).encode())
        for part in sample.parts():
            rounded = sample.tensor(part).mul(255).round().byte()
            digest.update(rounded.contiguous().numpy().data)
        return digest.hexdigest()[:16]
