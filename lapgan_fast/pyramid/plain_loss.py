"""A short route for the usual call of the loss, which has no mask, is not traced and needs a gradient.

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
    """Both directions of the loss, prepared for one shape, layout and set of options."""

    recipe: Recipe
    backend_override: str
    forward: Executable  # from the prediction and the target to the loss and the buffer
    backward: Executable  # from the buffer and `grad_loss` to the prediction's gradient
    slopes: tuple[tuple[Spec, Place], ...]  # where each level's slopes lie in the buffer

    def unpacked(self, buffer: Tensor) -> list[Tensor]:
        """Return each level's slopes as a view of the buffer."""
        return [
            buffer[place.offset :].view(spec.dtype).as_strided(spec.shape, spec.strides) for spec, place in self.slopes
        ]


def prepare(recipe: Recipe, backend_override: str, specs: Sequence[Spec]) -> PlainLoss | None:
    """Prepare the loss for the specs of a prediction and a target. Return None if it must take the general route."""
    forward = bind(recipe, specs)
    backward = bind(recipe._replace(kind="loss_gradient"), forward.outputs)
    if execute.needs_reference(forward, backend_override) or backward.copies:
        return None
    slope_slots = range(len(specs), len(specs) + len(forward.outputs))
    packed, size = forward.packed(slope_slots, tensor=len(specs))
    slopes = tuple(zip(forward.outputs, packed.values()))
    buffer = Spec((size,), (1,), torch.uint8, forward.device)
    # Forward's tensors are the two images and the buffer. Backward's are the buffer and the prediction's gradient.
    forward = forward._replace(outputs=(buffer,), places=(*forward.places[: len(specs)], *packed.values()))
    backward = backward._replace(places=(*(Place(0, place.offset) for place in packed.values()), Place(1)))
    return PlainLoss(
        recipe,
        backend_override,
        execute.executable(forward, backend_override),
        execute.executable(backward, backend_override),
        slopes,
    )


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
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        plain = ctx.plain
        buffer, *inputs = ctx.saved_tensors
        _, pred_needs, target_needs = ctx.needs_input_grad
        if (
            torch.is_grad_enabled()
            or not dispatch.is_plain(grad_loss)
            or torch_private.is_batched_by_autograd(grad_loss)
        ):
            saved = [*plain.unpacked(buffer), *inputs]
            needed = (pred_needs, target_needs)
            return None, *autograd.loss_gradients(plain.recipe, plain.backend_override, saved, grad_loss, needed)
        (result,) = plain.backward([buffer], grad_loss.contiguous())
        return None, result if pred_needs else None, -result if target_needs else None


apply = _Function.apply
