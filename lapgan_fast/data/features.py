"""Arrays of features [N, D], such as a network's embeddings, which some commands take in place of images."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapgan_fast.data.arrays import as_numpy

# The names that a .npz may give to each split's features.
_NPZ_NAMES = {
    "train": ("train", "x_train", "train_features", "features"),
    "validation": ("validation", "val", "x_val", "val_features"),
    "test": ("test", "x_test", "test_features"),
}


def find_features(source: Any) -> dict[str, np.ndarray] | None:
    """Return the features [N, D] of each split, or None if the source is anything else. A .npy stays on disk."""
    if isinstance(source, (np.ndarray, torch.Tensor)):
        return {"train": _checked(as_numpy(source), "the array")} if source.ndim == 2 else None
    if not isinstance(source, (str, os.PathLike)) or Path(source).suffix.lower() not in (".npy", ".npz"):
        return None
    try:
        loaded = np.load(Path(source).expanduser(), mmap_mode="r", allow_pickle=False)
        arrays = {"features": loaded} if isinstance(loaded, np.ndarray) else _matrices(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None  # The caller then reads the file as images, and that says what is wrong with it.
    if not arrays or any(array.ndim != 2 for array in arrays.values()):
        return None
    splits = {split: arrays[name] for split, names in _NPZ_NAMES.items() for name in names if name in arrays}
    if not splits:
        if len(arrays) > 1:
            raise ValueError(f"{source} holds {', '.join(arrays)}; name the arrays `features`, or `train` and `test`")
        (only_array,) = arrays.values()
        splits = {"train": only_array}
    return {split: _checked(array, str(source)) for split, array in splits.items()}


def preferred_split(splits: dict[str, np.ndarray], prefer: str, name: str) -> np.ndarray:
    """Return the only array, or of several the one for the split `prefer`. `name` is the source's, for the error."""
    if len(splits) == 1:
        (only_array,) = splits.values()
        return only_array
    if prefer not in splits:
        raise ValueError(f"{name} has features for {' and '.join(splits)}, but none for {prefer}")
    return splits[prefer]


def _matrices(archive: Any) -> dict[str, np.ndarray]:
    """Return the two-dimensional arrays of a .npz, or none if it holds images, which are then not read."""
    ndims = {member.removesuffix(".npy"): _ndim(archive.zip, member) for member in archive.zip.namelist()}
    if max(ndims.values(), default=0) != 2:
        return {}
    return {name.lower(): archive[name] for name, ndim in ndims.items() if ndim == 2}


def _ndim(archive: zipfile.ZipFile, member: str) -> int:
    """Return the number of dimensions of an array in a .npz, from its header alone."""
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, _ = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, _ = np.lib.format.read_array_header_2_0(file)
    return len(shape)


def _checked(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind not in "buif" or 0 in array.shape:
        raise ValueError(f"{name} has {array.dtype} {list(array.shape)}, not at least one row of numbers")
    return array
