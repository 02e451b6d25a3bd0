"""How a program is cut into stages for a GPU. Each stage is one launch.

The CUDA kernel takes a tile of a plane through many steps, and keeps what lies between them in shared memory. A small
plane is one tile. A larger one is cut into several, each of which also computes a rim: the pixels around it that its
later steps read. The rim doubles with each level, so only a level or two go in tiles, and the small levels make a stage
of their own. A step that belongs to neither is one Triton launch.
"""

import itertools
import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from lapgan_fast import _core
from lapgan_fast.pyramid.layout import Layout
from lapgan_fast.pyramid.programs import ABSENT, Step
from lapgan_fast.pyramid.tables import Matrix

# On larger planes a launch takes less time than its kernel, and Triton's step runs near the speed of a copy.
_MOST_TILED_PIXELS = 256 * 256
# A block reads one channel, so with more of them interleaved it would use little of each line that it fetches.
_MOST_TILED_CHANNELS = 4
# The sides of a tile, tried in turn.
# With the binomial filter, the first fits two levels of a float32 loss, and the second of a float64 one.
_TILE_SIDES = (64, 32)
# One block would be slow on a plane of more floats than shared memory holds, even if its steps kept none of them.
_MOST_WHOLE_PIXELS = _core.MOST_SHARED_BYTES // 4
_MOST_BLOCKS = 2**31 - 1  # CUDA's limit for a grid


class Extent(IntEnum):
    """The fields that describe one step along one axis of one tile. Extent in csrc/cuda/program.h explains them."""

    FIRST = 0
    END = 1
    OWN_FIRST = 2
    OWN_END = 3
    INPUT_FIRST = 4
    INPUT_END = 5


class Tiles(NamedTuple):
    """How a stage of the CUDA kernel divides a plane, and how a block uses its shared memory."""

    down: np.ndarray  # [tiles, steps, fields of Extent]
    across: np.ndarray  # the same along the columns
    shared: dict[int, int]  # where each slot that the stage both writes and reads lies in shared memory, in elements
    between: int  # the same for the result of a step's first pass
    shared_bytes: int


class Stage(NamedTuple):
    steps: range  # of the program
    tiles: Tiles | None  # None for one step in Triton


def operands(step: Step) -> tuple[int, int, int, int]:
    return step.source, step.base, step.mask, step.target


def slots_of(layout: Layout, steps: range) -> list[int]:
    return sorted({slot for index in steps for slot in operands(layout.program.steps[index])} - {ABSENT})


def leaves_its_stage(layout: Layout, slot: int, steps: range) -> bool:
    """Whether a slot that these steps write must be stored in the GPU's main memory."""
    later = layout.program.steps[steps.stop :]
    is_output = ABSENT < slot < layout.program.inputs + layout.program.outputs
    return is_output or (slot != ABSENT and any(slot in (step.source, step.base) for step in later))


def _hull(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the shortest ranges [tiles, 2] that hold both of these, any of which may be empty."""
    both = np.stack([np.minimum(one[:, 0], other[:, 0]), np.maximum(one[:, 1], other[:, 1])], 1)
    one_is_empty = one[:, :1] >= one[:, 1:]
    other_is_empty = other[:, :1] >= other[:, 1:]
    return np.where(one_is_empty, other, np.where(other_is_empty, one, both))


def _inputs_of(matrix: Matrix, outputs: np.ndarray) -> np.ndarray:
    """Return the range of inputs that each range of outputs [tiles, 2] reads."""
    found = np.zeros_like(outputs)
    for tile, (first, end) in enumerate(outputs):
        reading = first + np.flatnonzero(matrix.length[first:end])
        if len(reading):
            found[tile] = matrix.first[reading].min(), (matrix.first[reading] + matrix.length[reading]).max()
    return found


def _extents(layout: Layout, steps: range, axis: int, count: int) -> np.ndarray:
    """Return [count, steps, fields of Extent] for `count` tiles along the rows (axis 1) or the columns (axis 2).

    It goes from the last step back. Each computes what the tile owns of its target, and what later steps read of it.
    """
    extents = np.zeros((count, len(steps), len(Extent)), np.int32)
    nothing = np.zeros((count, 2), np.int64)
    needed: dict[int, np.ndarray] = {}  # the range of each slot that the steps after the present one read
    for index in reversed(steps):
        step = layout.program.steps[index]
        table = layout.tables(step)[axis]
        if count == 1:
            extents[0, index - steps.start] = 0, table.outputs, 0, table.outputs, 0, table.inputs
            continue
        own = nothing
        if step.scored or leaves_its_stage(layout, step.target, steps):
            edges = np.arange(count + 1) * table.outputs // count
            own = np.stack([edges[:-1], edges[1:]], 1)
        computed = _hull(own, needed.get(step.target, nothing))
        inputs = _inputs_of(table.unrolled(), computed)
        needed[step.source] = _hull(inputs, needed.get(step.source, nothing))
        if step.base != ABSENT:
            needed[step.base] = _hull(computed, needed.get(step.base, nothing))
        extents[:, index - steps.start] = np.concatenate([computed, own, inputs], 1)
    return extents


def _longest(extents: np.ndarray, first: Extent, end: Extent) -> list[int]:
    """Return, for each step, the length of this range in the tile where it is longest."""
    return (extents[..., end] - extents[..., first]).max(0).tolist()


def _tiles(layout: Layout, steps: range, count_down: int = 1, count_across: int = 1) -> Tiles | None:
    """Cut a plane into this many tiles. Return None if one does not fit in shared memory, or a grid cannot hold all."""
    if layout.outer * layout.inner * layout.channels * count_down * count_across > _MOST_BLOCKS:
        return None
    down = _extents(layout, steps, axis=1, count=count_down)
    across = _extents(layout, steps, axis=2, count=count_across)
    heights, widths = (_longest(extents, Extent.FIRST, Extent.END) for extents in (down, across))
    input_widths = _longest(across, Extent.INPUT_FIRST, Extent.INPUT_END)
    own_steps = layout.program.steps[steps.start : steps.stop]
    read = {slot for step in own_steps for slot in (step.source, step.base)} - {ABSENT}
    shared = {}
    kept = 0  # elements of the targets that later steps read
    first_pass = 0  # elements of the largest result of a pass over rows
    for step, height, width, input_width in zip(own_steps, heights, widths, input_widths):
        if step.target in read:
            shared[step.target] = kept
            kept += height * width
        if step.operator != "identity":
            first_pass = max(first_pass, height * input_width)
    shared_bytes = (kept + first_pass) * layout.compute_dtype.itemsize
    return Tiles(down, across, shared, kept, shared_bytes) if shared_bytes <= _core.MOST_SHARED_BYTES else None


def _pixels(layout: Layout, level: int) -> int:
    return math.prod(_plane(layout, level))


def _plane(layout: Layout, level: int) -> tuple[int, ...]:
    return layout.slots[layout.program.levels.index(level)].size[1:]


def _runs(layout: Layout, steps: range, levels: range) -> Iterator[tuple[range, bool]]:
    """Yield runs of steps that lie wholly inside these levels or wholly outside, each with whether it is inside."""
    for inside, members in itertools.groupby(steps, lambda index: layout.program.steps[index].level in levels):
        indices = list(members)
        yield range(indices[0], indices[-1] + 1), inside


def _short_enough(layout: Layout, steps: range) -> Iterator[range]:
    """Cut the steps into pieces that the kernel's argument has room for."""
    start = steps.start
    for index in steps:
        longer = range(start, index + 1)
        if len(longer) > _core.MOST_STAGE_STEPS or len(slots_of(layout, longer)) > _core.MOST_STAGE_SLOTS:
            yield range(start, index)
            start = index
    yield range(start, steps.stop)


def _in_triton(steps: range) -> list[Stage]:
    return [Stage(range(index, index + 1), None) for index in steps]


def _tiled(layout: Layout, steps: range) -> list[Stage]:
    """Return the steps as one stage in tiles where that pays and fits, and else as a Triton launch each."""
    # For a lone step, tiles would save neither a launch nor any traffic.
    if len(steps) == 1 or layout.channels > _MOST_TILED_CHANNELS:
        return _in_triton(steps)
    height, width = _plane(layout, min(layout.program.steps[index].level for index in steps))
    for side in _TILE_SIDES:
        # A plane that is thinner than the side gets longer tiles of the same area.
        tile_height = max(side, side**2 // width)
        tile_width = max(side, side**2 // height)
        if tiles := _tiles(layout, steps, math.ceil(height / tile_height), math.ceil(width / tile_width)):
            return [Stage(steps, tiles)]
    return _in_triton(steps)


def _larger_levels(layout: Layout, steps: range, first_small: int) -> list[Stage]:
    """Return the stages of steps at levels before `first_small`: in tiles, or in Triton for the largest planes."""
    first_tiled = sum(_pixels(layout, level) > _MOST_TILED_PIXELS for level in range(first_small))
    tiled_levels = range(first_tiled, first_small)
    found = []
    for run, is_tiled in _runs(layout, steps, tiled_levels):
        for piece in _short_enough(layout, run):
            found += _tiled(layout, piece) if is_tiled else _in_triton(piece)
    return found


def _with_whole_planes_from(layout: Layout, first_small: int) -> list[Stage] | None:
    """Return the stages if each plane from level `first_small` on is one tile, or None if those do not fit."""
    small_levels = range(first_small, layout.recipe.depth + 1)
    found = []
    for run, is_small in _runs(layout, range(len(layout.program.steps)), small_levels):
        if not is_small:
            found += _larger_levels(layout, run, first_small)
            continue
        for piece in _short_enough(layout, run):
            if (tiles := _tiles(layout, piece)) is None:
                return None
            found.append(Stage(piece, tiles))
    return found


def stages(layout: Layout, has_cuda_kernel: bool) -> list[Stage]:
    """Return the program's launches in order. Planes stay whole from the finest level at which they fit."""
    steps = range(len(layout.program.steps))
    depth = layout.recipe.depth
    if not has_cuda_kernel or len(layout.recipe.dims) == 3:
        return _in_triton(steps)
    for level in range(depth + 1):
        if _pixels(layout, level) <= _MOST_WHOLE_PIXELS and (found := _with_whole_planes_from(layout, level)):
            return found
    return _larger_levels(layout, steps, depth + 1)
