"""Writing files so that a crash or a full disk leaves the old one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path with the same suffix to write to, which then takes the place of `path`."""
    partial = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def cache_folder(purpose: str) -> Path:
    """Where decoded images, downloads and features are kept. Anything in it can be deleted."""
    folder = Path(os.environ.get("LAPGAN_CACHE") or platformdirs.user_cache_dir("lapgan_fast")) / purpose
    folder.mkdir(parents=True, exist_ok=True)
    return folder
