"""Turning what users pass into checked tensors: queries, samples, bandwidths, weights and tolerances."""

import math
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import dispatch, files
from lapgan_fast.checks import require
from lapgan_fast.parzen import soundness


class SupportsArray(Protocol):
    def __array__(self) -> np.ndarray: ...


Array = Tensor | np.ndarray
# Also nested lists of numbers, and whatever NumPy can convert, such as a DataFrame.
ArrayLike = Array | Sequence[Any] | SupportsArray
Sigma = float | ArrayLike

# The types that the back ends read in place.
_NATIVE_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.uint8)
# A memory map is copied this many values at a time, which bounds the memory that the copy takes.
_CHUNK_VALUES = 2**24
# Between these limits, 1 / sigma^2 stays far inside the range of float64.
_LEAST_SIGMA = 1e-100
_MOST_SIGMA = 1e100
_LARGEST_EXACT_INTEGER = 2**53  # in float64


def tensor(values: ArrayLike, name: str) -> Tensor:
    """Return the values as a tensor [count, ...] of floats or uint8. `name` is the argument's, for errors.

    The tensor shares their memory wherever torch can address it, so a memory map stays on disk.
    """
    if not isinstance(values, Tensor):
        values = _from_numpy(values, name)
    if values.dtype not in _NATIVE_TYPES:
        values = _integers_as_floats(values, name)
    if values.ndim == 0 or 0 in values.shape[1:]:
        raise ValueError(f"{name} must be [count, ...] with at least one value in a row, not {list(values.shape)}")
    return values


def _from_numpy(values: Any, name: str) -> Tensor:
    if is_compiling():
        return torch.from_numpy(values) if isinstance(values, np.ndarray) else torch.tensor(values, dtype=torch.float64)
    array = values if isinstance(values, np.ndarray) else _as_array(values, name)
    if array.dtype.kind not in "buif":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    has_odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if has_odd_strides or not array.dtype.isnative:  # Torch can address neither.
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings(action="ignore"):  # Torch warns of read-only arrays, but we never write to one.
        return torch.from_numpy(array)


def _as_array(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        # A DataFrame whose columns differ in kind gives Python objects.
        return array.astype(np.float64) if array.dtype == object and array.ndim else array
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers, in rows of one shape ({error})") from error


def _integers_as_floats(values: Tensor, name: str) -> Tensor:
    """Return integers as float32 if their type has at most 16 bits, and else as float64, so that they stay exact."""
    if values.is_complex() or values.is_floating_point():
        raise TypeError(f"{name} must hold integers, or floats of 16 to 64 bits, not {values.dtype}")
    if values.element_size() <= 2:
        return values.float()
    floats = values.double()
    require((floats.abs() < _LARGEST_EXACT_INTEGER).all(), f"{name} has integers too large for float64 to hold exactly")
    return floats


def rows(values: Tensor) -> Tensor:
    """Flatten values [count, ...] to [count, D]."""
    return values if values.ndim == 2 else values.reshape(values.shape[0], math.prod(values.shape[1:]))


def _is_array(values: Any) -> bool:
    return isinstance(values, (Tensor, np.ndarray)) or (hasattr(values, "__array__") and not np.isscalar(values))


def is_one_array(samples: Any) -> bool:
    """Whether the samples are one array, and not chunks. A list is chunks if it holds arrays."""
    if isinstance(samples, Tensor):
        return True
    if isinstance(samples, (list, tuple)):
        return bool(samples) and not _is_array(samples[0])
    return _is_array(samples) or not isinstance(samples, Iterable)


class Columns:
    """The names of the samples' columns, if they came as DataFrames.

    Columns are matched by position, so the same ones in another order would silently give wrong distances.
    """

    def __init__(self, names: list[str] | None = None) -> None:
        self.names = names

    def check(self, values: Any, name: str) -> None:
        """Raise if the values are a DataFrame with other columns than the samples'."""
        if self.names is not None and (found := _column_names(values)) not in (None, self.names):
            raise ValueError(f"{name} has the columns {found}, but the samples have {self.names}")

    def checked_chunk(self, chunk: Any) -> Any:
        """Return a chunk of samples as it is, after checking its columns. The first DataFrame sets the names."""
        self.check(chunk, "a chunk")
        self.names = self.names or _column_names(chunk)
        return chunk


def _column_names(values: Any) -> list[str] | None:
    if isinstance(values, (Tensor, np.ndarray)) or not hasattr(values, "columns"):
        return None
    return [str(column) for column in values.columns]


def read_samples(samples: Any, columns: Columns, copy: bool) -> Tensor:
    """Return the samples as one tensor [N, ...], and note the names of their columns in `columns`."""
    if is_one_array(samples):
        columns.names = _column_names(samples)
        return _copied(samples) if copy else tensor(samples, "samples")
    chunks = map(columns.checked_chunk, samples)
    return concatenated(list(chunks) if isinstance(samples, (list, tuple)) else chunks)


def _copied(samples: ArrayLike) -> Tensor:
    values = tensor(samples, "samples")
    if not isinstance(samples, np.memmap):
        return values.clone()
    # A memory map may exceed memory, so its copy goes to a temporary file.
    chunk_rows = max(1, _CHUNK_VALUES // math.prod(values.shape[1:]))
    return _joined_in_a_file(values.split(chunk_rows))


@dispatch.without_autocast
def concatenated(samples: ArrayLike | Iterable[ArrayLike]) -> Tensor:
    """Return an array or its chunks as one tensor. A list of tensors is joined in memory, other chunks in a file."""
    if is_one_array(samples):
        return tensor(samples, "samples")  # type: ignore[arg-type]
    if isinstance(samples, (list, tuple)) and samples and all(isinstance(chunk, Tensor) for chunk in samples):
        chunks = [tensor(chunk, "a chunk of samples") for chunk in samples]
        for chunk in chunks:
            _require_alike(chunks[0], chunk)
        return torch.cat(chunks)
    return _joined_in_a_file(samples)  # type: ignore[arg-type]


def _joined_in_a_file(chunks: Iterable[ArrayLike]) -> Tensor:
    """Write the chunks to a temporary file, and map it. The file has no name, and goes when the tensor does."""
    template = None  # It has no rows, and the type, shape and device of the first chunk.
    count = 0
    with tempfile.TemporaryFile() as file:
        for given in chunks:
            chunk = tensor(given, "a chunk of samples")
            if chunk.requires_grad:
                raise ValueError("chunks of samples that need gradients must come as a list of tensors")
            if template is None:
                template = chunk.new_empty(0, *chunk.shape[1:])
            _require_alike(template, chunk)
            chunk_bytes = chunk.cpu().contiguous().view(-1).view(torch.uint8)
            with files.writing(Path(tempfile.gettempdir(), "the temporary file of samples")):
                file.write(chunk_bytes.numpy().data)
                file.flush()
            count += len(chunk)
        if template is None:
            raise ValueError("samples has no chunks")
        if count == 0:  # An empty file cannot be mapped.
            return template
        mapped = torch.from_numpy(np.memmap(file, np.uint8, "r+"))
        return mapped.view(template.dtype).view(count, *template.shape[1:]).to(template.device)


def _require_alike(first: Tensor, chunk: Tensor) -> None:
    if chunk.dtype != first.dtype or chunk.shape[1:] != first.shape[1:]:
        found = [f"{values.dtype} {list(values.shape[1:])}" for values in (first, chunk)]
        raise ValueError(f"chunks of samples must have one type and shape, not {found[0]} and {found[1]}")


def check_match(x: Tensor, samples: Tensor, shape: Any, device: torch.device) -> None:
    """Raise unless each query has the `shape` of one sample, the samples' scale, and the `device` of the work."""
    if x.shape[1:] != shape:
        raise ValueError(f"a row of x has shape {list(x.shape[1:])}, but one of samples has {list(shape)}")
    if x.is_floating_point() != samples.is_floating_point():
        which = "samples" if x.is_floating_point() else "x"
        raise TypeError(f"of x and samples, only {which} is uint8; convert one, so that both have one scale")
    if x.device != device:
        raise ValueError(f"x is on {x.device} but samples is on {device}")


@dispatch.without_autocast
def _float64(values: Any, device: torch.device) -> Tensor:
    """Return bandwidths or weights as a float64 tensor on the device, with any gradients that they have."""
    if isinstance(values, (list, tuple)) and any([isinstance(value, Tensor) for value in values]):
        return torch.stack([_float64(value, device) for value in values])  # as_tensor would drop their gradients.
    if not isinstance(values, (Tensor, np.ndarray, int, float, list, tuple)) and _is_array(values):
        values = np.array(values, np.float64)  # Torch would read a Series by its labels.
    return torch.as_tensor(values, dtype=torch.float64, device=device)


def is_valid_number(sigma: Any) -> bool:
    """Whether this is a plain number that is a valid bandwidth, so that no device need be waited for to check it."""
    return isinstance(sigma, (int, float)) and not is_compiling() and _LEAST_SIGMA <= sigma <= _MOST_SIGMA


def bandwidths(values: Any, device: torch.device, name: str) -> Tensor:
    """Return bandwidths of any shape as float64 on the device, and raise unless all are in range."""
    if is_valid_number(values):
        return torch.full((), float(values), dtype=torch.float64, device=device)
    if isinstance(values, (list, tuple)) and values and all([is_valid_number(value) for value in values]):
        on_host = torch.tensor(values, dtype=torch.float64, device="cpu")
        # Of copies that do not block, only one to a CUDA device is sure to have read its source when it returns.
        return on_host.to(device, non_blocking=device.type == "cuda")
    sigma = _float64(values, device)
    in_range = (sigma >= _LEAST_SIGMA) & (sigma <= _MOST_SIGMA)
    require(in_range.all(), f"{name} must be positive and finite (1e-100 to 1e100)")
    return sigma


def sigma(value: Sigma, queries: int, samples: int, device: torch.device) -> Tensor:
    """Return a checked `sigma` as [1, 1], [M, 1] or [1, N]. Further axes of one, as in [M, 1, 1, 1], are dropped."""
    given = bandwidths(value, device, "sigma")
    if given.ndim == 0:
        return given.view(1, 1)
    has_further_axes = given.ndim > 2 and all([size == 1 for size in given.shape[1:]])
    result = given.flatten(1) if has_further_axes else given
    if result.shape != (1, 1) and result.shape != (queries, 1) and result.shape != (1, samples):
        raise ValueError(
            f"sigma must be a scalar, [{queries}, 1, ...] (per query) or [1, {samples}] (per sample), "
            f"not {list(given.shape)}"
        )
    return result


def log_weights(values: Any, shapes: list[tuple[int, ...]], device: torch.device) -> Tensor:
    """Return checked log-weights in float64. They must have one of these shapes, and errors name the first."""
    result = _float64(values, device)
    if not any([result.shape == shape for shape in shapes]):
        raise ValueError(f"log_weights must have shape {list(shapes[0])}, not {list(result.shape)}")
    require((result < torch.inf).all(), "log_weights must not be NaN or +inf")
    return result


def tolerance(tol: float | None, x: Tensor, samples: Tensor) -> float:
    """Return a checked `tol`, or the default for the types of these inputs."""
    if tol is None:
        return soundness.DOUBLE_TOL if torch.float64 in (x.dtype, samples.dtype) else soundness.DEFAULT_TOL
    if not 0 <= tol <= 1:
        raise ValueError(f"tol must be between 0 and 1, not {tol}")
    return float(tol)
