"""Arrays of images. A layout or a range of values that could be read in two ways is refused, never guessed."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapgan_fast.data.images import Images, PixelRange
from lapgan_fast.data.labels import number_labels
from lapgan_fast.data.splits import Splits

# The permutation that brings each layout to [N, H, W, C]. So its last entry is the axis of the channels.
LAYOUTS = {"NHWC": (0, 1, 2, 3), "NCHW": (0, 2, 3, 1)}
_CHANNEL_COUNTS = (1, 3, 4)
# Bytes run to 255 unless all are 0 or 1. The first images nearly always settle that, without reading a large file.
_PROBED_IMAGES = 64
# The names that a .npz may give to each split's images and labels.
_NPZ_NAMES = {
    "train": [
        ("images", "labels"),
        ("x", "y"),
        ("x_train", "y_train"),
        ("train_images", "train_labels"),
        ("arr_0", "arr_1"),
    ],
    "validation": [("x_val", "y_val"), ("val_images", "val_labels")],
    "test": [("x_test", "y_test"), ("test_images", "test_labels")],
}


@dataclass(frozen=True)
class Hints:
    """What the user says about how the images are stored."""

    layout: str | None = None
    pixel_range: PixelRange | None = None
    range_argument: str = "pixel_range"  # the caller's name for `pixel_range`, which messages use

    def __post_init__(self) -> None:
        if self.layout is not None and self.layout not in LAYOUTS:
            raise ValueError(f"layout must be NHWC or NCHW, not {self.layout!r}")
        if self.pixel_range is not None and not -np.inf < self.pixel_range[0] < self.pixel_range[1] < np.inf:
            raise ValueError(f"the pixel range must be the values of black and of white, not {self.pixel_range}")


def as_numpy(values: Any) -> np.ndarray:
    """Return a tensor on any device, or anything that NumPy takes, as an array."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    if values.dtype == torch.bfloat16:  # NumPy has no such type.
        values = values.float()
    return values.numpy(force=True)


def channels_last(array: np.ndarray, layout: str | None, name: str) -> np.ndarray:
    """Return a view [N, H, W, C]. `layout` decides only if both layouts fit the shape."""
    # A last axis of 1, 3 or 4 suggests a single image [H, W, C], which is refused below.
    if array.ndim == 3 and array.shape[2] not in _CHANNEL_COUNTS:
        array = array[..., None]
        layout = "NHWC"
    if array.ndim != 4 or 0 in array.shape:
        raise ValueError(f"{name} has shape {list(array.shape)}, not [N, H, W, C], [N, C, H, W] or [N, H, W] images")
    fitting = [candidate for candidate, axes in LAYOUTS.items() if array.shape[axes[-1]] in _CHANNEL_COUNTS]
    if layout is not None and layout in fitting:
        fitting = [layout]
    if not fitting:
        raise ValueError(f"{name} has shape {list(array.shape)}, with no axis of 1, 3 or 4 channels")
    if len(fitting) > 1:
        raise ValueError(f"{name} has shape {list(array.shape)}, which is NHWC or NCHW; say which with `layout=`")
    return array.transpose(LAYOUTS[fitting[0]])


def find_pixel_range(array: np.ndarray, hints: Hints, name: str, is_whole_set: bool = True) -> PixelRange:
    """Return the values that stand for black and for white.

    Integers whose largest value is 1 could be masks or very dark images, so a whole set of them is refused. One image
    of many is taken to be dark.
    """
    if array.dtype.kind not in "buif":
        raise ValueError(f"{name} holds {array.dtype}, not numbers")
    if array.dtype == np.uint8:
        if hints.pixel_range:
            return hints.pixel_range
        if not is_whole_set or array[:_PROBED_IMAGES].max() > 1:
            return 0, 255
    lowest, highest = float(array.min()), float(array.max())
    if not np.isfinite([lowest, highest]).all():
        raise ValueError(f"{name} has values that are not finite")
    if hints.pixel_range:
        return hints.pixel_range
    if array.dtype.kind in "bf" and 0 <= lowest <= highest <= 1:
        return 0, 1
    could_be_masks = is_whole_set and highest == 1
    if array.dtype.kind in "ui" and 0 <= lowest <= highest <= 255 and not could_be_masks:
        return 0, 255
    raise ValueError(
        f"{name} has {array.dtype} values from {lowest:g} to {highest:g}; "
        f"say which are black and white, as in `{hints.range_argument}=(-1, 1)`"
    )


def from_arrays(splits: dict[str, tuple[Any, Any]], hints: Hints, name: str) -> Splits:
    """Return the splits, without copying, given each one's images and its labels or None."""
    images = {}
    labels = {}
    for split, (split_images, split_labels) in splits.items():
        pixels = channels_last(as_numpy(split_images), hints.layout, name)
        if split_labels is not None:
            if len(split_labels) != len(pixels):
                raise ValueError(f"{name} has {len(pixels)} images but {len(split_labels)} labels")
            labels[split] = as_numpy(split_labels)
        images[split] = Images(pixels, range=find_pixel_range(pixels, hints, name))
    positions, classes = number_labels(labels)
    return Splits({split: replace(images[split], labels=positions.get(split)) for split in images}, classes)


def from_file(path: Path, hints: Hints) -> Splits:
    """Return the splits of a .npy, which stays on disk, or of a .npz, which is read into memory."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        arrays = {"images": loaded} if isinstance(loaded, np.ndarray) else {key.lower(): loaded[key] for key in loaded}
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged, or holds pickled objects instead of plain arrays") from error
    splits = {
        split: (arrays[images_name], arrays.get(labels_name))
        for split, names in _NPZ_NAMES.items()
        for images_name, labels_name in names
        if images_name in arrays
    }
    if not splits:
        candidates = [array for array in arrays.values() if array.ndim >= 3]
        if len(candidates) != 1:
            raise ValueError(f"{path} holds {', '.join(arrays) or 'nothing'}; name the array of images `images`")
        splits = {"train": (candidates[0], arrays.get("labels"))}
    return from_arrays(splits, hints, str(path))
