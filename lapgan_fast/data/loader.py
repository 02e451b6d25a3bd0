"""The one way in for images: recognise a source, bring it to the wanted size and channels, and say what was found."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapgan_fast import terminal
from lapgan_fast.data import arrays, decoded, folders, label_files, records, standard, trees
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import UNLABELLED, Images
from lapgan_fast.data.pictures import Picture
from lapgan_fast.data.sources import Source, Split, Wanted, survey
from lapgan_fast.data.splits import Data, Found

NAMES = ("digits", *standard.DOWNLOADS)
MAX_SIDE = 4096


class BuiltIn(str):
    """One of NAMES, meant as the data set even where a folder has that name."""


def is_name(source: Any) -> bool:
    return isinstance(source, BuiltIn) or (isinstance(source, str) and source in NAMES and not Path(source).exists())


def load_data(source: Any, wanted: Wanted, hints: Hints, labelled: bool = True) -> Data:
    """Training, validation and test images."""
    data = Data.split(find_splits(source, wanted, hints, labelled))
    report(source, data)
    return data


def find_splits(source: Any, wanted: Wanted, hints: Hints, labelled: bool) -> Found:
    """The source's own splits. Without `labelled`, or with one class, they have no labels."""
    found = _find(source, wanted, hints, labelled, for_training=True)
    train = found.splits.get("train")
    if not labelled or train is None or train.labels is None or len(found.classes) < 2:
        return Found({name: replace(images, labels=None) for name, images in found.splits.items()})
    splits = {name: _with_whole_labels(images, name) for name, images in found.splits.items()}
    return Found(splits, found.classes)


def _with_whole_labels(images: Images, split: str) -> Images:
    """Training needs a class for each image. Held-out images are worth more than their labels."""
    if images.labels is None or not (lacking := images.labels[images.rows(slice(None))] == UNLABELLED).any():
        return images
    if split != "train":
        return replace(images, labels=None)
    names = terminal.some_of(images.subset(np.flatnonzero(lacking)).names(), 3)
    warnings.warn(
        f"left out {lacking.sum():,} image(s) with no label, which `conditional=False` uses: {names}", stacklevel=2
    )
    return images.subset(np.flatnonzero(~lacking))


def load_images(source: Any, wanted: Wanted, hints: Hints, prefer: str = "train", insist: bool = False) -> Images:
    """The preferred split of a source that has splits. Of any other, all the images, unless we `insist`."""
    return load_with_classes(source, wanted, hints, prefer, insist)[0]


def load_with_classes(
    source: Any, wanted: Wanted, hints: Hints, prefer: str, insist: bool = False
) -> tuple[Images, list[str]]:
    """As `load_images`, with the names that the labels stand for. Folders are not taken for classes."""
    found = _find(source, wanted, hints, labelled=True, for_training=False)
    splits = found.splits if insist and prefer in found.splits else found.in_use()
    if (insist or len(splits) > 1) and prefer not in splits:
        raise ValueError(f"{_name(source)} has images for {' and '.join(splits)}, but none for {prefer}")
    images = splits[prefer] if len(splits) > 1 else next(iter(splits.values()))
    scaled = " once scaled" if wanted.described and set(images.sizes_in_source()) != {images.shape[1:]} else ""
    _say(source, f"{_described(images, len(images))}{scaled}{f', its {prefer} split' if len(splits) > 1 else ''}")
    return images, found.classes


def report(source: Any, data: Data) -> None:
    """One line: the images, their size, the classes and the splits."""
    splits = {"train": data.train, "validation": data.validation, "test": data.test}
    counts = [
        f"{len(images):,} {name}" + " (held out)" * (name in data.held_out_by_us) for name, images in splits.items()
    ]
    classes = f"{len(data.classes):,} classes ({terminal.some_of(data.classes)})" if data.classes else "no classes"
    _say(source, f"{_described(data.train, sum(map(len, splits.values())))}; {classes}; {', '.join(counts)}")


def _described(images: Images, count: int) -> str:
    channels, height, width = images.shape
    return f"{count:,} {'grey' if channels == 1 else 'colour'} images of {height}x{width}"


def _name(source: Any) -> str:
    if is_name(source):
        return f"The built-in {source}"
    return str(source) if isinstance(source, (str, os.PathLike)) else "Data"


def _say(source: Any, text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        terminal.note(f"{_name(source)}: {text}")


def _find(source: Any, wanted: Wanted, hints: Hints, labelled: bool, for_training: bool) -> Found:
    if wanted.size and not 1 <= min(wanted.size) <= max(wanted.size) <= MAX_SIDE:
        raise ValueError(f"size must be between 1 and {MAX_SIDE}, not {wanted.size}")
    if is_name(source):
        source = standard.digits() if source == "digits" else standard.download(source)
    if isinstance(source, (str, os.PathLike)):
        found = _from_path(Path(source).expanduser(), wanted, hints, labelled, for_training)
    elif isinstance(source, (np.ndarray, torch.Tensor, tuple)):
        pair = source if isinstance(source, tuple) else (source, None)
        if len(pair) != 2:
            raise ValueError(f"a tuple of data must be (images, labels), not {len(pair)} items")
        found = _reformed(arrays.from_arrays({"train": pair}, hints, "the array"), wanted, decoded.decode_once)
    elif hasattr(source, "__getitem__"):
        found = _from_dataset(source, wanted, hints)
    else:
        raise TypeError(f"data must be a path, an array, (images, labels) or a Dataset, not {type(source).__name__}")
    for name, images in found.splits.items():
        if images.labels is not None and len(images.labels) != len(images.pixels):
            raise ValueError(f"the {name} split has {len(images)} images but {len(images.labels)} labels")
    if not found.splits:
        raise ValueError(f"{source} has no images")
    return found


def _reformed(found: Found, wanted: Wanted, decode: Callable[[Source, Wanted], Found]) -> Found:
    """Arrays stay as they are, unrounded, unless their size or channels must change."""
    shapes = {images.shape for images in found.splits.values()}
    common = next(iter(shapes))[1:] if len({shape[1:] for shape in shapes}) == 1 else None
    natural = (common, min(3, max(shape[0] for shape in shapes)))
    size, channels = wanted.form(lambda: natural)
    if shapes == {(channels, *size)}:
        return found

    def pictures(images: Images) -> Iterator[Picture]:
        for part in images.parts():
            yield from (Picture("", image) for image in images.as_bytes(part))

    splits = {
        name: Split(functools.partial(pictures, part), len(part), part.labels) for name, part in found.splits.items()
    }
    return decode(Source(splits, found.classes, natural), wanted)


def _from_dataset(dataset: Any, wanted: Wanted, hints: Hints) -> Found:
    labels: list[Any] = []

    def pictures() -> Iterator[Picture]:
        labels.clear()
        return records.dataset_pictures(dataset, hints, labels)

    # Random transforms in the Dataset must give the same images when a run resumes, so it is always surveyed first.
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        source = Source({"train": Split(pictures, len(dataset) if hasattr(dataset, "__len__") else None)})
        found = decoded.decode_once(replace(source, shape=survey(source)), wanted)
    if not labels:
        return found
    numbered, classes = arrays.numbered({"train": np.stack(labels)})
    names = getattr(dataset, "classes", [])
    if all(number.isdigit() and int(number) < len(names) for number in classes):
        classes = [str(names[int(number)]) for number in classes]
    return Found({"train": replace(found.splits["train"], labels=numbered["train"])}, classes)


def _in_range(source: Source, pixel_range: tuple[float, float] | None) -> Source:
    def pictures(split: Split) -> Iterator[Picture]:
        return (picture._replace(pixel_range=pixel_range) for picture in split.pictures())

    splits = {
        name: replace(split, pictures=functools.partial(pictures, split)) for name, split in source.splits.items()
    }
    return replace(source, splits=splits) if pixel_range else source


def _from_path(given: Path, wanted: Wanted, hints: Hints, labelled: bool, for_training: bool) -> Found:
    if not given.exists():
        raise FileNotFoundError(f"{given} does not exist")
    path = given.absolute()

    def cached(read: Callable[[], Source], watched: list[Path], *options: Any) -> Found:
        options = (hints.pixel_range, *options)
        return decoded.decode_cached(lambda: _in_range(read(), hints.pixel_range), wanted, path, watched, options)

    def cached_array(source: Source, _: Wanted) -> Found:
        return decoded.decode_cached(lambda: source, wanted, path, [path], (hints.layout, hints.pixel_range))

    reads_labels = labelled and (for_training or wanted.described)
    suffix = path.suffix.lower() if path.is_file() else ""
    if suffix in (".npy", ".npz"):
        return _reformed(arrays.from_file(given, hints), wanted, cached_array)
    if suffix and path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        labelled = labelled or "cifar" in path.name.lower()  # Only STL-10 has other images without labels.
        return cached(lambda: standard.read(path, labelled), [path], labelled)
    if suffix == ".zip":
        return _from_pictures(trees.Zip(path), cached, reads_labels, for_training)
    tree = trees.Folder(path)
    paths = list(tree.paths.values())
    if marked := [file.parent for file in paths if file.name in standard.MARKERS and path in file.parents[:2]]:
        watched = [file for file in paths if file.parent == marked[0]]
        labelled = labelled or not (marked[0] / "unlabeled_X.bin").exists()  # Else both readings are the same.
        return cached(lambda: standard.read(marked[0], labelled), watched, labelled)
    if databases := [file for file in paths if file.name == "data.mdb"]:
        return cached(lambda: records.read_lsun(path, [file.parent for file in databases]), databases)
    tables = [
        name for name in tree.names if name[-1].lower().endswith(".parquet") and name[-1] not in label_files.NAMES
    ]
    if tables:
        groups = records.parquet_splits(tree, tables)
        return cached(lambda: records.read_parquet(groups), [file for group in groups.values() for file in group])
    return _from_pictures(tree, cached, reads_labels, for_training)


def _from_pictures(tree: trees.Tree, cached: Callable[..., Found], labelled: bool, for_training: bool) -> Found:
    """All pictures are decoded as one list, so that every command shares one entry of the cache."""
    if not (names := [name for name in tree.names if folders.is_picture(name)]):
        raise ValueError(f"{tree.root} holds no images in a known format")
    splits = folders.arrange(tree, names, find_classes=for_training, read_label_files=labelled)
    used = sorted(member.name for members in splits.values() for member in members)
    titles = ["/".join(name) for name in used]

    def pictures() -> Iterator[Picture]:
        return (Picture(title, content) for title, content in zip(titles, tree.contents(used)))

    everything = cached(lambda: Source({"train": Split(pictures, len(used))}), tree.watched(used), titles).splits[
        "train"
    ]
    labels, classes = arrays.numbered_with_gaps(
        {split: [m.label for m in members] for split, members in splits.items()}
    )
    row_of = {name: row for row, name in enumerate(used)}
    rows = {split: np.array([row_of[member.name] for member in members]) for split, members in splits.items()}
    all_labels = np.full(len(used), UNLABELLED)
    for split in splits:
        all_labels[rows[split]] = labels[split]
    everything = replace(everything, labels=all_labels, file_names=titles)
    return Found({split: everything.part(rows[split]) for split in splits}, classes)
