"""The few numbers that planning needs of a call's queries and terms. On a GPU they are read in one transfer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast.parzen import soundness
from lapgan_fast.parzen.terms import Terms


class Facts(NamedTuple):
    """The defaults are those of the usual call: moderate values, at a bandwidth that prunes well."""

    lowest_query: float = 0.0  # NaN if any value is, as is the next
    highest_query: float = 0.0
    lowest_precision: float = soundness.MOST_PRECISION / 2
    highest_precision: float = soundness.MOST_PRECISION / 2
    lowest_sample_precision: float = 1.0
    lowest_log_weight: float = 0.0  # among the finite ones

    @property
    def queries_are_finite(self) -> bool:
        return math.isfinite(self.lowest_query) and math.isfinite(self.highest_query)


def measured(x: Tensor, terms: Terms) -> dict[str, Tensor]:
    """As scalars on the device, by name. Those that are left out have their defaults."""
    found: dict[str, Tensor] = {}
    if not x.numel():
        return found
    if x.is_floating_point():
        found["lowest_query"], found["highest_query"] = torch.aminmax(x)
    found["lowest_precision"], found["highest_precision"] = torch.aminmax(terms.query_precision)
    if terms.sample_precision is not None and terms.log_weight is not None and len(terms.log_weight):
        found["lowest_sample_precision"] = terms.sample_precision.min()
        found["lowest_log_weight"] = terms.log_weight.nan_to_num(neginf=0).min()
    return found


def read_together(scalars: Sequence[Tensor]) -> list[float]:
    return torch.stack([scalar.double() for scalar in scalars]).tolist()


def read(x: Tensor, terms: Terms, reads_wait: bool) -> Facts:
    scalars = measured(x, terms)
    if reads_wait and scalars:
        return Facts(**dict(zip(scalars, read_together([*scalars.values()]))))
    return Facts(**{name: scalar.item() for name, scalar in scalars.items()})
