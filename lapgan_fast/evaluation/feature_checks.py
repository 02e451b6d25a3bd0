"""The checks that every score on features applies to its arguments."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.inputs import ArrayLike
from lapgan_fast.parzen.samples import value_range


def checked_features(sets: Mapping[str, ArrayLike], min_rows: int = 2) -> list[Tensor]:
    """Return the sets as finite, contiguous floats [N, F] of one type, on the first set's device.

    The keys of `sets` are the names that error messages use.
    """
    tensors = {name: inputs.tensor(values, name).detach() for name, values in sets.items()}
    first = next(iter(tensors.values()))
    if any(rows.ndim != 2 or len(rows) < min_rows or rows.shape[1:] != first.shape[1:] for rows in tensors.values()):
        shapes = ", ".join(f"{name} {list(rows.shape)}" for name, rows in tensors.items())
        raise ValueError(f"features must be [N, F] with one F and at least {min_rows} rows, not {shapes}")
    for name, rows in tensors.items():
        lowest, highest = value_range(rows)
        if not (math.isfinite(lowest) and math.isfinite(highest)):
            raise ValueError(f"features must be finite, and those of {name} are not")
    has_float64 = any(rows.dtype == torch.float64 for rows in tensors.values())
    dtype = torch.float64 if has_float64 else torch.float32
    return [rows.to(first.device, dtype).contiguous() for rows in tensors.values()]
