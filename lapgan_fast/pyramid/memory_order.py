"""How a call's dimensions lie in memory, and which of them play which part in a step.

A step sees images [outer, inner, layers, rows, columns * channels], with any strides but along a row. The filtered
dimensions become layers, rows and columns. What follows the last of them in memory is the channels, and the other
dimensions count the images.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lapgan_fast.pyramid.programs import Recipe

# Along a single axis, this many values behind each sample are a row of their own, and fewer are channels.
_SHORTEST_ROW = 16


class Order(NamedTuple):
    """Positions of dimensions, from the slowest in memory to the fastest."""

    leading: tuple[int, ...]  # up to the last filtered one
    trailing: tuple[int, ...]

    def dense_strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        strides = [0] * len(shape)
        stride: Any = 1  # or a symbol
        for dimension in reversed(self.leading + self.trailing):
            strides[dimension] = stride
            stride = stride * torch.sym_max(shape[dimension], 1)
        return tuple(strides)


def result_order(recipe: Recipe, shape: Sequence[int], strides: Sequence[int]) -> Order:
    """For the results of a call on this tensor: contiguous, or with its channels last if they are so in the tensor."""
    filtered = [dim + len(shape) for dim in recipe.dims]
    last = filtered[-1]
    counting = [dimension for dimension in range(last) if dimension not in filtered]
    interleaved = [
        dimension
        for dimension in counting[recipe.per_item :]
        if shape[dimension] > 1 and strides[dimension] == 1 and strides[last] >= shape[dimension]
    ][-1:]
    counting = [dimension for dimension in counting if dimension not in interleaved]
    leading = sorted(counting + filtered)
    # Each unbroken run of dimensions that count images needs an index of its own, and there are only two.
    runs = sum(leading[leading.index(dimension) - 1] in filtered for dimension in counting)
    if runs + (recipe.per_item and 1 in counting) > 2:
        leading = counting + filtered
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
        return [math.prod([shape[dimension] for dimension in role]) for role in self]

    def strides(self, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
        """Of the outer and the inner index, the layers and the rows, if a step can read such a tensor in place."""
        if _merged_stride(self.columns + self.channels, shape, strides, 1) != 1:
            return None
        merged: list[int] = []
        # An index with one value gets the stride that it would have with no gaps, which lets the loops merge.
        for role, faster in zip(self[3::-1], (self.columns + self.channels, *self[3:0:-1])):
            gapless = (merged[0] if merged else 1) * math.prod([shape[dimension] for dimension in faster])
            stride = _merged_stride(role, shape, strides, gapless)
            if stride is None:
                return None
            merged.insert(0, stride)
        return tuple(merged)


def _merged_stride(role: Sequence[int], shape: Sequence[int], strides: Sequence[int], default: int) -> int | None:
    """The one stride that walks these dimensions in order, if there is one."""
    real = [dimension for dimension in role if shape[dimension] != 1]
    for slower, faster in zip(real, real[1:]):  # noqa: RUF007 (pairwise is slower)
        if strides[slower] != shape[faster] * strides[faster]:
            return None
    return strides[real[-1]] if real else default


def possible_roles(recipe: Recipe, order: Order, shape: Sequence[int]) -> list[Roles]:
    """All that suit results in this order. They differ in where the outer index ends, and a long inner one is best."""
    axes: list[tuple[int, ...]] = [(dim + len(shape),) for dim in recipe.dims]
    counting = tuple(dimension for dimension in order.leading if (dimension,) not in axes)
    channels = order.trailing
    if len(axes) == 1 and math.prod([shape[dimension] for dimension in channels]) >= _SHORTEST_ROW:
        axes, channels = [*axes, channels], ()
    layers, rows, columns = [(), (), *axes][-3:]
    splits = [1] if recipe.per_item else range(max(len(counting), 1))
    candidates = [Roles(counting[:split], counting[split:], layers, rows, columns, channels) for split in splits]
    dense = order.dense_strides(shape)
    return [roles for roles in candidates if 0 in shape or roles.strides(shape, dense) is not None]
