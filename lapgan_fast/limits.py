"""Refusing work that cannot fit in memory or on a disk, before it starts."""

import os
import resource
import shutil
from pathlib import Path

import torch

# Any process that has loaded torch can hold this much more, so smaller calls need not pay for looking up the limits.
_ALWAYS_FITTING_BYTES = 2**27
# The files that hold a container's limit, under versions 2 and 1 of Linux's control groups.
_CONTAINER_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def memory_bytes(device: torch.device) -> int:
    """Return the most memory that this process could ever have on the device, however much is free now."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        soft_limit, _ = resource.getrlimit(kind)
        limits.append(soft_limit)
    for path in _CONTAINER_LIMIT_FILES:
        text = path.read_text().strip() if path.exists() else ""
        if text.isdigit():  # With no limit, the file says "max".
            limits.append(int(text))
    return min(limit for limit in limits if limit > 0)  # With no limit, getrlimit gives -1.


def require_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    """Raise a ValueError if `needed` bytes can never fit. It names `what` needs them, and ends with the `remedy`."""
    if needed <= _ALWAYS_FITTING_BYTES:
        return
    limit = memory_bytes(device)
    if needed > limit:
        raise ValueError(
            f"{what} would take {_gigabytes(needed)} of memory, and there is {_gigabytes(limit)}; {remedy}"
        )


def require_disk(needed: float, place: Path, what: str) -> None:
    """Raise an OSError unless `needed` bytes are free on the disk of `place`, which need not exist yet."""
    absolute = place.absolute()
    existing = next(path for path in (absolute, *absolute.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise OSError(f"{what} would take {_gigabytes(needed)}, and the disk of {place} has {_gigabytes(free)} free")


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
