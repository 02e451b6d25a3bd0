"""A set of samples: access to its rows wherever they lie, and the few statistics that planning needs."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast.parzen import soundness, tuning
from lapgan_fast.parzen.backend import Backend, backend_for
from lapgan_fast.parzen.jobs import slices
from lapgan_fast.parzen.terms import detached, take

# The search for a sample that is not finite takes this many values at a time, which bounds its temporary masks.
_CHECKED_VALUES = 2**22


class Statistics(NamedTuple):
    centre: Tensor  # [D], near the mean. Distances do not depend on it, but the rounding of products and bounds does.
    spread: float  # How far one value of a typical sample lies from the mean's, as a root mean square.
    fits_float32: bool  # Whether float32 has the range for centred values and their squares.


def spaced_indices(total: int, wanted: int, device: torch.device) -> Tensor:
    """Return at most `wanted` evenly spaced indices below `total`."""
    count = min(wanted, total)
    return torch.arange(count, device=device) * total // count


def value_range(values: Tensor) -> tuple[float, float]:
    """Return the least value and the greatest. Both are NaN if any value is."""
    lowest, highest = torch.aminmax(values)
    return lowest.item(), highest.item()


class SampleSet:
    """Samples [N, D] for queries on `device`. If they lie elsewhere, their rows are copied there chunk by chunk."""

    def __init__(self, values: Tensor, device: torch.device, backend_override: str) -> None:
        values = detached(values)
        self.values = values if values.stride(1) == 1 else values.contiguous()
        self.count, self.dimensions = values.shape
        self.device = device
        self.backend: Backend = backend_for(backend_override, device)
        self.traits = self.backend.traits()

    @property
    def is_remote(self) -> bool:
        """Whether the samples lie on another device than the queries."""
        return self.values.device != self.device

    def rows(self, which: slice | Tensor) -> Tensor:
        """Return these rows, on the queries' device."""
        rows = take(self.values, which) if isinstance(which, slice) else self.values[which.to(self.values.device)]
        return rows.to(self.device, copy=True) if self.is_remote else rows

    def most_rows(self, wanted: int) -> int:
        """Return how many of the rows that are wanted may be asked for at once."""
        return min(wanted, tuning.MOST_COPIED_VALUES // self.dimensions) if self.is_remote else wanted

    def spaced(self, count: int) -> Tensor:
        """Return the rows of at most `count` samples from all over the set."""
        return self.rows(spaced_indices(self.count, count, self.device))

    def require_finite(self) -> None:
        """Raise a ValueError that names the first sample with a NaN or an infinity, if there is one."""
        if not self.values.is_floating_point():
            return
        for part in slices(self.count, _CHECKED_VALUES // self.dimensions):
            rows = take(self.values, part)
            # A finite sum settles it in one read. Finite values can overflow the sum too, so the rest looks closer.
            if math.isfinite(rows.sum().item()):
                continue
            is_finite = rows.isfinite().all(1)
            if not is_finite.all():
                first_bad = part.start + int(is_finite.byte().argmin())
                raise ValueError(f"samples[{first_bad}] has a value that is not finite")

    def measure(self) -> Statistics:
        """Estimate the statistics from a few of the samples, of which there must be at least one."""
        stride = math.ceil(self.count / tuning.CENTRE_ROWS)
        mean, largest_mean, radii = self.backend.mean_and_radii(self.rows(slice(None, None, stride)))
        if not math.isfinite(largest_mean):
            self.require_finite()
        median_radius = sorted(radii)[(len(radii) - 1) // 2]
        spread = median_radius / math.sqrt(self.dimensions)
        spread_fits = spread == 0 or soundness.LEAST_SPREAD < spread < soundness.MOST_SPREAD
        fits_float32 = spread_fits and largest_mean < soundness.MOST_VALUE
        centre = mean.add_(_jitter(self.dimensions, self.device), alpha=tuning.CENTRE_JITTER * spread)
        if fits_float32 and self.values.dtype != torch.float64:
            centre = centre.float()
        return Statistics(centre, spread, fits_float32)


@functools.lru_cache(maxsize=8)
def _jitter(dimensions: int, device: torch.device) -> Tensor:
    """Return fixed values [D] in [-1, 1] that follow no pattern."""
    return torch.arange(dimensions, dtype=torch.float64, device=device).square().sin()
