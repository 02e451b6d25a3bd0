"""Run a recipe on real tensors. Whatever depends only on shapes is worked out once and cached."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import _core, backends
from lapgan_fast.pyramid import filters, reference
from lapgan_fast.pyramid.layout import Layout, Runner, Spec, bind
from lapgan_fast.pyramid.programs import Recipe


@functools.lru_cache(maxsize=1024)
def _native_table(table: filters.Table) -> _core.Table:
    return _core.Table(table.inputs, table.first.tolist(), table.length.tolist(), table.weights.ravel().tolist())


def _cpu_runner(layout: Layout) -> Runner:
    program = layout.program
    steps = []
    for step in program.steps:
        rows, columns = map(_native_table, layout.recipe.tables(step))
        operands = (step.source, step.base, step.mask, step.target)
        steps.append(_core.Step(rows, columns, *operands, step.a, step.b, step.weight is not None, step.weight or 0))
    run_plan = _core.Plan(layout.native(), steps).run
    scored, address = program.scored, Tensor.data_ptr

    def run(tensors: list[Tensor], gain: Tensor | None) -> Tensor | None:
        loss = run_plan([*map(address, tensors)], 1.0 if gain is None else gain.item(), torch.get_num_threads())
        return torch.scalar_tensor(loss, dtype=layout.arithmetic, device=layout.device) if scored else None

    return run


def _reference_runner(layout: Layout) -> Runner:
    def run(tensors: list[Tensor], gain: Tensor | None) -> Tensor | None:
        values, loss = reference.run(layout, tensors[: layout.program.inputs], gain)
        for output, value in zip(tensors[layout.program.inputs :], values):
            output.copy_(value)
        return loss

    return run


@functools.lru_cache(maxsize=1024)
def _prepare(recipe: Recipe, forced: str, *specs: tuple[Any, ...]) -> tuple[Layout, Runner]:
    layout = bind(recipe, [Spec(*spec) for spec in specs])
    backend = backends.resolve(forced, layout.device)
    if backend == "reference" or layout.outer * layout.inner == 0:
        return layout, _reference_runner(layout)
    if backend == "cpu":
        return layout, _cpu_runner(layout)
    from lapgan_fast.pyramid import gpu

    return layout, gpu.runner(layout, backend)


def execute(recipe: Recipe, forced: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The program's outputs, after the loss if it has one. A loss gradient takes its gain as a last input."""
    tensors = list(inputs)
    gain = tensors.pop() if recipe.kind == "loss_gradient" else None
    layout, run = _prepare(recipe, forced, *[(x.shape, x.stride(), x.dtype, x.device) for x in tensors])
    for index, strides in layout.copies:
        tensors[index] = tensors[index].new_empty_strided(tensors[index].shape, strides).copy_(tensors[index])
    outputs = [
        torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype, device in layout.outputs
    ]
    loss = run(tensors + outputs, gain)
    return outputs if loss is None else [loss, *outputs]
