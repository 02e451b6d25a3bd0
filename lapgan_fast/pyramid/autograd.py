"""Derivatives of pyramid programs, and the registered op that torch.compile and torch.export see.

The programs are linear, so backward runs the adjoint program through the same entry, to any order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import dispatch
from lapgan_fast.pyramid import reference
from lapgan_fast.pyramid.execute import execute
from lapgan_fast.pyramid.layout import Spec, bind, output_specs, real_type
from lapgan_fast.pyramid.programs import Recipe


def run(recipe: Recipe, forced: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`execute`, through as little of torch's machinery as the call needs."""
    if dispatch.transforming():
        return dispatch.untraced(_Transformable.apply)(recipe, forced, *tensors)
    if is_compiling():
        return _call_op(recipe, forced, tensors)
    if dispatch.wants_gradient(tensors) and dispatch.has_memory(tensors):
        return _Differentiable.apply(recipe, forced, *tensors)
    return _compute(recipe, forced, tensors)


def _compute(recipe: Recipe, forced: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    return execute(recipe, forced, tensors) if dispatch.has_memory(tensors) else _call_op(recipe, forced, tensors)


def _specs(tensors: Sequence[Tensor]) -> list[Spec]:
    return [Spec(tuple(x.shape), x.stride(), x.dtype, x.device) for x in tensors]


def _needed_by_loss_gradient(recipe: Recipe, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """The signs, and the finest mask if it marks holes."""
    return [*outputs[1:], inputs[2]] if recipe.holes else [*outputs[1:]]


def _remember(ctx: Any, recipe: Recipe, forced: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    ctx.recipe, ctx.forced = recipe, forced
    if recipe.kind == "loss_and_signs":
        ctx.save_for_backward(*_needed_by_loss_gradient(recipe, inputs, outputs))
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)


def _batched_by_autograd(tensors: Sequence[Tensor]) -> bool:
    """`autograd.grad(is_grads_batched=True)` has a vmap of its own, which only torch's built-in ops support."""
    return any(torch._C._functorch.is_legacy_batchedtensor(x) for x in tensors)


def _loss_gradients(ctx: Any, gradient: Tensor | None, needed: Sequence[bool]) -> list[Tensor | None]:
    if gradient is None:
        return [None] * len(needed)
    if any(needed[2:]):
        raise NotImplementedError("this loss was traced with a mask that needed no gradient")
    recipe = Recipe("loss_gradient", *ctx.recipe[1:])
    fused = not (gradient.requires_grad or dispatch.transforming() or _batched_by_autograd([gradient]))
    gain = gradient if fused else torch.ones((), dtype=gradient.dtype, device=gradient.device)
    (result,) = _compute(recipe, ctx.forced, [*ctx.saved_tensors, gain])
    if not fused:
        result = result * gradient
    return [result if needed[0] else None, -result if needed[1] else None] + [None] * (len(needed) - 2)


def _gradients(ctx: Any, gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    if ctx.recipe.kind == "loss_and_signs":
        return _loss_gradients(ctx, gradients[0], needed)
    recipe = ctx.recipe._replace(adjoints=ctx.recipe.adjoints + 1)
    program, slots = recipe.program(), list(gradients)
    if _batched_by_autograd(gradients):
        slots += reference.run(bind(recipe, _specs(gradients)), gradients, None)[0]
    elif any(need and slot >= program.inputs for need, slot in zip(needed, program.results)):
        slots += run(recipe, ctx.forced, gradients)
    return [slots[slot] if need else None for need, slot in zip(needed, program.results)]


class _Differentiable(torch.autograd.Function):
    """Half the call overhead of a Function with setup_context, which only transforms need."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, forced: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = execute(recipe, forced, tensors)
        ctx.recipe, ctx.forced = recipe, forced
        if recipe.kind == "loss_and_signs":  # As outputs, the signs would each cost autograd's bookkeeping.
            ctx.save_for_backward(*_needed_by_loss_gradient(recipe, tensors, outputs))
            return (outputs[0],)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, gradients, ctx.needs_input_grad[2:])


class _Transformable(_Differentiable):
    @staticmethod
    def forward(recipe: Recipe, forced: str, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        # A missing tangent can arrive as a tensor of zeros that has no memory.
        real = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) if x._is_zerotensor() else x for x in tensors]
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
    "float[] weights, bool[] masked, int adjoints, bool holes=False) -> Tensor[]"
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
    specs = output_specs(recipe, _specs(tensors))
    outputs = [like.new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype) for spec in specs]
    return [like.new_empty((), dtype=real_type(recipe.dtype)), *outputs] if recipe.program().scored else outputs


def _op_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _remember(ctx, _recipe(inputs[2:]), inputs[1], inputs[0], output)


def _op_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    tensors, *others = ctx.needs_input_grad
    return _gradients(ctx, gradients, tensors), *[[] if other == [] else None for other in others]


dispatch.register(_SCHEMA, _op, _op_shapes, _op_context, _op_backward)
