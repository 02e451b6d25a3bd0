"""Laplacian pyramids of signals and volumes beside strided convolutions and SciPy, forward and backward."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytest
import torch
from race import Job
from torch import Tensor
from torch.nn import functional

import lapgan_fast as lf

# name: the shape [B, C, ...] and the number of levels. All dimensions after the first two are filtered.
CASES = {
    "one long signal": ((1, 1, 4_410_001), 6),
    "audio clips": ((16, 2, 160_000), 6),
    "short signals": ((512, 8, 250), 3),
    "one volume": ((1, 1, 155, 240, 240), 4),
    "small volumes": ((8, 4, 32, 32, 32), 3),
}
TAPS = np.array([1, 4, 6, 4, 1], np.float32) / 16

pytestmark = pytest.mark.usefixtures("recycled_memory")


def laplacian(x: Any, levels: int, down: Callable[..., Any], up: Callable[..., Any]) -> list[Any]:
    bands = []
    for _ in range(levels):
        coarse = down(x)
        bands.append(x - up(coarse, x.shape))
        x = coarse
    return [*bands, x]


def with_convolutions(like: Tensor, levels: int, separable: bool) -> Callable[[Tensor], list[Tensor]]:
    """Depthwise and with zeros past the borders, which is wrong there but faster than mirroring."""
    axes, channels = like.ndim - 2, like.shape[1]
    convolve, spread = (getattr(functional, f"{name}{axes}d") for name in ("conv", "conv_transpose"))
    passes = []  # each a kernel, and its stride along each axis
    for filtered in np.eye(axes, dtype=int) if separable else [np.ones(axes, int)]:
        kernel = np.prod(np.meshgrid(*[TAPS if on else np.ones(1, np.float32) for on in filtered], indexing="ij"), 0)
        kernel = torch.from_numpy(kernel).expand(channels, 1, *kernel.shape).contiguous()
        passes.append((kernel, kernel * 2 ** int(filtered.sum()), (1 + filtered).tolist(), (2 * filtered).tolist()))

    def down(x: Tensor) -> Tensor:
        for kernel, _, stride, padding in passes:
            x = convolve(x, kernel, None, stride, padding, groups=channels)
        return x

    def up(x: Tensor, shape: Sequence[int]) -> Tensor:
        for _, kernel, stride, padding in reversed(passes):
            extra = [(1 - side % 2) * (step - 1) for side, step in zip(shape[2:], stride)]
            x = spread(x, kernel, None, stride, padding, extra, groups=channels)
        return x

    return lambda x: laplacian(x, levels, down, up)


def with_scipy(x: np.ndarray, levels: int, polyphase: bool) -> list[np.ndarray]:
    from scipy import ndimage, signal

    def along(axis: int, part: slice) -> tuple[slice, ...]:
        return (*[slice(None)] * axis, part)

    def down(x: np.ndarray) -> np.ndarray:
        for axis in range(2, x.ndim):
            if polyphase:
                x = signal.upfirdn(TAPS, x, down=2, axis=axis)[along(axis, slice(1, 1 + (x.shape[axis] + 1) // 2))]
            else:
                x = ndimage.correlate1d(x, TAPS, axis, mode="mirror")[along(axis, slice(None, None, 2))]
        return x

    def up(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        for axis in range(2, x.ndim):
            if polyphase:
                x = signal.upfirdn(2 * TAPS, x, up=2, axis=axis)[along(axis, slice(2, 2 + shape[axis]))]
            else:
                stuffed = np.zeros((*x.shape[:axis], shape[axis], *x.shape[axis + 1 :]), x.dtype)
                stuffed[along(axis, slice(None, None, 2))] = x
                x = ndimage.correlate1d(stuffed, 2 * TAPS, axis, mode="mirror")
        return x

    return laplacian(x, levels, down, up)


def torch_rivals(x: Tensor, levels: int) -> dict[str, tuple[Callable[..., Any], Tensor]]:
    """Each pyramid, and the input that it gets."""
    dims = tuple(range(2, x.ndim))
    rivals = {"ours": (lambda x: lf.laplacian_pyramid(x, levels, dims=dims), x)}
    channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    for separable in (False, True)[: x.ndim - 2]:
        name, pyramid = "conv" + ", separable" * separable, with_convolutions(x, levels, separable)
        rivals |= {name: (pyramid, x), f"{name}, compiled": (torch.compile(pyramid, dynamic=False), x)}
        rivals |= {f"{name}, channels-last": (pyramid, channels_last)} if x.shape[1] > 1 else {}
    return rivals


@pytest.mark.parametrize("direction", ["forward", "both"])
@pytest.mark.parametrize("case", CASES)
def test_axes(compare: Any, benchmark: Any, case: str, direction: str) -> None:
    shape, levels = CASES[case]
    x = torch.rand(shape)

    def job(pyramid: Callable[..., Any], given: Tensor) -> Job:
        if direction == "forward":
            return lambda: pyramid(given)
        leaf = given.detach().requires_grad_()
        seeds = [torch.rand_like(band) for band in pyramid(leaf)]
        return lambda: torch.autograd.grad(pyramid(leaf), leaf, seeds)

    jobs = {name: job(*rival) for name, rival in torch_rivals(x, levels).items()}
    if direction == "forward":
        jobs["SciPy, upfirdn"] = lambda: with_scipy(x.numpy(), levels, polyphase=True)
        jobs["SciPy, ndimage"] = lambda: with_scipy(x.numpy(), levels, polyphase=False)
    compare(jobs, rounds=3)
    benchmark.extra_info["shape"] = shape


def test_new_length(compare: Any) -> None:
    signal, shorter = torch.rand(160_000), itertools.count(1)
    jobs = {
        "ours": lambda: lf.laplacian_pyramid(signal[next(shorter) :], 5, dims=0),
        "a length seen before": lambda: lf.laplacian_pyramid(signal, 5, dims=0),
    }
    compare(jobs, rounds=3)
