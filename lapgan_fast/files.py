"""Writing files so that a crash or a full disk leaves the old one whole, and an error says which file it was."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PATTERN = ".*.partial*"  # matches the names from `partial_path`, which a killed writer leaves behind


class WriteError(OSError):
    """A failure to write, whose message names the file."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError into a WriteError that names `path`. The system's own, as for a full disk, name no file."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(f"cannot write {path} ({error.strerror or error})") from error


def partial_path(path: Path) -> Path:
    """Return a hidden path beside `path` that no other writer has. It keeps the suffix, which may choose a format."""
    return path.with_name(f".{secrets.token_hex(8)}.partial{path.suffix}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which then takes the place of `path`. After an error it is removed instead."""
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
    """Wait until the file, or the folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Replace the file with this text in UTF-8. A file's name in the text may not be valid, and is then escaped."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
