"""Reading CIFAR-10's pickles without running code. Only plain containers and arrays of bytes can be built."""

import codecs
import pickle
from collections.abc import Callable
from typing import IO, Any

import numpy as np


def load(file: IO[bytes]) -> Any:
    """Return the content of a pickle from Python 2 or 3. Raise an UnpicklingError if it names anything else."""
    return _ArrayUnpickler(file, encoding="latin1").load()


def _byte_dtype(code: str, *_: Any) -> np.dtype:
    if code != "u1":
        raise pickle.UnpicklingError(f"it holds an array of {code}, not of bytes")
    return np.dtype("u1", copy=True)  # The pickle goes on to set its state, which must not reach NumPy's shared one.


def _empty_array(*_: Any) -> np.ndarray:
    """Return an array for the pickle to fill, as protocols below 5 do."""
    return np.empty(0, np.uint8)


def _array_from_buffer(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    """Return an array as protocol 5 builds it."""
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _bytes_from_text(text: str, _encoding: str) -> bytes:
    """Return bytes as protocol 2 builds them."""
    encoded, _ = codecs.latin_1_encode(text)
    return encoded


def _refuse_ndarray(*_: Any) -> None:
    """Stand in for `ndarray`, which real files name but never call. A call could read a buffer as pointers."""
    raise pickle.UnpicklingError("it builds an array from raw memory")


# The names that a pickle may refer to, and what it gets in place of each.
_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "ndarray"): _refuse_ndarray,
    ("numpy", "dtype"): _byte_dtype,
    ("numpy.core.multiarray", "_reconstruct"): _empty_array,
    ("numpy.core.numeric", "_frombuffer"): _array_from_buffer,
    ("_codecs", "encode"): _bytes_from_text,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        key = (module.replace("numpy._core", "numpy.core"), name)  # NumPy 2 renamed the module.
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and loading never runs code")
        return _STAND_INS[key]
