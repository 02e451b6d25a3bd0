"""The one way in for images: read any source at the size and channels that are asked for, and say what was found."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lapgan_fast import terminal
from lapgan_fast.data import readers, standard
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import UNLABELLED, Images, size_text
from lapgan_fast.data.sources import ImageFormat, MixedSizesError
from lapgan_fast.data.splits import Data, Splits

NAMES = ("digits", *standard.DOWNLOADS)  # of the built-in data sets
# One colour image with this side takes 50 MB as bytes, so a larger size is more likely a slip than a wish.
MAX_SIDE = 4096


class BuiltIn(str):
    """One of NAMES, meant as the built-in data set even where a folder has that name."""


def is_name(source: Any) -> bool:
    """Return whether the source is a built-in data set. A file or a folder of the same name comes first."""
    if isinstance(source, BuiltIn):
        return True
    return isinstance(source, str) and source in NAMES and not Path(source).exists()


def load_data(source: Any, image_format: ImageFormat, hints: Hints, labelled: bool = True) -> Data:
    """Return training, validation and test images. Splits that the source lacks are held out of its training images."""
    data = Data.split(find_splits(source, image_format, hints, labelled))
    report(source, data)
    return data


def find_splits(source: Any, image_format: ImageFormat, hints: Hints, labelled: bool) -> Splits:
    """Return the source's own splits. They have labels only if `labelled` is true and there are several classes."""
    found = _read(source, readers.Request(image_format, hints, labelled, for_training=True))
    train = found.by_name.get("train")
    if not labelled or train is None or train.labels is None or len(found.classes) < 2:
        return Splits({name: replace(images, labels=None) for name, images in found.by_name.items()})
    splits = {name: _without_missing_labels(images, name) for name, images in found.by_name.items()}
    return Splits(splits, found.classes)


def load_images(
    source: Any, image_format: ImageFormat, hints: Hints, prefer: str = "train", insist: bool = False
) -> Images:
    """Return the split `prefer` of a source that has several, and all the images of any other.

    If we `insist`, a source that lacks that split is an error even if it has only one. Nothing is held out.
    """
    images, _ = load_with_classes(source, image_format, hints, prefer, insist)
    return images


def load_with_classes(
    source: Any, image_format: ImageFormat, hints: Hints, prefer: str, insist: bool = False
) -> tuple[Images, list[str]]:
    """Do as `load_images`, and also return the classes that the labels stand for. Subfolders give no labels here."""
    found = _read(source, readers.Request(image_format, hints, labelled=True, for_training=False))
    # A validation split that is asked for by name must not have been turned into the test split.
    splits = found.by_name if insist and prefer in found.by_name else found.in_use()
    if len(splits) == 1 and not insist:
        (images,) = splits.values()
    elif prefer in splits:
        images = splits[prefer]
    else:
        raise ValueError(f"{_name(source)} has images for {' and '.join(splits)}, but none for {prefer}")
    which_split = f", its {prefer} split" if len(splits) > 1 else ""
    _say(source, _describe(images, len(images)) + which_split)
    return images, found.classes


def report(source: Any, data: Data) -> None:
    """Print one line with the number and size of the images, their classes and their splits."""
    splits = {"train": data.train, "validation": data.validation, "test": data.test}
    counts = []
    for name, images in splits.items():
        held_out = " (held out)" if name in data.held_out_by_us else ""
        counts.append(f"{len(images):,} {name}{held_out}")
    total = sum(len(images) for images in splits.values())
    classes = f"{len(data.classes):,} classes ({terminal.some_of(data.classes)})" if data.classes else "no classes"
    _say(source, f"{_describe(data.train, total)}; {classes}; {', '.join(counts)}")


def _read(source: Any, request: readers.Request) -> Splits:
    """Read a source of any kind, and check what came back."""
    size = request.image_format.size
    if size and not 1 <= min(size) <= max(size) <= MAX_SIDE:
        raise ValueError(f"size must be between 1 and {MAX_SIDE}, not {size}")
    if is_name(source):
        source = standard.digits() if source == "digits" else standard.download(source)
    try:
        found = readers.read(source, request)
    except MixedSizesError:
        where = f" in {source}" if isinstance(source, (str, os.PathLike)) else ""
        raise ValueError(f"the images{where} have different sizes; give one with `size=`") from None
    for name, images in found.by_name.items():
        if images.labels is not None and len(images.labels) != len(images.pixels):
            raise ValueError(f"the {name} split has {len(images)} images but {len(images.labels)} labels")
    if not found.by_name:
        raise ValueError(f"{source} has no images")
    return found


def _without_missing_labels(images: Images, split: str) -> Images:
    """Return the split with a label for each image or for none.

    Training needs a class for each image, so it loses the unlabelled ones. A held-out split loses its labels instead,
    since its images are worth more.
    """
    if images.labels is None:
        return images
    is_missing = images.labels[images.rows()] == UNLABELLED
    if not is_missing.any():
        return images
    if split != "train":
        return replace(images, labels=None)
    unlabelled = images.subset(np.flatnonzero(is_missing))
    examples = terminal.some_of(unlabelled.names(), terminal.FEW_NAMES)
    warnings.warn(
        f"left out {len(unlabelled):,} image(s) with no label, which `conditional=False` uses: {examples}", stacklevel=2
    )
    return images.subset(np.flatnonzero(~is_missing))


def _describe(images: Images, count: int) -> str:
    """Return words such as "500 colour images of 32x32"."""
    kind = "grey" if images.shape[0] == 1 else "colour"
    size = images.shape[1:]
    was_scaled = images.source_sizes is not None and set(images.sizes_in_source()) != {size}
    return f"{terminal.counted(count, f'{kind} image')} {'scaled to' if was_scaled else 'of'} {size_text(size)}"


def _name(source: Any) -> str:
    if is_name(source):
        return f"The built-in {source}"
    return str(source) if isinstance(source, (str, os.PathLike)) else "Data"


def _say(source: Any, text: str) -> None:
    if terminal.is_first_rank():
        terminal.note(f"{_name(source)}: {text}")
