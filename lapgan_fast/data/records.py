"""Pictures kept as records: LSUN's LMDB, Hugging Face Parquet, and torch Datasets."""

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
from lapgan_fast.data.pictures import Picture
from lapgan_fast.data.sources import Source, Split
from lapgan_fast.data.split_names import split_in

_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")


def read_lsun(root: Path, databases: list[Path]) -> Source:
    """Each folder CATEGORY_SPLIT_lmdb is one class of one split."""
    import lmdb

    def opened(folder: Path) -> Any:
        try:
            return lmdb.open(str(folder), readonly=True, lock=False)
        except lmdb.Error as error:
            raise ValueError(f"cannot read {error}") from error

    def pictures(members: list[Path]) -> Iterator[Picture]:
        for folder in members:
            with opened(folder) as database, database.begin() as transaction:
                for key, value in transaction.cursor():
                    yield Picture(f"record {key.decode(errors='replace')} of {folder}", value)

    def category(folder: Path) -> str:
        return re.sub(r"(_(train|val|test))?_lmdb$", "", folder.name)

    groups = defaultdict(list)
    for folder in databases:
        groups[split_in(str(folder.relative_to(root.parent))) or "train"].append(folder)
    classes, splits = sorted({category(folder) for folder in groups.get("train", [])}), {}
    for name, members in groups.items():
        counts = []
        for folder in members:
            with opened(folder) as database:
                counts.append(database.stat()["entries"])
        labelled = len(classes) > 1 and all(category(folder) in classes for folder in members)
        labels = np.repeat([classes.index(category(folder)) for folder in members], counts) if labelled else None
        splits[name] = Split(functools.partial(pictures, members), sum(counts), labels)
    return Source(splits, classes, (None, 3))


def parquet_splits(tree: trees.Folder, tables: list[trees.Name]) -> dict[str, list[Path]]:
    """By Hugging Face's rules: shards are named after their split, and otherwise a word in the path gives it.

    Tables of other splits, such as `unlabeled`, are left out if there is a training split.
    """
    groups = defaultdict(list)
    for name in tables:
        shard = _SHARD.match(name[-1])
        groups[(shard and split_in(shard[1])) or split_in("/".join(name))].append(name)
    if "train" in groups:
        folders.leave_out(groups.pop(None, []), "of other splits than train, validation and test")
    return {split or "train": tree.watched(names) for split, names in groups.items()}


def read_parquet(groups: dict[str, list[Path]]) -> Source:
    import pyarrow
    import pyarrow.parquet

    def opened(path: Path) -> Any:
        try:
            return pyarrow.parquet.ParquetFile(pyarrow.OSFile(os.fsencode(path)), buffer_size=2**20, pre_buffer=False)
        except pyarrow.ArrowInvalid as error:
            raise ValueError(f"cannot read {path}: {error}") from error

    def pictures(members: list[Path]) -> Iterator[Picture]:
        for path in members:
            file = opened(path)
            columns = [name for name in ("img", "image") if name in file.schema_arrow.names]
            if not columns:
                raise ValueError(f"{path} has no img or image column")
            cells = (cell for batch in file.iter_batches(256, columns=columns[:1]) for cell in batch[0].to_pylist())
            for row, cell in enumerate(cells):
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                if not isinstance(content, bytes):
                    raise ValueError(f"row {row} of {path} holds no image bytes")
                yield Picture(f"row {row} of {path}", content)

    given, counts = {}, {}
    for name, members in groups.items():
        counts[name] = sum(opened(path).metadata.num_rows for path in members)
        if all("label" in opened(path).schema_arrow.names for path in members):
            values = [value for path in members for value in opened(path).read(["label"])[0].to_pylist()]
            given[name] = [None if value == -1 else value for value in values]  # -1 marks a label that is withheld.
    labels, classes = arrays.numbered_with_gaps(given)
    schema = opened(next(iter(groups.values()))[0]).schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = features.get("label", {}).get("names", [])
    if all(number.isdigit() and int(number) < len(names) for number in classes):
        classes = [names[int(number)] for number in classes]
    return Source(
        {name: Split(functools.partial(pictures, groups[name]), counts[name], labels.get(name)) for name in groups},
        classes,
    )


def _item_picture(image: Any, name: str, hints: arrays.Hints) -> Picture:
    if isinstance(image, Image.Image):
        return Picture(name, image, hints.pixel_range)
    pixels = arrays.channels_last(arrays.as_numpy(image)[None], hints.layout, name)[0]
    black, white = arrays.value_range(pixels, hints, name, whole=False)
    return Picture(
        name, ((pixels.astype(float) - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)
    )


def dataset_pictures(dataset: Any, hints: arrays.Hints, labels: list[Any]) -> Iterator[Picture]:
    """Items are an image, (image, label), or a dict with image or img, and label. Appends to `labels` on the way."""
    iterable = isinstance(dataset, torch.utils.data.IterableDataset)
    for position, item in enumerate(dataset if iterable else map(dataset.__getitem__, range(len(dataset)))):
        if isinstance(item, dict):
            item = (item.get("image", item.get("img")), item.get("label"))
        image, label = (*item, None)[:2] if isinstance(item, (tuple, list)) else (item, None)
        if label is not None:
            labels.append(arrays.as_numpy(label))
        yield _item_picture(image, f"item {position} of the Dataset", hints)
