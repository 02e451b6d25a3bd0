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
from lapgan_fast.parzen.planner import Prepared
from lapgan_fast.parzen.ranges import Ranges
from lapgan_fast.parzen.samples import SampleSet


class _Kept(NamedTuple):
    """What was prepared, and how to recognise the samples that it was prepared from."""

    prepared: Prepared
    form: tuple[Any, ...]  # the samples' shape, type and device, the queries' device, and the back end
    identity: tuple[Any, ...]  # the samples' address, strides and version
    checksum_keys: Tensor
    checksums: Tensor  # [N]


class Unchecked(NamedTuple):
    """What was prepared, before the host knows whether it still describes the samples."""

    prepared: Prepared
    changed: Tensor | None  # A scalar that is nonzero if the samples have changed, or None if they cannot have.


class Preparation:
    """The index of one `Parzen`. A registered op takes no objects, so it finds this one by its `number`."""

    _by_number: ClassVar["weakref.WeakValueDictionary[int, Preparation]"] = weakref.WeakValueDictionary()

    def __init__(self, owns_samples: bool) -> None:
        """With `owns_samples`, the caller has no way to the samples but through the `Parzen`."""
        self.number = id(self)
        self._by_number[self.number] = self
        self._owns_samples = owns_samples
        self._kept: _Kept | None = None
        self.last_ranges = Ranges()  # `guessing` plans the next call from these.

    @classmethod
    def numbered(cls, number: int) -> "Preparation | None":
        """Return the living preparation with this number. None has the number zero."""
        return cls._by_number.get(number) if number else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has a number of its own, and prepares at its first call."""
        return Preparation, (self._owns_samples,)

    @dispatch.without_autocast
    def current(self, samples: SampleSet) -> Prepared | None:
        """Return the preparation of the samples as they now are, or None if they are not worth preparing."""
        unchecked = self.unchecked(samples)
        if unchecked and not unchecked.changed:
            return unchecked.prepared
        self._kept = None
        prepared = planner.prepare(samples)
        if prepared is not None:
            self.keep(samples, prepared)
        return prepared

    def unchecked(self, samples: SampleSet) -> Unchecked | None:
        """Return what is kept of samples of this form, without waiting to learn whether it still describes them."""
        kept = self._kept
        if kept is None or kept.form != _form(samples):
            return None
        if self._owns_samples and kept.identity == _identity(samples):
            return Unchecked(kept.prepared, changed=None)
        # A GPU's scalars are read together in float64, so comparing into that type saves a launch.
        differs = torch.empty_like(kept.checksums, dtype=torch.float64)
        torch.ne(_checksums(samples, kept.checksum_keys), kept.checksums, out=differs)
        return Unchecked(kept.prepared, changed=differs.amax())

    def keep(self, samples: SampleSet, prepared: Prepared) -> None:
        """Remember that `prepared` describes the samples as they now are."""
        keys = checksum_keys(samples.values)
        self._kept = _Kept(prepared, _form(samples), _identity(samples), keys, _checksums(samples, keys))


def _form(samples: SampleSet) -> tuple[Any, ...]:
    values = samples.values
    return values.shape, values.dtype, values.device, samples.device, samples.backend


def _identity(samples: SampleSet) -> tuple[Any, ...]:
    values = samples.values
    version = None if values.is_inference() else torch_private.version(values)
    return values.data_ptr(), values.stride(), version


def _checksums(samples: SampleSet, keys: Tensor) -> Tensor:
    """Return a checksum [N] of each sample, computed on the device where the samples lie."""
    backend = backend_for("", samples.values.device) if samples.is_remote else samples.backend
    return backend.checksums(samples.values, keys)


def checksum_keys(values: Tensor) -> Tensor:
    """Return a random odd int32 for each four bytes of a row, or for each value if that gives more.

    A checksum is the 64-bit sum of key times word. A change to one word always shows, and any other fails to show
    with a chance of about 2^-31.
    """
    count = values.shape[1] * max(values.element_size() // 4, 1)
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(-(2**31), 2**31, (count,), generator=generator, device="cpu")
    return (keys | 1).to(values.device, torch.int32)
