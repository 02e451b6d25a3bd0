"""What a prepared `Parzen` keeps between calls, and the check that it still describes the samples.

Samples can change with no trace in torch's version counter: under a fused optimiser or inference mode, and through
`.data`, NumPy or a mapped file. So samples that belong to the caller are recognised by checksums of their values.
"""

import weakref
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.parzen.engine import Engine, kernels_for


class _Prepared(NamedTuple):
    engine: Engine
    form: tuple[Any, ...]  # the samples' shape, type and device, and the back end
    place: tuple[Any, ...]  # their address, strides and version
    keys: Tensor  # of the checksums
    checksums: Tensor  # [N]


class Preparation:
    """A registered op takes no objects, so it finds this one by number."""

    _living: ClassVar["weakref.WeakValueDictionary[int, Preparation]"] = weakref.WeakValueDictionary()

    def __init__(self, owns_samples: bool) -> None:
        self.number, self._owns_samples = id(self), owns_samples
        self._living[self.number] = self
        self._last: _Prepared | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has a number of its own, and prepares at its first call."""
        return Preparation, (self._owns_samples,)

    @dispatch.without_autocast
    def engine(self, samples: Tensor, forced: str) -> Engine:
        """The engine for samples [N, D] as they now are."""
        samples = samples.detach() if samples.stride(1) == 1 else samples.detach().contiguous()
        kernels = kernels_for(forced, samples.device)
        form = (samples.shape, samples.dtype, samples.device, forced)
        place = (samples.data_ptr(), samples.stride(), None if samples.is_inference() else samples._version)
        last = self._last
        if last is not None and last.form == form:
            if self._owns_samples and last.place == place:
                return last.engine
            if torch.equal(kernels.checksums(samples, last.keys), last.checksums):
                return last.engine.reading(samples)
        engine = Engine(samples, forced, prepared=True)
        self._last = None
        if engine.has_codes:  # All else is quicker to work out again than to check.
            keys = _checksum_keys(samples)
            self._last = _Prepared(engine, form, place, keys, kernels.checksums(samples, keys))
        return engine


def _checksum_keys(samples: Tensor) -> Tensor:
    """A random odd int32 for each four bytes of a row, or for each value if that gives more.

    A checksum is the 64-bit sum of key times word. A change to one word always shows, and any other fails to show
    with a chance of about 2^-31.
    """
    count = samples.shape[1] * max(samples.element_size() // 4, 1)
    keys = torch.randint(-(2**31), 2**31, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (keys | 1).to(samples.device, torch.int32)


def engine_for(samples: Tensor, forced: str, number: int) -> Engine:
    """From the preparation with this number, if it still lives."""
    preparation = Preparation._living.get(number)
    return preparation.engine(samples, forced) if preparation else Engine(samples, forced)
