"""Decoded images on disk, as memory maps: kept in the cache where files can tell whether the source has changed.

An entry is a folder with each split's pixels and one index that holds all else. It appears whole or not at all, and
is made again if any part of it is missing.
"""

import functools
import hashlib
import json
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lapgan_fast import cache, files, limits, terminal
from lapgan_fast.data import sources
from lapgan_fast.data.images import Images, Size, image_hash
from lapgan_fast.data.pictures import UnreadableError
from lapgan_fast.data.sources import Shape, Source, Wanted
from lapgan_fast.data.splits import Found

CACHE_FORMAT = 2
# Of one source: the size that it is trained at, and one more.
_MOST_SIZES = 2
_MOST_NAMED = 200  # unreadable pictures in one message
_DAMAGED = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


def _write(source: Source, size: Size, channels: int, folder: Path, with_sizes: bool) -> None:
    count = sum(split.count or 0 for split in source.splits.values())
    limits.require_disk(count * math.prod(size) * channels, folder, f"{count:,} images of {size[0]}x{size[1]}")
    about = {"shape": [*size, channels], "splits": list(source.splits), "classes": source.classes}
    index: dict[str, Any] = {"about": json.dumps(about)}
    unreadable: list[UnreadableError] = []
    for name, split in source.splits.items():
        hashes, path = [], folder / f"{name}.pixels"
        with files.writing(folder.parent), path.open("wb") as file:
            for pixels in terminal.track(sources.decoded(split, size, channels), "Reading images", split.count):
                if isinstance(pixels, UnreadableError):
                    unreadable.append(pixels)
                elif not unreadable:
                    file.write(content := pixels.tobytes())
                    hashes.append(image_hash(content))
        files.flush(path)
        index[f"{name}.hashes"] = np.array(hashes, np.uint64)
        if with_sizes and not unreadable:
            index[f"{name}.sizes"] = sources.sizes_of(split, size)
        if split.labels is not None:
            index[f"{name}.labels"] = split.labels.astype(np.int64)
    if unreadable:
        raise ValueError(f"cannot read {len(unreadable):,} picture(s): {terminal.some_of(unreadable, _MOST_NAMED)}")
    with files.replacing(folder / "index.npz") as partial:
        np.savez(partial, **index)


def _open(folder: Path) -> Found:
    with np.load(folder / "index.npz", allow_pickle=False) as index:
        about, splits = json.loads(index["about"].item()), {}
        for name in about["splits"]:
            if len(hashes := index[f"{name}.hashes"]):
                # Reshaping fails unless the file has exactly the images that the index counts.
                mapped = np.memmap(folder / f"{name}.pixels", np.uint8, "r").reshape(len(hashes), *about["shape"])
                labels, sizes = index.get(f"{name}.labels"), index.get(f"{name}.sizes")
                splits[name] = Images(np.asarray(mapped), labels, known_hashes=hashes, source_sizes=sizes)
    return Found(splits, about["classes"])


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    folder = files.partial_path(cache.folder("images") / "entry")
    with files.writing(folder.parent):
        folder.mkdir()
    try:
        yield folder
    finally:
        cache.remove(folder)


def decode_once(source: Source, wanted: Wanted) -> Found:
    """For sources that have no files to tell whether they changed. The map outlives its folder."""
    with _scratch_folder() as folder:
        _write(source, *wanted.form(lambda: sources.survey(source)), folder, wanted.described)
        return _open(folder)


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _status(path: Path) -> tuple[Any, ...]:
    try:
        status = path.stat()
    except OSError:  # A broken link, which is named with the other unreadable pictures.
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _remembered_shape(path: Path, source: Callable[[], Source]) -> Shape:
    try:
        size, channels = json.loads(path.read_bytes())
    except _DAMAGED:
        size, channels = sources.survey(source())
        files.write_text(path, json.dumps([size, channels]))
    cache.mark_used(path)
    return size and tuple(size), channels


def _make_room(images: Path, owner: str, entry: Path) -> None:
    """Removes what is left of `entry`, and its source's older entries and shapes."""
    cache.remove(entry)
    for pattern in (f"{owner}-*-*", f"{owner}-*.json"):
        for _, _, old in cache.by_last_use(list(images.glob(pattern)))[_MOST_SIZES - 1 :]:
            cache.remove(old)


def decode_cached(read: Callable[[], Source], wanted: Wanted, root: Path, watched: list[Path], options: Any) -> Found:
    """Decodes again only if a watched file was added, removed or changed, or the reader's `options` differ."""
    source, images, owner = functools.cache(read), cache.folder("images"), _digest(str(root))
    stamp = _digest(CACHE_FORMAT, options, [_status(path) for path in watched])
    # The lock only saves the ranks of one job from each decoding the same source. A few are shared by all sources.
    with FileLock(images / f"{owner[:2]}.lock"):
        size, channels = wanted.form(lambda: _remembered_shape(images / f"{owner}-{stamp}.json", source))
        entry = images / f"{owner}-{stamp}-{channels}x{size[0]}x{size[1]}{'-described' * wanted.described}"
        found = None
        with suppress(*_DAMAGED):
            found = _open(entry)
        if found is None:
            _make_room(images, owner, entry)
            with _scratch_folder() as folder:
                _write(source(), size, channels, folder, wanted.described)
                found = _open(folder)
                folder.rename(entry)
            cache.trim(keep=entry)
        cache.mark_used(entry)
    return found
