"""Sources that must be decoded, and their decoding on all threads."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch

from lapgan_fast import terminal
from lapgan_fast.data import pictures
from lapgan_fast.data.images import Size
from lapgan_fast.data.pictures import Picture, UnreadableError

USUAL_SIZE = (64, 64)
LARGEST_SIDE = 256
# A thread takes up to this many small pictures at a time, and fewer if they would hold more than these bytes.
_GROUP_PICTURES, _GROUP_BYTES = 32, 2**23

Shape = tuple[Size | None, int]  # the size that all pictures have, if there is one, and their channels


@dataclass(frozen=True)
class Split:
    pictures: Callable[[], Iterable[Picture]]
    count: int | None = None
    labels: np.ndarray | None = None


@dataclass(frozen=True)
class Source:
    splits: dict[str, Split]
    classes: list[str] = field(default_factory=list)
    shape: Shape | None = None  # where it is known without looking at the pictures


@dataclass(frozen=True)
class Wanted:
    """The form to bring images to. What is not given follows the images."""

    size: Size | None = None
    channels: int | None = None
    exact: bool = False  # Refuse images of mixed sizes instead of resizing them.
    keep: tuple[Size, ...] = ()  # Sizes that stay, if all the images have one of them.
    described: bool = False  # Also note each picture's own size, and read any file of labels.

    def form(self, shape: Callable[[], Shape]) -> tuple[Size, int]:
        """The size and the channels. Finding the pictures' own `shape` reads them all, so it may be skipped."""
        if self.size and self.channels and not self.keep:
            return self.size, self.channels
        common, channels = shape()
        if self.exact and not self.size and not common:
            raise ValueError("the images have different sizes; give one with `size=`")
        native = common if common and (self.exact or max(common) <= LARGEST_SIDE) else USUAL_SIZE
        return common if common in self.keep else self.size or native, self.channels or channels


def survey(source: Source) -> Shape:
    if source.shape:
        return source.shape
    everything = itertools.chain.from_iterable(split.pictures() for split in source.splits.values())
    with pictures.quietly():
        headers = {found for found in map(pictures.header, terminal.track(everything, "Checking images")) if found}
    sizes = {size for size, _ in headers} or {USUAL_SIZE}
    return sizes.pop() if len(sizes) == 1 else None, 3 if any(colour for _, colour in headers) else 1


def sizes_of(split: Split, otherwise: Size) -> np.ndarray:
    """[N, 2]: the height and the width of each picture."""
    with pictures.quietly():
        return np.array([found[0] if found else otherwise for found in map(pictures.header, split.pictures())])


def _groups(remaining: Iterator[Picture], decoded_bytes: int) -> Iterator[list[Picture]]:
    group, held = [], 0
    for picture in remaining:
        group.append(picture)
        held += decoded_bytes + (len(picture.content) if isinstance(picture.content, bytes) else 0)
        if len(group) == _GROUP_PICTURES or held >= _GROUP_BYTES:
            yield group
            group, held = [], 0
    yield group


def decoded(split: Split, size: Size, channels: int) -> Iterator[np.ndarray | UnreadableError]:
    """Each picture's pixels [H, W, C] in order, or what is wrong with it."""

    def attempt(picture: Picture) -> np.ndarray | UnreadableError:
        try:
            return pictures.decode(picture, size, channels)
        except UnreadableError as error:
            return error.with_traceback(None)

    groups, threads = _groups(iter(split.pictures()), math.prod(size) * channels), torch.get_num_threads()
    with pictures.quietly(), ThreadPoolExecutor(threads) as pool:
        queue = []
        for group in groups:
            queue.append(pool.submit(list, map(attempt, group)))
            if len(queue) > 2 * threads:
                yield from queue.pop(0).result()
        for future in queue:
            yield from future.result()
