"""Run a recipe on real tensors. Whatever depends only on shapes is worked out once and cached."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import backends
from lapgan_fast.pyramid import cpu, recycling, reference, tables
from lapgan_fast.pyramid.layout import Layout, Runner, Spec, bind
from lapgan_fast.pyramid.programs import Recipe


def _reference_runner(layout: Layout) -> Runner:
    def run(tensors: list[Tensor], gains: Tensor | None) -> Tensor | None:
        values, loss = reference.run(layout.recipe, tensors[: layout.program.inputs], gains)
        for output, value in zip(tensors[layout.program.inputs :], values):
            output.copy_(value)
        return loss

    return run


def _runner(layout: Layout, forced: str) -> Runner:
    backend = backends.resolve(forced, layout.device)
    if backend == "reference" or layout.outer * layout.inner * layout.channels * layout.slots[0].size[2] == 0:
        return _reference_runner(layout)
    if backend == "cpu":
        return cpu.runner(layout)
    from lapgan_fast.pyramid import gpu

    return gpu.runner(layout, backend)


def _allocator(spec: Spec) -> Callable[[], Tensor]:
    if spec.device.type == "cpu" and math.prod(spec.shape) * spec.dtype.itemsize >= recycling.SMALLEST_BYTES:
        return functools.partial(recycling.empty, spec.shape, spec.strides, spec.dtype)
    return functools.partial(torch.empty_strided, spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)


@functools.lru_cache(maxsize=1024)
def _prepare(recipe: Recipe, forced: str, *specs: tuple[Any, ...]) -> tuple[Layout, Runner, list[Callable[[], Tensor]]]:
    layout = bind(recipe, [Spec(*spec) for spec in specs])
    return layout, _runner(layout, forced), [_allocator(spec) for spec in layout.outputs]


tables.budget.clear_caches.append(_prepare.cache_clear)


def execute(recipe: Recipe, forced: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The program's outputs, after the loss if it has one. A loss gradient takes its gains as a last input."""
    tensors = list(inputs)
    gains = tensors.pop() if recipe.kind == "loss_gradient" else None
    layout, run, allocators = _prepare(recipe, forced, *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors])
    if gains is not None:
        gains = gains.to(layout.device, layout.arithmetic).expand(layout.loss_shape).contiguous()
    for index, strides in layout.copies:
        tensors[index] = tensors[index].new_empty_strided(tensors[index].shape, strides).copy_(tensors[index])
    outputs = [allocate() for allocate in allocators]
    loss = run(tensors + outputs, gains)
    return outputs if loss is None else [loss, *outputs]
