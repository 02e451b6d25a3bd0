"""Pyramid programs in plain torch.

This is the definition of a step, the path on devices that have no kernel, and the form in which other runtimes get our
ops. Finish in programs.py explains penalties and slopes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lapgan_fast.pyramid import dtypes, layout
from lapgan_fast.pyramid.programs import ABSENT, Finish, Recipe, Step
from lapgan_fast.pyramid.tables import Table


def penalty(norm: Finish, value: Tensor, epsilon: float) -> Tensor:
    if norm == Finish.L1:
        return value.abs()
    return value * value if norm == Finish.L2 else (value * value + epsilon * epsilon).sqrt()


def slope(norm: Finish, value: Tensor, epsilon: float) -> Tensor:
    """The penalty's derivative."""
    if norm == Finish.L1:
        return value.sign().nan_to_num()
    return 2 * value if norm == Finish.L2 else value / penalty(norm, value, epsilon)


def _masked(finish: Finish, value: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return value
    return torch.where(mask != 0, value if finish == Finish.HOLES else mask * value, 0)


def _apply(table: Table, x: Tensor, dim: int) -> Tensor:
    """Multiply x by the table along a dimension, which counts from the end."""
    matrix = table.unrolled()
    trailing = (1,) * (-1 - dim)
    table_shape = (matrix.taps, matrix.outputs, *trailing)
    columns = torch.tensor(matrix.columns().T.ravel(), device=x.device)
    taken = x.index_select(dim, columns).reshape(*x.shape[:dim], matrix.taps, matrix.outputs, *x.shape[dim:][1:])
    padding = np.arange(matrix.taps)[:, None] >= matrix.length
    if padding.any():  # Though its weight is zero, it would spread a NaN.
        taken = taken.masked_fill(torch.tensor(padding.reshape(table_shape), device=x.device), 0)
    weights = torch.tensor(matrix.weights.T.reshape(table_shape).copy(), dtype=x.dtype, device=x.device)
    return (taken * weights).sum(dim - 1)


def _result(recipe: Recipe, step: Step, slots: dict[int, Tensor], compute_dtype: torch.dtype) -> Tensor:
    """Return `base_scale * base + product_scale * product`, before any mask or norm."""
    value = slots[step.source].to(compute_dtype)
    if step.operator != "identity":
        for dim, table in zip(recipe.dims, recipe.tables(step)):
            value = _apply(table, value, dim)
    if not recipe.dtype.is_floating_point:
        # Weights such as 1/3 can leave an exact tie a little below one half. Adding 2^-30 still rounds it up.
        value = torch.floor(value + (0.5 + 2**-30))
    value = value if step.product_scale == 1 else step.product_scale * value
    return value if step.base == ABSENT else value.add(slots[step.base].to(compute_dtype), alpha=step.base_scale)


def run(
    recipe: Recipe, inputs: Sequence[Tensor], grad_loss: Tensor | None = None
) -> tuple[list[Tensor], Tensor | None]:
    """Return the program's outputs and any loss. A loss's recipe must have been through `with_weights_of_sums`."""
    program = recipe.program()
    types = layout.slot_types(recipe, inputs[0].dtype)
    compute_dtype = layout.program_compute_dtype(recipe, [x.dtype for x in inputs])
    slots = dict(enumerate(inputs))
    loss = None
    for step in program.steps:
        value = _result(recipe, step, slots, compute_dtype)
        mask = slots.get(step.mask)
        if grad_loss is not None and step is program.steps[-1]:
            value = value * grad_loss.view(-1, *[1] * (value.ndim - 1))
        if step.scored:
            penalties = _masked(step.finish, penalty(step.finish, value, recipe.epsilon), mask)
            score = step.weight * penalties.flatten(int(recipe.per_item)).sum(-1)
            loss = score if loss is None else loss + score
            value = slope(step.finish, value, recipe.epsilon)
        if step.target != ABSENT:
            dtype = types[step.target - program.inputs]
            value = _masked(step.finish, value, mask)
            if not dtype.is_floating_point:
                value = value.clamp(*dtypes.limits(dtype))
            slots[step.target] = value.to(dtype)
    return [slots[program.inputs + index] for index in range(program.outputs)], loss


def run_traced(recipe: Recipe, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run a linear program for a graph that must hold only torch's ops. That fixes the filtered sides."""
    recipe = recipe._replace(sizes=tuple(map(int, recipe.sizes)))
    fixed = []
    for level, x in zip(recipe.program().levels, inputs):
        # A traced graph keeps no shapes, and would quietly take the corner of a larger image. This split fails on one.
        for dim, side in zip(recipe.dims, recipe.size(level)):
            x = torch.cat(x.split_with_sizes([side // 2, side - side // 2], dim), dim)
        fixed.append(x)
    return run(recipe, fixed)[0]
