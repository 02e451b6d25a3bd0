"""Pyramid programs on the native core."""

import torch
from torch import Tensor

from lapgan_fast import _core
from lapgan_fast.pyramid.layout import Layout, Runner

# The core takes a tile through this many levels at once. With more, neighbouring tiles would repeat too much work.
_LEVELS_IN_A_STAGE = 2


def runner(layout: Layout) -> Runner:
    steps = []
    for index, step in enumerate(layout.program.steps):
        # A volume's tile is a few layers thick, so the rim for even one more step would outweigh it.
        stage = index if len(layout.recipe.dims) == 3 else step.level // _LEVELS_IN_A_STAGE
        tables = [table.native() for table in layout.tables(step)]
        operands = (step.source, step.base, step.mask, step.target)
        steps.append(_core.Step(tables, *operands, step.a, step.b, step.finish, step.weight, stage))
    run_plan = _core.Plan(layout.native(), steps).run
    scored, loss_shape, address = layout.program.scored, layout.loss_shape, Tensor.data_ptr

    def run(tensors: list[Tensor], gains: Tensor | None) -> Tensor | None:
        loss = torch.empty(loss_shape, dtype=layout.arithmetic, device=layout.device) if scored else None
        gains_address, loss_address = 0 if gains is None else address(gains), 0 if loss is None else address(loss)
        run_plan([*map(address, tensors)], gains_address, loss_address, torch.get_num_threads())
        return loss

    return run
