"""Pyramid programs on a GPU: one CUDA launch where a plane fits in shared memory, and else a Triton launch per step.

After the first call with a shape, nothing here waits for the device, so calls can be captured in a CUDA graph.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from lapgan_fast import _core
from lapgan_fast.kernels import launch, pyramid
from lapgan_fast.pyramid import dtypes
from lapgan_fast.pyramid.device_tables import DeviceTables
from lapgan_fast.pyramid.layout import Layout, Runner
from lapgan_fast.pyramid.programs import ABSENT, Step
from lapgan_fast.pyramid.tables import Matrix, identity

_TILE, _WARPS = 128, 1
_LONGEST_STRIP = 8
_ENOUGH_PROGRAMS = 4096  # to fill a large GPU; strips are shortened until there are this many
_MOST_KEPT_TAPS = 7


def _moves(rows: Matrix, columns: Matrix, advance: int) -> int | None:
    """How far the kernel's window of rows moves at most from one output to the next, if it can keep one."""
    moves = np.diff(rows.first, prepend=rows.first[0])
    if max(rows.taps, columns.taps, moves.max()) > _MOST_KEPT_TAPS or moves.min() < 0:
        return None
    return max(int(moves.max()), advance)


class _Tiling(NamedTuple):
    """Of one step's target. A program takes `columns` elements of `lanes` strips."""

    columns: int
    lanes: int
    strip: int  # its rows
    programs: int
    scores_per_item: int


def _tiling(layout: Layout, step: Step) -> _Tiling:
    depth, height, width = (table.outputs for table in layout.tables(step))
    planes, width = layout.outer * layout.inner * depth, width * layout.channels
    columns = _TILE if width > _TILE // 2 and not layout.wide else 32
    lanes, tiles_across = (_TILE // 2 if layout.wide else _TILE) // columns, cdiv(width, columns)
    strip = max(1, min(_LONGEST_STRIP, height, planes * height * tiles_across // (lanes * _ENOUGH_PROGRAMS)))
    strips = planes * cdiv(height, strip)
    scores = strips // layout.outer * tiles_across if step.scored else 0
    return _Tiling(columns, lanes, strip, cdiv(strips, lanes) * tiles_across, scores)


def _triton_step(layout: Layout, step: Step, tiling: _Tiling, scores: int, uploads: DeviceTables) -> launch.Repeated:
    """`scores` is how many all steps have for each outer index."""
    layers, rows, columns = tables = layout.tables(step)
    arguments: list[Any] = []
    constants: dict[str, Any] = {}
    for name, table in zip(("LAYER", "ROW", "COLUMN"), tables):
        arguments += [*uploads.upload(table.stored), table.seam, table.repeats]
        constants |= {
            f"{name}_TAPS": table.stored.taps,
            f"{name}_PERIOD": table.period,
            f"{name}_ADVANCE": table.advance,
        }
    if layers == identity(1):
        constants["LAYER_TAPS"] = None
    for slot in (step.source, step.base, step.mask, step.target):
        arguments += (0, 0, 0, 0) if slot == ABSENT else layout.slots[slot].strides
    lowest, highest = dtypes.limits(layout.slots[step.target].dtype) if layout.rounds else (None, None)
    return launch.Repeated(
        pyramid.step,
        tiling.programs,
        layout.device,
        *arguments,
        *(int(layout.recipe.per_item), scores, layout.outer * layout.inner * layers.outputs, layout.inner),
        *(layers.outputs, rows.inputs, rows.outputs, columns.outputs * layout.channels, tiling.strip),
        *(step.a, step.b, step.weight, layout.recipe.epsilon),
        **constants,
        CHANNELS=layout.channels,
        MASK_SERVES=layout.channels if step.mask != ABSENT and layout.slots[step.mask].one_channel else 1,
        MOVES=_moves(rows.stored, columns.stored, rows.advance),
        FINISH=step.finish.name.lower(),
        LOWEST=lowest,
        HIGHEST=highest,
        LANES=tiling.lanes,
        COLUMNS=tiling.columns,
        num_warps=_WARPS,
    )


def _triton_runner(layout: Layout, uploads: DeviceTables) -> Runner:
    steps, device = layout.program.steps, layout.device
    tilings = [_tiling(layout, step) for step in steps]
    *first_scores, all_scores = itertools.accumulate((tiling.scores_per_item for tiling in tilings), initial=0)
    launches = [_triton_step(layout, step, tiling, all_scores, uploads) for step, tiling in zip(steps, tilings)]
    scratch = layout.slots[layout.program.inputs + layout.program.outputs :]
    sizes = [layout.outer * layout.inner * math.prod(slot.size) * layout.channels for slot in scratch]

    def run(tensors: list[Tensor], gains: Tensor | None) -> Tensor | None:
        uploads.mark_used()
        spare = [torch.empty(size, dtype=slot.dtype, device=device) for size, slot in zip(sizes, scratch)]
        slots = [*tensors, *spare, None]
        scores = torch.empty(layout.outer * all_scores, dtype=layout.arithmetic, device=device) if all_scores else None
        for step, start, first in zip(steps, launches, first_scores):
            operands = (slots[step.source], slots[step.base], slots[step.mask], slots[step.target])
            own_scores = scores[first:] if scores is not None and step.scored else None
            start(*operands, gains if step is steps[-1] else None, own_scores)
        return _loss(layout, scores)

    return run


def _loss(layout: Layout, scores: Tensor | None) -> Tensor | None:
    """From scores that lie in the order of their outer index."""
    if scores is None:
        return None
    return scores.view(layout.outer, -1).sum(1) if layout.recipe.per_item else scores.sum()


def plane_program(layout: Layout, uploads: DeviceTables) -> Any:
    """The program for the kernel in csrc/cuda, or None if it does not fit there."""
    if len(layout.recipe.dims) == 3 or max(math.prod(slot.size) for slot in layout.slots) > _core.MOST_PLANE_BYTES:
        return None
    steps = []
    for step in layout.program.steps:
        matrices = [table.unrolled() for table in layout.tables(step)[1:]]
        rows, columns = [(*map(Tensor.data_ptr, uploads.upload(m)), m.taps, m.outputs) for m in matrices]
        operands = (step.source, step.base, step.mask, step.target)
        kind = (step.operator == "identity", step.finish)
        steps.append(_core.PlaneStep(rows, columns, *operands, step.a, step.b, step.weight, *kind))
    return _core.plane_program(layout.native(), steps)


def launch_planes(program: Any, addresses: list[int], gain: int, scores: int, device: torch.device) -> None:
    stream = torch._C._cuda_getCurrentRawStream(device.index)  # A Stream object takes longer than the launch.
    _core.cuda.launch(program, addresses, gain, scores, device.index, stream)


def runner(layout: Layout, backend: str) -> Runner:
    uploads = DeviceTables(layout.arithmetic, layout.device)
    program = plane_program(layout, uploads) if backend == "cuda" else None
    if program is None:
        return _triton_runner(layout, DeviceTables(layout.arithmetic, layout.device))
    blocks, scored = layout.outer * layout.inner * layout.channels, layout.program.scored

    def run(tensors: list[Tensor], gains: Tensor | None) -> Tensor | None:
        uploads.mark_used()
        scores = torch.empty(blocks, dtype=layout.arithmetic, device=layout.device) if scored else None
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in (gains, scores)]
        launch_planes(program, [tensor.data_ptr() for tensor in tensors], pointers[0], pointers[1], layout.device)
        return _loss(layout, scores)

    return run
