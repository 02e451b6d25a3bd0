"""Which code runs an op: the choice of back end and of CPU instruction set."""

import functools
import importlib.util
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

if importlib.util.find_spec("lapgan_fast._core") is None:
    raise ImportError(
        "lapgan_fast has no compiled core here. If Python started in the repository's root, the source folder hides "
        "the installed package: start it elsewhere, or install with `pip install -e .`"
    )

from lapgan_fast import _core

NAMES = ("reference", "cpu", "triton", "cuda")
OLDEST_GPU = (8, 0)  # On older ones the Parzen kernels spill kilobytes of registers.

# In the order of DType in csrc/runtime.h.
DTYPES: tuple[torch.dtype, ...] = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
DTYPES += (torch.uint8, torch.int16, torch.int8, torch.uint16, torch.int32)


class _Choice(threading.local):
    """The back end that `backend` has chosen in this thread. An empty name leaves the choice to `resolve`."""

    override = ""


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Return a context manager that makes this thread's pyramid and Parzen calls use one back end.

    Without it, each call takes the fastest back end for its tensors' device. A backward pass uses the back end that its
    forward pass used, even outside the `with` block.

    - `name`: `"reference"` for plain torch, `"cpu"` for the native CPU kernels, `"triton"` for the Triton kernels, or
      `"cuda"` for those together with the CUDA pyramid kernel.

    Raises a `RuntimeError` if that back end is not available. So does a call whose tensors it cannot take.
    """
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, not {name!r}")
    if reason := why_missing(name):
        raise RuntimeError(f"the {name} back end is not available: {reason}")
    before = choice.override
    choice.override = name
    try:
        yield
    finally:
        choice.override = before


@functools.cache
def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU, in its interpreter."""
    import triton

    return bool(triton.knobs.runtime.interpret)


def why_missing(name: str, gpu: int | None = None) -> str | None:
    """Return why a back end cannot run, or None if it can. `gpu` is a GPU's index, by default the current one's."""
    if name in ("triton", "cuda") and importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if name == "triton" and not (torch.cuda.is_available() or interpreting()):
        return "there is no GPU, and TRITON_INTERPRET is not 1"
    if name == "cuda" and not hasattr(_core, "cuda"):
        return "this build has no CUDA kernel (install with nvcc on the PATH)"
    if name == "cuda" and (torch.version.hip or not torch.cuda.is_available()):
        return "there is no CUDA GPU"
    if name == "cuda":
        return _cuda_trouble(torch.cuda.current_device() if gpu is None else gpu)
    return None


@functools.cache
def _cuda_trouble(gpu: int) -> str | None:
    """Return CUDA's error if our kernel cannot load, as with a driver older than our nvcc or a GPU before sm_80."""
    with torch.cuda.device(gpu):  # The probe makes its GPU the current one.
        return _core.cuda.trouble(gpu) or None


@functools.cache
def _warn_if_old(gpu: int) -> None:
    if not torch.version.hip and (capability := torch.cuda.get_device_capability(gpu)) < OLDEST_GPU:
        found, needed = ("{}.{}".format(*pair) for pair in (capability, OLDEST_GPU))
        warnings.warn(f"GPU {gpu} has compute capability {found}; below {needed}, our kernels are slow", stacklevel=2)


def resolve(backend_override: str, device: torch.device) -> str:
    """Return the back end for tensors on `device`. An override is checked and returned, unless it is empty."""
    if not backend_override:
        return _default_backend(device)
    if backend_override == "reference":
        return backend_override
    interpreted = backend_override == "triton" and interpreting() and device.type == "cpu"
    device_type = "cpu" if backend_override == "cpu" or interpreted else "cuda"
    if device.type != device_type:
        raise RuntimeError(f"the {backend_override} back end cannot take tensors on {device}")
    if backend_override == "cuda" and (reason := why_missing("cuda", device.index)):
        raise RuntimeError(f"the cuda back end cannot take tensors on {device}: {reason}")
    return backend_override


def _default_backend(device: torch.device) -> str:
    if device.type != "cuda":
        return "cpu" if device.type == "cpu" else "reference"
    if reason := why_missing("triton"):
        raise RuntimeError(f'CUDA tensors need Triton, or `lf.backend("reference")`: {reason}')
    _warn_if_old(device.index)
    return "triton" if why_missing("cuda", device.index) else "cuda"


def instruction_set() -> str:
    """Return the name of the instruction set whose CPU kernels run, such as "avx2"."""
    return _core.instruction_sets()[_core.current_instruction_set()]


@contextmanager
def forced_instruction_set(name: str) -> Iterator[None]:
    """Run the CPU kernels of a lower instruction set, in every thread. For tests and benchmarks."""
    if name not in _core.instruction_sets():
        raise RuntimeError(f"this CPU has {', '.join(_core.instruction_sets())}, not {name}")
    before = _core.current_instruction_set()
    _core.set_instruction_set(_core.instruction_sets().index(name))
    try:
        yield
    finally:
        _core.set_instruction_set(before)
