"""Recognising which kind of source the user gave, and handing it to the reader for that kind."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapgan_fast.data import arrays, decoded, folders, label_files, records, sources, standard, trees
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import UNLABELLED, Images, PixelRange
from lapgan_fast.data.labels import name_classes, number_labels, number_optional_labels
from lapgan_fast.data.pictures import Picture
from lapgan_fast.data.sources import ImageFormat, NativeShape, Source, Split
from lapgan_fast.data.splits import Splits

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


@dataclass(frozen=True)
class Request:
    """How a source is to be read."""

    image_format: ImageFormat
    hints: Hints
    labelled: bool  # whether the caller has a use for labels
    for_training: bool  # whether subfolders are taken for classes


def read(source: Any, request: Request) -> Splits:
    """Return the splits of a path, an array, a pair (images, labels) or a Dataset."""
    if isinstance(source, (str, os.PathLike)):
        return _from_path(Path(source).expanduser(), request)
    if isinstance(source, (np.ndarray, torch.Tensor)):
        source = (source, None)
    if isinstance(source, tuple):
        if len(source) != 2:
            raise ValueError(f"a tuple of data must be (images, labels), not {len(source)} items")
        found = arrays.from_arrays({"train": source}, request.hints, "the array")
        to_convert = _needing_conversion(found, request.image_format)
        return found if to_convert is None else decoded.decode_once(to_convert, request.image_format)
    if hasattr(source, "__getitem__"):
        return _from_dataset(source, request)
    raise TypeError(f"data must be a path, an array, (images, labels) or a Dataset, not {type(source).__name__}")


def _from_path(given: Path, request: Request) -> Splits:
    if not given.exists():
        raise FileNotFoundError(f"{given} does not exist")
    path = given.absolute()
    if path.is_file():
        suffix = path.suffix.lower()
        if suffix in (".npy", ".npz"):
            return _from_array_file(given, request)
        if path.name.lower().endswith(_TAR_SUFFIXES):
            # Only STL-10 reads differently without labels, so CIFAR-10 needs only one entry of the cache.
            labelled = request.labelled or "cifar" in path.name.lower()
            return _decode(lambda: standard.read(path, labelled), request, path, watched=[path], options=labelled)
        if suffix == ".zip":
            return _from_pictures(trees.Zip(path), request)
    return _from_folder(trees.Folder(path), request)


def _from_folder(tree: trees.Folder, request: Request) -> Splits:
    """Read a folder as CIFAR-10 or STL-10, as LSUN, as Parquet tables or as pictures, by the files that it has."""
    root = tree.root
    paths = list(tree.paths.values())

    # The user may give the data set's own folder or the one above it.
    markers = [path for path in paths if path.name in standard.MARKERS and root in path.parents[:2]]
    if markers:
        folder = markers[0].parent
        watched = [path for path in paths if path.parent == folder]
        # With no unlabelled images, both readings are the same, and they share one entry of the cache.
        labelled = request.labelled or not (folder / standard.STL_UNLABELLED).exists()
        return _decode(lambda: standard.read(folder, labelled), request, root, watched, options=labelled)

    databases = [path for path in paths if path.name == "data.mdb"]
    if databases:
        return _decode(lambda: records.read_lsun(root, [path.parent for path in databases]), request, root, databases)

    tables = [name for name in tree.names if _is_table_of_images(name[-1])]
    if tables:
        shards = records.parquet_splits(tree, tables)
        watched = [path for split_shards in shards.values() for path in split_shards]
        return _decode(lambda: records.read_parquet(shards), request, root, watched)

    return _from_pictures(tree, request)


def _is_table_of_images(file_name: str) -> bool:
    return file_name.lower().endswith(".parquet") and file_name.lower() not in label_files.NAMES


def _from_pictures(tree: trees.Tree, request: Request) -> Splits:
    """Read a folder or a zip of pictures.

    They are decoded as one list with no splits or labels, so that commands that see those differently still share one
    entry of the cache.
    """
    names = [name for name in tree.names if folders.is_picture(name)]
    if not names:
        raise ValueError(f"{tree.root} holds no images in a known format")
    uses_label_files = request.labelled and (request.for_training or request.image_format.with_details)
    splits = folders.arrange(tree, names, find_classes=request.for_training, read_label_files=uses_label_files)
    used_names = sorted(file.name for files in splits.values() for file in files)
    file_names = ["/".join(name) for name in used_names]

    def pictures() -> Iterator[Picture]:
        return (Picture(name, content) for name, content in zip(file_names, tree.contents(used_names)))

    source = Source({"train": Split(pictures, len(used_names))})
    found = _decode(lambda: source, request, tree.root, tree.watched(used_names), options=file_names)

    row_of = {name: row for row, name in enumerate(used_names)}
    rows = {split: np.array([row_of[file.name] for file in splits[split]]) for split in splits}
    labels, classes = number_optional_labels({split: [file.label for file in splits[split]] for split in splits})
    all_labels = np.full(len(used_names), UNLABELLED)
    for split in splits:
        all_labels[rows[split]] = labels[split]
    all_images = replace(found.by_name["train"], labels=all_labels, file_names=file_names)
    return Splits({split: all_images.slice_or_subset(rows[split]) for split in splits}, classes)


def _decode(
    read_source: Callable[[], Source], request: Request, root: Path, watched: list[Path], options: Any = None
) -> Splits:
    """Decode files through the cache, with the user's pixel range. `options` is all else that the result depends on."""
    pixel_range = request.hints.pixel_range
    return decoded.decode_cached(
        lambda: _with_pixel_range(read_source(), pixel_range),
        request.image_format,
        root,
        watched,
        (pixel_range, options),
    )


def _with_pixel_range(source: Source, pixel_range: PixelRange | None) -> Source:
    if pixel_range is None:
        return source

    def with_range(split: Split) -> Split:
        def pictures() -> Iterator[Picture]:
            return (picture._replace(pixel_range=pixel_range) for picture in split.pictures())

        return replace(split, pictures=pictures)

    return replace(source, splits={name: with_range(split) for name, split in source.splits.items()})


def _from_array_file(given: Path, request: Request) -> Splits:
    found = arrays.from_file(given, request.hints)
    to_convert = _needing_conversion(found, request.image_format)
    if to_convert is None:
        return found
    path = given.absolute()
    options = (request.hints.layout, request.hints.pixel_range)
    return decoded.decode_cached(lambda: to_convert, request.image_format, path, watched=[path], options=options)


def _needing_conversion(found: Splits, image_format: ImageFormat) -> Source | None:
    """Return arrays as a source to decode if their size or channels must change.

    Otherwise return None. They then stay as they are, and are not rounded to bytes.
    """
    shapes = {images.shape for images in found.by_name.values()}
    most_channels = max(shape[0] for shape in shapes)
    # A fourth channel is transparency, which decoding removes.
    native = NativeShape(sources.common_size({shape[1:] for shape in shapes}), min(most_channels, 3))
    size, channels = image_format.resolve(lambda: native)
    if shapes == {(channels, *size)}:
        return None

    def pictures(images: Images) -> Iterator[Picture]:
        for part in images.parts():
            yield from (Picture("", image) for image in images.as_bytes(part))

    splits = {
        name: Split(functools.partial(pictures, images), len(images), images.labels)
        for name, images in found.by_name.items()
    }
    return Source(splits, found.classes, native)


def _from_dataset(dataset: Any, request: Request) -> Splits:
    labels: list[np.ndarray] = []

    def pictures() -> Iterator[Picture]:
        labels.clear()  # The Dataset is read more than once, and the last pass gives the labels.
        for picture, label in records.dataset_items(dataset, request.hints):
            if label is not None:
                labels.append(arrays.as_numpy(label))
            yield picture

    count = len(dataset) if hasattr(dataset, "__len__") else None
    source = Source({"train": Split(pictures, count)})
    # Random transforms in the Dataset must give the same images when a run resumes. So the seed is fixed, and the pass
    # that finds the shape, which draws random numbers too, is made even when the size is already known.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        source = replace(source, shape=sources.native_shape(source))
        found = decoded.decode_once(source, request.image_format)
    if not labels:
        return found
    positions, classes = number_labels({"train": np.stack(labels)})
    train = replace(found.by_name["train"], labels=positions["train"])
    return Splits({"train": train}, name_classes(classes, getattr(dataset, "classes", [])))
