"""Run a recipe on real tensors. Whatever depends only on shapes is worked out once and cached."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lapgan_fast import backends, dispatch, torch_private
from lapgan_fast.pyramid import cpu, dtypes, recycling, reference, tables
from lapgan_fast.pyramid.layout import Layout, Runner, Spec, bind
from lapgan_fast.pyramid.programs import Recipe

# A recipe for tensors of fixed shapes, strides and types. It takes the inputs, and any gains, which must be like the
# loss and contiguous. It returns the outputs, after the loss if there is one.
Executable = Callable[..., list[Tensor]]
F = TypeVar("F", bound=Callable[..., Any])


def _reference_runner(layout: Layout) -> Runner:
    def run(tensors: list[Tensor], gains: Tensor | None) -> Tensor | None:
        values, loss = reference.run(layout.recipe, tensors[: layout.program.inputs], gains)
        for output, value in zip(tensors[layout.program.inputs :], values):
            output.copy_(value)
        return loss

    return run


def needs_reference(layout: Layout, forced: str) -> bool:
    is_empty = layout.outer * layout.inner * layout.channels * layout.slots[0].size[2] == 0
    return backends.resolve(forced, layout.device) == "reference" or is_empty


def _runner(layout: Layout, forced: str) -> Runner:
    if needs_reference(layout, forced):
        return _reference_runner(layout)
    backend = backends.resolve(forced, layout.device)
    if backend == "cpu":
        return cpu.runner(layout)
    from lapgan_fast.pyramid import gpu

    return gpu.runner(layout, backend)


def _allocator(spec: Spec) -> Callable[[], Tensor]:
    if spec.device.type == "cpu" and math.prod(spec.shape) * spec.dtype.itemsize >= recycling.SMALLEST_BYTES:
        return functools.partial(recycling.empty, spec.shape, spec.strides, spec.dtype)
    return torch_private.allocator(*spec)


def _on_gpu(gpu: int, function: Executable) -> Executable:
    """Our allocations and launches go to the current GPU. Switching is slow, and seldom needed."""

    def call(inputs: list[Tensor], gains: Tensor | None = None) -> list[Tensor]:
        if torch_private.current_gpu() == gpu:
            return function(inputs, gains)
        with torch.cuda.device(gpu):
            return function(inputs, gains)

    return call


def executable(layout: Layout, forced: str) -> Executable:
    run, allocators = _runner(layout, forced), [_allocator(spec) for spec in layout.outputs]
    copies, device = layout.copies, layout.device

    def call(inputs: list[Tensor], gains: Tensor | None = None) -> list[Tensor]:
        for index, strides in copies:
            inputs[index] = inputs[index].new_empty_strided(inputs[index].shape, strides).copy_(inputs[index])
        outputs = [*map(operator.call, allocators)]
        loss = run(inputs + outputs, gains)
        return outputs if loss is None else [loss, *outputs]

    return _on_gpu(device.index, call) if device.type == "cuda" else call


def cache_of_executables(function: F) -> F:
    """They hold filter tables, so they are dropped when the tables have used up their budget."""
    cached = dispatch.cached_when_eager(function)
    tables.budget.clear_caches.append(cached.cache_clear)  # type: ignore[attr-defined]
    return cached


@functools.lru_cache(maxsize=1024)
def prepare(recipe: Recipe, forced: str, *specs: tuple[Any, ...]) -> Executable:
    """`specs` has the fields of a Spec for each input."""
    return executable(bind(recipe, [Spec(*spec) for spec in specs]), forced)


tables.budget.clear_caches.append(prepare.cache_clear)


def execute(recipe: Recipe, forced: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The program's outputs, after the loss if it has one. A loss gradient takes its gains as a last input."""
    tensors = list(inputs)
    gains = tensors.pop() if recipe.takes_gains else None
    if gains is not None:
        shape = tensors[0].shape[: int(recipe.per_item)]
        gains = gains.to(tensors[0].device, dtypes.real_type(recipe.dtype)).expand(shape).contiguous()
    return prepare(recipe, forced, *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors])(tensors, gains)
