"""Every private part of torch that we use. tests/test_torch_private.py names any that a new torch has dropped.

Those that each call of an op asks are bound to a name here, because a wrapper would take longer than they do.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

# What torch is doing around a call.
dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
are_func_transforms_active = torch._C._are_functorch_transforms_active
# `autograd.grad(is_grads_batched=True)` has a vmap of its own, which only torch's built-in ops support.
is_batched_by_autograd = torch._C._functorch.is_legacy_batchedtensor
# Autograd passes a tensor with no memory where it knows that a gradient is zero.
is_zero_tensor = Tensor._is_zerotensor

without_func_transforms = torch._C._DisableFuncTorch
assert_async = torch._assert_async
lerp_each_ = torch._foreach_lerp_


def is_forward_mode_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def version(tensor: Tensor) -> int:
    """A count that rises whenever torch changes the tensor in place."""
    return tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """By name, in order of registration. Reading them as attributes would take ten times as long."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """`torch.empty_strided` as compiled code calls it, in under half the time. A GPU must be the current one."""
    empty: Callable[..., Tensor]
    if device.type == "cpu":
        empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
    elif device.type == "cuda":
        empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    else:
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    return functools.partial(empty, tuple(shape), tuple(strides), dtype)


def current_gpu() -> int:
    """`torch.cuda.current_device`, for when CUDA has already started."""
    return torch._C._cuda_getDevice()


def current_stream(gpu: int) -> int:
    """Its address. Making a Stream object takes longer than a launch."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def integer_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in int32, for int8 matrices."""
    return torch._int_mm(left, right)
