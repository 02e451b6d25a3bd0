"""The ranges of a call's queries and terms, which are all that planning needs of their values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast.parzen import soundness
from lapgan_fast.parzen.terms import Terms


class Ranges(NamedTuple):
    """The defaults are those of the usual call: moderate values, at a bandwidth that prunes well."""

    lowest_query: float = 0.0  # This and the next are NaN if any value of a query is.
    highest_query: float = 0.0
    lowest_precision: float = soundness.MOST_PRECISION / 2
    highest_precision: float = soundness.MOST_PRECISION / 2
    lowest_sample_precision: float = 1.0
    lowest_log_weight: float = 0.0  # among the finite ones

    @property
    def queries_are_finite(self) -> bool:
        return math.isfinite(self.lowest_query) and math.isfinite(self.highest_query)


def on_device(x: Tensor, terms: Terms) -> dict[str, Tensor]:
    """Return the fields of `Ranges` as scalar tensors, without waiting for them. Any that is absent has its default."""
    scalars: dict[str, Tensor] = {}
    if not x.numel():
        return scalars
    if x.is_floating_point():
        scalars["lowest_query"], scalars["highest_query"] = torch.aminmax(x)
    scalars["lowest_precision"], scalars["highest_precision"] = torch.aminmax(terms.query_precision)
    if terms.sample_precision is not None and terms.log_weight is not None and len(terms.log_weight):
        scalars["lowest_sample_precision"] = terms.sample_precision.min()
        scalars["lowest_log_weight"] = terms.log_weight.nan_to_num(neginf=0).min()
    return scalars


def read_together(scalars: Sequence[Tensor]) -> list[float]:
    """Copy scalar tensors to the host in one transfer, so that a GPU is waited for only once."""
    return torch.stack([scalar.double() for scalar in scalars]).tolist()


def read_ranges(x: Tensor, terms: Terms, reads_synchronise: bool) -> Ranges:
    """Return the ranges of queries x [M, D] and of their terms."""
    scalars = on_device(x, terms)
    if reads_synchronise and scalars:
        values = read_together(list(scalars.values()))
        return Ranges(**dict(zip(scalars, values)))
    return Ranges(**{name: scalar.item() for name, scalar in scalars.items()})
