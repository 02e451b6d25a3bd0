"""Pictures that are kept as records instead of files: LSUN's LMDB, Hugging Face's Parquet, and torch Datasets."""

import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from lapgan_fast.data import arrays, folders, trees
from lapgan_fast.data.label_files import MISSING_LABEL
from lapgan_fast.data.labels import name_classes, number_optional_labels
from lapgan_fast.data.pictures import Picture
from lapgan_fast.data.sources import NativeShape, Source, Split
from lapgan_fast.data.split_names import split_in

_LSUN_SUFFIX = re.compile(r"(_(train|val|test))?_lmdb$")
_PARQUET_SHARD = re.compile(r"(?P<split>.+)-\d{5}-of-\d{5}")
# A table is streamed, so that it may exceed memory. Larger pieces need fewer calls and hold more pictures at once.
_PARQUET_BUFFER_BYTES = 2**20
_PARQUET_BATCH_ROWS = 256


def read_lsun(root: Path, databases: list[Path]) -> Source:
    """Return LSUN as a source. Each of the `databases` is a folder CATEGORY_SPLIT_lmdb, with one class of one split."""
    by_split = defaultdict(list)
    for folder in databases:
        split = split_in(str(folder.relative_to(root.parent))) or "train"
        by_split[split].append(folder)
    classes = sorted({_lsun_category(folder) for folder in by_split.get("train", [])})

    splits = {}
    for split, split_databases in by_split.items():
        counts = [_lsun_count(folder) for folder in split_databases]
        categories = [_lsun_category(folder) for folder in split_databases]
        labels = None
        if len(classes) > 1 and set(categories) <= set(classes):
            labels = np.repeat([classes.index(category) for category in categories], counts)
        splits[split] = Split(functools.partial(_lsun_pictures, split_databases), sum(counts), labels)
    # LSUN's pictures are known to be in colour and of mixed sizes, which saves a pass over millions of them.
    return Source(splits, classes, NativeShape(size=None, channels=3))


def _lsun_category(folder: Path) -> str:
    return _LSUN_SUFFIX.sub("", folder.name)


def _open_lmdb(folder: Path) -> Any:
    import lmdb

    try:
        return lmdb.open(str(folder), readonly=True, lock=False)
    except lmdb.Error as error:
        raise ValueError(f"cannot read {error}") from error  # LMDB's message begins with the path.


def _lsun_count(folder: Path) -> int:
    with _open_lmdb(folder) as database:
        return database.stat()["entries"]


def _lsun_pictures(databases: list[Path]) -> Iterator[Picture]:
    for folder in databases:
        with _open_lmdb(folder) as database, database.begin() as transaction:
            for key, value in transaction.cursor():
                yield Picture(f"record {key.decode(errors='replace')} of {folder}", value)


def parquet_splits(tree: trees.Folder, tables: list[trees.Name]) -> dict[str, list[Path]]:
    """Return the tables of each split, by Hugging Face's rules.

    A shard is named after its split, and otherwise a word in its path gives the split. Tables of other splits, such as
    `unlabeled`, are left out if there is a training split, and are the training split if there is none.
    """
    by_split = defaultdict(list)
    for name in tables:
        shard = _PARQUET_SHARD.match(name[-1])
        split = split_in(shard["split"]) if shard else None
        by_split[split or split_in("/".join(name))].append(name)
    if "train" in by_split:
        folders.warn_left_out(by_split.pop(None, []), "of other splits than train, validation and test")
    return {split or "train": [tree.paths[name] for name in names] for split, names in by_split.items()}


def read_parquet(tables: dict[str, list[Path]]) -> Source:
    """Return a source, given the tables of each split. A split has labels if each of its tables has that column."""
    stored_labels = {}
    for split, paths in tables.items():
        if all("label" in _open_parquet(path).schema_arrow.names for path in paths):
            stored_labels[split] = [label for path in paths for label in _parquet_labels(path)]
    labels, classes = number_optional_labels(stored_labels)

    splits = {}
    for split, paths in tables.items():
        count = sum(_open_parquet(path).metadata.num_rows for path in paths)
        splits[split] = Split(functools.partial(_parquet_pictures, paths), count, labels.get(split))
    first_table = next(iter(tables.values()))[0]
    return Source(splits, name_classes(classes, _parquet_class_names(first_table)))


def _open_parquet(path: Path) -> Any:
    import pyarrow
    import pyarrow.parquet

    file = pyarrow.OSFile(os.fsencode(path))  # As bytes, a path need not be UTF-8.
    try:
        return pyarrow.parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _parquet_labels(path: Path) -> list[Any]:
    labels = _open_parquet(path).read(["label"])["label"].to_pylist()
    return [None if label == MISSING_LABEL else label for label in labels]


def _parquet_class_names(path: Path) -> list[str]:
    """Return the names that Hugging Face's metadata in a table gives to its numbered classes, if it has any."""
    metadata = _open_parquet(path).schema_arrow.metadata or {}
    about = json.loads(metadata.get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    return features.get("label", {}).get("names", [])


def _parquet_pictures(paths: list[Path]) -> Iterator[Picture]:
    for path in paths:
        table = _open_parquet(path)
        column = next((name for name in ("img", "image") if name in table.schema_arrow.names), None)
        if column is None:
            raise ValueError(f"{path} has no img or image column")
        batches = table.iter_batches(_PARQUET_BATCH_ROWS, columns=[column])
        cells = (cell for batch in batches for cell in batch[0].to_pylist())
        for row, cell in enumerate(cells):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(content, bytes):
                raise ValueError(f"row {row} of {path} holds no image bytes")
            yield Picture(f"row {row} of {path}", content)


def dataset_items(dataset: Any, hints: arrays.Hints) -> Iterator[tuple[Picture, Any]]:
    """Yield each item of a Dataset as a picture and its label or None.

    An item is an image, a pair (image, label), or a dict with the key "image" or "img" and perhaps "label".
    """
    if isinstance(dataset, torch.utils.data.IterableDataset):
        items = iter(dataset)
    else:
        items = (dataset[position] for position in range(len(dataset)))
    for position, item in enumerate(items):
        image, label = _image_and_label(item)
        yield _item_picture(image, f"item {position} of the Dataset", hints), label


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, dict):
        return item.get("image", item.get("img")), item.get("label")
    if isinstance(item, (tuple, list)):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _item_picture(image: Any, name: str, hints: arrays.Hints) -> Picture:
    if isinstance(image, Image.Image):
        return Picture(name, image, hints.pixel_range)
    batch_of_one = arrays.as_numpy(image)[None]
    pixels = arrays.channels_last(batch_of_one, hints.layout, name)[0]
    black, white = arrays.find_pixel_range(pixels, hints, name, is_whole_set=False)
    scaled = (pixels.astype(float) - black) * (255 / (white - black))
    return Picture(name, scaled.round().clip(0, 255).astype(np.uint8))
