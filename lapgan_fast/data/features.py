"""Arrays of features [N, D], such as a network's embeddings, which some commands take in place of images."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapgan_fast.data.arrays import as_numpy

_SPLIT_NAMES = {
    "train": ("train", "x_train", "train_features", "features"),
    "validation": ("validation", "val", "x_val", "val_features"),
    "test": ("test", "x_test", "test_features"),
}


def find_features(source: Any) -> dict[str, np.ndarray] | None:
    """The features by split, or None if the source is anything else. A .npy stays on disk."""
    if isinstance(source, (np.ndarray, torch.Tensor)):
        return {"train": _checked(as_numpy(source), "the array")} if source.ndim == 2 else None
    if not isinstance(source, (str, os.PathLike)) or Path(source).suffix.lower() not in (".npy", ".npz"):
        return None
    try:
        loaded = np.load(Path(source).expanduser(), mmap_mode="r", allow_pickle=False)
        arrays = {"features": loaded} if isinstance(loaded, np.ndarray) else _matrices(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None  # The loader of images says what is wrong with the file.
    if not arrays or any(array.ndim != 2 for array in arrays.values()):
        return None
    splits = {split: arrays[name] for split, names in _SPLIT_NAMES.items() for name in names if name in arrays}
    if not splits and len(arrays) > 1:
        raise ValueError(f"{source} holds {', '.join(arrays)}; name the arrays `features`, or `train` and `test`")
    return {
        split: _checked(array, str(source))
        for split, array in (splits or {"train": next(iter(arrays.values()))}).items()
    }


def _matrices(archive: Any) -> dict[str, np.ndarray]:
    """The arrays of two dimensions in a .npz, or none if it holds images. Only the others' headers are read."""
    dimensions = {}
    for member in archive.zip.namelist():
        with archive.zip.open(member) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            dimensions[member.removesuffix(".npy")] = len(read(file)[0])
    if max(dimensions.values(), default=0) != 2:
        return {}
    return {name.lower(): archive[name] for name, count in dimensions.items() if count == 2}


def _checked(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind not in "buif" or 0 in array.shape:
        raise ValueError(f"{name} has {array.dtype} {list(array.shape)}, not at least one row of numbers")
    return array


def preferred_split(splits: dict[str, np.ndarray], prefer: str, name: str) -> np.ndarray:
    """The only array, or that of the preferred split."""
    if len(splits) > 1 and prefer not in splits:
        raise ValueError(f"{name} has features for {' and '.join(splits)}, but none for {prefer}")
    return splits[prefer] if len(splits) > 1 else next(iter(splits.values()))
