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

from lapgan_fast import dispatch, torch_private
from lapgan_fast.parzen import engine, guessing, moments
from lapgan_fast.parzen.engine import Sums
from lapgan_fast.parzen.moments import Inputs
from lapgan_fast.parzen.preparation import Preparation
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.parzen.terms import Neighbours, Partial, Terms


@dataclass
class _Pass:
    """The options of a sum, and what it leaves for backward. It holds bare tensors, not torch.func's wrappers."""

    tol: float
    with_displacement: bool
    backend_override: str
    preparation_number: int
    will_differentiate: bool = False
    sums: Sums = field(init=False)

    def operands(self, x: Tensor, y: Tensor, terms: Terms) -> tuple[SampleSet, Preparation | None, Terms]:
        bare_terms = Terms._make(None if values is None else values.detach() for values in terms)
        return SampleSet(y, x.device, self.backend_override), Preparation.numbered(self.preparation_number), bare_terms

    @dispatch.without_autocast
    def forward(self, x: Tensor, y: Tensor, terms: Terms) -> list[Tensor]:
        samples, preparation, terms = self.operands(x, y, terms)
        run = functools.partial(engine.sums, keep_pairs=self.will_differentiate or self.with_displacement)
        sums = guessing.carried_out(run, samples, preparation, x, terms, self.tol)
        # Outputs get a reference to this object, so it must hold other tensors, or neither would ever be freed.
        self.sums = sums._replace(peak=sums.peak.detach(), total=sums.total.detach())
        return [sums.peak, *moments.posterior(sums)] if self.with_displacement else [sums.peak, sums.total]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(state: _Pass, x: Tensor, y: Tensor, *terms: Any) -> tuple[Tensor, ...]:
        return tuple(state.forward(x, y, Terms(*terms)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.state, *differentiable, _left_out = inputs
        ctx.save_for_backward(*differentiable)
        peak, *_ = output
        ctx.mark_non_differentiable(peak)

    @staticmethod
    @dispatch.profiled_as("parzen_backward")
    def backward(
        ctx: Any, _grad_peak: Tensor, grad_total: Tensor, grad_displacement: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        _state, *needed, _left_out = ctx.needs_input_grad
        apply = dispatch.untraced(_Gradient.apply)
        return None, *apply(ctx.state, Inputs(*needed), grad_total, grad_displacement, *ctx.saved_tensors), None


# The tensors that _Gradient takes, in order. For each, the dimension that a pair indexes, and by which of its sides.
_INDEXING = {
    "grad_total": (1, "query"),
    "grad_displacement": (0, "query"),
    "x": (0, "query"),
    "y": (0, "sample"),
    "query_precision": (1, "query"),
    "sample_precision": (0, "sample"),
    "log_weight": (0, "sample"),
}


def _pair_gradients(peak: Tensor, wanted: Sequence[str], gathered: dict[str, Tensor]) -> dict[str, Tensor]:
    """The plain formula of what _Gradient computes, for each pair alone."""

    def outcome(variables: dict[str, Tensor]) -> Tensor:
        known = gathered | variables
        difference = known["y"] - known["x"]
        distance = difference.square().sum(1)
        terms = known.get("log_weight", 0) - known["query_precision"] * (known.get("sample_precision", 1) * distance)
        grad_shares = known["grad_total"]
        if "grad_displacement" in known:
            grad_shares = grad_shares + (known["grad_displacement"] * difference).sum(1)
        return ((terms - peak).exp() * grad_shares).sum()

    return torch.func.grad(outcome)({name: gathered[name] for name in wanted})


def _gathered(tensors: dict[str, Tensor], pairs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The entries of each pair, in float64 on the queries' device."""
    gathered = {}
    for name, tensor in tensors.items():
        dimension, side = _INDEXING[name]
        entries = tensor.index_select(dimension, pairs[side].to(tensor.device))
        gathered[name] = entries.to(pairs[side].device, torch.float64)
    return gathered


def _named(names: Sequence[str], tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in zip(names, tensors) if tensor is not None}


class _Gradient(torch.autograd.Function):
    @staticmethod
    @dispatch.without_autocast
    def forward(
        state: _Pass, needed: Inputs[bool], grad_total: Tensor, grad_displacement: Tensor | None, *_inputs: Any
    ) -> tuple[Tensor | None, ...]:
        return tuple(moments.gradients(state.sums, grad_total, grad_displacement, needed))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.state, _needed, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    @dispatch.without_autocast
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, seeds = _named([*_INDEXING], ctx.saved_tensors), _named(Inputs._fields, grad_outputs)
        _state, _needed, *needs = ctx.needs_input_grad
        needed = [name for name, need in zip(_INDEXING, needs) if need]
        results = {name: torch.zeros_like(inputs[name], dtype=torch.float64) for name in needed}
        with torch_private.without_func_transforms(), torch.no_grad():
            pieces = list(moments.listed_pairs(ctx.state.sums))
        for i, j in pieces:
            pairs = {"query": i, "sample": j}
            formula = functools.partial(_pair_gradients, ctx.state.sums.peak[:, i], list(seeds))
            _, pull_back, *_ = torch.func.vjp(formula, _gathered(inputs, pairs))
            (found,) = pull_back(_gathered(seeds, pairs))
            for name, result in results.items():
                dimension, side = _INDEXING[name]
                added = found[name].movedim(dimension, 0).to(result.device)
                # On a GPU, index_add_ would use atomics, and its bits would vary.
                result.movedim(dimension, 0).index_put_((pairs[side].to(result.device),), added, accumulate=True)
        return None, None, *(results[name].to(inputs[name].dtype) if name in results else None for name in _INDEXING)


def parzen_sum(
    x: Tensor, y: Tensor, terms: Terms, tol: float, with_displacement: bool, backend_override: str, number: int
) -> Partial:
    """The differentiable sum over samples y [N, D], for queries x [M, D]. `number` is that of a Preparation."""
    options = (tol, with_displacement, backend_override, number)
    if not dispatch.transforming():
        if is_compiling() or not dispatch.has_memory([x, y]):
            return Partial(*torch.ops.lapgan_fast.parzen_sum(x, y, *terms, *options))
        if not dispatch.wants_gradient([x, y, *terms]):
            return Partial(*_Pass(*options).forward(x, y, terms))
    return Partial(*dispatch.untraced(_Sum.apply)(_Pass(*options, will_differentiate=True), x, y, *terms))


def nearest(x: Tensor, y: Tensor, k: int, left_out: Tensor | None, backend_override: str, number: int) -> Neighbours:
    op = _nearest_op if dispatch.is_plain(x, y) else torch.ops.lapgan_fast.nearest
    return Neighbours(*op(x.detach(), y.detach(), k, left_out, backend_override, number))


# A registered op takes no tuples, so the terms come as tensors and the options as plain values.
_TENSORS = "Tensor x, Tensor y, Tensor query_precision, Tensor? sample_precision, Tensor? log_weight, Tensor? left_out"
_OPTIONS = "float tol, bool with_displacement, str backend, int preparation"


def _unpacked(arguments: Sequence[Any]) -> tuple[Tensor, Tensor, Terms, _Pass]:
    x, y, *terms, tol, with_displacement, backend_override, number = arguments
    return x, y, Terms(*terms), _Pass(tol, with_displacement, backend_override, number)


def _sum_op(*arguments: Any) -> list[Tensor]:
    dispatch.refuse_forward_mode()
    x, y, terms, state = _unpacked(arguments)
    return state.forward(x, y, terms)


def _sum_shapes(*arguments: Any) -> list[Tensor]:
    x, _, terms, state = _unpacked(arguments)
    shapes = 2 * [terms.query_precision.shape] + ([x.shape] if state.with_displacement else [])
    return [terms.query_precision.new_empty(shape) for shape in shapes]


def _sum_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, y, terms, state = _unpacked(inputs)
    peak, total, _ = Partial(*output)
    ctx.options = (state.tol, state.with_displacement, state.backend_override, state.preparation_number)
    ctx.save_for_backward(peak, total, x, y, *terms)
    ctx.mark_non_differentiable(peak)


def _sum_backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    grad, needed = Partial(*grad_outputs), ctx.needs_input_grad[: len(Inputs._fields)]
    operands = (needed, grad.total, grad.displacement, *ctx.saved_tensors, *ctx.options)
    found = iter(torch.ops.lapgan_fast.parzen_gradients(*operands))
    return tuple(next(found) if need else None for need in ctx.needs_input_grad)


@dispatch.without_autocast
def _gradients_op(
    needed: list[bool], grad_total: Tensor, grad_displacement: Tensor | None, peak: Tensor, total: Tensor, *others: Any
) -> list[Tensor]:
    x, y, terms, state = _unpacked(others)
    samples, preparation, terms = state.operands(x, y, terms)
    call = engine.plan_call(samples, preparation.of(samples) if preparation else None, x, terms, state.tol)
    sums = Sums(call, peak, total, pairs=None)
    found = moments.gradients(sums, grad_total, grad_displacement, Inputs(*needed))
    return [gradient for gradient in found if gradient is not None]


def _gradients_shapes(
    needed: list[bool], grad_total: Tensor, grad_displacement: Tensor | None, peak: Tensor, total: Tensor, *others: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(others, needed) if need]


@dispatch.without_autocast
def _nearest_op(x: Tensor, y: Tensor, k: int, left_out: Tensor | None, backend: str, number: int) -> list[Tensor]:
    samples, terms = SampleSet(y, x.device, backend), engine.distance_terms(x, left_out)
    run = functools.partial(engine.nearest, k=k)
    return list(guessing.carried_out(run, samples, Preparation.numbered(number), x, terms, tol=None))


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
    "parzen_gradients(bool[] needed, Tensor grad_total, Tensor? grad_displacement, Tensor peak, Tensor total, "
    f"{_TENSORS}, {_OPTIONS}) -> Tensor[]",
    _gradients_op,
    _gradients_shapes,
    synchronises=True,
)
dispatch.register(
    "nearest(Tensor x, Tensor y, int k, Tensor? left_out, str backend, int preparation) -> Tensor[]",
    _nearest_op,
    _nearest_shapes,
    synchronises=True,
)
