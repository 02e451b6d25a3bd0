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
    scored, places, address = layout.program.scored, layout.places, Tensor.data_ptr
    new_loss, shares_buffers = layout.loss_allocator(), layout.tensor_count < len(places)

    def run(tensors: list[Tensor], gains: Tensor | None) -> Tensor | None:
        loss, addresses = new_loss() if scored else None, [*map(address, tensors)]
        if shares_buffers:
            addresses = [addresses[tensor] + offset for tensor, offset in places]
        gains_address, loss_address = 0 if gains is None else address(gains), 0 if loss is None else address(loss)
        run_plan(addresses, gains_address, loss_address, torch.get_num_threads())
        return loss

    return run
