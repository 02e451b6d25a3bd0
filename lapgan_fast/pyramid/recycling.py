"""Memory for large results on the CPU, which is used again once nothing refers to them.

The system clears each page that it hands out, which takes about as long as our arithmetic on it, and malloc hands large
blocks back to the system as soon as they are freed.
"""

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
# Blocks are whole huge pages, so a smaller result would waste much of its block.
SMALLEST_BYTES = 2 * _HUGE_PAGE
# Keeping more would recycle larger pyramids whole, but would hold memory that the process may never use again.
MOST_KEPT_BYTES = 512 << 20

# The unused blocks, oldest first. Each use of this queue is one atomic call, since a result may be freed in any thread,
# and even in the middle of `_take`.
_free: deque[mmap.mmap] = deque()


def _take(size: int) -> mmap.mmap:
    """Return the newest unused block that is at most a quarter too large, or else a new one."""
    for block in reversed(_free.copy()):
        if size <= len(block) <= size + size // 4:
            try:
                _free.remove(block)
            except ValueError:  # Another thread was quicker.
                continue
            return block
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has these pages, and not every build of it.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    if len(block) > MOST_KEPT_BYTES:
        return
    _free.append(block)
    with suppress(IndexError):  # Another thread may have emptied it.
        while sum(map(len, _free.copy())) > MOST_KEPT_BYTES:
            _free.popleft()


def release() -> None:
    """Hand all unused memory back to the system."""
    _free.clear()


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Do what `torch.empty_strided` does, for strides that leave no gaps."""
    count = math.prod(shape)
    pages = math.ceil(count * dtype.itemsize / _HUGE_PAGE)
    block = _take(pages * _HUGE_PAGE)
    lease = memoryview(block)  # The tensor's storage keeps this alive, for as long as any view of it lives.
    weakref.finalize(lease, _give_back, block).atexit = False
    return torch.frombuffer(lease, dtype=dtype, count=count).as_strided_(shape, strides)
