"""What a prepared `Parzen` keeps between calls, and the check that it still describes the samples.

Samples can change with no trace in torch's version counter: under a fused optimiser or inference mode, and through
`.data`, NumPy or a mapped file. So samples that belong to the caller are recognised by checksums of their values.
"""

import weakref
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lapgan_fast import dispatch, torch_private
from lapgan_fast.parzen import planner
from lapgan_fast.parzen.backend import backend_for
from lapgan_fast.parzen.facts import Facts
from lapgan_fast.parzen.planner import Prepared
from lapgan_fast.parzen.samples import SampleSet


class _Kept(NamedTuple):
    prepared: Prepared
    form: tuple[Any, ...]  # the samples' shape, type and device, the queries' device, and the back end
    place: tuple[Any, ...]  # the samples' address, strides and version
    keys: Tensor  # of the checksums
    checksums: Tensor  # [N]


class Unchecked(NamedTuple):
    prepared: Prepared
    changed: Tensor | None  # a scalar that says whether the samples have, or None if they cannot have


class Preparation:
    """A registered op takes no objects, so it finds this one by number."""

    _living: ClassVar["weakref.WeakValueDictionary[int, Preparation]"] = weakref.WeakValueDictionary()

    def __init__(self, owns_samples: bool) -> None:
        self.number, self._owns_samples = id(self), owns_samples
        self._living[self.number] = self
        self._kept: _Kept | None = None
        self.last_facts = Facts()  # from which `guessing` plans the next call

    @classmethod
    def numbered(cls, number: int) -> "Preparation | None":
        return cls._living.get(number)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has a number of its own, and prepares at its first call."""
        return Preparation, (self._owns_samples,)

    @dispatch.without_autocast
    def of(self, samples: SampleSet) -> Prepared | None:
        """For the samples as they now are. None if they are not worth preparing."""
        if (found := self.unchecked(samples)) and not found.changed:
            return found.prepared
        self._kept = None
        prepared = planner.prepare(samples)
        if prepared is not None:
            self.keep(samples, prepared)
        return prepared

    def unchecked(self, samples: SampleSet) -> Unchecked | None:
        """What is kept of samples of this form, without waiting to learn whether it still describes them."""
        kept = self._kept
        if kept is None or kept.form != _form(samples):
            return None
        if self._owns_samples and kept.place == _place(samples):
            return Unchecked(kept.prepared, None)
        differs = torch.empty_like(kept.checksums, dtype=torch.float64)  # the type in which a GPU's facts are read
        return Unchecked(kept.prepared, torch.ne(_checksums(samples, kept.keys), kept.checksums, out=differs).amax())

    def keep(self, samples: SampleSet, prepared: Prepared) -> None:
        keys = checksum_keys(samples.values)
        self._kept = _Kept(prepared, _form(samples), _place(samples), keys, _checksums(samples, keys))


def _form(samples: SampleSet) -> tuple[Any, ...]:
    values = samples.values
    return values.shape, values.dtype, values.device, samples.device, samples.backend


def _place(samples: SampleSet) -> tuple[Any, ...]:
    values = samples.values
    return values.data_ptr(), values.stride(), None if values.is_inference() else torch_private.version(values)


def _checksums(samples: SampleSet, keys: Tensor) -> Tensor:
    """[N], computed where the samples lie."""
    backend = backend_for("", samples.values.device) if samples.is_remote else samples.backend
    return backend.checksums(samples.values, keys)


def checksum_keys(values: Tensor) -> Tensor:
    """A random odd int32 for each four bytes of a row, or for each value if that gives more.

    A checksum is the 64-bit sum of key times word. A change to one word always shows, and any other fails to show
    with a chance of about 2^-31.
    """
    count = values.shape[1] * max(values.element_size() // 4, 1)
    keys = torch.randint(-(2**31), 2**31, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (keys | 1).to(values.device, torch.int32)
