"""Decoded images on disk, as memory maps. They are kept in the cache if files can tell whether their source changed.

An entry of the cache is a folder named SOURCE-VERSION-CxHxW, where SOURCE is a hash of the source's path and VERSION a
hash of the state of its files. It holds:

- SPLIT.pixels, with the raw uint8 pixels [N, H, W, C] of each split;
- index.npz, with their shape, hashes, labels and classes;
- sizes.npz, with the size of each picture before scaling. The first command that needs those adds it.

An entry appears whole or not at all, and is made again if a part of it is missing or cut short. Beside it,
SOURCE-VERSION.json holds the size and channels that the pictures have of their own.
"""

import functools
import hashlib
import json
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lapgan_fast import cache, files, limits, terminal
from lapgan_fast.data import sources
from lapgan_fast.data.images import Images, Size, image_hash, size_text
from lapgan_fast.data.pictures import UnreadableError
from lapgan_fast.data.sources import ImageFormat, NativeShape, Source, Split
from lapgan_fast.data.splits import Splits

CACHE_FORMAT = 2
# A source keeps the entry that it is trained on and one more, so that trying many sizes does not fill the disk.
_ENTRIES_PER_SOURCE = 2
# Naming all unreadable pictures at once saves a run for each. This many keep the message to a few screens.
_MOST_NAMED_PICTURES = 200
# What reading a missing or damaged file of the cache raises.
_DAMAGE_ERRORS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


def decode_once(source: Source, image_format: ImageFormat) -> Splits:
    """Decode a source that has no files to tell whether it changed. The memory map outlives its temporary folder."""
    size, channels = image_format.resolve(lambda: sources.native_shape(source))
    with _scratch_folder() as folder:
        _write_entry(source, size, channels, folder)
        found = _open_entry(folder)
    if image_format.with_details:
        found = _with_source_sizes(found, sources.picture_sizes(source, fallback=size))
    return found


def decode_cached(
    read: Callable[[], Source], image_format: ImageFormat, root: Path, watched: list[Path], options: Any
) -> Splits:
    """Return the decoded images of the source at `root`, from the cache if they are there.

    `read` opens the source, and is called only if it is needed. The images are decoded again if one of the `watched`
    files was added, removed or changed, or if the `options` that they were read with differ.
    """
    read = functools.cache(read)
    cache_folder = cache.folder("images")
    # Every path that leads to the source shares its entries. Its own name can give a split or a class, so that counts.
    source_key = _digest(str(root.resolve()))
    version_key = _digest(CACHE_FORMAT, root.name, options, [_file_state(path, root) for path in watched])
    # The lock only saves the ranks of one job from each decoding the same source. Lock files are never removed, so
    # all sources share 256 of them.
    with FileLock(cache_folder / f"{source_key[:2]}.lock"):
        shape_file = cache_folder / f"{source_key}-{version_key}.json"
        size, channels = image_format.resolve(lambda: _cached_native_shape(shape_file, read))
        entry = cache_folder / f"{source_key}-{version_key}-{channels}x{size_text(size)}"
        found = None
        with suppress(*_DAMAGE_ERRORS):
            found = _open_entry(entry)
        if found is None:
            cache.remove(entry)
            _remove_old_entries(cache_folder, source_key)
            with _scratch_folder() as folder:
                _write_entry(read(), size, channels, folder)
                found = _open_entry(folder)
                folder.rename(entry)
            cache.trim(keep=entry)
        if image_format.with_details:
            found = _with_source_sizes(found, _cached_picture_sizes(entry / "sizes.npz", read, size))
        cache.mark_used(entry)
    return found


def _write_entry(source: Source, size: Size, channels: int, folder: Path) -> None:
    """Decode every split into `folder`, or raise an error that names the unreadable pictures."""
    count = sum(split.count or 0 for split in source.splits.values())
    limits.require_disk(count * math.prod(size) * channels, folder, f"{count:,} images of {size_text(size)}")
    about = {"shape": [*size, channels], "splits": list(source.splits), "classes": source.classes}
    index: dict[str, Any] = {"about": json.dumps(about)}
    unreadable: list[UnreadableError] = []
    for name, split in source.splits.items():
        index[f"{name}.hashes"] = _write_pixels(split, size, channels, folder / f"{name}.pixels", unreadable)
        if split.labels is not None:
            index[f"{name}.labels"] = split.labels.astype(np.int64)
    if unreadable:
        names = terminal.some_of(unreadable, _MOST_NAMED_PICTURES)
        raise ValueError(f"cannot read {len(unreadable):,} picture(s): {names}")
    with files.replacing(folder / "index.npz") as partial:
        np.savez(partial, **index)


def _write_pixels(split: Split, size: Size, channels: int, path: Path, unreadable: list[UnreadableError]) -> np.ndarray:
    """Decode a split into a file, and return its images' hashes. Append each picture's error to `unreadable`.

    After the first error nothing more is written, but decoding goes on to find the others.
    """
    hashes = []
    decoded = terminal.track(sources.decode_split(split, size, channels), "Reading images", split.count)
    # An error names the cache's folder, since the scratch folder is gone by the time that the user reads it.
    with files.writing(path.parent.parent), path.open("wb") as file:
        for pixels in decoded:
            if isinstance(pixels, UnreadableError):
                unreadable.append(pixels)
            elif not unreadable:
                content = pixels.tobytes()
                file.write(content)
                hashes.append(image_hash(content))
    files.flush(path)
    return np.array(hashes, np.uint64)


def _open_entry(folder: Path) -> Splits:
    """Map an entry's images into memory. Splits with no images are left out."""
    splits = {}
    with np.load(folder / "index.npz", allow_pickle=False) as index:
        about = json.loads(index["about"].item())
        for name in about["splits"]:
            hashes = index[f"{name}.hashes"]
            if not len(hashes):
                continue
            mapped = np.memmap(folder / f"{name}.pixels", np.uint8, mode="r")
            # Reshaping fails unless the file has exactly the images that the index counts.
            pixels = np.asarray(mapped).reshape(len(hashes), *about["shape"])
            splits[name] = Images(pixels, labels=index.get(f"{name}.labels"), known_hashes=hashes)
    return Splits(splits, about["classes"])


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield a new folder in the cache, which is removed at the end unless it has been renamed."""
    folder = files.partial_path(cache.folder("images") / "entry")
    with files.writing(folder.parent):
        folder.mkdir()
    try:
        yield folder
    finally:
        cache.remove(folder)


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _file_state(path: Path, root: Path) -> tuple[Any, ...]:
    """Return values that change whenever the file does, even if its time of modification is then set back."""
    name = str(path).removeprefix(str(root))  # This runs for every picture, and Path.relative_to is much slower.
    try:
        status = path.stat()
    except OSError:  # This is a broken link. Decoding names it with the other unreadable pictures.
        return (name,)
    return name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _cached_native_shape(path: Path, read: Callable[[], Source]) -> NativeShape:
    """Return the source's own size and channels from the file at `path`, which is written if need be."""
    try:
        size, channels = json.loads(path.read_bytes())
    except _DAMAGE_ERRORS:
        size, channels = sources.native_shape(read())
        files.write_text(path, json.dumps([size, channels]))
    cache.mark_used(path)
    return NativeShape(None if size is None else (size[0], size[1]), channels)


def _cached_picture_sizes(path: Path, read: Callable[[], Source], fallback: Size) -> dict[str, np.ndarray]:
    """Return each split's sizes before scaling from the file at `path`, which is written if need be."""
    with suppress(*_DAMAGE_ERRORS), np.load(path, allow_pickle=False) as stored:
        return dict(stored)
    sizes: dict[str, Any] = sources.picture_sizes(read(), fallback)
    # Another process may have trimmed the entry since it was mapped. The sizes are then used without being kept.
    with suppress(files.WriteError), files.replacing(path) as partial:
        np.savez(partial, **sizes)
    return sizes


def _with_source_sizes(found: Splits, sizes: dict[str, np.ndarray]) -> Splits:
    splits = {name: replace(images, source_sizes=sizes[name]) for name, images in found.by_name.items()}
    return Splits(splits, found.classes)


def _remove_old_entries(cache_folder: Path, source_key: str) -> None:
    """Make room for a new entry of a source, by removing the entries and shape files that it used longest ago."""
    for pattern in (f"{source_key}-*-*", f"{source_key}-*.json"):
        latest_first = cache.by_last_use(list(cache_folder.glob(pattern)))
        for old in latest_first[_ENTRIES_PER_SOURCE - 1 :]:
            cache.remove(old.path)
