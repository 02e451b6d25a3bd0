"""The splits of a data set: those that its source has, and those that we hold out of its training images."""

import warnings
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from lapgan_fast import terminal
from lapgan_fast.data.images import Images

MOST_HELD_OUT = 5000
_FEWEST_IMAGES = 2  # to train on
NO_HASHES = np.empty(0, np.uint64)


@dataclass(frozen=True)
class Found:
    """The splits that a source has, by the names train, validation and test."""

    splits: dict[str, Images]
    classes: list[str] = field(default_factory=list)

    def in_use(self) -> dict[str, Images]:
        """A validation split serves as the test split where there is none."""
        splits = dict(self.splits)
        if "test" not in splits and "validation" in splits:
            splits["test"] = splits.pop("validation")
        return splits


@dataclass(frozen=True)
class Data:
    """Three splits. No validation or test image equals a training image."""

    train: Images
    validation: Images
    test: Images
    classes: list[str]
    held_out_by_us: tuple[str, ...]  # the splits that came out of the source's training images

    @staticmethod
    def split(found: Found, trained_on: np.ndarray = NO_HASHES) -> "Data":
        """`trained_on` has the hashes of images that a run has already learnt from, which are never held out."""
        own = found.in_use()
        if "train" not in own:
            raise ValueError(f"the data has no training images, only {' and '.join(own)}")
        source = own.pop("train")
        if source.chosen is None:  # Its subsets then need not work them out again.
            source = replace(source, known_hashes=source.hashes)
        unseen = {name: _unseen(images, name, source.hashes, trained_on) for name, images in own.items()}
        splits = {name: images for name, images in unseen.items() if len(images)}
        missing = tuple(name for name in ("validation", "test") if name not in splits)
        if len(source) < _FEWEST_IMAGES + len(missing):
            raise ValueError(f"{len(source)} images are too few to train on and to hold some out")
        held_out, kept = _hold_out(source, len(missing), trained_on)
        for position, name in enumerate(missing):
            start, end = (len(held_out) * edge // len(missing) for edge in (position, position + 1))
            splits[name] = source.subset(held_out[start:end])
        return Data(source.subset(kept), splits["validation"], splits["test"], found.classes, missing)


def held_out_count(images: int) -> int:
    """Of each missing split: a tenth, within limits."""
    return max(1, min(images // 10, MOST_HELD_OUT))


def fixed_shuffle(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # NumPy keeps this generator's stream fixed.


def _unseen(images: Images, split: str, in_train: np.ndarray, trained_on: np.ndarray) -> Images:
    """One of the source's own held-out splits, without the images that are also training images."""
    duplicated = np.isin(images.hashes, in_train)
    moved = np.isin(images.hashes, trained_on) & ~duplicated
    if moved.mean() > 0.5:
        raise ValueError(
            f"{moved.sum():,} of the {len(images):,} {split} images are ones that the run was trained on; "
            "have the splits been swapped?"
        )
    if len(seen := np.flatnonzero(duplicated | moved)):
        names = terminal.some_of(images.subset(seen).names(), 3)
        warnings.warn(f"left out {len(seen):,} {split} image(s) that equal training images: {names}", stacklevel=2)
        return images.subset(np.flatnonzero(~(duplicated | moved)))
    return images


def _hold_out(images: Images, splits: int, trained_on: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of images for this many splits, in a fixed shuffle, and of those that are left to train on.

    Copies of a held-out image go nowhere, and every class keeps an image to train on.
    """
    hashes = images.hashes
    labels = np.zeros(len(images), int) if images.labels is None else images.labels[images.rows(slice(None))]
    by_hash = np.argsort(hashes, kind="stable")
    first, last = (np.searchsorted(hashes[by_hash], hashes, side) for side in ("left", "right"))
    wanted = splits * held_out_count(len(np.unique(first)))
    left_in_class, kept, held_out = np.bincount(labels), np.ones(len(images), bool), list[int]()
    order = fixed_shuffle(len(images))
    for position in order[~np.isin(hashes[order], trained_on)]:
        if len(held_out) == wanted:
            break
        if kept[position]:
            copies = by_hash[first[position] : last[position]]
            leaving = Counter(labels[copies].tolist())
            if all(left_in_class[label] > count for label, count in leaving.items()):
                held_out.append(position)
                kept[copies] = False
                for label, count in leaving.items():
                    left_in_class[label] -= count
    return np.array(held_out, int), np.flatnonzero(kept)
