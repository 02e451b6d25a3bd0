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
        # A volume's tile is a few layers thick, so the extra layers that even one more step reads would outweigh it.
        stage = index if len(layout.recipe.dims) == 3 else step.level // _LEVELS_IN_A_STAGE
        tables = [table.native() for table in layout.tables(step)]
        operands = (step.source, step.base, step.mask, step.target)
        scales = (step.base_scale, step.product_scale)
        steps.append(_core.Step(tables, *operands, *scales, step.finish, step.weight, stage))
    run_plan = _core.Plan(layout.native(), steps).run

    # Whatever can be looked up once is, since a small call spends most of its time in Python.
    scored = layout.program.scored
    places = layout.places
    address = Tensor.data_ptr
    new_loss = layout.loss_allocator()
    shares_buffers = layout.tensor_count < len(places)

    def run(tensors: list[Tensor], grad_loss: Tensor | None) -> Tensor | None:
        loss = new_loss() if scored else None
        addresses = [*map(address, tensors)]
        if shares_buffers:
            addresses = [addresses[tensor] + offset for tensor, offset in places]
        grad_loss_address = 0 if grad_loss is None else address(grad_loss)
        loss_address = 0 if loss is None else address(loss)
        run_plan(addresses, grad_loss_address, loss_address, torch.get_num_threads())
        return loss

    return run
