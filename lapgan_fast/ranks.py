"""Who does what under torchrun.

In training, levels go to different ranks, and ranks that outnumber levels share them. In scoring, rows do.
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

# A rank that has finished its levels waits for the slowest.
_PATIENCE = datetime.timedelta(days=30)


@dataclass(frozen=True)
class RankGroup:
    """The ranks that train one level. Rank 0 of a team writes its files."""

    group: Any = None
    rank: int = 0
    size: int = 1

    def share(self, module: nn.Module) -> nn.Module:
        if self.size == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, process_group=self.group, broadcast_buffers=False)

    def total(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values, group=self.group)
        return values


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def group(self) -> Any:
        return distributed.group.WORLD if self.size > 1 else None

    def share(self, count: int) -> slice:
        """This rank's part of so many rows."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gathered(self, value: Any) -> list[Any]:
        """Every rank's value, in order."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier()

    def assign(self, levels: Sequence[int]) -> tuple[list[int], RankGroup]:
        """This rank's levels and team. Every rank must call it."""
        if self.size <= len(levels):
            return list(levels[self.rank :: self.size]), RankGroup()
        members = [list(range(first, self.size, len(levels))) for first in range(len(levels))]
        groups = [distributed.new_group(ranks, _PATIENCE) for ranks in members]
        position, ours = divmod(self.rank, len(levels))
        return [levels[ours]], RankGroup(groups[ours], position, len(members[ours]))


@contextmanager
def process_group(device: torch.device) -> Iterator[World]:
    """The processes that torchrun started, or this one alone. A GPU with no index is the local rank's."""
    ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if device.type == "cuda" and device.index is None:
        index = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
        device = torch.device("cuda", index)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if ours:
            # Torch's optimisers import this module, whose default arguments would keep a group that already exists
            # alive for ever. A thread of that group can then abort the process as Python exits.
            importlib.import_module("torch.distributed.nn.functional")
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        grouped = distributed.is_available() and distributed.is_initialized()
        yield World(distributed.get_rank(), distributed.get_world_size(), device) if grouped else World(0, 1, device)
        # Not after a failure: under NCCL this call waits for the other ranks, which are waiting for this one. The
        # failed rank just exits, and torchrun then stops the others.
        if ours:
            distributed.destroy_process_group()
