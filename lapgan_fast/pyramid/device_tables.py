"""Filter tables in a GPU's memory: where they are allocated, and how long they live."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import torch_private
from lapgan_fast.pyramid.tables import Matrix

# Layouts share equal tables. A table is freed when the last layout that uses it leaves the bounded cache of runners.
_uploaded: "weakref.WeakValueDictionary[tuple[bytes, torch.dtype, torch.device], Tensor]" = (
    weakref.WeakValueDictionary()
)
# A CUDA graph holds bare addresses, and nothing tells us when it is gone. So what it has captured is never freed.
_captured: set[Tensor] = set()


def _copy_to_device(data: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy the bytes to the device from a thread of its own, to escape any mode that the calling thread is in.

    That may be inference mode, or the warm-up of torch.compile(mode="reduce-overhead"), which sends the calling
    thread's allocations to a private pool and raises if one outlives the call.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: torch.frombuffer(bytearray(data), dtype=dtype).to(device)).result()


class DeviceTables:
    """Uploads the tables of one layout, and keeps them alive."""

    def __init__(self, compute_dtype: torch.dtype, device: torch.device) -> None:
        self._compute_dtype = compute_dtype
        self._device = device
        self._gpu = device.index if device.type == "cuda" else None  # The interpreter's tensors are on the CPU.
        self._tensors: set[Tensor] = set()
        self._streams: set[int] = set()

    def upload(self, matrix: Matrix) -> tuple[Tensor, Tensor]:
        """Return the matrix on the device: each row's first input and length [outputs * 2], and the weights, flat."""
        if matrix.weights.size >= 2**31:
            raise ValueError(
                f"a GPU counts a filter's table in 32 bits, and this one has {matrix.weights.size} weights"
            )
        weights = matrix.weights.astype(np.float64 if self._compute_dtype == torch.float64 else np.float32)
        spans = np.stack([matrix.first, matrix.length], 1)
        return self.integers(spans), self._tensor(weights, self._compute_dtype)

    def integers(self, values: np.ndarray) -> Tensor:
        """Return the values on the device, as a flat int32 tensor."""
        return self._tensor(values.astype(np.int32), torch.int32)

    def _tensor(self, values: np.ndarray, dtype: torch.dtype) -> Tensor:
        key = (values.tobytes(), dtype, self._device)
        tensor = _uploaded.get(key)
        if tensor is None:
            tensor = _uploaded[key] = _copy_to_device(*key)
        self._tensors.add(tensor)
        return tensor

    def used_on_current_stream(self) -> int:
        """Call before launching, so that the memory is not reused while a queued or captured kernel reads it.

        Returns the stream's address.
        """
        if self._gpu is None:
            return 0
        stream = torch_private.current_stream(self._gpu)
        if torch.cuda.is_current_stream_capturing():
            _captured.update(self._tensors)
        elif stream not in self._streams:
            self._streams.add(stream)
            for tensor in self._tensors:
                tensor.record_stream(torch.cuda.current_stream(self._device))
        return stream
