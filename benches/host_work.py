"""What a call asks of a GPU, counted and timed on a machine that may have none. The tests use the counts too."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from lapgan_fast.kernels import launch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lapgan_fast import backends, torch_private
from lapgan_fast.pyramid import cuda_stage, recycling, tables

# Torch's ops that start no kernel, besides views.
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "scalar_tensor"}
# Those that wait for the GPU, because their result, or its shape, is needed on the host.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "unique_consecutive", "masked_select", "repeat_interleave"}


@dataclass
class Work:
    launches: list[str] = field(default_factory=list)  # One of torch's ops counts as one, though a few take more.
    allocations: int = 0
    synchronisations: list[str] = field(default_factory=list)

    def counts(self) -> tuple[int, int, int]:
        return len(self.launches), self.allocations, len(self.synchronisations)


def _storages(values: Any) -> set[int]:
    return {value.untyped_storage().data_ptr() for value in tree_leaves(values) if torch.is_tensor(value)}


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work, self.paused = Work(), False

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = function.overloadpacket.__name__, keywords or {}
        result = function(*arguments, **keywords)
        if self.paused:
            return result
        has_mask = name.startswith("index") and any(
            getattr(index, "dtype", 0) == torch.bool for index in tree_leaves(arguments[1])
        )
        if name in _WAITING or has_mask:
            self.work.synchronisations.append(name)
        if not (function.is_view or name in _NO_KERNEL or name == "_local_scalar_dense"):
            self.work.launches.append(name)
        self.work.allocations += len(_storages(result) - _storages((arguments, keywords)))
        return result

    def counted(self, function: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
        """The function, noted at each call. The ops that it uses are not counted: an interpreter has many."""

        def call(*arguments: Any, **keywords: Any) -> Any:
            was_paused, self.paused = self.paused, True
            if not was_paused:
                note(*arguments)
            try:
                return function(*arguments, **keywords)
            finally:
                self.paused = was_paused

        return call


def _forget_executables() -> None:
    for clear in tables.budget.clear_caches:
        clear()


def count(call: Callable[[], Any]) -> Work:
    """The work of a call that has been made before."""
    counter, allocator = _Counter(), torch_private.allocator

    def note_triton(kernel: Any, programs: int, *_: Any) -> None:
        counter.work.launches += [kernel.fn.__name__] * bool(programs)

    def note_allocation() -> None:
        counter.work.allocations += 1

    notes: list[tuple[Any, str, Callable[..., None]]] = [
        (launch, "launch", note_triton),
        (launch.Repeated, "with_addresses", lambda repeated, *_: note_triton(repeated.kernel, repeated.programs)),
        (cuda_stage, "launch", lambda *_: counter.work.launches.append("planes")),
        (cuda_stage, "launch_sums", lambda *_: counter.work.launches.append("score_sums")),
        (torch.Tensor, "tolist", lambda _: counter.work.synchronisations.append("tolist")),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, note in notes:
            stack.enter_context(mock.patch.object(owner, name, counter.counted(getattr(owner, name), note)))
        stack.enter_context(
            mock.patch.object(
                torch_private, "allocator", lambda *spec: counter.counted(allocator(*spec), note_allocation)
            )
        )
        # Our ops would otherwise take the counter for a tracer, and go another way.
        stack.enter_context(mock.patch.object(torch_private, "dispatch_mode_count", lambda: 0))
        stack.callback(_forget_executables)
        _forget_executables()
        call()
        counter.work = Work()
        with counter:
            call()
    return counter.work


@contextlib.contextmanager
def launches_stubbed_out() -> Iterator[None]:
    """Pyramids of CPU tensors go the way that a GPU's would, and each launch does nothing."""

    class Compiled:
        def __getitem__(self, grid: Any) -> Callable[..., None]:
            return lambda *arguments, stream: None

    with (
        mock.patch.object(recycling, "SMALLEST_BYTES", math.inf),
        mock.patch.object(backends, "resolve", lambda *_: "cuda"),
        mock.patch.object(launch, "launch", lambda *_, **__: Compiled()),
        mock.patch.object(cuda_stage, "launch", lambda *_: None),
        mock.patch.object(cuda_stage, "launch_sums", lambda *_: None),
    ):
        _forget_executables()
        yield
    _forget_executables()
