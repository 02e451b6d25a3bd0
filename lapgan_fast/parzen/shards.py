"""Samples spread over the ranks of a process group. Every rank makes the same calls, with the same queries."""

import weakref
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from lapgan_fast.parzen.terms import Neighbours, Partial, closest, merge


class _Replicated(torch.autograd.Function):
    """A value that every rank holds. Each rank finds only its own samples' part of the gradient."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, shards: "Shards") -> Tensor:
        ctx.shards = shards
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("a sharded Parzen has first derivatives only")
        return torch.stack(_gathered(gradient, ctx.shards.group)).sum(0), None


def _gathered(value: Tensor, group: Any) -> list[Tensor]:
    """Every rank's value, in order. Our own keeps its gradient."""
    values = [torch.empty_like(value, memory_format=torch.contiguous_format) for _ in range(group.size())]
    distributed.all_gather(values, value.detach().contiguous(), group)
    values[group.rank()] = value
    return values


class Shards:
    """With no group, a single shard, for which each method returns what it is given."""

    def __init__(self, count: int, device: torch.device, group: Any) -> None:
        # A strong reference, from a result that the user still holds, would keep the group's threads running after
        # destroy_process_group. One of them can then abort the process as Python exits.
        self._group = None if group is None else weakref.ref(group)
        self.rank, self.counts = 0, [count]
        if group is not None:
            self.rank = group.rank()
            self.counts = [int(theirs) for theirs in _gathered(torch.tensor(self.counts, device=device), group)]
        self.start, self.total = sum(self.counts[: self.rank]), sum(self.counts)

    @property
    def group(self) -> Any:
        if self._group is None:
            return None
        if (group := self._group()) is None:
            raise RuntimeError("the process group of this Parzen has been destroyed")
        return group

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shards":
        """Nothing here changes, and a process group cannot be copied."""
        return self

    def replicated(self, value: Tensor) -> Tensor:
        return value if self.group is None else _Replicated.apply(value, self)

    def concatenated(self, values: Tensor) -> Tensor:
        """From a value for each of our samples to one for each of all."""
        if self.group is None:
            return values
        padded = torch.nn.functional.pad(values, (0, max(self.counts) - len(values)))
        return torch.cat([part[:count] for part, count in zip(_gathered(padded, self.group), self.counts)])

    def of_rank(self, rows: Tensor, rank: int, count: int) -> Tensor:
        """The `count` rows that one rank gives. Those of the others say only their type and their shape."""
        if self.group is None:
            return rows
        if rows.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("leave_one_out and sample have no gradient to sharded samples")
        theirs = rows.contiguous() if rank == self.rank else rows.new_empty(count, *rows.shape[1:])
        distributed.broadcast(theirs, group_src=rank, group=self.group)
        return theirs

    def merged(self, part: Partial) -> Partial:
        if self.group is None:
            return part
        return merge([*map(Partial, *(_gathered(field, self.group) for field in part if field is not None))])

    def closest(self, found: Neighbours) -> Neighbours:
        if self.group is None:
            return found
        index = torch.where(found.index < 0, found.index, found.index + self.start)
        parts = map(Neighbours, _gathered(found.distance, self.group), _gathered(index, self.group))
        return closest([*parts], index.shape[1])
