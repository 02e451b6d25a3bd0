"""The host's part of a GPU call, on any machine: CPU tensors go the GPU's way, and our launches do nothing.

The time does not depend on the batch, so the tensors hold one plane. It leaves out the driver's time for each launch.
"""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import host_work
import pytest
import torch
from lapgan_fast.kernels import launch
from race import Job
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast.parzen import reference, tuning

LEVELS = {32: 3, 256: 5, 1024: 5}

# A GPU's allocator keeps freed memory, so the CPU's must too.
pytestmark = pytest.mark.usefixtures("recycled_memory")


@pytest.fixture
def timed(compare: Any, benchmark: Any) -> Iterator[Callable[..., None]]:
    def run(title: str, job: Job, floors: dict[str, Job] | None = None) -> None:
        benchmark.extra_info.update(title=title, counts=host_work.count(job).counts())
        compare({"ours": job} | (floors or {}), rounds=15)

    with host_work.launches_stubbed_out():
        yield run


@pytest.mark.parametrize("side", LEVELS)
@pytest.mark.parametrize("op", ["laplacian_pyramid", "reconstruct"])
def test_host_pyramid(timed: Any, op: str, side: int) -> None:
    x, levels = torch.rand(1, 1, side, side), LEVELS[side]
    bands = lf.laplacian_pyramid(x, levels)
    job = (lambda: lf.reconstruct(bands)) if op == "reconstruct" else (lambda: lf.laplacian_pyramid(x, levels))
    timed(f"`{op}`, {side} px", job)


@pytest.mark.parametrize("side", LEVELS)
def test_host_loss(timed: Any, side: int) -> None:
    pred, target, levels = torch.rand(1, 1, side, side, requires_grad=True), torch.rand(1, 1, side, side), LEVELS[side]

    class Empty(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, one: Tensor, other: Tensor) -> Tensor:
            return one.new_empty(())

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
            return torch.empty_like(target), None

    timed(
        f"`laplacian_loss` with backward, {side} px",
        lambda: torch.autograd.grad(lf.laplacian_loss(pred, target, levels), pred),
        {"an empty Function": lambda: torch.autograd.grad(Empty.apply(pred, target), pred)},
    )


def parzen_launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **_: Any) -> None:
    """Does nothing, but for the results that steer the host: unchanged samples, and one pair for each query."""
    outputs = {"checksums": [(2, 0)], "count": [(1, 1)], "expand": [(2, 0), (3, 0)], "refine": [(4, 1)]}
    for position, value in outputs.get(kernel.fn.__name__, []):
        arguments[position].numpy()[:] = value


def test_host_parzen(timed: Any) -> None:
    """Torch's own small ops run on the CPU here, for 16 queries."""
    from lapgan_fast.parzen import gpu

    x, y = torch.rand(16, 256), torch.rand(tuning.LEAST_PREPARED_VALUES // 256, 256)
    with mock.patch.object(launch, "launch", parzen_launch):
        with mock.patch.object(gpu, "product", reference.product):
            parzen = lf.Parzen(y)
        timed("prepared `Parzen.log_prob`", lambda: parzen.log_prob(x, 0.05))
