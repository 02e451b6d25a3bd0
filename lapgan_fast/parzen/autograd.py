"""Derivatives of the Parzen sum, and the registered ops that torch.compile sees.

First derivatives come from `moments`. Higher ones differentiate the plain formula on the pairs that matter.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import dispatch
from lapgan_fast.parzen import moments
from lapgan_fast.parzen.engine import Engine, Queries
from lapgan_fast.parzen.preparation import engine_for
from lapgan_fast.parzen.terms import Neighbours, Partial, Terms


@dataclass
class _Call:
    """What forward leaves for backward. It holds bare tensors, which torch.func's wrappers would hide."""

    tol: float
    with_pull: bool
    forced: str
    preparation: int
    state: tuple[Engine, Queries, Tensor] = field(init=False)

    @dispatch.without_autocast
    def forward(self, x: Tensor, y: Tensor, *fields: Any) -> list[Tensor]:
        engine = engine_for(y, self.forced, self.preparation)
        terms = Terms(*(None if values is None else values.detach() for values in fields))  # type: ignore[arg-type]
        queries, (peak, total, _) = engine.sums(x, terms, self.tol)
        self.state = (engine, queries, peak.detach())
        return [peak, *moments.posterior(*self.state)] if self.with_pull else [peak, total]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(call.forward(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:6])
        ctx.mark_non_differentiable(output[0])

    @staticmethod
    @functools.partial(dispatch.profiled, name="parzen_backward")
    def backward(ctx: Any, _: Tensor, of_total: Tensor, of_pull: Tensor | None = None) -> tuple[Tensor | None, ...]:
        return (
            None,
            *dispatch.untraced(_Gradient.apply)(
                ctx.call, ctx.needs_input_grad[1:6], *ctx.saved_tensors, of_total, of_pull
            ),
            None,
        )


# For x, y, a, b, c and the gradients of the total and the pull: the dimension that a pair indexes, and by i or j.
_INDEXING = ((0, "i"), (0, "j"), (1, "i"), (0, "j"), (0, "j"), (1, "i"), (0, "i"))


def _pair_gradients(peak: Tensor, wanted: Sequence[int], gathered: dict[int, Tensor]) -> dict[int, Tensor]:
    """The plain formula of what _Gradient computes, for each pair alone. Keys are positions in _INDEXING."""

    def outcome(variables: dict[int, Tensor]) -> Tensor:
        known: dict[int, Any] = dict.fromkeys(range(7)) | gathered | variables
        x, y, a, b, c, of_total, of_pull = known.values()
        distance = (y - x).square().sum(1)
        shares = (-a * distance - peak if b is None else c - a * (b * distance) - peak).exp()
        return (shares * (of_total if of_pull is None else of_total + (of_pull * (y - x)).sum(1))).sum()

    return torch.func.grad(outcome)({position: gathered[position] for position in wanted})


class _Gradient(torch.autograd.Function):
    @staticmethod
    @dispatch.without_autocast
    def forward(call: _Call, needed: Sequence[bool], *tensors: Any) -> tuple[Tensor | None, ...]:
        return tuple(moments.gradients(*call.state, tensors[5], tensors[6], needed))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    @dispatch.without_autocast
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = {position: tensor for position, tensor in enumerate(ctx.saved_tensors) if tensor is not None}
        given = {position: seed for position, seed in enumerate(seeds) if seed is not None}
        needed = [position for position in inputs if ctx.needs_input_grad[2 + position]]
        results = {position: torch.zeros_like(inputs[position], dtype=torch.float64) for position in needed}
        with torch._C._DisableFuncTorch(), torch.no_grad():
            pieces = list(moments.listed_pairs(*ctx.call.state))
        for i, j in pieces:
            index = [(dimension, i if name == "i" else j) for dimension, name in _INDEXING]
            gathered, gathered_seeds = (
                {position: tensor.index_select(*index[position]).double() for position, tensor in tensors.items()}
                for tensors in (inputs, given)
            )
            formula = functools.partial(_pair_gradients, ctx.call.state[2][:, i], list(given))
            (found,) = torch.func.vjp(formula, gathered)[1](gathered_seeds)
            for position in needed:
                # On a GPU, index_add_ would use atomics, and its bits would vary.
                dimension, rows = index[position]
                added = found[position].movedim(dimension, 0)
                results[position].movedim(dimension, 0).index_put_((rows,), added, accumulate=True)
        return None, None, *(results[p].to(inputs[p].dtype) if p in results else None for p in range(7))


def parzen_sum(
    x: Tensor, y: Tensor, terms: Terms, tol: float, with_pull: bool, forced: str, preparation: int
) -> Partial:
    """The differentiable sum over samples y [N, D], for queries x [M, D]."""
    if not dispatch.transforming() and (is_compiling() or not dispatch.has_memory([x, y])):
        return Partial(*torch.ops.lapgan_fast.parzen_sum(x, y, *terms, tol, with_pull, forced, preparation))
    return Partial(*dispatch.untraced(_Sum.apply)(_Call(tol, with_pull, forced, preparation), x, y, *terms))


def nearest(x: Tensor, y: Tensor, k: int, skip: Tensor | None, forced: str, preparation: int) -> Neighbours:
    return Neighbours(*torch.ops.lapgan_fast.nearest(x.detach(), y.detach(), k, skip, forced, preparation))


_TENSORS = "Tensor x, Tensor y, Tensor a, Tensor? b, Tensor? c, Tensor? skip"
_OPTIONS = "float tol, bool with_pull, str backend, int preparation"


def _sum_op(*arguments: Any) -> list[Tensor]:
    dispatch.refuse_forward_mode()
    return _Call(*arguments[6:]).forward(*arguments[:6])


def _sum_shapes(x: Tensor, y: Tensor, a: Tensor, *others: Any) -> list[Tensor]:
    return [a.new_empty(shape) for shape in [a.shape, a.shape, x.shape][: 3 if others[4] else 2]]


def _sum_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.options = inputs[6:]
    ctx.save_for_backward(*inputs[:6], output[0])
    ctx.mark_non_differentiable(output[0])


def _sum_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    *tensors, peak = ctx.saved_tensors
    needed, of_pull = ctx.needs_input_grad[:5], gradients[2] if len(gradients) > 2 else None
    found = iter(torch.ops.lapgan_fast.parzen_gradients(*tensors, *ctx.options, peak, gradients[1], of_pull, needed))
    return tuple(next(found) if need else None for need in ctx.needs_input_grad)


@dispatch.without_autocast
def _gradients_op(x: Tensor, y: Tensor, *others: Any) -> list[Tensor]:
    tol, _, forced, preparation, peak, of_total, of_pull, needed = others[4:]
    engine = engine_for(y, forced, preparation)
    found = moments.gradients(engine, engine.plan(x, Terms(*others[:4]), tol), peak, of_total, of_pull, needed)
    return [gradient for gradient in found if gradient is not None]


def _gradients_shapes(*arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(arguments, arguments[-1]) if need]


@dispatch.without_autocast
def _nearest_op(x: Tensor, y: Tensor, k: int, skip: Tensor | None, forced: str, preparation: int) -> list[Tensor]:
    return list(engine_for(y, forced, preparation).nearest(x, k, skip))


def _nearest_shapes(x: Tensor, y: Tensor, k: int, *others: Any) -> list[Tensor]:
    return [x.new_empty(x.shape[0], k, dtype=dtype) for dtype in (torch.float64, torch.int64)]


dispatch.register(
    f"parzen_sum({_TENSORS}, {_OPTIONS}) -> Tensor[]",
    _sum_op,
    _sum_shapes,
    _sum_context,
    _sum_backward,
    synchronises=True,
)
dispatch.register(
    f"parzen_gradients({_TENSORS}, {_OPTIONS}, Tensor peak, Tensor of_total, Tensor? of_pull, "
    "bool[] needed) -> Tensor[]",
    _gradients_op,
    _gradients_shapes,
    synchronises=True,
)
dispatch.register(
    "nearest(Tensor x, Tensor y, int k, Tensor? skip, str backend, int preparation) -> Tensor[]",
    _nearest_op,
    _nearest_shapes,
    synchronises=True,
)
