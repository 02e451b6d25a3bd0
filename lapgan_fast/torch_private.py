"""Private parts of torch that a GPU's short calls need. A test names any that a new torch has dropped."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """`torch.empty_strided` as compiled code calls it, in under half the time. A GPU must be the current one."""
    if device.type not in ("cpu", "cuda"):
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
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
