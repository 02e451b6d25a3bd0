"""Sums whose bits depend neither on the run nor on the number of threads."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# A single long sum is cut into blocks of this many values, which is too few for torch to split among threads.
_BLOCK_VALUES = 4096


def ordered_sum(x: Tensor, dimension: int) -> Tensor:
    """Return `x.sum(dimension)`, added in a fixed order.

    Torch gives each output of a sum to one thread, which fixes the order. The exception is a long sum with a single
    output, which it splits among however many threads there are. So that case is turned into one with many outputs.
    """
    has_one_output = x.numel() == x.shape[dimension]
    if not has_one_output or x.numel() <= _BLOCK_VALUES:
        return x.sum(dimension)
    padding = -x.numel() % _BLOCK_VALUES
    block_sums = pad(x.flatten(), (0, padding)).view(-1, _BLOCK_VALUES).sum(1)
    total = block_sums.cumsum(0)[-1]  # Unlike `sum`, this is never split among a CPU's threads.
    return total.view(x.select(dimension, 0).shape)


def ordered_total(x: Tensor, per_item: bool = False) -> Tensor:
    """Return `x.sum()` in a fixed order, or with `per_item` one sum for each index of the first dimension."""
    # The compiler orders its own sums, and in a traced graph the padding would fix a size that should stay dynamic.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return x.flatten(1).sum(1) if per_item else x.sum()
    row_sums = ordered_sum(x, -1).unsqueeze(-1)
    return ordered_sum(row_sums.flatten(1 if per_item else 0), -1)


def runs(index: Tensor) -> tuple[Tensor, Tensor]:
    """Split a sorted index [P] into R runs of equal values.

    Return each run's value [R], and the offsets [R + 1] at which the runs start, followed by P.
    """
    values, lengths = torch.unique_consecutive(index, return_counts=True)
    return values, pad(lengths.cumsum(0), (1, 0))


def reduce_runs(values: Tensor, starts: Tensor, reduction: str = "sum") -> Tensor:
    """Reduce values [..., P] to [..., R] over the runs whose offsets `runs` returned.

    Unlike `index_add`, this uses no atomic additions, whose order would vary on a GPU.
    """
    # A GPU gives a run more than one thread only in a flat tensor. So the rows are joined, each with its own runs.
    leading_shape = values.shape[:-1]
    rows = leading_shape.numel()
    if rows > 1:
        row_offsets = values.shape[-1] * torch.arange(rows, device=values.device)
        ends = starts[1:] + row_offsets[:, None]
        starts = pad(ends.flatten(), (1, 0))
    reduced = torch.segment_reduce(values.flatten(), reduction, offsets=starts, unsafe=True)
    return reduced.view(*leading_shape, -1)
