"""Writing files so that a crash or a full disk leaves the old one whole, and an error says which file it was."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PATTERN = ".*.partial*"  # matches what a killed writer leaves behind


class WriteError(OSError):
    """Its message names the file."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system's errors from a write, such as a full disk, do not name the file."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(f"cannot write {path} ({error.strerror or error})") from error


def partial_path(path: Path) -> Path:
    """A hidden name beside `path`, with its suffix, that no other writer has."""
    return path.with_name(f".{secrets.token_hex(8)}.partial{path.suffix}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`."""
    partial = partial_path(path)
    with writing(path):
        try:
            yield partial
            flush(partial)
            partial.replace(path)
            flush(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Returns once the file, or the folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")  # for file names that are not UTF-8
