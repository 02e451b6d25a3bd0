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
from lapgan_fast.pyramid.dtypes import real_type
from lapgan_fast.pyramid.execute import execute
from lapgan_fast.pyramid.layout import output_specs, specs_of
from lapgan_fast.pyramid.programs import NORMS, Recipe
from lapgan_fast.sums import ordered_total


def run(recipe: Recipe, forced: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`execute`, through as little of torch's machinery as the call needs."""
    if dispatch.transforming():
        return dispatch.untraced(_Transformable.apply)(recipe, forced, *tensors)
    if is_compiling() or not dispatch.has_memory(tensors):
        return (
            reference.run_traced(recipe, tensors) if _for_another_runtime(forced) else _call_op(recipe, forced, tensors)
        )
    if dispatch.wants_gradient(tensors):
        return _Differentiable.apply(recipe, forced, *tensors)
    return execute(recipe, forced, tensors)


def _for_another_runtime(forced: str) -> bool:
    """Whether the call is being traced into a graph that must run without this package."""
    if torch.jit.is_tracing():
        return True
    if not torch.compiler.is_exporting() or torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace our tables.
        return False
    return forced == "reference" or torch.onnx.is_in_onnx_export()


def can_fuse(constants: Sequence[Tensor]) -> bool:
    """Whether a kernel that is not linear can take the call. It gives these tensors no gradients."""
    return not (dispatch.transforming() or dispatch.wants_gradient(constants) or _for_another_runtime(choice.forced))


def composed_loss(recipe: Recipe, forced: str, tensors: Sequence[Tensor], weights: Sequence[Tensor | float]) -> Tensor:
    """The loss of the prediction, the target and the masks in `tensors`, from the linear ops and torch's own.

    It serves torch.func, higher derivatives, other runtimes, and weights and masks that the kernel cannot take.
    """
    pred, target, *masks = tensors
    real = real_type(recipe.dtype)
    difference = pred.to(real) - target.to(real)
    if recipe.holes:
        difference = torch.where(masks[0] != 0, difference, 0)
    bands: Sequence[Tensor] = [difference]
    if recipe.depth:
        bands = run(recipe.linear("laplacian", real, recipe.depth), forced, bands)
    terms = []
    for level, weight in enumerate(weights):
        mask = masks[sum(recipe.masked[:level]) :][: recipe.masked[level]]
        terms.append((weight * _mean_penalty(recipe, forced, level, bands[level], mask)).to(real))
    return sum(terms[1:], terms[0])


def _mean_penalty(recipe: Recipe, forced: str, level: int, band: Tensor, mask: Sequence[Tensor]) -> Tensor:
    """One term of the loss. `mask` is empty, or holds a mask that comes divided by its total."""
    if recipe.norm == "l1" and can_fuse(mask) and not is_compiling():
        # This is the loss of no levels against zeros, whose kernel makes none of the temporaries that torch would.
        zeros = torch.zeros_like(band[:1]).expand_as(band)
        term = recipe._replace(
            sizes=recipe.size(level), dtype=band.dtype, weights=(1.0,), masked=(bool(mask),), holes=False
        )
        return run(term, forced, [band, zeros, *mask])[0]
    penalties = reference.penalty(NORMS[recipe.norm], band, recipe.epsilon)
    if mask:
        return ordered_total(mask[0] * penalties, recipe.per_item)
    count = math.prod(band.shape[recipe.per_item :])
    return ordered_total(penalties, recipe.per_item) / (count if _for_another_runtime(forced) else max(count, 1))


def _compute(recipe: Recipe, forced: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return execute(recipe, forced, tensors) if dispatch.has_memory(tensors) else _call_op(recipe, forced, tensors)


def _save_for_loss_gradient(ctx: Any, inputs: Sequence[Tensor], slopes: Sequence[Tensor]) -> None:
    """The slopes, the finest mask if it marks holes, and the inputs if the slopes have derivatives of their own."""
    holes = inputs[2:3] if ctx.recipe.holes else []
    ctx.save_for_backward(*slopes, *holes, *([] if ctx.recipe.norm == "l1" else inputs))


def _remember(ctx: Any, recipe: Recipe, forced: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    ctx.recipe, ctx.forced = recipe, forced
    if recipe.kind == "loss_and_signs":
        _save_for_loss_gradient(ctx, inputs, outputs[1:])
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)


def loss_gradients(
    loss_recipe: Recipe, forced: str, saved: Sequence[Tensor], gradient: Tensor | None, needed: Sequence[bool]
) -> list[Tensor | None]:
    """`saved` is what `_save_for_loss_gradient` saves."""
    if gradient is None:
        return [None] * len(needed)
    if any(needed[2:]):
        raise NotImplementedError("this loss was traced with a mask that needed no gradient")
    recipe = Recipe("loss_gradient", *loss_recipe[1:])
    slopes, inputs = saved[: len(recipe.weights) + recipe.holes], saved[len(recipe.weights) + recipe.holes :]
    if inputs and torch.is_grad_enabled():  # This gradient will itself be differentiated.
        pred = inputs[0].view_as(inputs[0]).requires_grad_()  # a node of its own, even if the target depends on it
        loss = composed_loss(loss_recipe, forced, [pred, *inputs[1:]], recipe.weights)
        (result,) = torch.autograd.grad(loss, pred, gradient, create_graph=True)
    elif gradient.requires_grad or dispatch.transforming() or torch_private.is_batched_by_autograd(gradient):
        ones = torch.ones((), dtype=gradient.dtype, device=gradient.device)
        (result,) = _compute(recipe, forced, [*slopes, ones])
        result = result * gradient.reshape(-1, *[1] * (result.ndim - 1))
    else:
        (result,) = _compute(recipe, forced, [*slopes, gradient])
    return [result if needed[0] else None, -result if needed[1] else None] + [None] * (len(needed) - 2)


@dispatch.profiled_as("pyramid_backward")
def _gradients(ctx: Any, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    if ctx.recipe.kind == "loss_and_signs":
        return loss_gradients(ctx.recipe, ctx.forced, ctx.saved_tensors, gradients[0], needed)
    recipe = ctx.recipe._replace(adjoints=ctx.recipe.adjoints + 1)
    program, slots = recipe.program(), list(gradients)
    if any(map(torch_private.is_batched_by_autograd, gradients)):
        slots += reference.run(recipe, gradients)[0]
    elif any(need and slot >= program.inputs for need, slot in zip(needed, program.results)):
        slots += run(recipe, ctx.forced, gradients)
    return [slots[slot] if need else None for need, slot in zip(needed, program.results)]


class _Differentiable(torch.autograd.Function):
    """Half the call overhead of a Function with setup_context, which only transforms need."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, forced: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = execute(recipe, forced, tensors)
        ctx.recipe, ctx.forced = recipe, forced
        if recipe.kind == "loss_and_signs":  # As outputs, the slopes would each cost autograd's bookkeeping.
            _save_for_loss_gradient(ctx, tensors, outputs[1:])
            return (outputs[0],)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, gradients, ctx.needs_input_grad[2:])


class _Transformable(_Differentiable):
    @staticmethod
    def forward(recipe: Recipe, forced: str, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        # A missing tangent can arrive as a tensor of zeros that has no memory.
        real = [
            torch.zeros(x.shape, dtype=x.dtype, device=x.device) if torch_private.is_zero_tensor(x) else x
            for x in tensors
        ]
        return tuple(_compute(recipe, forced, real))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _remember(ctx, inputs[0], inputs[1], inputs[2:], output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        return tuple(run(ctx.recipe, ctx.forced, tangents[2:]))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], recipe: Recipe, forced: str, *tensors: Tensor) -> tuple[Any, Any]:
        batched = [
            x.expand(info.batch_size, *x.shape) if dimension is None else x.movedim(dimension, 0)
            for x, dimension in zip(tensors, in_dims[2:])
        ]
        outputs = tuple(run(recipe, forced, batched))
        return outputs, (0,) * len(outputs)


_SCHEMA = (
    "pyramid(Tensor[] tensors, str backend, str kind, str filter, float[] taps, SymInt[] sizes, ScalarType dtype, "
    "float[] weights, bool[] masked, int adjoints, bool holes=False, int[] dims=[-2, -1], str norm='l1', "
    "float epsilon=0.0, bool per_item=False) -> Tensor[]"
)


def _call_op(recipe: Recipe, forced: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return torch.ops.lapgan_fast.pyramid(list(tensors), forced, *recipe)


def _recipe(fields: Sequence[Any]) -> Recipe:
    values: list[Any] = [tuple(field) if isinstance(field, list) else field for field in fields]
    return Recipe(*values)


def _op(tensors: list[Tensor], forced: str, *fields: Any) -> list[Tensor]:
    dispatch.refuse_forward_mode()
    return execute(_recipe(fields), forced, tensors)


def _op_shapes(tensors: list[Tensor], forced: str, *fields: Any) -> list[Tensor]:
    recipe, like = _recipe(fields), tensors[0]
    specs = output_specs(recipe, specs_of(tensors))
    outputs = [like.new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype) for spec in specs]
    if not recipe.program().scored:
        return outputs
    return [like.new_empty(like.shape[: int(recipe.per_item)], dtype=real_type(recipe.dtype)), *outputs]


def _op_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _remember(ctx, _recipe(inputs[2:]), inputs[1], inputs[0], output)


def _op_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    tensors, *others = ctx.needs_input_grad
    return _gradients(ctx, gradients, tensors), *[[] if other == [] else None for other in others]


dispatch.register(_SCHEMA, _op, _op_shapes, _op_context, _op_backward)
