"""A set of samples: access to its rows wherever they lie, and the few statistics that planning needs."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast.parzen import soundness, tuning
from lapgan_fast.parzen.backend import Backend, backend_for
from lapgan_fast.parzen.jobs import slices

_CHECKED_VALUES = 2**22


class Statistics(NamedTuple):
    centre: Tensor  # [D], near the mean. Distances do not depend on it, but the rounding of products and bounds does.
    spread: float  # The typical distance of one value from the centre's.
    fits_float32: bool  # Whether float32 has the range for centred values and their squares.


def spaced_indices(total: int, wanted: int, device: torch.device) -> Tensor:
    count = min(wanted, total)
    return torch.arange(count, device=device) * total // count


def value_range(values: Tensor) -> tuple[float, float]:
    """The least and the greatest, which are NaN if any value is."""
    lowest, highest = torch.aminmax(values)
    return lowest.item(), highest.item()


class SampleSet:
    """Samples [N, D] for queries on `device`. If they lie elsewhere, their rows are copied there chunk by chunk."""

    def __init__(self, values: Tensor, device: torch.device, backend_override: str) -> None:
        self.values = values.detach() if values.stride(1) == 1 else values.detach().contiguous()
        self.count, self.dimensions = values.shape
        self.device = device
        self.backend: Backend = backend_for(backend_override, device)

    @property
    def is_remote(self) -> bool:
        return self.values.device != self.device

    def rows(self, which: slice | Tensor) -> Tensor:
        """These rows, on the queries' device."""
        if not self.is_remote:
            return self.values[which]
        which = which.to(self.values.device) if isinstance(which, Tensor) else which
        return self.values[which].to(self.device, copy=True)

    def most_rows(self, wanted: int) -> int:
        """How many rows to ask for at once."""
        return min(wanted, tuning.MOST_COPIED_VALUES // self.dimensions) if self.is_remote else wanted

    def spaced(self, count: int) -> Tensor:
        """The rows of at most `count` samples from all over the set."""
        return self.rows(spaced_indices(self.count, count, self.device))

    def require_finite(self) -> None:
        if not self.values.is_floating_point():
            return
        for part in slices(self.count, _CHECKED_VALUES // self.dimensions):
            # One sum settles it, unless finite values overflow it.
            if math.isfinite(self.values[part].sum().item()):
                continue
            if not (finite := self.values[part].isfinite().all(1)).all():
                raise ValueError(f"samples[{part.start + int(finite.byte().argmin())}] has a value that is not finite")

    def measure(self) -> Statistics:
        """From a few of the samples, of which there must be at least one."""
        rows = self.rows(slice(None, None, -(-self.count // tuning.CENTRE_ROWS))).to(torch.float64, copy=True)
        mean = rows.mean(0)
        largest = torch.linalg.vector_norm(mean, torch.inf).item()
        if not math.isfinite(largest):
            self.require_finite()
        distances = sorted(torch.linalg.vector_norm(rows.sub_(mean), dim=1).tolist())
        spread = distances[(len(distances) - 1) // 2] / math.sqrt(self.dimensions)
        spread_fits = spread == 0 or soundness.LEAST_SPREAD < spread < soundness.MOST_SPREAD
        fits_float32 = spread_fits and largest < soundness.MOST_VALUE
        centre = mean.add_(_jitter(self.dimensions, self.device), alpha=tuning.CENTRE_JITTER * spread)
        keeps_float64 = self.values.dtype == torch.float64 or not fits_float32
        return Statistics(centre if keeps_float64 else centre.float(), spread, fits_float32)


@functools.lru_cache(maxsize=8)
def _jitter(dimensions: int, device: torch.device) -> Tensor:
    """Values in [-1, 1] that follow no pattern."""
    return torch.arange(dimensions, dtype=torch.float64, device=device).square().sin()
