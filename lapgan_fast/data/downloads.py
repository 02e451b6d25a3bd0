"""Downloading a file into the cache, where it appears whole and with the right checksum, or not at all."""

import hashlib
import http.client
import urllib.request
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from lapgan_fast import cache, files, terminal

# How long a server may be silent. A longer wait survives more stalls, and keeps a user who is offline waiting.
_TIMEOUT_SECONDS = 30
# The bar moves once for each block. Smaller blocks would make it smoother, and cost more calls.
_BLOCK_BYTES = 2**18


class _DownloadError(Exception):
    """The file did not arrive intact. This is no OSError, so that it is not taken for a failure of the disk."""


def fetch(url: str, md5: str) -> Path:
    """Return the path of the file at `url`, which is downloaded unless the cache has it with this checksum."""
    target = cache.folder("downloads") / url.rsplit("/", 1)[1]
    if target.exists() and _md5(target) == md5:
        return target
    try:
        with files.replacing(target) as partial:
            with partial.open("wb") as file, closing(_blocks(url)) as blocks:
                file.writelines(blocks)
            if _md5(partial) != md5:
                raise _DownloadError("its checksum is wrong")
    except _DownloadError as error:
        message = f"cannot download {url} ({error}); fetch it yourself and save it as {target}"
        if target.exists():
            message += ", in place of the file there, which is damaged or another file"
        raise OSError(message) from error
    return target


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _blocks(url: str) -> Generator[bytes, None, None]:
    """Yield the content at `url`, and show its progress."""
    request = urllib.request.Request(url, headers={"User-Agent": "lapgan_fast"})
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            if terminal.is_first_rank():
                terminal.note(f"Downloading {url}")
            blocks = iter(lambda: response.read(_BLOCK_BYTES), b"")
            # `length` counts the bytes that are still to come, and is None if the server does not say.
            yield from terminal.track_rows(blocks, "Downloading", response.length)
            if response.length:
                raise _DownloadError("it was cut short")
    except (OSError, http.client.HTTPException) as error:
        raise _DownloadError(getattr(error, "reason", error)) from error
