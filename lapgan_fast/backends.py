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
    forced = ""


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force a back end in this thread. Backward passes use the one that their forward pass used."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, not {name!r}")
    if reason := why_missing(name):
        raise RuntimeError(f"the {name} back end is not available: {reason}")
    before, choice.forced = choice.forced, name
    try:
        yield
    finally:
        choice.forced = before


@functools.cache
def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU, in its interpreter."""
    import triton

    return bool(triton.knobs.runtime.interpret)


def why_missing(name: str, gpu: int | None = None) -> str | None:
    """Why a back end cannot run on the GPU of this index, by default the current one."""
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
    """The driver may be older than our nvcc, or the GPU older than sm_80."""
    with torch.cuda.device(gpu):  # The probe makes its GPU the current one.
        return _core.cuda.trouble(gpu) or None


@functools.cache
def _warn_if_old(gpu: int) -> None:
    if not torch.version.hip and (capability := torch.cuda.get_device_capability(gpu)) < OLDEST_GPU:
        found, needed = ("{}.{}".format(*pair) for pair in (capability, OLDEST_GPU))
        warnings.warn(f"GPU {gpu} has compute capability {found}; below {needed}, our kernels are slow", stacklevel=2)


def resolve(forced: str, device: torch.device) -> str:
    """The back end for tensors on `device`, given the one that was forced, if any."""
    if not forced:
        if device.type != "cuda":
            return "cpu" if device.type == "cpu" else "reference"
        if reason := why_missing("triton"):
            raise RuntimeError(f'CUDA tensors need Triton, or `lf.backend("reference")`: {reason}')
        _warn_if_old(device.index)
        return "triton" if why_missing("cuda", device.index) else "cuda"
    wanted = "cpu" if forced == "cpu" or (forced == "triton" and interpreting() and device.type == "cpu") else "cuda"
    if forced != "reference" and device.type != wanted:
        raise RuntimeError(f"the {forced} back end cannot take tensors on {device}")
    if forced == "cuda" and (reason := why_missing(forced, device.index)):
        raise RuntimeError(f"the cuda back end cannot take tensors on {device}: {reason}")
    return forced


def instruction_set() -> str:
    return _core.instruction_sets()[_core.current_level()]


@contextmanager
def forced_instruction_set(name: str) -> Iterator[None]:
    """Run the CPU kernels of a lower instruction set, in every thread. For tests and benchmarks."""
    if name not in _core.instruction_sets():
        raise RuntimeError(f"this CPU has {', '.join(_core.instruction_sets())}, not {name}")
    before = _core.current_level()
    _core.set_level(_core.instruction_sets().index(name))
    try:
        yield
    finally:
        _core.set_level(before)
