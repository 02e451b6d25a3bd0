"""The one way in for images: recognise a source, and bring it to the wanted size and channels."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapgan_fast.data import arrays, folders, records, sources, standard
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import Data, Found, Images
from lapgan_fast.data.pictures import Picture
from lapgan_fast.data.sources import Source, Split, Wanted

NAMES = ("digits", *standard.DOWNLOADS)
MAX_SIDE = 4096


def is_name(source: Any) -> bool:
    return isinstance(source, str) and source in NAMES and not Path(source).exists()


def load_data(source: Any, wanted: Wanted, hints: Hints, labelled: bool = True) -> Data:
    """Training, validation and test images. Without `labelled`, or with one class, they have no labels."""
    found = _find(source, wanted, hints, labelled, flat=False)
    train = found.splits.get("train")
    if not labelled or train is None or train.labels is None or len(found.classes) < 2:
        found = Found({name: replace(images, labels=None) for name, images in found.splits.items()})
    return Data.split(found)


def load_images(source: Any, wanted: Wanted, hints: Hints, prefer: str = "train") -> Images:
    """All the images of an array or a folder, or the preferred split of a data set that has it."""
    splits = _find(source, wanted, hints, labelled=True, flat=True).splits
    return splits.get(prefer) or next(iter(splits.values()))


def _find(source: Any, wanted: Wanted, hints: Hints, labelled: bool, flat: bool) -> Found:
    if wanted.size and not 1 <= min(wanted.size) <= max(wanted.size) <= MAX_SIDE:
        raise ValueError(f"size must be between 1 and {MAX_SIDE}, not {wanted.size}")
    if is_name(source):
        source = standard.digits() if source == "digits" else standard.download(source)
    if isinstance(source, (str, os.PathLike)):
        found = _from_path(Path(source).expanduser(), wanted, hints, labelled, flat)
    elif isinstance(source, (np.ndarray, torch.Tensor, tuple)):
        pair = source if isinstance(source, tuple) else (source, None)
        if len(pair) != 2:
            raise ValueError(f"a tuple of data must be (images, labels), not {len(pair)} items")
        found = _reformed(arrays.from_arrays({"train": pair}, hints, "the array"), wanted, sources.decode_once)
    elif hasattr(source, "__getitem__"):
        found = _from_dataset(source, wanted, hints)
    else:
        raise TypeError(f"data must be a path, an array, (images, labels) or a Dataset, not {type(source).__name__}")
    for name, images in found.splits.items():
        if images.labels is not None and len(images.labels) != len(images):
            raise ValueError(f"the {name} split has {len(images)} images but {len(images.labels)} labels")
    if not found.splits:
        raise ValueError(f"{source} has no images")
    return found


def _reformed(found: Found, wanted: Wanted, decode: Callable[[Source, Wanted], Found]) -> Found:
    """Arrays stay as they are, unrounded, unless their size or channels must change."""
    shapes = {images.shape for images in found.splits.values()}
    common = next(iter(shapes))[1:] if len({shape[1:] for shape in shapes}) == 1 else None
    natural = (common, min(3, max(shape[0] for shape in shapes)))
    size, channels = wanted.form(*natural)
    if shapes == {(channels, *size)}:
        return found

    def pictures(images: Images) -> Iterator[Picture]:
        for part in images.parts():
            pixels = images.tensor(part).mul(255).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
            yield from (Picture("", image) for image in pixels.numpy())

    splits = {
        name: Split(functools.partial(pictures, part), len(part), part.labels) for name, part in found.splits.items()
    }
    return decode(Source(splits, found.classes, natural), wanted)


def _from_dataset(dataset: Any, wanted: Wanted, hints: Hints) -> Found:
    labels: list[Any] = []

    def pictures() -> Iterator[Picture]:
        labels.clear()
        return records.dataset_pictures(dataset, hints, labels)

    # Random transforms in the Dataset must give the same images when a run resumes.
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        found = sources.decode_once(Source({"train": Split(pictures)}), wanted)
    if not labels:
        return found
    numbered, classes = arrays.numbered({"train": np.stack(labels)})
    names = getattr(dataset, "classes", [])
    if all(number.isdigit() and int(number) < len(names) for number in classes):
        classes = [str(names[int(number)]) for number in classes]
    return Found({"train": replace(found.splits["train"], labels=numbered["train"])}, classes)


def _from_path(given: Path, wanted: Wanted, hints: Hints, labelled: bool, flat: bool) -> Found:
    if not given.exists():
        raise FileNotFoundError(f"{given} does not exist")
    path = given.absolute()

    def cached(read: Callable[[], Source], watched: list[Path], *options: Any) -> Found:
        return sources.decode_cached(read, wanted, repr((str(path), *options)), watched)

    if path.is_file() and path.suffix.lower() in (".npy", ".npz"):
        return _reformed(
            arrays.from_file(given, hints), wanted, lambda source, _: cached(lambda: source, [path], hints)
        )
    if path.is_file() and path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return cached(lambda: standard.read(path, labelled), [path], labelled)
    paths = folders.listing(path) if path.is_dir() else [path]
    if marked := [file.parent for file in paths if file.name in standard.MARKERS and path in file.parents[:2]]:
        watched = [file for file in paths if file.parent == marked[0]]
        return cached(lambda: standard.read(marked[0], labelled), watched, labelled)
    if databases := [file for file in paths if file.name == "data.mdb"]:
        return cached(lambda: records.read_lsun(path, [file.parent for file in databases]), databases)
    if tables := [file for file in paths if file.suffix.lower() == ".parquet"]:
        return cached(lambda: records.read_parquet(path, tables), tables)
    if pictures := [file for file in paths if folders.is_picture(file)]:
        flat = flat or path.is_file()
        return cached(lambda: folders.read_flat(pictures) if flat else folders.read(path, pictures), pictures, flat)
    raise ValueError(f"{given} holds no images in a known format")
