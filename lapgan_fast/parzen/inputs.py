"""From what users pass to checked tensors."""

import math
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import dispatch, files
from lapgan_fast.checks import require

Array = Tensor | np.ndarray
Sigma = float | Array

_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.uint8)
_CHUNK_VALUES = 2**24


def tensor(values: Array, name: str) -> Tensor:
    """The same memory wherever torch can address it, so a memory map stays on disk."""
    if isinstance(values, np.ndarray) and is_compiling():
        values = torch.from_numpy(values)
    elif isinstance(values, np.ndarray):
        if not values.dtype.isnative or any(stride < 0 or stride % values.itemsize for stride in values.strides):
            values = values.astype(values.dtype.newbyteorder("="), order="C")
        with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which we never write
            values = torch.from_numpy(values)
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(values).__name__}")
    if values.dtype not in _TYPES:
        raise TypeError(f"{name} must be floating point or uint8, not {values.dtype}")
    if values.ndim == 0 or 0 in values.shape[1:]:
        raise ValueError(f"{name} must be [count, ...] with at least one value in a row, not {list(values.shape)}")
    return values


def rows(values: Tensor) -> Tensor:
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))


def is_one_array(samples: Array | Iterable[Array]) -> bool:
    return isinstance(samples, (Tensor, np.ndarray)) or not isinstance(samples, Iterable)


def copied(samples: Array) -> Tensor:
    """A memory map may exceed memory, so its copy goes to a temporary file."""
    values = tensor(samples, "samples")
    if isinstance(samples, np.memmap):
        return joined(iter(values.split(max(1, _CHUNK_VALUES // math.prod(values.shape[1:])))))
    return values.clone()


@dispatch.without_autocast
def joined(samples: Array | Iterable[Array]) -> Tensor:
    """Chunks become one array: in memory if they are a list of tensors, and else in a temporary file."""
    if is_one_array(samples):
        return tensor(samples, "samples")  # type: ignore[arg-type]
    if isinstance(samples, (list, tuple)) and samples and all(isinstance(chunk, Tensor) for chunk in samples):
        chunks = [tensor(chunk, "a chunk of samples") for chunk in samples]
        return torch.cat([_like(chunks[0], chunk) for chunk in chunks])
    with tempfile.TemporaryFile() as file:
        model, count = None, 0
        for given in samples:
            chunk = tensor(given, "a chunk of samples")
            if chunk.requires_grad:
                raise ValueError("chunks of samples that need gradients must come as a list of tensors")
            model = chunk.new_empty(0, *chunk.shape[1:]) if model is None else model
            with files.writing(Path(tempfile.gettempdir(), "the temporary file of samples")):
                file.write(_like(model, chunk).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
                file.flush()
            count += len(chunk)
        if model is None:
            raise ValueError("samples has no chunks")
        stored = torch.from_numpy(np.memmap(file, np.uint8, "r+")).view(model.dtype) if count else model
        return stored.view(count, *model.shape[1:]).to(model.device)


def _like(model: Tensor, chunk: Tensor) -> Tensor:
    if (chunk.dtype, chunk.shape[1:]) != (model.dtype, model.shape[1:]):
        found = [f"{values.dtype} {list(values.shape[1:])}" for values in (model, chunk)]
        raise ValueError(f"chunks of samples must have one type and shape, not {found[0]} and {found[1]}")
    return chunk


def check_match(x: Tensor, samples: Tensor, shape: Any) -> None:
    """`shape` is that of one sample."""
    if x.shape[1:] != shape:
        raise ValueError(f"a row of x has shape {list(x.shape[1:])}, but one of samples has {list(shape)}")
    if x.is_floating_point() != samples.is_floating_point():
        raise TypeError(f"x is {x.dtype} but samples is {samples.dtype}; convert one, so that both have one scale")
    if x.device != samples.device:
        raise ValueError(f"x is on {x.device} but samples is on {samples.device}")


@dispatch.without_autocast
def float64(values: Any, device: torch.device) -> Tensor:
    if isinstance(values, (list, tuple)) and any([isinstance(value, Tensor) for value in values]):
        return torch.stack([float64(value, device) for value in values])  # as_tensor would drop their gradients
    return torch.as_tensor(values, dtype=torch.float64, device=device)


def bandwidths(values: Any, device: torch.device, name: str) -> Tensor:
    if isinstance(values, float) and not is_compiling() and 1e-100 <= values <= 1e100:  # No wait for the device.
        return torch.full((), values, dtype=torch.float64, device=device)
    sigma = float64(values, device)
    require(((sigma >= 1e-100) & (sigma <= 1e100)).all(), f"{name} must be positive and finite (1e-100 to 1e100)")
    return sigma


def sigma(value: Sigma, queries: int, samples: int, device: torch.device) -> Tensor:
    """[1, 1], [M, 1] or [1, N]."""
    result = bandwidths(value, device, "sigma")
    if result.ndim == 0:
        return result.view(1, 1)
    if result.shape != (1, 1) and result.shape != (queries, 1) and result.shape != (1, samples):
        raise ValueError(
            f"sigma must be a scalar, [{queries}, 1] (per query) or [1, {samples}] (per sample), "
            f"not {list(result.shape)}"
        )
    return result


def log_weights(values: Any, shapes: list[tuple[int, ...]], device: torch.device) -> Tensor:
    result = float64(values, device)
    if not any([result.shape == shape for shape in shapes]):
        raise ValueError(f"log_weights must have shape {list(shapes[0])}, not {list(result.shape)}")
    require((result < torch.inf).all(), "log_weights must not be NaN or +inf")
    return result


def tolerance(tol: float | None, x: Tensor, samples: Tensor) -> float:
    if tol is None:
        return 1e-12 if torch.float64 in (x.dtype, samples.dtype) else 1e-4
    if not 0 <= tol <= 1:
        raise ValueError(f"tol must be between 0 and 1, not {tol}")
    return float(tol)
