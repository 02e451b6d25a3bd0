"""The usual call of the loss, with as little work on the host as it can take: no mask, no tracing, and a gradient.

On a GPU a small loss takes less time than allocating and saving a slope for each level would. So here all slopes
share one buffer, and both directions are prepared together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import dispatch, torch_private
from lapgan_fast.pyramid import autograd, execute
from lapgan_fast.pyramid.execute import Executable
from lapgan_fast.pyramid.layout import Place, Spec, bind
from lapgan_fast.pyramid.programs import Recipe


@dataclass(frozen=True, slots=True)
class PlainLoss:
    recipe: Recipe
    forced: str
    forward: Executable  # from the prediction and the target to the loss and the buffer
    backward: Executable  # from the buffer and the gains to the prediction's gradient
    slopes: tuple[tuple[Spec, Place], ...]

    def unpacked(self, buffer: Tensor) -> list[Tensor]:
        return [
            buffer[place.offset :].view(spec.dtype).as_strided(spec.shape, spec.strides) for spec, place in self.slopes
        ]


def prepare(recipe: Recipe, forced: str, specs: Sequence[Spec]) -> PlainLoss | None:
    """For a prediction and a target. None if the call must take the general way."""
    forward = bind(recipe, specs)
    backward = bind(recipe._replace(kind="loss_gradient"), forward.outputs)
    if execute.needs_reference(forward, forced) or backward.copies:
        return None
    slope_slots = range(len(specs), len(specs) + len(forward.outputs))
    packed, size = forward.packed(slope_slots, tensor=len(specs))
    slopes, buffer = tuple(zip(forward.outputs, packed.values())), Spec((size,), (1,), torch.uint8, forward.device)
    forward = forward._replace(outputs=(buffer,), places=(*forward.places[: len(specs)], *packed.values()))
    backward = backward._replace(places=(*(Place(0, place.offset) for place in packed.values()), Place(1)))
    return PlainLoss(recipe, forced, execute.executable(forward, forced), execute.executable(backward, forced), slopes)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: PlainLoss, pred: Tensor, target: Tensor) -> Tensor:
        loss, buffer = plain.forward([pred, target])
        ctx.plain = plain
        if plain.recipe.norm == "l1":
            ctx.save_for_backward(buffer)
        else:  # The other norms' slopes have derivatives of their own.
            ctx.save_for_backward(buffer, pred, target)
        return loss

    @staticmethod
    @dispatch.profiled_as("pyramid_backward")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        plain, (buffer, *inputs), (_, pred_needs, target_needs) = ctx.plain, ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled() or not dispatch.is_plain(gradient) or torch_private.is_batched_by_autograd(gradient):
            saved, needed = [*plain.unpacked(buffer), *inputs], (pred_needs, target_needs)
            return None, *autograd.loss_gradients(plain.recipe, plain.forced, saved, gradient, needed)
        (result,) = plain.backward([buffer], gradient.contiguous())
        return None, result if pred_needs else None, -result if target_needs else None


apply = _Function.apply
