"""Pyramid programs in plain torch: the definition of a step, the path on devices that have no kernel, and the form
in which other runtimes get our ops.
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
    along = (matrix.taps, matrix.outputs) + (1,) * (-1 - dim)
    taken = x.index_select(dim, torch.tensor(matrix.columns().T.ravel(), device=x.device))
    taken = taken.reshape(*x.shape[:dim], *along[:2], *x.shape[dim:][1:])
    padding = np.arange(matrix.taps)[:, None] >= matrix.length
    if padding.any():  # Though its weight is zero, it would spread a NaN.
        taken = taken.masked_fill(torch.tensor(padding.reshape(along), device=x.device), 0)
    return (taken * torch.tensor(matrix.weights.T.reshape(along).copy(), dtype=x.dtype, device=x.device)).sum(dim - 1)


def _result(recipe: Recipe, step: Step, slots: dict[int, Tensor], real: torch.dtype) -> Tensor:
    value = slots[step.source].to(real)
    for dim, table in zip(recipe.dims, [] if step.operator == "identity" else recipe.tables(step)):
        value = _apply(table, value, dim)
    if not recipe.dtype.is_floating_point:
        value = torch.floor(value + (0.5 + 2**-30))  # The nudge settles ties that weights like 1/3 blur.
    value = value if step.b == 1 else step.b * value
    return value if step.base == ABSENT else value.add(slots[step.base].to(real), alpha=step.a)


def run(recipe: Recipe, inputs: Sequence[Tensor], gains: Tensor | None = None) -> tuple[list[Tensor], Tensor | None]:
    """The program's outputs and, if it is scored, the loss. A loss's weights are those of sums."""
    program, types = recipe.program(), layout.slot_types(recipe, inputs[0].dtype)
    real = layout.arithmetic_type(recipe, [x.dtype for x in inputs])
    slots, loss = dict(enumerate(inputs)), None
    for step in program.steps:
        value, mask = _result(recipe, step, slots, real), slots.get(step.mask)
        if gains is not None and step is program.steps[-1]:
            value = value * gains.view(-1, *[1] * (value.ndim - 1))
        if step.scored:
            penalties = _masked(step.finish, penalty(step.finish, value, recipe.epsilon), mask)
            score = step.weight * penalties.flatten(int(recipe.per_item)).sum(-1)
            loss = score if loss is None else loss + score
            value = slope(step.finish, value, recipe.epsilon)
        if step.target != ABSENT:
            dtype = types[step.target - program.inputs]
            value = _masked(step.finish, value, mask)
            slots[step.target] = (value if dtype.is_floating_point else value.clamp(*dtypes.limits(dtype))).to(dtype)
    return [slots[program.inputs + index] for index in range(program.outputs)], loss


def run_traced(recipe: Recipe, inputs: Sequence[Tensor]) -> list[Tensor]:
    """A linear program, for a graph that holds nothing of ours. Its tables fix the sizes along the filtered axes."""
    recipe = recipe._replace(sizes=tuple(map(int, recipe.sizes)))
    fixed = []
    for level, x in zip(recipe.program().levels, inputs):
        # A traced graph keeps no shapes, and would quietly take the corner of a larger image. This split fails on one.
        for dim, side in zip(recipe.dims, recipe.size(level)):
            x = torch.cat(x.split_with_sizes([side // 2, side - side // 2], dim), dim)
        fixed.append(x)
    return run(recipe, fixed)[0]
