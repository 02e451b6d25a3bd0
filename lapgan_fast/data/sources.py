"""Sources that must be decoded, and their decoding into memory-mapped files."""

import hashlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from lapgan_fast import files, terminal
from lapgan_fast.data import pictures
from lapgan_fast.data.images import Found, Images, Size
from lapgan_fast.data.pictures import Picture

CACHE_FORMAT = 1
USUAL_SIZE = (64, 64)
LARGEST_SIDE = 256


@dataclass(frozen=True)
class Split:
    pictures: Callable[[], Iterable[Picture]]
    count: int | None = None
    labels: np.ndarray | None = None


@dataclass(frozen=True)
class Source:
    splits: dict[str, Split]
    classes: list[str] = field(default_factory=list)
    shape: tuple[Size | None, int] | None = None  # the common size, if any, and the channels, where known unseen


@dataclass(frozen=True)
class Wanted:
    """The form to bring images to. What is not given follows the images."""

    size: Size | None = None
    channels: int | None = None
    exact: bool = False  # Refuse images of mixed sizes instead of resizing them.
    keep: tuple[Size, ...] = ()  # Sizes that stay, if all the images have one of them.

    def form(self, common: Size | None, channels: int) -> tuple[Size, int]:
        if self.exact and not self.size and not common:
            raise ValueError("the images have different sizes; give one with --size")
        native = common if common and (self.exact or max(common) <= LARGEST_SIDE) else USUAL_SIZE
        return common if common in self.keep else self.size or native, self.channels or channels


def _survey(source: Source) -> tuple[Size | None, int]:
    everything = itertools.chain.from_iterable(split.pictures() for split in source.splits.values())
    headers = set(map(pictures.header, terminal.track(everything, "Checking images")))
    sizes = {size for size, _ in headers}
    return sizes.pop() if len(sizes) == 1 else None, 3 if any(colour for _, colour in headers) else 1


def _decoded(split: Split, size: Size, channels: int) -> Iterator[np.ndarray]:
    def decode(group: list[Picture]) -> list[np.ndarray]:
        return [pictures.decode(picture, size, channels) for picture in group]

    remaining, threads = iter(split.pictures()), torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        while batch := list(itertools.islice(remaining, 64 * threads)):
            for group in pool.map(decode, [batch[start : start + 32] for start in range(0, len(batch), 32)]):
                yield from group


def _write(source: Source, wanted: Wanted, folder: Path, stamp: str) -> None:
    size, channels = wanted.form(*(source.shape or _survey(source)))
    for name, split in source.splits.items():
        with (folder / f"{name}.pixels").open("wb") as file:
            for pixels in terminal.track(_decoded(split, size, channels), f"Reading {name} images", split.count):
                file.write(pixels.tobytes())
            file.flush()
            os.fsync(file.fileno())
        if split.labels is not None:
            np.save(folder / f"{name}.npy", split.labels.astype(np.int64))
    index = {"stamp": stamp, "shape": [*size, channels], "splits": list(source.splits), "classes": source.classes}
    files.write_text(folder / "index.json", json.dumps(index))


def _open(folder: Path) -> Found:
    index, splits = json.loads((folder / "index.json").read_bytes()), {}
    for name in index["splits"]:
        pixels, labels = folder / f"{name}.pixels", folder / f"{name}.npy"
        if pixels.stat().st_size:
            mapped = np.asarray(np.memmap(pixels, np.uint8, "r")).reshape(-1, *index["shape"])
            splits[name] = Images(mapped, np.load(labels) if labels.exists() else None)
    return Found(splits, index["classes"])


def decode_once(source: Source, wanted: Wanted) -> Found:
    """For sources that have no files to tell whether they changed. The map outlives its folder."""
    with tempfile.TemporaryDirectory(dir=files.cache_folder("images")) as folder:
        _write(source, wanted, Path(folder), "")
        return _open(Path(folder))


def decode_cached(read: Callable[[], Source], wanted: Wanted, key: str, watched: list[Path]) -> Found:
    """Decodes again only if a watched file was added, removed or changed."""
    digest = hashlib.sha256(str(CACHE_FORMAT).encode())
    for path in watched:
        status = path.stat()
        digest.update(repr((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    folder = files.cache_folder("images") / hashlib.sha256(repr((key, wanted)).encode()).hexdigest()[:24]
    with FileLock(f"{folder}.lock"):
        index = folder / "index.json"
        if not index.exists() or json.loads(index.read_bytes())["stamp"] != digest.hexdigest():
            source = read()
            shutil.rmtree(folder, ignore_errors=True)  # Unlinking leaves other processes' maps valid.
            folder.mkdir()
            _write(source, wanted, folder, digest.hexdigest())
        return _open(folder)
