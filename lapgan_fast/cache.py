"""The folder that keeps decoded images, features and downloads, and its limit. Anything in it can be deleted."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from lapgan_fast import files

# A larger cache decodes less often and takes more of the user's disk. LAPGAN_CACHE_GB overrides this limit.
DEFAULT_GIGABYTES = 20
# Only these subfolders count towards the limit. Downloads always stay, since a user may have fetched one by hand.
_TRIMMED_FOLDERS = ("images", "features")
# What is still partial after this long without a write was left by a killed process.
_ABANDONED_SECONDS = 24 * 3600


class Entry(NamedTuple):
    """A file or a folder in the cache."""

    last_use: float  # in seconds since the epoch
    size: int  # in bytes
    path: Path


def folder(purpose: str) -> Path:
    """Return the cache's subfolder of this name, which is made if need be."""
    root = os.environ.get("LAPGAN_CACHE") or platformdirs.user_cache_dir("lapgan_fast")
    path = Path(root) / purpose
    with files.writing(path):
        path.mkdir(parents=True, exist_ok=True)
    return path


def mark_used(entry: Path) -> None:
    """Record that an entry was used now, as its time of modification."""
    now = time.time()  # The file system's own clock ticks only every few milliseconds, so uses could tie.
    with suppress(OSError):  # Another process may just have trimmed it.
        os.utime(entry, (now, now))


def remove(entry: Path) -> None:
    """Remove a file or a folder if it is there. Memory maps of it stay valid, in other processes too."""
    if entry.is_dir():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink(missing_ok=True)


def by_last_use(paths: list[Path]) -> list[Entry]:
    """Return those of the entries that still exist, with the one that was used last first."""
    entries = []
    for path in paths:
        with suppress(OSError):
            statuses = [part.stat() for part in (path, *path.glob("*"))]
            last_use = max(status.st_mtime for status in statuses)
            size = sum(status.st_size for status in statuses)
            entries.append(Entry(last_use, size, path))
    return sorted(entries, reverse=True)


def trim(keep: Path) -> None:
    """Remove the entries that were used longest ago, other than `keep`, until the rest fit the limit.

    Also remove what killed processes have left half written.
    """
    paths = [path for purpose in _TRIMMED_FOLDERS for path in folder(purpose).iterdir() if path.suffix != ".lock"]
    paths += folder("downloads").glob(files.PARTIAL_PATTERN)
    room = _limit_in_bytes()
    for entry in by_last_use(paths):
        if entry.path.match(files.PARTIAL_PATTERN):
            if time.time() - entry.last_use > _ABANDONED_SECONDS:
                remove(entry.path)
            continue
        room -= entry.size
        if room < 0 and entry.path != keep:
            remove(entry.path)


def _limit_in_bytes() -> float:
    gigabytes = os.environ.get("LAPGAN_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise ValueError(f"LAPGAN_CACHE_GB must be a number, not {gigabytes!r}") from None
