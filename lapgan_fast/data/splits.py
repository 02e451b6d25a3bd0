"""The splits of a data set: those that its source has, and those that we hold out of its training images."""

import warnings
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from lapgan_fast import terminal
from lapgan_fast.data.images import Images

# A split that we hold out takes one image in HELD_OUT_ONE_IN, and at most MOST_HELD_OUT. More would steady the scores
# and leave less to train on. Existing runs find their held-out images again by these numbers, so they must not change.
HELD_OUT_ONE_IN = 10
MOST_HELD_OUT = 5000
# A batch has at least two images.
_FEWEST_TRAINING_IMAGES = 2
# If a run was trained on over this share of a held-out split, the splits were probably swapped, not merely edited.
_SWAPPED_SHARE = 0.5

NO_HASHES = np.empty(0, np.uint64)


@dataclass(frozen=True)
class Splits:
    """The splits that a source has of its own, under the names "train", "validation" and "test"."""

    by_name: dict[str, Images]
    classes: list[str] = field(default_factory=list)

    def in_use(self) -> dict[str, Images]:
        """Return the splits by the role that they get: with no test split, a validation split serves as one."""
        splits = dict(self.by_name)
        if "test" not in splits and "validation" in splits:
            splits["test"] = splits.pop("validation")
        return splits


@dataclass(frozen=True)
class Data:
    """All three splits of a data set. No validation or test image equals a training image."""

    train: Images
    validation: Images
    test: Images
    classes: list[str]
    held_out_by_us: tuple[str, ...]  # the splits that were taken out of the source's training images

    @staticmethod
    def split(found: Splits, trained_on: np.ndarray = NO_HASHES) -> "Data":
        """Return three splits, holding those that the source lacks out of its training images.

        `trained_on` has the hashes of the images that a run has already learnt from. None of those is ever held out.
        """
        own_splits = found.in_use()
        if "train" not in own_splits:
            raise ValueError(f"the data has no training images, only {' and '.join(own_splits)}")
        train = own_splits.pop("train")
        if train.chosen is None:  # Its subsets can then look their hashes up.
            train = replace(train, known_hashes=train.hashes)

        held_out = {}
        for name, images in own_splits.items():
            unseen = _without_training_images(images, name, train.hashes, trained_on)
            if len(unseen):
                held_out[name] = unseen
        missing = tuple(name for name in ("validation", "test") if name not in held_out)
        if len(train) < _FEWEST_TRAINING_IMAGES + len(missing):
            raise ValueError(f"{len(train)} images are too few to train on and to hold some out")

        taken, kept = _hold_out(train, len(missing), trained_on)
        for number, name in enumerate(missing):
            start = len(taken) * number // len(missing)
            end = len(taken) * (number + 1) // len(missing)
            held_out[name] = train.subset(taken[start:end])
        return Data(
            train=train.subset(kept),
            validation=held_out["validation"],
            test=held_out["test"],
            classes=found.classes,
            held_out_by_us=missing,
        )


def held_out_count(images: int) -> int:
    """Return how many of this many images go to each split that we hold out."""
    return max(1, min(images // HELD_OUT_ONE_IN, MOST_HELD_OUT))


def fixed_shuffle(count: int) -> np.ndarray:
    """Return a permutation of `range(count)`. NumPy keeps this generator's stream fixed, so it never changes."""
    return np.random.RandomState(0).permutation(count)


def _without_training_images(images: Images, split: str, train_hashes: np.ndarray, trained_on: np.ndarray) -> Images:
    """Return one of the source's own held-out splits, without the images that are or once were training images."""
    is_in_train = np.isin(images.hashes, train_hashes)
    was_in_train = np.isin(images.hashes, trained_on) & ~is_in_train
    if was_in_train.mean() > _SWAPPED_SHARE:
        raise ValueError(
            f"{was_in_train.sum():,} of the {len(images):,} {split} images are ones that the run was trained on; "
            "have the splits been swapped?"
        )
    is_seen = is_in_train | was_in_train
    if not is_seen.any():
        return images
    seen = images.subset(np.flatnonzero(is_seen))
    examples = terminal.some_of(seen.names(), terminal.FEW_NAMES)
    warnings.warn(f"left out {len(seen):,} {split} image(s) that equal training images: {examples}", stacklevel=2)
    return images.subset(np.flatnonzero(~is_seen))


def _hold_out(images: Images, split_count: int, trained_on: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the images to hold out for this many splits, shuffled, and of those left to train on.

    Copies of a held-out image are in neither result, and every class keeps an image to train on.
    """
    hashes = images.hashes
    labels = np.zeros(len(images), int) if images.labels is None else images.labels[images.rows()]

    # The copies of image i, itself among them, are by_hash[copies_start[i] : copies_end[i]].
    by_hash = np.argsort(hashes, kind="stable")
    sorted_hashes = hashes[by_hash]
    copies_start = np.searchsorted(sorted_hashes, hashes, side="left")
    copies_end = np.searchsorted(sorted_hashes, hashes, side="right")
    distinct_count = len(np.unique(copies_start))
    target_count = split_count * held_out_count(distinct_count)

    order = fixed_shuffle(len(images))
    candidates = order[~np.isin(hashes[order], trained_on)]
    left_in_class = np.bincount(labels)
    is_kept = np.ones(len(images), bool)
    held_out: list[int] = []
    for index in candidates:
        if len(held_out) == target_count:
            break
        if not is_kept[index]:
            continue
        copies = by_hash[copies_start[index] : copies_end[index]]
        copies_per_class = Counter(labels[copies].tolist())
        if any(count >= left_in_class[label] for label, count in copies_per_class.items()):
            continue
        held_out.append(index)
        is_kept[copies] = False
        for label, count in copies_per_class.items():
            left_in_class[label] -= count
    return np.array(held_out, int), np.flatnonzero(is_kept)
