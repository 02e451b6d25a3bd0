"""Pyramid programs on a GPU: one CUDA launch where a plane fits in shared memory, and else a Triton launch per step.

After the first call with a shape, nothing here waits for the device, so calls can be captured in a CUDA graph.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from lapgan_fast import _core
from lapgan_fast.kernels import launch, pyramid
from lapgan_fast.pyramid.device_tables import DeviceTables
from lapgan_fast.pyramid.filters import Table
from lapgan_fast.pyramid.layout import Layout, Runner
from lapgan_fast.pyramid.programs import ABSENT, Step

_TILE, _WARPS = 128, 1
_LONGEST_STRIP = 8
_ENOUGH_PROGRAMS = 4096  # to fill a large GPU; strips are shortened until there are this many
_MOST_KEPT_TAPS = 7


def _advance(rows: Table, columns: Table) -> int | None:
    """How far the kernel's window of rows moves at most from one output to the next, if it can keep one."""
    moves = np.diff(rows.first, prepend=rows.first[0])
    if max(rows.weights.shape[1], columns.weights.shape[1], moves.max()) > _MOST_KEPT_TAPS or moves.min() < 0:
        return None
    return max(int(moves.max()), 1)


def _triton_step(layout: Layout, step: Step, tables: DeviceTables) -> launch.Repeated:
    rows, columns = layout.recipe.tables(step)
    planes, height, width = layout.outer * layout.inner, len(rows.first), len(columns.first) * layout.channels
    slots = (step.source, step.base, step.mask)
    strides = [stride for slot in slots for stride in ((0, 0, 0) if slot == ABSENT else layout.slots[slot][3:])]
    limits = torch.iinfo(layout.slots[step.target].dtype) if layout.rounds else None
    across = _TILE if width > _TILE // 2 and not layout.wide else 32
    lanes, tiles_across = (64 if layout.wide else _TILE) // across, cdiv(width, across)
    strip = max(1, min(_LONGEST_STRIP, height, planes * height * tiles_across // (lanes * _ENOUGH_PROGRAMS)))
    return launch.Repeated(
        pyramid.step,
        cdiv(planes * cdiv(height, strip), lanes) * tiles_across,
        layout.device,
        *tables.upload(rows),
        *tables.upload(columns),
        *strides,
        *(planes, layout.inner, rows.inputs, height, width, strip, step.a, step.b, step.weight or 0.0),
        CHANNELS=layout.channels,
        ROW_TAPS=rows.weights.shape[1],
        COLUMN_TAPS=columns.weights.shape[1],
        ADVANCE=_advance(rows, columns),
        LOWEST=limits and limits.min,
        HIGHEST=limits and limits.max,
        LANES=lanes,
        COLUMNS=across,
        num_warps=_WARPS,
    )


def _triton_runner(layout: Layout, tables: DeviceTables) -> Runner:
    steps, device = layout.program.steps, layout.device
    launches = [_triton_step(layout, step, tables) for step in steps]
    scratch = layout.slots[layout.program.inputs + layout.program.outputs :]
    counts = [0 if step.weight is None else start.programs for step, start in zip(steps, launches)]

    def run(tensors: list[Tensor], gain: Tensor | None) -> Tensor | None:
        tables.mark_used()
        spare = [torch.empty(layout.outer * slot.outer_stride, dtype=slot.dtype, device=device) for slot in scratch]
        slots = [*tensors, *spare, None]
        gain = None if gain is None else gain.to(device, layout.arithmetic)
        scores = torch.empty(sum(counts), dtype=layout.arithmetic, device=device) if any(counts) else None
        for step, start, part in zip(steps, launches, counts if scores is None else scores.split_with_sizes(counts)):
            operands = (slots[step.source], slots[step.base], slots[step.mask], slots[step.target])
            start(*operands, gain if step is steps[-1] else None, None if step.weight is None else part)  # type: ignore[arg-type]
        return None if scores is None else scores.sum()

    return run


def plane_program(layout: Layout, tables: DeviceTables) -> Any:
    """The program for the kernel in csrc/cuda, or None if it does not fit there."""
    steps = []
    for step in layout.program.steps:
        rows, columns = [
            (*map(Tensor.data_ptr, tables.upload(t)), t.weights.shape[1], len(t.first))
            for t in layout.recipe.tables(step)
        ]
        operands = (step.source, step.base, step.mask, step.target)
        flags = (step.operator == "identity", step.weight is not None)
        steps.append(_core.PlaneStep(rows, columns, *operands, step.a, step.b, step.weight or 0, *flags))
    return _core.plane_program(layout.native(), steps)


def launch_planes(program: Any, addresses: list[int], gain: int, scores: int, device: torch.device) -> None:
    stream = torch._C._cuda_getCurrentRawStream(device.index)  # A Stream object takes longer than the launch.
    _core.cuda.launch(program, addresses, gain, scores, device.index, stream)


def runner(layout: Layout, backend: str) -> Runner:
    tables = DeviceTables(layout.arithmetic, layout.device)
    program = plane_program(layout, tables) if backend == "cuda" else None
    if program is None:
        return _triton_runner(layout, tables)
    blocks, scored = layout.outer * layout.inner * layout.channels, layout.program.scored

    def run(tensors: list[Tensor], gain: Tensor | None) -> Tensor | None:
        tables.mark_used()
        gain = None if gain is None else gain.to(layout.device, layout.arithmetic)
        scores = torch.empty(blocks, dtype=layout.arithmetic, device=layout.device) if scored else None
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in (gain, scores)]
        launch_planes(program, [tensor.data_ptr() for tensor in tensors], pointers[0], pointers[1], layout.device)
        return None if scores is None else scores.sum()

    return run
