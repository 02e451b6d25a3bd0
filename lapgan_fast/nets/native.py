"""The default nets' layers on the native core, which on small maps takes half the time of torch's general kernels.

The nets stay ordinary torch modules, and those are the reference. Inside `enabled`, a run of layers becomes one call
and one autograd node, in which each convolution is fused with the bias or the norm and the leaky ReLU that follow it.
Maps are float32 and channels-last; with `bfloat16`, only the factors of the convolutions' products are rounded.
"""

import itertools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lapgan_fast.nets import stages


class Options(NamedTuple):
    bfloat16: bool
    threads: int  # No bit of any result depends on their number.
    batches: int = 1  # The images are this many equal batches in a row, and each gets its own statistics in a norm.


class _State(threading.local):
    options: Options | None = None


_state = _State()


@contextmanager
def enabled(options: Options | None) -> Iterator[None]:
    """Run layers on the core in this thread, or with None on torch.

    The core takes float32 modules on the CPU, and its results have first derivatives only.
    """
    before = _state.options
    _state.options = options
    try:
        yield
    finally:
        _state.options = before


class Layers(nn.Sequential):
    """`nn.Sequential`, which runs on the core inside `enabled`."""

    def forward(self, maps: Tensor) -> Tensor:
        return run(self, maps)


def run(layers: Iterable[nn.Module], maps: Tensor) -> Tensor:
    """Return `nn.Sequential(*layers)(maps)`, for maps [B, C, H, W], or [B, C] for a linear layer."""
    options = _state.options
    for in_core, group in itertools.groupby(layers, lambda layer: type(layer) in stages.KINDS):
        if in_core and options is not None:
            maps = _run_in_core(list(group), maps, options)
        else:
            for layer in group:
                maps = layer(maps)
    return maps


def _run_in_core(layers: list[nn.Module], maps: Tensor, options: Options) -> Tensor:
    if maps.ndim == 2:
        return _run_in_core(layers, maps[:, :, None, None], options).flatten(1)
    plan = stages.plan(tuple(map(stages.describe, layers)), maps.shape, options.batches)
    tensors = [_readable(tensor) for layer in layers for tensor in stages.tensors_of(layer)]
    addresses = [0] * plan.tensor_slot_count
    for slot, tensor in zip(plan.tensor_slots, tensors, strict=True):
        addresses[slot] = tensor.data_ptr()
    maps = _readable(maps)
    if not torch.is_grad_enabled():
        return _forward(plan, options, addresses, maps, tape=None)
    if not plan.differentiable:
        raise NotImplementedError("native norms with stored statistics have no backward")
    return _Chain.apply((plan, options, addresses), maps, *[tensors[position] for position in plan.parameter_positions])


def _readable(tensor: Tensor) -> Tensor:
    """Return the tensor with its channels last and no gaps, which is the only layout that the core reads."""
    if not tensor.is_cpu or (tensor.dtype is not torch.float32 and tensor.ndim):  # A norm's count is an integer.
        raise TypeError(f"native layers need float32 on the CPU, not {tensor.dtype} on {tensor.device}")
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor.contiguous()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _forward(plan: stages.Plan, options: Options, addresses: list[int], maps: Tensor, tape: Tensor | None) -> Tensor:
    out = torch.empty(plan.shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)
    plan.chain.forward(maps.data_ptr(), addresses, _address(tape), out.data_ptr(), options.bfloat16, options.threads)
    return out


class _Chain(torch.autograd.Function):
    """The autograd node of a run of layers. The tape is where the core leaves activations for the backward pass."""

    @staticmethod
    def forward(ctx: Any, call: tuple[stages.Plan, Options, list[int]], maps: Tensor, *parameters: Tensor) -> Tensor:
        ctx.call = call
        plan, options, addresses = call
        tape = maps.new_empty(max(plan.chain.tape_size, 1))  # An empty tensor's address is null, which means no tape.
        out = _forward(plan, options, addresses, maps, tape)
        # A result that backward does not read may be changed in place.
        ctx.save_for_backward(maps, tape, out if plan.reads_result else None, *parameters)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("native layers have first derivatives only")
        plan, options, addresses = ctx.call
        maps, tape, out, *parameters = ctx.saved_tensors
        grad_out = _readable(grad_out)
        _, maps_need_grad, *parameters_need_grad = ctx.needs_input_grad
        grad_maps = torch.empty_like(maps) if maps_need_grad else None
        grad_parameters = [
            torch.empty_like(parameter) if needed else None
            for parameter, needed in zip(parameters, parameters_need_grad)
        ]
        gradient_addresses = [0] * plan.gradient_slot_count
        for slot, gradient in zip(plan.gradient_slots, grad_parameters):
            gradient_addresses[slot] = _address(gradient)
        plan.chain.backward(
            maps.data_ptr(),
            addresses,
            tape.data_ptr(),
            _address(out),
            grad_out.data_ptr(),
            _address(grad_maps),
            gradient_addresses,
            options.bfloat16,
            options.threads,
        )
        return None, grad_maps, *grad_parameters
