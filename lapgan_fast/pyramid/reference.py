"""Pyramid programs in plain torch: the definition of a step, and the path on devices that have no kernel."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lapgan_fast.pyramid.filters import Table
from lapgan_fast.pyramid.layout import Layout
from lapgan_fast.pyramid.programs import ABSENT


def _apply(table: Table, x: Tensor, dimension: int) -> Tensor:
    """Multiply the rows (-2) or the columns (-1) of x by the table."""
    along = (-1,) if dimension == -1 else (-1, 1)
    terms = []
    for k, (column, weight) in enumerate(zip(table.columns().T, table.weights.T)):
        taken = x.index_select(dimension, torch.tensor(column, device=x.device))
        real = torch.tensor(np.less(k, table.length), device=x.device).view(along)
        terms.append(torch.where(real, taken, 0) * torch.tensor(weight, dtype=x.dtype, device=x.device).view(along))
    return sum(terms[1:], terms[0])


def run(layout: Layout, inputs: Sequence[Tensor], gain: Tensor | None) -> tuple[list[Tensor], Tensor | None]:
    """The program's outputs and, if it is scored, the loss."""
    program, real = layout.program, layout.arithmetic
    slots = dict(enumerate(inputs))
    loss = None
    for step in program.steps:
        rows, columns = layout.recipe.tables(step)
        value = _apply(columns, _apply(rows, slots[step.source].to(real), -2), -1)
        if layout.rounds:
            value = torch.floor(value + (0.5 + 2**-30))  # The nudge settles ties that weights like 1/3 blur.
        value = step.b * value
        if step.base != ABSENT:
            value = value + step.a * slots[step.base].to(real)
        if gain is not None and step is program.steps[-1]:
            value = value * gain
        if step.mask != ABSENT:
            value = torch.where(slots[step.mask] != 0, value, 0)
        if step.weight is not None:
            mask = value.new_ones(()) if step.mask == ABSENT else slots[step.mask]
            score = step.weight * (mask * value).abs().sum()
            loss = score if loss is None else loss + score
            value = mask * value.sign().nan_to_num()
        if step.target != ABSENT:
            dtype = layout.slots[step.target].dtype
            if layout.rounds:
                value = value.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            slots[step.target] = value.to(dtype)
    return [slots[program.inputs + index] for index in range(program.outputs)], loss
