"""Sources whose pictures must be decoded: the size to decode them to, and their decoding on all threads."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from lapgan_fast import terminal
from lapgan_fast.data import pictures
from lapgan_fast.data.images import Size
from lapgan_fast.data.pictures import Picture, UnreadableError

# When no size is asked for, pictures of one size keep it up to a side of LARGEST_KEPT_SIDE, and all others get
# DEFAULT_SIZE. Larger values keep more detail, and make a run with default settings slower.
DEFAULT_SIZE = (64, 64)
LARGEST_KEPT_SIDE = 256
# A thread takes a batch of pictures at a time, which spreads the cost of handing it work over small pictures. A batch
# of large pictures ends early, at this many bytes, which bounds the memory.
_BATCH_PICTURES = 32
_BATCH_BYTES = 2**23
# Each thread has a batch in hand and one waiting, so that it does not idle while results are written.
_BATCHES_PER_THREAD = 2


class NativeShape(NamedTuple):
    """The shape that a source's pictures have of their own."""

    size: Size | None  # None if their sizes differ
    channels: int  # 3 if any picture has colour, and otherwise 1


class MixedSizesError(ValueError):
    """The pictures were to keep their size, but have more than one."""


@dataclass(frozen=True)
class Split:
    pictures: Callable[[], Iterable[Picture]]  # Each call starts a new pass over them.
    count: int | None = None  # None if it is not known in advance
    labels: np.ndarray | None = None


@dataclass(frozen=True)
class Source:
    splits: dict[str, Split]
    classes: list[str] = field(default_factory=list)
    shape: NativeShape | None = None  # if it is known without looking at the pictures


@dataclass(frozen=True)
class ImageFormat:
    """The size and channels to bring images to. What is not given follows the images."""

    size: Size | None = None
    channels: int | None = None
    exact: bool = False  # With no `size`, the images keep theirs however large it is, and mixed sizes are refused.
    keep: tuple[Size, ...] = ()  # If all the images have one of these sizes, they keep it in spite of `size`.
    with_details: bool = False  # Also record each picture's size before scaling, and read any file of labels.

    def resolve(self, native_shape: Callable[[], NativeShape]) -> tuple[Size, int]:
        """Return the size and the channels. `native_shape` may read every picture, so it is called only if need be."""
        if self.size and self.channels and not self.keep:
            return self.size, self.channels
        native = native_shape()
        return self._resolve_size(native.size), self.channels or native.channels

    def _resolve_size(self, native_size: Size | None) -> Size:
        if native_size is not None and native_size in self.keep:
            return native_size
        if self.size:
            return self.size
        if native_size is None:
            if self.exact:
                raise MixedSizesError
            return DEFAULT_SIZE
        return native_size if self.exact or max(native_size) <= LARGEST_KEPT_SIDE else DEFAULT_SIZE


def common_size(sizes: set[Size]) -> Size | None:
    """Return the only size in the set, or None if there are several."""
    return next(iter(sizes)) if len(sizes) == 1 else None


def native_shape(source: Source) -> NativeShape:
    """Return the source's own shape, from the header of every picture unless it is already known."""
    if source.shape:
        return source.shape
    all_pictures = itertools.chain.from_iterable(split.pictures() for split in source.splits.values())
    with pictures.without_pillow_warnings():
        distinct = set(map(pictures.header, terminal.track(all_pictures, "Checking images")))
    headers = [header for header in distinct if header is not None]
    # If no picture is readable, any size will do for the decoding that says so.
    sizes = {header.size for header in headers} or {DEFAULT_SIZE}
    channels = 3 if any(header.has_colour for header in headers) else 1
    return NativeShape(common_size(sizes), channels)


def picture_sizes(source: Source, fallback: Size) -> dict[str, np.ndarray]:
    """Return the height and width [N, 2] of each split's pictures, with `fallback` where a header is unreadable."""
    sizes = {}
    with pictures.without_pillow_warnings():
        for name, split in source.splits.items():
            headers = map(pictures.header, terminal.track(split.pictures(), "Checking images", split.count))
            sizes[name] = np.array([fallback if header is None else header.size for header in headers])
    return sizes


def decode_split(split: Split, size: Size, channels: int) -> Iterator[np.ndarray | UnreadableError]:
    """Yield each picture's uint8 pixels [H, W, C] in order, or the error that says what is wrong with it."""

    def decode_batch(batch: list[Picture]) -> list[np.ndarray | UnreadableError]:
        results: list[np.ndarray | UnreadableError] = []
        for picture in batch:
            try:
                results.append(pictures.decode(picture, size, channels))
            except UnreadableError as error:
                results.append(error.with_traceback(None))  # A traceback would keep the whole batch in memory.
        return results

    threads = torch.get_num_threads()
    pending: deque[Future[list[np.ndarray | UnreadableError]]] = deque()
    with pictures.without_pillow_warnings(), ThreadPoolExecutor(threads) as pool:
        for batch in _batches(split.pictures(), image_bytes=math.prod(size) * channels):
            pending.append(pool.submit(decode_batch, batch))
            if len(pending) > _BATCHES_PER_THREAD * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _batches(all_pictures: Iterable[Picture], image_bytes: int) -> Iterator[list[Picture]]:
    """Yield the pictures in batches. `image_bytes` is what each will take once it is decoded."""
    batch = []
    batch_bytes = 0
    for picture in all_pictures:
        batch.append(picture)
        encoded_bytes = len(picture.content) if isinstance(picture.content, bytes) else 0
        batch_bytes += image_bytes + encoded_bytes
        if len(batch) == _BATCH_PICTURES or batch_bytes >= _BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    yield batch
