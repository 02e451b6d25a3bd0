"""A set of images, and the splits of a data set."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

Size = tuple[int, int]

MOST_HELD_OUT = 5000
# A position that never changes, such as a white border, must not divide by zero.
LEAST_DEVIATION = 0.02


def centre_crop(images: Tensor, size: Sequence[int]) -> Tensor:
    top, left = (images.shape[-2] - size[0]) // 2, (images.shape[-1] - size[1]) // 2
    return images[..., top : top + size[0], left : left + size[1]]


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
        """Tells data sets apart by their count and a thousand of their images."""
        count = min(len(self), 1000)
        some = self.subset(np.arange(count) * len(self) // count)
        digest = hashlib.sha256(str((len(self), self.shape)).encode())
        for part in some.parts():
            digest.update(some.tensor(part).mul(255).round().byte().contiguous().numpy().data)
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Found:
    """The splits that a source has, by the names train, validation and test."""

    splits: dict[str, Images]
    classes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Data:
    """Three disjoint splits."""

    train: Images
    validation: Images
    test: Images
    classes: list[str]
    held_out_by_us: bool  # whether the test images came out of the source's training images

    @staticmethod
    def split(found: Found) -> "Data":
        """A missing split is held out of the training images: a tenth, at most 5,000, by a fixed shuffle."""
        splits = dict(found.splits)
        if "train" not in splits:
            raise ValueError(f"the data has no training images, only {' and '.join(splits)}")
        if "test" not in splits and "validation" in splits:
            splits["test"] = splits.pop("validation")
        train, held_out = splits["train"], "test" not in splits
        order = np.random.RandomState(0).permutation(len(train))  # NumPy keeps this generator's stream fixed.
        count = max(1, min(len(train) // 10, MOST_HELD_OUT))
        for name in ("validation", "test"):
            if name not in splits:
                splits[name], order = train.subset(order[:count]), order[count:]
        if len(order) < 2:
            raise ValueError(f"{len(train)} images are too few to train on and to hold some out")
        return Data(train.subset(np.sort(order)), splits["validation"], splits["test"], found.classes, held_out)
