"""The noise and the random classes that a seed stands for, and the batches in which sampling takes them.

Images are numbered from 0 and cut into blocks whose bounds depend only on the image size and the kind of device. Each
block has its own random streams, so image i of a seed is the same however many images are drawn. Changing any constant
here would change the images of every seed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lapgan_fast.config import Config
from lapgan_fast.level_model import Level

# A block holds about this many pixels. Larger blocks take more memory, and smaller ones more calls.
_BLOCK_PIXELS = 2**17
_FEWEST_BLOCK_IMAGES, _MOST_BLOCK_IMAGES = 2, 128
_LARGER_ON_A_GPU = 16  # With blocks as small as a CPU's, a GPU would wait for launches.
# On a CPU, blocks start small and grow, so that asking for a few images wastes little of the last block.
_FIRST_BLOCK_IMAGES = 4
_GROWTH_DIVISOR = 8
_CLASS_STREAM = 0  # The noise of level k has stream k + 1.


class NoiseBatch(NamedTuple):
    start: int  # the number of its first image
    noises: list[Tensor]  # [B, ...] for each level, fine to coarse
    labels: Tensor | None  # [B], drawn with the frequencies of the training data

    @property
    def size(self) -> int:
        return len(self.noises[0])


def derived_seed(*keys: int) -> int:
    """Return a 64-bit seed that is unrelated to that of any other keys."""
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])


def checked_seed(seed: int | None) -> int:
    """Return the seed, or for None a new one from torch's default generator."""
    if seed is None:
        return int(torch.randint(2**62, ()))
    if seed < 0:
        raise ValueError(f"seed must not be negative, not {seed}")
    return seed


def largest_block(config: Config, device: torch.device) -> int:
    """Return the number of images in a full block."""
    height, width = config.crop
    images = max(_FEWEST_BLOCK_IMAGES, min(_MOST_BLOCK_IMAGES, _BLOCK_PIXELS // (height * width)))
    return _LARGER_ON_A_GPU * images if device.type == "cuda" else images


def noise_batches(level_models: Sequence[Level], n: int, seed: int, merge_blocks: bool) -> Iterator[NoiseBatch]:
    """Yield the inputs of these levels for the first `n` images of a seed.

    torch's kernels round differently for each batch size, so they must get whole blocks, one at a time, and the last
    batch may go past image n. Native layers give an image the same bits in any batch. They can `merge_blocks`, which
    joins small blocks into one batch and ends at image n exactly.
    """
    device = level_models[0].mean.device
    full_size = largest_block(level_models[0].config, device)
    waiting: list[NoiseBatch] = []
    start = 0
    while start < n:
        size = _cpu_block_size(start, full_size) if device.type == "cpu" else full_size
        block = _draw_block(level_models, seed, start, size)
        start += size
        if not merge_blocks:
            yield block
            continue
        waiting.append(block)
        waiting_images = min(start, n) - waiting[0].start
        if start >= n or waiting_images >= full_size:
            yield _merged(waiting, waiting_images)
            waiting = []


def _cpu_block_size(start: int, full_size: int) -> int:
    """A growing block is between an eighth and a quarter as large as all the blocks before it together."""
    next_power_of_two = 1 << start.bit_length()
    return min(full_size, max(_FIRST_BLOCK_IMAGES, next_power_of_two // _GROWTH_DIVISOR))


def _draw_block(level_models: Sequence[Level], seed: int, start: int, size: int) -> NoiseBatch:
    config = level_models[0].config
    device = level_models[0].mean.device

    def source(stream: int) -> torch.Generator:
        return torch.Generator(device).manual_seed(derived_seed(seed, start, stream))

    noises = [level_model.noise(size, source(level + 1)) for level, level_model in enumerate(level_models)]
    if not config.classes:
        return NoiseBatch(start, noises, labels=None)
    counts = torch.tensor(config.class_counts, dtype=torch.float32).to(device, non_blocking=True)
    labels = torch.multinomial(counts, size, replacement=True, generator=source(_CLASS_STREAM))
    return NoiseBatch(start, noises, labels)


def _merged(blocks: Sequence[NoiseBatch], size: int) -> NoiseBatch:
    """Return the first `size` images of consecutive blocks as one batch."""
    noises_by_level = zip(*(block.noises for block in blocks))
    noises = [torch.cat(parts)[:size] for parts in noises_by_level]
    labels = [block.labels for block in blocks if block.labels is not None]
    return NoiseBatch(blocks[0].start, noises, torch.cat(labels)[:size] if labels else None)
