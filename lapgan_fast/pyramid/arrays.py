"""NumPy arrays as the arguments and the results of pyramid ops."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # a Tensor or a NumPy array; results are of the same kind as the first argument

_MOST_CHANNELS = 4  # A last dimension of up to this many, as in RGBA, is suspected of holding colours.


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def tensor(value: Any, name: str) -> Tensor:
    """Return the argument `name` as a tensor. It shares an array's memory if torch can describe the layout."""
    if isinstance(value, Tensor):
        return value
    if not is_array(value):
        raise TypeError(f"{name} must be a torch.Tensor or a NumPy array, not {type(value).__name__}")
    if type(value).__name__ == "MaskedArray":  # by name, since importing numpy.ma takes longer than this package
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; fill it first")
    if not (value.dtype.isnative and value.flags.aligned) or min(value.strides, default=0) < 0:
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    # Unlike from_numpy, from_dlpack takes a read-only array without a warning. We never write to an input.
    return torch.from_numpy(value) if value.flags.writeable else torch.from_dlpack(value)


def image(value: Any, dims: Any, name: str) -> Tensor:
    """Do as `tensor` does, but refuse an array that looks like [..., H, W, C] unless `dims` is given.

    The default axes would filter its width and its colours, which gives nonsense of a believable shape.
    """
    if isinstance(value, Tensor):
        return value
    if dims is None and is_array(value) and value.ndim >= 3 and value.shape[-1] <= _MOST_CHANNELS < value.shape[-2]:
        raise ValueError(
            f"{name} of shape {list(value.shape)} looks like [..., H, W, C]: pass `dims=(-3, -2)` if it is, "
            "or `dims=(-2, -1)` if its last two dimensions are the height and the width"
        )
    return tensor(value, name)


def torch_type(dtype: Any) -> torch.dtype | None:
    """Return a torch or NumPy dtype as a torch dtype. None stays None."""
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else torch.from_numpy(np.empty(0, dtype)).dtype
