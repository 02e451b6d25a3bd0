"""The `dims` and the sizes that users give, checked and put in the order of a Recipe."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

Dims = int | Sequence[int] | None
Size = int | Sequence[int]

MOST_AXES = 3


def whole(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[return-value]


def from_the_end(dims: Dims, shape: Sequence[int], name: str) -> list[int]:
    """Negative positions, in the order given."""
    if dims is None:
        if len(shape) < 2:
            raise ValueError(f"{name} must be [..., H, W], not {list(shape)}; for a signal, pass dims=-1")
        dims = (-2, -1)
    given = [operator.index(whole(dim, "dims")) for dim in (dims if isinstance(dims, (tuple, list)) else [dims])]
    if not all([-len(shape) <= dim < len(shape) for dim in given]):
        raise ValueError(f"dims is {dims}, but {name} has shape {list(shape)}")
    positions = [dim if dim < 0 else dim - len(shape) for dim in given]
    if not 1 <= len(positions) <= MOST_AXES or len(set(positions)) < len(positions):
        raise ValueError(f"dims must be one to {MOST_AXES} different dimensions, not {dims}")
    if any([shape[dim] == 0 for dim in positions]):
        raise ValueError(f"{name} must have a size of at least 1 along each filtered axis, not {list(shape)}")
    return positions


def size_of(shape: Sequence[int], dims: Sequence[int]) -> tuple[int, ...]:
    """Along the axes in rising order."""
    return tuple([shape[dim] for dim in sorted(dims)])


def given_size(size: Size, dims: Sequence[int]) -> tuple[int, ...]:
    """One side for all axes, or one for each in the order of `dims`, as sides along the axes in rising order."""
    sides = size if isinstance(size, (tuple, list, torch.Size)) else (size,) * len(dims)
    if len(sides) != len(dims):
        raise ValueError(f"a size is one integer, or one for each of the {len(dims)} filtered axes, not {size!r}")
    return tuple([whole(sides[dims.index(dim)], "size") for dim in sorted(dims)])


def resized(shape: Sequence[int], dims: Sequence[int], size: Sequence[int]) -> list[int]:
    """`shape`, with `size` along the axes in rising order."""
    result = list(shape)
    for dim, side in zip(sorted(dims), size):
        result[dim] = side
    return result


def broadcast(one: Sequence[int], other: Sequence[int], names: str) -> torch.Size:
    if any([a != b and a != 1 and b != 1 for a, b in zip(reversed(one), reversed(other))]):
        raise ValueError(f"{names} do not broadcast: {list(one)} and {list(other)}")
    return torch.broadcast_shapes(one, other)
