"""Pyramid programs on a GPU: one CUDA launch where a plane fits in shared memory, and else a Triton launch per step.

After the first call with a shape, nothing here waits for the device, so calls can be captured in a CUDA graph.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from lapgan_fast import _core
from lapgan_fast.kernels import launch, pyramid
from lapgan_fast.pyramid.filters import Table
from lapgan_fast.pyramid.layout import Layout, Runner
from lapgan_fast.pyramid.programs import ABSENT, Step


@functools.cache  # Never evicted: a captured graph holds these addresses.
def _uploaded(data: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(data), dtype=dtype).to(device)


def _on_device(table: Table, layout: Layout) -> tuple[Tensor, Tensor]:
    """The spans [outputs, 2] and the weights [outputs, width], flat."""
    spans = np.stack([table.first, table.length], 1).astype(np.int32)
    weights = table.weights.astype(np.float64 if layout.wide else np.float32)
    return _uploaded(spans.tobytes(), torch.int32, layout.device), _uploaded(
        weights.tobytes(), layout.arithmetic, layout.device
    )


class _TritonStep:
    def __init__(self, layout: Layout, step: Step) -> None:
        rows, columns = layout.recipe.tables(step)
        planes, height, width = layout.outer * layout.inner, len(rows.first), len(columns.first) * layout.channels
        self.slots, self.scored = (step.source, step.base, step.mask, step.target), step.weight is not None
        strides = [(0, 0, 0) if slot == ABSENT else tuple(layout.slots[slot][3:]) for slot in self.slots[:3]]
        tables = (*_on_device(rows, layout), *_on_device(columns, layout))
        self.arguments = (*tables, *strides, planes, layout.inner, height, width, step.a, step.b, step.weight or 0.0)
        limits = torch.iinfo(layout.slots[step.target].dtype) if layout.rounds else None
        across = 16 if width <= 48 else 64
        self.constants = {
            "CHANNELS": layout.channels,
            "ROW_TAPS": rows.weights.shape[1],
            "COLUMN_TAPS": columns.weights.shape[1],
            "LOWEST": limits and limits.min,
            "HIGHEST": limits and limits.max,
            "ROWS": 512 // across,
            "COLUMNS": across,
            "num_warps": 4,
        }
        self.programs = cdiv(planes * height, 512 // across) * cdiv(width, across)


def _triton_runner(layout: Layout) -> Runner:
    steps, device = [_TritonStep(layout, step) for step in layout.program.steps], layout.device
    scratch = layout.slots[layout.program.inputs + layout.program.outputs :]
    counts = [step.programs if step.scored else 0 for step in steps]

    def run(tensors: list[Tensor], gain: Tensor | None) -> Tensor | None:
        slots = [
            *tensors,
            *(torch.empty(layout.outer * s.outer_stride, dtype=s.dtype, device=device) for s in scratch),
            None,
        ]
        scores = torch.empty(sum(counts), dtype=torch.float64, device=device) if any(counts) else None
        for step, part in zip(steps, [None] * len(steps) if scores is None else scores.split(counts)):
            operands = (
                *(slots[slot] for slot in step.slots),
                gain if step is steps[-1] else None,
                part if step.scored else None,
            )
            launch.launch(pyramid.step, step.programs, device, *operands, *step.arguments, **step.constants)
        return None if scores is None else scores.sum().to(layout.arithmetic)

    return run


def plane_program(layout: Layout) -> Any:
    """The program for the kernel in csrc/cuda, or None if it does not fit there."""
    steps = []
    for step in layout.program.steps:
        rows, columns = [
            (*map(Tensor.data_ptr, _on_device(t, layout)), t.weights.shape[1], len(t.first))
            for t in layout.recipe.tables(step)
        ]
        operands = (step.source, step.base, step.mask, step.target)
        flags = (step.operator == "identity", step.weight is not None)
        steps.append(_core.PlaneStep(rows, columns, *operands, step.a, step.b, step.weight or 0, *flags))
    return _core.plane_program(layout.native(), steps)


def launch_planes(program: Any, addresses: list[int], gain: int, scores: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        _core.cuda.launch(program, addresses, gain, scores, device.index, torch.cuda.current_stream().cuda_stream)


def runner(layout: Layout, backend: str) -> Runner:
    program = plane_program(layout) if backend == "cuda" else None
    if program is None:
        return _triton_runner(layout)
    blocks, scored = layout.outer * layout.inner * layout.channels, layout.program.scored

    def run(tensors: list[Tensor], gain: Tensor | None) -> Tensor | None:
        gain = None if gain is None else gain.to(layout.device, layout.arithmetic)
        scores = torch.empty(blocks, dtype=torch.float64, device=layout.device) if scored else None
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in (gain, scores)]
        launch_planes(program, [tensor.data_ptr() for tensor in tensors], pointers[0], pointers[1], layout.device)
        return None if scores is None else scores.sum().to(layout.arithmetic)

    return run
