"""Who does what under torchrun.

In training, each level goes to its own rank, and ranks that outnumber the levels share them. In scoring, each rank
takes a part of the rows.
"""

import datetime
import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

# A rank that has finished its levels waits for the slowest, for longer than torch's usual timeout would let it.
_TIMEOUT = datetime.timedelta(days=30)


@dataclass(frozen=True)
class RankGroup:
    """The ranks that train one level. Rank 0 of the group writes the level's files."""

    group: Any = None
    rank: int = 0
    size: int = 1

    def data_parallel(self, module: nn.Module) -> nn.Module:
        """Wrap the module so that its gradients are averaged over the group."""
        if self.size == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, process_group=self.group, broadcast_buffers=False)

    def total(self, values: Tensor) -> Tensor:
        """Sum the values over the group, in place."""
        if self.size > 1:
            distributed.all_reduce(values, group=self.group)
        return values


@dataclass(frozen=True)
class World:
    """All the processes, as one of them sees it."""

    rank: int
    size: int
    device: torch.device

    @property
    def group(self) -> Any:
        return distributed.group.WORLD if self.size > 1 else None

    def share(self, count: int) -> slice:
        """Return this rank's part of `count` rows."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gathered(self, value: Any) -> list[Any]:
        """Return every rank's value, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier()

    def assign(self, levels: Sequence[int]) -> tuple[list[int], RankGroup]:
        """Return the levels that this rank trains, and the ranks that it shares them with. Every rank must call it."""
        if self.size <= len(levels):
            return list(levels[self.rank :: self.size]), RankGroup()
        members = [list(range(first, self.size, len(levels))) for first in range(len(levels))]
        groups = [distributed.new_group(ranks, timeout=_TIMEOUT) for ranks in members]
        rank_in_group, ours = divmod(self.rank, len(levels))
        return [levels[ours]], RankGroup(groups[ours], rank=rank_in_group, size=len(members[ours]))


@contextmanager
def process_group(device: torch.device) -> Iterator[World]:
    """Join the processes that torchrun started, or else stand alone. A GPU with no index means the local rank's."""
    starts_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if device.type == "cuda" and device.index is None:
        index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
        device = torch.device("cuda", index)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if starts_group:
            # Torch's optimisers import this module, whose default arguments would keep a group that already exists
            # alive for ever. A thread of that group can then abort the process as Python exits.
            importlib.import_module("torch.distributed.nn.functional")
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
        if distributed.is_available() and distributed.is_initialized():
            yield World(distributed.get_rank(), distributed.get_world_size(), device)
        else:
            yield World(rank=0, size=1, device=device)
        # This is skipped after a failure, because under NCCL it waits for the other ranks, which are waiting for this
        # one. The failed rank just exits, and torchrun then stops the others.
        if starts_group:
            distributed.destroy_process_group()
