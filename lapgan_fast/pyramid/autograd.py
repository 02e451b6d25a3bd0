"""Derivatives of pyramid programs, and the registered op that torch.compile and torch.export see.

The programs are linear, so backward runs the adjoint program through the same entry, to any order.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import dispatch, torch_private
from lapgan_fast.backends import choice
from lapgan_fast.pyramid import reference
from lapgan_fast.pyramid.dtypes import compute_dtype_for
from lapgan_fast.pyramid.execute import execute
from lapgan_fast.pyramid.layout import output_specs, specs_of
from lapgan_fast.pyramid.programs import NORMS, Recipe
from lapgan_fast.sums import ordered_total


def run(recipe: Recipe, backend_override: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Do what `execute` does, with derivatives and tracing, through no more of torch than the call needs."""
    if dispatch.transforming():
        return dispatch.untraced(_Transformable.apply)(recipe, backend_override, *tensors)
    if is_compiling() or not dispatch.has_memory(tensors):
        if _traced_for_another_runtime(backend_override):
            return reference.run_traced(recipe, tensors)
        return _call_op(recipe, backend_override, tensors)
    if dispatch.wants_gradient(tensors):
        return _Differentiable.apply(recipe, backend_override, *tensors)
    return execute(recipe, backend_override, tensors)


def _traced_for_another_runtime(backend_override: str) -> bool:
    """Whether the call is being traced into a graph that must run without this package."""
    if torch.jit.is_tracing():
        return True
    if not torch.compiler.is_exporting() or torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace our tables.
        return False
    return backend_override == "reference" or torch.onnx.is_in_onnx_export()


def can_fuse(constants: Sequence[Tensor]) -> bool:
    """Whether a fused program, the loss or a blend, can take the call.

    Such a program is not linear. It gives `constants` no gradients, and serves neither torch.func nor other runtimes.
    """
    return not (
        dispatch.transforming() or dispatch.wants_gradient(constants) or _traced_for_another_runtime(choice.override)
    )


def composed_loss(
    recipe: Recipe, backend_override: str, tensors: Sequence[Tensor], weights: Sequence[Tensor | float]
) -> Tensor:
    """Compute the loss from the linear ops and torch's own. `tensors` holds the prediction, the target and the masks.

    It serves torch.func, higher derivatives, other runtimes, and weights and masks that the kernel cannot take.
    """
    pred, target, *masks = tensors
    compute_dtype = compute_dtype_for(recipe.dtype)
    difference = pred.to(compute_dtype) - target.to(compute_dtype)
    if recipe.holes:
        difference = torch.where(masks[0] != 0, difference, 0)
    bands: Sequence[Tensor] = [difference]
    if recipe.depth:
        bands = run(recipe.linear("laplacian", compute_dtype, recipe.depth), backend_override, bands)
    terms = []
    for level, weight in enumerate(weights):
        masks_before = sum(recipe.masked[:level])
        mask = [masks[masks_before]] if recipe.masked[level] else []
        mean = _mean_penalty(recipe, backend_override, level, bands[level], mask)
        terms.append((weight * mean).to(compute_dtype))
    return sum(terms[1:], terms[0])


def _mean_penalty(recipe: Recipe, backend_override: str, level: int, band: Tensor, mask: Sequence[Tensor]) -> Tensor:
    """Return one term of the loss, before its weight. `mask` is empty, or holds one that is divided by its total."""
    if recipe.norm == "l1" and can_fuse(mask) and not is_compiling():
        # This is the loss of no levels against zeros, whose kernel makes none of the temporaries that torch would.
        zeros = torch.zeros_like(band[:1]).expand_as(band)
        term = recipe._replace(
            sizes=recipe.size(level), dtype=band.dtype, weights=(1.0,), masked=(bool(mask),), holes=False
        )
        return run(term, backend_override, [band, zeros, *mask])[0]
    penalties = reference.penalty(NORMS[recipe.norm], band, recipe.epsilon)
    if mask:
        return ordered_total(mask[0] * penalties, recipe.per_item)
    count = math.prod(band.shape[recipe.per_item :])
    if not _traced_for_another_runtime(backend_override):  # In a trace, `max` would fix the size of the batch.
        count = max(count, 1)  # An empty batch has a loss of zero.
    return ordered_total(penalties, recipe.per_item) / count


def _compute(recipe: Recipe, backend_override: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Run the recipe with no derivatives: directly, or as the registered op if the tensors only stand for values."""
    return (
        execute(recipe, backend_override, tensors)
        if dispatch.has_memory(tensors)
        else _call_op(recipe, backend_override, tensors)
    )


def _save_for_loss_gradient(ctx: Any, inputs: Sequence[Tensor], slopes: Sequence[Tensor]) -> None:
    """Save the slopes, the finest mask if it marks holes, and the inputs if a second derivative would need them."""
    holes = inputs[2:3] if ctx.recipe.holes else []
    for_second_derivative = [] if ctx.recipe.norm == "l1" else inputs
    ctx.save_for_backward(*slopes, *holes, *for_second_derivative)


def _save_context(
    ctx: Any, recipe: Recipe, backend_override: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    ctx.recipe = recipe
    ctx.backend_override = backend_override
    if recipe.kind == "loss_and_signs":
        _save_for_loss_gradient(ctx, inputs, outputs[1:])
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)


def loss_gradients(
    loss_recipe: Recipe,
    backend_override: str,
    saved: Sequence[Tensor],
    grad_loss: Tensor | None,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Return a gradient for each input of the loss that has one `needed`, from what `_save_for_loss_gradient` saved."""
    if grad_loss is None:
        return [None] * len(needed)
    if any(needed[2:]):
        raise NotImplementedError("this loss was traced with a mask that needed no gradient")
    recipe = Recipe("loss_gradient", *loss_recipe[1:])
    count = len(recipe.weights) + recipe.holes
    slopes, inputs = saved[:count], saved[count:]
    if inputs and torch.is_grad_enabled():  # This gradient will itself be differentiated.
        pred = inputs[0].view_as(inputs[0]).requires_grad_()  # a node of its own, even if the target depends on it
        loss = composed_loss(loss_recipe, backend_override, [pred, *inputs[1:]], recipe.weights)
        (result,) = torch.autograd.grad(loss, pred, grad_loss, create_graph=True)
    elif grad_loss.requires_grad or dispatch.transforming() or torch_private.is_batched_by_autograd(grad_loss):
        # The kernel would take grad_loss as a constant, so torch does that multiplication.
        ones = torch.ones((), dtype=grad_loss.dtype, device=grad_loss.device)
        (result,) = _compute(recipe, backend_override, [*slopes, ones])
        result = result * grad_loss.reshape(-1, *[1] * (result.ndim - 1))
    else:
        (result,) = _compute(recipe, backend_override, [*slopes, grad_loss])
    grad_pred = result if needed[0] else None
    grad_target = -result if needed[1] else None
    return [grad_pred, grad_target] + [None] * (len(needed) - 2)


@dispatch.profiled_as("pyramid_backward")
def _input_gradients(ctx: Any, grad_outputs: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    if ctx.recipe.kind == "loss_and_signs":
        return loss_gradients(ctx.recipe, ctx.backend_override, ctx.saved_tensors, grad_outputs[0], needed)
    recipe = ctx.recipe._replace(adjoints=ctx.recipe.adjoints + 1)
    program = recipe.program()
    # Some gradients pass straight through the adjoint, and if no others are needed it does not run at all.
    slots = list(grad_outputs)
    if any(map(torch_private.is_batched_by_autograd, grad_outputs)):
        slots += reference.run(recipe, grad_outputs)[0]
    elif any(need and slot >= program.inputs for need, slot in zip(needed, program.results)):
        slots += run(recipe, ctx.backend_override, grad_outputs)
    return [slots[slot] if need else None for need, slot in zip(needed, program.results)]


class _Differentiable(torch.autograd.Function):
    """Plain autograd. It has no setup_context, which only torch.func needs and which would double a call's overhead."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, backend_override: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = execute(recipe, backend_override, tensors)
        ctx.recipe = recipe
        ctx.backend_override = backend_override
        if recipe.kind == "loss_and_signs":  # As outputs, the slopes would each cost autograd's bookkeeping.
            _save_for_loss_gradient(ctx, tensors, outputs[1:])
            return (outputs[0],)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_input_gradients(ctx, grad_outputs, ctx.needs_input_grad[2:])


class _Transformable(_Differentiable):
    """The same for torch.func and forward mode. Only linear programs come here, so a jvp is the op on the tangents."""

    @staticmethod
    def forward(recipe: Recipe, backend_override: str, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        # A missing tangent can arrive as a tensor of zeros that has no memory.
        materialised = [
            torch.zeros(x.shape, dtype=x.dtype, device=x.device) if torch_private.is_zero_tensor(x) else x
            for x in tensors
        ]
        return tuple(_compute(recipe, backend_override, materialised))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save_context(ctx, inputs[0], inputs[1], inputs[2:], output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        return tuple(run(ctx.recipe, ctx.backend_override, tangents[2:]))

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], recipe: Recipe, backend_override: str, *tensors: Tensor
    ) -> tuple[Any, Any]:
        batched = [
            x.expand(info.batch_size, *x.shape) if dimension is None else x.movedim(dimension, 0)
            for x, dimension in zip(tensors, in_dims[2:])
        ]
        outputs = tuple(run(recipe, backend_override, batched))
        return outputs, (0,) * len(outputs)


# After the back end come the fields of a Recipe, in order. Exported programs store them, so they must not change.
_SCHEMA = (
    "pyramid(Tensor[] tensors, str backend, str kind, str filter, float[] taps, SymInt[] sizes, ScalarType dtype, "
    "float[] weights, bool[] masked, int adjoints, bool holes=False, int[] dims=[-2, -1], str norm='l1', "
    "float epsilon=0.0, bool per_item=False) -> Tensor[]"
)


def _call_op(recipe: Recipe, backend_override: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return torch.ops.lapgan_fast.pyramid(list(tensors), backend_override, *recipe)


def _recipe_from_fields(fields: Sequence[Any]) -> Recipe:
    values: list[Any] = [tuple(field) if isinstance(field, list) else field for field in fields]
    return Recipe(*values)


def _op(tensors: list[Tensor], backend_override: str, *fields: Any) -> list[Tensor]:
    dispatch.refuse_forward_mode()
    return execute(_recipe_from_fields(fields), backend_override, tensors)


def _op_shapes(tensors: list[Tensor], backend_override: str, *fields: Any) -> list[Tensor]:
    recipe = _recipe_from_fields(fields)
    like = tensors[0]
    specs = output_specs(recipe, specs_of(tensors))
    outputs = [like.new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype) for spec in specs]
    if not recipe.program().scored:
        return outputs
    return [like.new_empty(like.shape[: int(recipe.per_item)], dtype=compute_dtype_for(recipe.dtype)), *outputs]


def _op_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save_context(ctx, _recipe_from_fields(inputs[2:]), inputs[1], inputs[0], output)


def _op_backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Any, ...]:
    needed, *options = ctx.needs_input_grad
    # Torch takes an empty list of numbers for an empty list of tensors, and expects such a list back.
    grad_options: list[Any] = [[] if option == [] else None for option in options]
    return _input_gradients(ctx, grad_outputs, needed), *grad_options


dispatch.register(_SCHEMA, _op, _op_shapes, _op_context, _op_backward)
