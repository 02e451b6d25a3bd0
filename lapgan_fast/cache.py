"""The folder that keeps decoded images, features and downloads, and its limit. Anything in it can be deleted."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

from lapgan_fast import files

DEFAULT_GIGABYTES = 20
# Downloads are never trimmed: a user may have fetched one by hand.
_TRIMMED = ("images", "features")
# What is still partial after this long without a write was left by a killed process.
_ABANDONED_SECONDS = 24 * 3600


def folder(purpose: str) -> Path:
    path = Path(os.environ.get("LAPGAN_CACHE") or platformdirs.user_cache_dir("lapgan_fast")) / purpose
    with files.writing(path):
        path.mkdir(parents=True, exist_ok=True)
    return path


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # Another process may just have trimmed it.
        os.utime(entry, (time.time(),) * 2)  # The file system's own clock ticks only every few milliseconds.


def remove(entry: Path) -> None:
    """Other processes' memory maps of it stay valid."""
    if entry.is_dir():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink(missing_ok=True)


def by_last_use(entries: list[Path]) -> list[tuple[float, int, Path]]:
    """The time of last use, the bytes and the path of each entry that still exists, the latest first."""
    found = []
    for entry in entries:
        with suppress(OSError):
            statuses = [path.stat() for path in (entry, *entry.glob("*"))]
            found.append((max(s.st_mtime for s in statuses), sum(s.st_size for s in statuses), entry))
    return sorted(found, reverse=True)


def _limit_in_bytes() -> float:
    text = os.environ.get("LAPGAN_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        return float(text) * 1e9
    except ValueError:
        raise ValueError(f"LAPGAN_CACHE_GB must be a number, not {text!r}") from None


def trim(keep: Path) -> None:
    """Remove the entries that were used longest ago, other than `keep`, until the rest fit the limit."""
    entries = [entry for purpose in _TRIMMED for entry in folder(purpose).iterdir() if entry.suffix != ".lock"]
    room = _limit_in_bytes()
    for last_use, size, entry in by_last_use(entries):
        if entry.match(files.PARTIAL_PATTERN):
            unwanted = time.time() - last_use > _ABANDONED_SECONDS
        else:
            room -= size
            unwanted = room < 0 and entry != keep
        if unwanted:
            remove(entry)
