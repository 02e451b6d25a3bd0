"""A set of images."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

Size = tuple[int, int]

UNLABELLED = -1
# A position that never changes, such as a white border, must not divide by zero.
LEAST_DEVIATION = 0.02


def centre_crop(images: Tensor, size: Sequence[int]) -> Tensor:
    top, left = (images.shape[-2] - size[0]) // 2, (images.shape[-1] - size[1]) // 2
    return images[..., top : top + size[0], left : left + size[1]]


def image_hash(pixels: bytes | memoryview) -> int:
    """64 bits, of one image's uint8 pixels [H, W, C]."""
    return int.from_bytes(hashlib.sha256(pixels).digest()[:8], "little")


def spread_indices(total: int, count: int) -> np.ndarray:
    """At most `count` rising indices below `total`: one at random from each of as many equal stretches.

    The first ones would miss classes of a set that is sorted by class, and every k-th one those of a set that cycles
    through its classes. NumPy keeps this generator's stream fixed, so the choice is always the same.
    """
    count = min(count, total)
    edges = np.arange(count + 1) * total // max(count, 1)
    return np.random.RandomState(0).randint(edges[:-1], edges[1:], dtype=np.int64)


@dataclass(frozen=True)
class Images:
    pixels: np.ndarray  # [N, H, W, C], often a memory map
    labels: np.ndarray | None = None  # [N], positions in the data set's classes
    range: tuple[float, float] = (0, 255)  # the values of black and of white
    chosen: np.ndarray | None = None  # the rows that belong to this set, if not all do
    file_names: Sequence[str] | None = None  # [N], below the source's folder
    known_hashes: np.ndarray | None = None  # [N], if they were taken while decoding
    source_sizes: np.ndarray | None = None  # [N, 2]: each picture's height and width before scaling, if they were noted

    def __len__(self) -> int:
        return len(self.pixels if self.chosen is None else self.chosen)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(C, H, W)"""
        return self.pixels.shape[3], self.pixels.shape[1], self.pixels.shape[2]

    def rows(self, index: np.ndarray | slice) -> np.ndarray | slice:
        return index if self.chosen is None else self.chosen[index]

    def subset(self, index: np.ndarray) -> "Images":
        return replace(self, chosen=index if self.chosen is None else self.chosen[index])

    def part(self, rows: np.ndarray) -> "Images":
        """As `subset`, for rising rows of a whole set. If they are adjacent, `pixels` has only them."""
        if rows[-1] - rows[0] + 1 != len(rows):
            return self.subset(rows)
        span = slice(rows[0], rows[-1] + 1)
        fields: dict[str, Any] = {
            name: getattr(self, name) for name in ("pixels", "labels", "file_names", "known_hashes", "source_sizes")
        }
        return replace(self, **{name: values[span] for name, values in fields.items() if values is not None})

    def names(self) -> list[str]:
        """For messages: each image's file, or else its position in the source."""
        rows = np.arange(len(self.pixels))[self.rows(slice(None))].tolist()
        return [f"image {row}" if self.file_names is None else self.file_names[row] for row in rows]

    def sizes_in_source(self) -> list[Size]:
        if self.source_sizes is None:
            return [self.shape[1:]] * len(self)
        return [(height, width) for height, width in self.source_sizes[self.rows(slice(None))].tolist()]

    @functools.cached_property
    def hashes(self) -> np.ndarray:
        """[n] uint64. Images that are equal as bytes have equal hashes, however they are stored."""
        if self.known_hashes is not None:
            return self.known_hashes[self.rows(slice(None))]
        images = (image for part in self.parts() for image in self.as_bytes(part))
        return np.fromiter((image_hash(image.data) for image in images), np.uint64, len(self))

    def as_bytes(self, index: np.ndarray | slice) -> np.ndarray:
        """uint8 [n, H, W, C], with white at 255."""
        if self.pixels.dtype == np.uint8 and self.range == (0, 255):
            return np.ascontiguousarray(self.pixels[self.rows(index)])
        return self.tensor(index).mul_(255).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous().numpy()

    def spread(self, count: int) -> "Images":
        """At most `count` images that stand for the whole set, however it is ordered."""
        return self.subset(spread_indices(len(self), count))

    def tensor(self, index: np.ndarray | slice = slice(None), device: torch.device | str = "cpu") -> Tensor:
        """float32 [n, C, H, W] in channels-last memory, with black at 0 and white at 1."""
        return self.scaled(self.stored(index).to(device))

    def stored(self, index: np.ndarray | slice) -> Tensor:
        """uint8 or float32 [n, H, W, C], on the set's own scale."""
        picked = self.pixels[self.rows(index)]
        return torch.from_numpy(np.require(picked, np.uint8 if picked.dtype == np.uint8 else np.float32, ["C", "W"]))

    def scaled(self, stored: Tensor) -> Tensor:
        (black, white), values = self.range, stored.to(torch.float32, copy=True)
        return (values.sub_(black) if black else values).div_(white - black).permute(0, 3, 1, 2)

    def label_tensor(
        self, index: np.ndarray | slice = slice(None), device: torch.device | str = "cpu"
    ) -> Tensor | None:
        return None if self.labels is None else torch.tensor(self.labels[self.rows(index)], device=device)

    def parts(self, values: int = 2**22) -> Iterator[slice]:
        """Slices that each hold about this many values."""
        step = max(1, values // self.pixels[0].size)
        return (slice(start, start + step) for start in range(0, len(self), step))

    def moments(self, crop: Size, per_position: bool) -> Tensor:
        """[2, C, H, W]: the mean and the deviation of centre crops, per position or per channel."""
        some, sums = self.spread(50_000), torch.zeros(2, self.shape[0], *crop, dtype=torch.float64)
        for part in some.parts(2**20):
            values = centre_crop(some.tensor(part), crop).double()
            sums += torch.stack([values.sum(0), values.square().sum(0)])
        mean, square = (sums if per_position else sums.mean((2, 3), keepdim=True).expand_as(sums)) / len(some)
        return torch.stack([mean, (square - mean.square()).clamp(min=LEAST_DEVIATION**2).sqrt()]).float()

    def has_plain_backgrounds(self) -> bool:
        """Whether over a third of the pixels equal their right neighbour. In photographs a few percent do."""
        some = self.spread(64).tensor()
        return bool((some.diff(dim=3).abs().amax(1) < 0.5 / 255).float().mean() > 1 / 3)

    def fingerprint(self) -> str:
        """Of the count and a thousand of the images. Runs and studies of format 1 store it, so it must not change."""
        count = min(len(self), 1000)
        some = self.subset(np.arange(count) * len(self) // count)
        digest = hashlib.sha256(str((len(self), self.shape)).encode())
        for part in some.parts():
            digest.update(some.tensor(part).mul(255).round().byte().contiguous().numpy().data)
        return digest.hexdigest()[:16]
