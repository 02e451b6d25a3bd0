"""Arrays of images. A layout or range that could be read in two ways gets a message, not a guess."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapgan_fast.data.images import UNLABELLED, Images
from lapgan_fast.data.splits import Found

LAYOUTS = {"NHWC": (0, 1, 2, 3), "NCHW": (0, 2, 3, 1)}
_CHANNELS = (1, 3, 4)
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
    """What the user says of the data."""

    layout: str | None = None
    pixel_range: tuple[float, float] | None = None
    range_argument: str = "pixel_range"  # how the caller names `pixel_range`, for messages

    def __post_init__(self) -> None:
        if self.layout is not None and self.layout not in LAYOUTS:
            raise ValueError(f"layout must be NHWC or NCHW, not {self.layout!r}")
        if self.pixel_range is not None and not -np.inf < self.pixel_range[0] < self.pixel_range[1] < np.inf:
            raise ValueError(f"the pixel range must be the values of black and of white, not {self.pixel_range}")


def as_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def channels_last(array: np.ndarray, layout: str | None, name: str) -> np.ndarray:
    """A view [N, H, W, C]."""
    if array.ndim == 3 and array.shape[2] not in _CHANNELS:
        array, layout = array[..., None], "NHWC"
    if array.ndim != 4 or 0 in array.shape:
        raise ValueError(f"{name} has shape {list(array.shape)}, not [N, H, W, C], [N, C, H, W] or [N, H, W] images")
    fitting = [key for key, axes in LAYOUTS.items() if array.shape[axes[3]] in _CHANNELS]
    fitting = [layout] if layout is not None and layout in fitting else fitting
    if not fitting:
        raise ValueError(f"{name} has shape {list(array.shape)}, with no axis of 1, 3 or 4 channels")
    if len(fitting) > 1:
        raise ValueError(f"{name} has shape {list(array.shape)}, which is NHWC or NCHW; say which with `layout=`")
    return array.transpose(LAYOUTS[fitting[0]])


def value_range(array: np.ndarray, hints: Hints, name: str, whole: bool = True) -> tuple[float, float]:
    """The values of black and of white. With `whole` false, the array is one image of many, and may be dark."""
    given = hints.pixel_range
    if array.dtype.kind not in "buif":
        raise ValueError(f"{name} holds {array.dtype}, not numbers")
    if array.dtype == np.uint8 and (given or not whole or array[:64].max() > 1):
        return given or (0, 255)
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(f"{name} has values that are not finite")
    if given:
        return given
    if array.dtype.kind in "bf" and 0 <= low <= high <= 1:
        return 0, 1
    if array.dtype.kind in "ui" and 0 <= low <= high <= 255 and (high != 1 or not whole):
        return 0, 255
    found = f"{name} has {array.dtype} values from {low:g} to {high:g}"
    raise ValueError(f"{found}; say which are black and white, as in `{hints.range_argument}=(-1, 1)`")


def numbered(labels: dict[str, Any]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Labels of any kind, by split, as positions in one sorted list of class names."""
    arrays = {split: as_numpy(values) for split, values in labels.items()}
    for values in arrays.values():
        if values.size != len(values) or (values.dtype.kind == "f" and (values % 1 != 0).any()):
            raise ValueError(f"labels must be one integer or name per image, not {values.dtype} {list(values.shape)}")
    arrays = {split: v.ravel().astype(int) if v.dtype.kind in "bf" else v.ravel() for split, v in arrays.items()}
    classes = np.unique(np.concatenate(list(arrays.values()))) if arrays else np.array([])
    return {split: np.searchsorted(classes, values) for split, values in arrays.items()}, classes.astype(str).tolist()


def numbered_with_gaps(labels: dict[str, list[Any]]) -> tuple[dict[str, np.ndarray], list[str]]:
    """As `numbered`, with UNLABELLED for each label that is None."""
    given = {split: [label for label in values if label is not None] for split, values in labels.items()}
    numbers, classes = numbered({split: values for split, values in given.items() if values})
    result = {split: np.full(len(values), UNLABELLED) for split, values in labels.items()}
    for split in numbers:
        result[split][[label is not None for label in labels[split]]] = numbers[split]
    return result, classes


def from_arrays(splits: dict[str, tuple[Any, Any]], hints: Hints, name: str) -> Found:
    """From images and labels (or None) by split."""
    images = {}
    for split, (values, labels) in splits.items():
        pixels = channels_last(as_numpy(values), hints.layout, name)
        if labels is not None and len(labels) != len(pixels):
            raise ValueError(f"{name} has {len(pixels)} images but {len(labels)} labels")
        images[split] = Images(pixels, range=value_range(pixels, hints, name))
    labels, classes = numbered({split: labels for split, (_, labels) in splits.items() if labels is not None})
    return Found({split: replace(part, labels=labels.get(split)) for split, part in images.items()}, classes)


def from_file(path: Path, hints: Hints) -> Found:
    """A .npy, which stays on disk, or a .npz."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        arrays = {"images": loaded} if isinstance(loaded, np.ndarray) else {key.lower(): loaded[key] for key in loaded}
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged, or holds pickled objects instead of plain arrays") from error
    splits = {
        split: (arrays[images], arrays.get(labels))
        for split, names in _NPZ_NAMES.items()
        for images, labels in names
        if images in arrays
    }
    candidates = [array for array in arrays.values() if array.ndim >= 3]
    if not splits and len(candidates) != 1:
        raise ValueError(f"{path} holds {', '.join(arrays) or 'nothing'}; name the array of images `images`")
    return from_arrays(splits or {"train": (candidates[0], arrays.get("labels"))}, hints, str(path))
