"""Refusing work that cannot fit in memory or on a disk, before it starts."""

import os
import resource
import shutil
from pathlib import Path

import torch

_ALWAYS_FITS = 2**27  # bytes. Small calls need not pay for looking up the limits.
# Where a container's limit is, under versions 2 and 1 of Linux's control groups.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_bytes(device: torch.device) -> int:
    """The most that this process could ever have."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    texts = [Path(path).read_text().strip() for path in _CONTAINER_LIMITS if Path(path).exists()]
    limits += [int(text) for text in texts if text.isdigit()]
    return min(limit for limit in limits if limit > 0)


def require_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    if needed > _ALWAYS_FITS and needed > (limit := memory_bytes(device)):
        raise ValueError(
            f"{what} would take {_gigabytes(needed)} of memory, and there is {_gigabytes(limit)}; {remedy}"
        )


def require_disk(needed: float, place: Path, what: str) -> None:
    """`place` need not exist yet."""
    existing = next(path for path in (place.absolute(), *place.absolute().parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise OSError(f"{what} would take {_gigabytes(needed)}, and the disk of {place} has {_gigabytes(free)} free")


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
