"""The one place from which kernels start. Their configurations are fixed: tuning at first call would take minutes."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch


def cdiv(count: int, step: int) -> int:
    """Divide and round up. On the host, triton.cdiv takes as long as one of torch's launches."""
    return -(-count // step)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **constants: Any) -> Any:
    """Launch `programs` instances of a Triton kernel on the device's current stream.

    The grid has one axis, because the others stop at 65,535. Returns the compiled kernel, or None in the interpreter
    and for an empty grid.
    """
    # A kernel sees only a tensor's address, and would walk off the end of a vector that is a broadcast view.
    assert all(value.is_contiguous() for value in arguments if torch.is_tensor(value) and value.ndim == 1)
    if not programs:
        return None
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        return kernel[(programs,)](*arguments, **constants)


class Repeated:
    """A launch in which only the leading tensors' addresses change, for a kernel that assumes no alignment of them.

    Finding the compiled kernel for its arguments takes Triton longer than a small kernel runs, so that happens once.
    """

    def __init__(self, kernel: Any, programs: int, device: torch.device, *fixed: Any, **constants: Any) -> None:
        self.kernel = kernel
        self.programs = programs
        self.device = device
        self.fixed = fixed
        self.constants = constants
        self.is_compiled = False
        self._start: Callable[..., None]
        self._rest: list[Any]

    def with_tensors(self, *leading: torch.Tensor | None) -> None:
        """Launch through Triton, and remember the compiled kernel for `with_addresses`."""
        if compiled := launch(self.kernel, self.programs, self.device, *leading, *self.fixed, **self.constants):
            rest = [value.data_ptr() if torch.is_tensor(value) else value for value in self.fixed]
            self._rest = rest + [self.constants[name] for name in self.kernel.arg_names if name in self.constants]
            self._start = compiled[self.programs, 1, 1]
            self.is_compiled = True

    def with_addresses(self, leading: list[int | None], stream: int) -> None:
        """Launch the compiled kernel directly. `is_compiled` must be true, and the kernel's GPU the current one."""
        self._start(*leading, *self._rest, stream=stream)
