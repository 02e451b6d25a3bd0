"""Derivatives of the Parzen sum, and the registered ops that torch.compile sees.

First derivatives come from `moments`. Higher ones come from `second_derivatives`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import dispatch
from lapgan_fast.parzen import engine, guessing, moments, second_derivatives
from lapgan_fast.parzen.engine import Sums
from lapgan_fast.parzen.moments import Inputs
from lapgan_fast.parzen.preparation import Preparation
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.parzen.terms import Neighbours, Partial, Terms, detached


class SumOptions(NamedTuple):
    tol: float
    with_displacement: bool
    backend_override: str
    preparation_number: int  # That of a `Preparation`, or zero for samples that have none.


def parzen_sum(x: Tensor, y: Tensor, terms: Terms, options: SumOptions) -> Partial:
    """Return the differentiable sum over samples y [N, D] for queries x [M, D], by the shortest route through torch."""
    if not dispatch.transforming():
        if is_compiling() or not dispatch.has_memory([x, y]):
            return Partial(*torch.ops.lapgan_fast.parzen_sum(x, y, *terms, *options))
        if not dispatch.wants_gradient([x, y, *terms]):
            outputs, _ = _forward(x, y, terms, options)
            return Partial(*outputs)
    return Partial(*dispatch.untraced(_Sum.apply)(_State(options), x, y, *terms))


def nearest(
    x: Tensor, y: Tensor, k: int, left_out: Tensor | None, backend_override: str, preparation_number: int
) -> Neighbours:
    """Return the k nearest of samples y [N, D] for queries x [M, D]. They have no gradient."""
    op = _nearest_op if dispatch.is_plain(x, y) else torch.ops.lapgan_fast.nearest
    return Neighbours(*op(x.detach(), y.detach(), k, left_out, backend_override, preparation_number))


def _operands(x: Tensor, y: Tensor, terms: Terms, options: SumOptions) -> tuple[SampleSet, Preparation | None, Terms]:
    """Return what the engine takes besides the queries, with no ties to autograd."""
    samples = SampleSet(y, x.device, options.backend_override)
    bare_terms = Terms._make([None if values is None else detached(values) for values in terms])
    return samples, Preparation.numbered(options.preparation_number), bare_terms


@dispatch.without_autocast
def _forward(
    x: Tensor, y: Tensor, terms: Terms, options: SumOptions, will_differentiate: bool = False
) -> tuple[list[Tensor], Sums]:
    """Return the fields of the `Partial`, and what a second pass would need."""
    samples, preparation, terms = _operands(x, y, terms, options)
    run = functools.partial(engine.sums, keep_pairs=will_differentiate or options.with_displacement)
    sums = guessing.plan_and_run(run, samples, preparation, x, terms, options.tol)
    if options.with_displacement:
        return [sums.peak, *moments.posterior(sums)], sums
    return [sums.peak, sums.total], sums


class _State:
    """What an eager forward pass leaves for backward. torch.func does not look inside, so its tensors stay bare."""

    sums: Sums

    def __init__(self, options: SumOptions) -> None:
        self.options = options


class _Sum(torch.autograd.Function):
    """The sum in eager mode and under torch.func."""

    @staticmethod
    def forward(state: _State, x: Tensor, y: Tensor, *terms: Any) -> tuple[Tensor, ...]:
        outputs, sums = _forward(x, y, Terms(*terms), state.options, will_differentiate=True)
        # The outputs will refer to the state. If it held them and not aliases, neither would ever be freed.
        state.sums = sums._replace(peak=sums.peak.detach(), total=sums.total.detach())
        return tuple(outputs)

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
        gradients = apply(ctx.state, Inputs(*needed), grad_total, grad_displacement, *ctx.saved_tensors)
        return None, *gradients, None


class _Gradient(torch.autograd.Function):
    """The backward pass of `_Sum`, as a function that can be differentiated in its turn."""

    @staticmethod
    @dispatch.without_autocast
    def forward(
        state: _State, needed: Inputs[bool], grad_total: Tensor, grad_displacement: Tensor | None, *_inputs: Any
    ) -> tuple[Tensor | None, ...]:
        return tuple(moments.gradients(state.sums, grad_total, grad_displacement, needed))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.state, _needed, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    @dispatch.without_autocast
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        _state, _needed, *needed = ctx.needs_input_grad
        return None, None, *second_derivatives.backward(ctx.state.sums, ctx.saved_tensors, grad_outputs, needed)


# A registered op takes no tuples, so the fields of `Terms` and of `SumOptions` come one by one.
_TENSORS = "Tensor x, Tensor y, Tensor query_precision, Tensor? sample_precision, Tensor? log_weight, Tensor? left_out"
_OPTIONS = "float tol, bool with_displacement, str backend, int preparation"


def _unpacked(arguments: Sequence[Any]) -> tuple[Tensor, Tensor, Terms, SumOptions]:
    x, y, *fields = arguments
    term_count = len(Terms._fields)
    return x, y, Terms(*fields[:term_count]), SumOptions(*fields[term_count:])


def _sum_op(*arguments: Any) -> list[Tensor]:
    dispatch.refuse_forward_mode()
    outputs, _ = _forward(*_unpacked(arguments))
    return outputs


def _sum_shapes(*arguments: Any) -> list[Tensor]:
    x, _, terms, options = _unpacked(arguments)
    precision = terms.query_precision
    shapes = [precision.shape, precision.shape]
    if options.with_displacement:
        shapes.append(x.shape)
    return [precision.new_empty(shape) for shape in shapes]


def _sum_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, y, terms, ctx.options = _unpacked(inputs)
    peak, total, _ = Partial(*output)
    ctx.save_for_backward(peak, total, x, y, *terms)
    ctx.mark_non_differentiable(peak)


def _sum_backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    _, grad_total, grad_displacement = Partial(*grad_outputs)
    needed = ctx.needs_input_grad[: len(Inputs._fields)]
    operands = (needed, grad_total, grad_displacement, *ctx.saved_tensors, *ctx.options)
    gradients = iter(torch.ops.lapgan_fast.parzen_gradients(*operands))
    return tuple(next(gradients) if need else None for need in ctx.needs_input_grad)


@dispatch.without_autocast
def _gradients_op(
    needed: list[bool], grad_total: Tensor, grad_displacement: Tensor | None, peak: Tensor, total: Tensor, *others: Any
) -> list[Tensor]:
    """Return only the gradients that are needed. A graph cannot carry the forward pass's plan, so this plans again."""
    x, y, terms, options = _unpacked(others)
    samples, preparation, terms = _operands(x, y, terms, options)
    prepared = preparation.current(samples) if preparation else None
    call = engine.plan_call(samples, prepared, x, terms, options.tol)
    sums = Sums(call, peak, total, pairs=None)
    gradients = moments.gradients(sums, grad_total, grad_displacement, Inputs(*needed))
    return [gradient for gradient in gradients if gradient is not None]


def _gradients_shapes(
    needed: list[bool], grad_total: Tensor, grad_displacement: Tensor | None, peak: Tensor, total: Tensor, *others: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(others, needed) if need]


@dispatch.without_autocast
def _nearest_op(
    x: Tensor, y: Tensor, k: int, left_out: Tensor | None, backend_override: str, preparation_number: int
) -> list[Tensor]:
    samples = SampleSet(y, x.device, backend_override)
    preparation = Preparation.numbered(preparation_number)
    terms = engine.distance_terms(x, left_out)
    run = functools.partial(engine.nearest, k=k)
    return list(guessing.plan_and_run(run, samples, preparation, x, terms, tol=None))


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
