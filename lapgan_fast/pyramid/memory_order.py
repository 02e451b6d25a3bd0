"""How a call's dimensions lie in memory, and which of them play which part in a step.

A step sees images [outer, inner, layers, rows, columns * channels], with any strides but along a row. The filtered
dimensions become layers, rows and columns. What follows the last of them in memory is the channels, and the other
dimensions are batch dimensions. Those have two indices, so that a mask [N, 1, H, W] can repeat over channels.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lapgan_fast.pyramid.programs import Recipe

# When one axis is filtered and each of its samples holds at least this many values, those are taken as a row, which
# fills the widest vector. Fewer are taken as channels.
_SHORTEST_ROW = 16


class Order(NamedTuple):
    """Positions of dimensions, from the slowest in memory to the fastest."""

    leading: tuple[int, ...]  # up to the last filtered one
    trailing: tuple[int, ...]  # the channels

    def dense_strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the strides of a tensor of this shape that lies in this order with no gaps."""
        strides = [0] * len(shape)
        stride: Any = 1  # or a symbol
        for dimension in reversed(self.leading + self.trailing):
            strides[dimension] = stride
            stride = stride * torch.sym_max(shape[dimension], 1)
        return tuple(strides)


def result_order(recipe: Recipe, shape: Sequence[int], strides: Sequence[int]) -> Order:
    """Return the order of the results of a call on this tensor: contiguous, or channels-last if the tensor is."""
    filtered = [dim + len(shape) for dim in recipe.dims]
    last = filtered[-1]
    batch_dims = [dimension for dimension in range(last) if dimension not in filtered]
    # A batch dimension that is the fastest in memory, as C is in a channels-last tensor, is taken as channels.
    interleaved = [
        dimension
        for dimension in batch_dims[recipe.per_item :]
        if shape[dimension] > 1 and strides[dimension] == 1 and strides[last] >= shape[dimension]
    ][-1:]
    batch_dims = [dimension for dimension in batch_dims if dimension not in interleaved]
    leading = sorted(batch_dims + filtered)
    # Each unbroken run of batch dimensions needs an index of its own, and a step has only two: outer and inner.
    # A loss for each item takes the outer one for the first dimension alone. If two are too few, all come first.
    batch_runs = sum(leading[leading.index(dimension) - 1] in filtered for dimension in batch_dims)
    if batch_runs + (recipe.per_item and 1 in batch_dims) > 2:
        leading = batch_dims + filtered
    return Order(tuple(leading), (*range(last + 1, len(shape)), *interleaved))


class Roles(NamedTuple):
    """The dimensions behind each index of a step."""

    outer: tuple[int, ...]
    inner: tuple[int, ...]
    layers: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    channels: tuple[int, ...]

    def counts(self, shape: Sequence[int]) -> list[int]:
        """Return the length of each index, for a tensor of this shape."""
        return [math.prod([shape[dimension] for dimension in role]) for role in self]

    def strides(self, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
        """Return the strides of outer, inner, layers and rows, or None if a step cannot read the tensor in place."""
        if _merged_stride(self.columns + self.channels, shape, strides, 1) != 1:
            return None
        merged: list[int] = []
        faster = self.columns + self.channels
        for role in (self.rows, self.layers, self.inner, self.outer):
            # An index with one value gets the stride that it would have with no gaps, which lets the loops merge.
            gapless = (merged[0] if merged else 1) * math.prod([shape[dimension] for dimension in faster])
            stride = _merged_stride(role, shape, strides, default=gapless)
            if stride is None:
                return None
            merged.insert(0, stride)
            faster = role
        return tuple(merged)


def _merged_stride(role: Sequence[int], shape: Sequence[int], strides: Sequence[int], default: int) -> int | None:
    """Return the one stride that walks these dimensions in order: None if none does, and `default` if any would."""
    varying = [dimension for dimension in role if shape[dimension] != 1]
    for slower, faster in zip(varying, varying[1:]):  # noqa: RUF007 (pairwise is slower)
        if strides[slower] != shape[faster] * strides[faster]:
            return None
    return strides[varying[-1]] if varying else default


def possible_roles(recipe: Recipe, order: Order, shape: Sequence[int]) -> list[Roles]:
    """Return every choice of roles that suits results in this order.

    They differ in where the outer index ends. The longest inner index comes first, since small images are grouped
    along it.
    """
    axes: list[tuple[int, ...]] = [(dim + len(shape),) for dim in recipe.dims]
    batch_dims = tuple(dimension for dimension in order.leading if (dimension,) not in axes)
    channels = order.trailing
    if len(axes) == 1 and math.prod([shape[dimension] for dimension in channels]) >= _SHORTEST_ROW:
        axes, channels = [*axes, channels], ()
    layers, rows, columns = [(), (), *axes][-3:]
    splits = [1] if recipe.per_item else range(max(len(batch_dims), 1))
    candidates = [Roles(batch_dims[:split], batch_dims[split:], layers, rows, columns, channels) for split in splits]
    dense = order.dense_strides(shape)
    return [roles for roles in candidates if 0 in shape or roles.strides(shape, dense) is not None]
