"""The `dims` and the sizes that users give, checked and put in the order of a Recipe."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

Dims = int | Sequence[int] | None
Size = int | Sequence[int]

MOST_AXES = 3


def as_integer(value: Any, name: str) -> int:
    """Return the argument `name` as an int, or as it is if it is a symbolic size. Refuse floats and bools."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[return-value]


def negative_dims(dims: Dims, shape: Sequence[int], name: str) -> list[int]:
    """Check `dims` against the shape of the argument `name`, and return them counted from the end, in their order."""
    if dims is None:
        if len(shape) < 2:
            raise ValueError(f"{name} must be [..., H, W], not {list(shape)}; for a signal, pass `dims=-1`")
        dims = (-2, -1)
    listed = dims if isinstance(dims, (tuple, list)) else [dims]
    given = [operator.index(as_integer(dim, "dims")) for dim in listed]
    if not all([-len(shape) <= dim < len(shape) for dim in given]):
        raise ValueError(f"dims is {dims}, but {name} has shape {list(shape)}")
    positions = [dim if dim < 0 else dim - len(shape) for dim in given]
    if not 1 <= len(positions) <= MOST_AXES or len(set(positions)) < len(positions):
        raise ValueError(f"dims must be one to {MOST_AXES} different dimensions, not {dims}")
    if any([shape[dim] == 0 for dim in positions]):
        raise ValueError(f"{name} must have a size of at least 1 along each filtered axis, not {list(shape)}")
    return positions


def size_of(shape: Sequence[int], dims: Sequence[int]) -> tuple[int, ...]:
    """Return the sides of `shape` along the filtered axes, in rising order of the axes."""
    return tuple([shape[dim] for dim in sorted(dims)])


def given_size(size: Size, dims: Sequence[int]) -> tuple[int, ...]:
    """Return a user's size in the order of `size_of`. It is one side for all axes, or one for each of `dims`."""
    sides = size if isinstance(size, (tuple, list, torch.Size)) else (size,) * len(dims)
    if len(sides) != len(dims):
        raise ValueError(f"a size is one integer, or one for each of the {len(dims)} filtered axes, not {size!r}")
    return tuple([as_integer(sides[dims.index(dim)], "size") for dim in sorted(dims)])


def resized(shape: Sequence[int], dims: Sequence[int], size: Sequence[int]) -> list[int]:
    """Return `shape` with other sides along the filtered axes. `size` is in the order of `size_of`."""
    result = list(shape)
    for dim, side in zip(sorted(dims), size):
        result[dim] = side
    return result


def broadcast(one: Sequence[int], other: Sequence[int], names: str) -> torch.Size:
    """Return the shape to which both broadcast. `names` says in the error whose shapes they are."""
    if any([a != b and a != 1 and b != 1 for a, b in zip(reversed(one), reversed(other))]):
        raise ValueError(f"{names} do not broadcast: {list(one)} and {list(other)}")
    if torch.compiler.is_compiling() or not all([type(side) is int for side in (*one, *other)]):
        return torch.broadcast_shapes(one, other)  # This takes symbolic and traced sizes, but is much slower.
    return torch.Size(one if one == other else np.broadcast_shapes(tuple(one), tuple(other)))
