"""The one place from which kernels start. Their configurations are fixed: tuning at first call would take minutes."""

from contextlib import nullcontext
from typing import Any

import torch


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **constants: Any) -> None:
    """On the device's current stream. Grids have one axis, because the others stop at 65,535."""
    # A kernel sees only a tensor's address, and would walk off the end of a vector that is a broadcast view.
    assert all(value.is_contiguous() for value in arguments if torch.is_tensor(value) and value.ndim == 1)
    if programs:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[(programs,)](*arguments, **constants)
