"""Sums whose bits depend neither on the run nor on the number of threads."""

import torch
from torch import Tensor

_PIECE = 4096


def ordered_sum(x: Tensor, dimension: int) -> Tensor:
    """`x.sum(dimension)`. torch gives each output to one thread, unless there is a single, long one."""
    if x.numel() != x.shape[dimension] or x.numel() <= _PIECE:
        return x.sum(dimension)
    pieces = torch.nn.functional.pad(x.flatten(), (0, -x.numel() % _PIECE)).view(-1, _PIECE)
    return pieces.sum(1).cumsum(0)[-1].view(x.select(dimension, 0).shape)


def ordered_total(x: Tensor, per_item: bool = False) -> Tensor:
    """`x.sum()`, or with `per_item` a sum for each index of the first dimension."""
    # The compiler orders its own sums, and in a traced graph padding would fix a dynamic size.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return x.flatten(1).sum(1) if per_item else x.sum()
    rows = ordered_sum(x, -1)
    return ordered_sum(rows.unsqueeze(-1).flatten(int(per_item)), -1)


def runs(index: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct values [R] of a sorted index, and where their runs start and end [R + 1]."""
    values, counts = torch.unique_consecutive(index, return_counts=True)
    return values, torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def reduce_runs(values: Tensor, starts: Tensor, reduction: str = "sum") -> Tensor:
    """[..., P] to [..., R], for runs that cover P. Unlike index_add, it uses no atomics."""
    # Flat, because only then does a GPU give a run more than one thread.
    if (rows := values.shape[:-1].numel()) > 1:
        ends = starts[1:] + values.shape[-1] * torch.arange(rows, device=values.device)[:, None]
        starts = torch.nn.functional.pad(ends.flatten(), (1, 0))
    return torch.segment_reduce(values.flatten(), reduction, offsets=starts, unsafe=True).view(*values.shape[:-1], -1)
