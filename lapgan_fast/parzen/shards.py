"""Samples spread over the ranks of a process group. Every rank makes the same calls, with the same queries."""

import weakref
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from lapgan_fast.parzen.terms import Neighbours, Partial, closest, merge


class _Replicated(torch.autograd.Function):
    """The identity, for a value that all ranks hold. Each finds only its samples' part of the gradient, so they add."""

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
    """Return every rank's value, in the order of the ranks. Our own keeps its gradient."""
    values = [torch.empty_like(value, memory_format=torch.contiguous_format) for _ in range(group.size())]
    distributed.all_gather(values, value.detach().contiguous(), group)
    values[group.rank()] = value
    return values


class Shards:
    """How many samples each rank holds. With no group there is one shard, and each method returns what it is given."""

    def __init__(self, count: int, device: torch.device, group: Any) -> None:
        # A strong reference, from a result that the user still holds, would keep the group's threads running after
        # destroy_process_group. One of them can then abort the process as Python exits.
        self._group = None if group is None else weakref.ref(group)
        self.rank = 0
        self.counts = [count]
        if group is not None:
            self.rank = group.rank()
            all_counts = _gathered(torch.tensor([count], device=device), group)
            self.counts = [int(shard_count) for shard_count in all_counts]
        self.start = sum(self.counts[: self.rank])  # The position of our first sample among those of all ranks.
        self.total = sum(self.counts)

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
        """Mark an input that is the same on every rank, so that backward sums its gradient over the ranks."""
        return value if self.group is None else _Replicated.apply(value, self)

    def concatenated(self, values: Tensor) -> Tensor:
        """Given a value for each of our own samples, return one for each sample of all ranks."""
        if self.group is None:
            return values
        padded = torch.nn.functional.pad(values, (0, max(self.counts) - len(values)))
        return torch.cat([part[:count] for part, count in zip(_gathered(padded, self.group), self.counts)])

    def broadcast(self, rows: Tensor, rank: int, count: int) -> Tensor:
        """Return the `count` rows that `rank` passes. The other ranks' `rows` give only the type and a row's shape."""
        if self.group is None:
            return rows
        if rows.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("leave_one_out and sample have no gradient to sharded samples")
        shared = rows.contiguous() if rank == self.rank else rows.new_empty(count, *rows.shape[1:])
        distributed.broadcast(shared, group_src=rank, group=self.group)
        return shared

    def merged(self, part: Partial) -> Partial:
        """Given the sum over our own samples, return the sum over those of all ranks."""
        if self.group is None:
            return part
        gathered_fields = [_gathered(field, self.group) for field in part if field is not None]
        return merge([Partial(*fields) for fields in zip(*gathered_fields)])

    def closest(self, found: Neighbours) -> Neighbours:
        """Given the nearest of our own samples, return the nearest of all, with indices that run over all shards."""
        if self.group is None:
            return found
        # A query that is not finite keeps its index of -1.
        index = torch.where(found.index < 0, found.index, found.index + self.start)
        distances = _gathered(found.distance, self.group)
        indices = _gathered(index, self.group)
        return closest(list(map(Neighbours, distances, indices)), k=index.shape[1])
