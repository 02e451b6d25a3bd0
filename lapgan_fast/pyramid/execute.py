"""Run a recipe on tensors that have memory. Whatever depends only on shapes is worked out once and cached."""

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

# A recipe, prepared for tensors of fixed shapes, strides and types. It takes a list of the inputs and, for the loss's
# backward pass, a contiguous `grad_loss` of the loss's shape and type. It returns any loss and then the outputs.
Executable = Callable[..., list[Tensor]]
F = TypeVar("F", bound=Callable[..., Any])


def _reference_runner(layout: Layout) -> Runner:
    def run(tensors: list[Tensor], grad_loss: Tensor | None) -> Tensor | None:
        values, loss = reference.run(layout.recipe, tensors[: layout.program.inputs], grad_loss)
        for output, value in zip(tensors[layout.program.inputs :], values):
            output.copy_(value)
        return loss

    return run


def needs_reference(layout: Layout, backend_override: str) -> bool:
    """Whether plain torch runs this call: because it is the back end, or because the kernels take no empty tensors."""
    is_empty = layout.outer * layout.inner * layout.channels * layout.slots[0].size[2] == 0
    return backends.resolve(backend_override, layout.device) == "reference" or is_empty


def _runner(layout: Layout, backend_override: str) -> Runner:
    if needs_reference(layout, backend_override):
        return _reference_runner(layout)
    backend = backends.resolve(backend_override, layout.device)
    if backend == "cpu":
        return cpu.runner(layout)
    from lapgan_fast.pyramid import gpu  # This imports Triton, which is slow and may be missing.

    return gpu.runner(layout, backend)


def _allocator(spec: Spec) -> Callable[[], Tensor]:
    if spec.device.type == "cpu" and math.prod(spec.shape) * spec.dtype.itemsize >= recycling.SMALLEST_BYTES:
        return functools.partial(recycling.empty, spec.shape, spec.strides, spec.dtype)
    return torch_private.allocator(*spec)


def _on_gpu(gpu: int, function: Executable) -> Executable:
    """Wrap `function` so that it allocates and launches on this GPU. It switches only if it must, which is slow."""

    def call(inputs: list[Tensor], grad_loss: Tensor | None = None) -> list[Tensor]:
        if torch_private.current_gpu() == gpu:
            return function(inputs, grad_loss)
        with torch.cuda.device(gpu):
            return function(inputs, grad_loss)

    return call


def executable(layout: Layout, backend_override: str) -> Executable:
    run = _runner(layout, backend_override)
    allocators = [_allocator(spec) for spec in layout.outputs]
    copies = layout.copies
    device = layout.device

    def call(inputs: list[Tensor], grad_loss: Tensor | None = None) -> list[Tensor]:
        for index, strides in copies:
            inputs[index] = inputs[index].new_empty_strided(inputs[index].shape, strides).copy_(inputs[index])
        outputs = [*map(operator.call, allocators)]
        loss = run(inputs + outputs, grad_loss)
        return outputs if loss is None else [loss, *outputs]

    return _on_gpu(device.index, call) if device.type == "cuda" else call


def cache_of_executables(function: F) -> F:
    """Cache a function that returns executables. They hold tables, so it is cleared with the tables' caches."""
    cached = dispatch.cached_when_eager(function)
    tables.budget.clear_caches.append(cached.cache_clear)  # type: ignore[attr-defined]
    return cached


@functools.lru_cache(maxsize=1024)
def prepare(recipe: Recipe, backend_override: str, *specs: tuple[Any, ...]) -> Executable:
    """Return the executable of a recipe. `specs` has the fields of a Spec for each input, as a plain tuple."""
    return executable(bind(recipe, [Spec(*spec) for spec in specs]), backend_override)


tables.budget.clear_caches.append(prepare.cache_clear)


def execute(recipe: Recipe, backend_override: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the loss, if the program has one, and then its outputs. A loss's backward takes `grad_loss` last."""
    tensors = list(inputs)
    grad_loss = tensors.pop() if recipe.takes_grad_loss else None
    if grad_loss is not None:
        shape = tensors[0].shape[: int(recipe.per_item)]
        grad_loss = grad_loss.to(tensors[0].device, dtypes.compute_dtype_for(recipe.dtype)).expand(shape).contiguous()
    specs = [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]
    return prepare(recipe, backend_override, *specs)(tensors, grad_loss)
