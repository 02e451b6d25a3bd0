"""The pyramids that people use today, each called in its fastest way."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from race import Job
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d, interpolate, pad

POOL = ThreadPoolExecutor(torch.get_num_threads())


class Convolutions:
    """Strided depthwise convolutions, for [N, C, H, W]. For "box" and "lapgan", torch's own resizing."""

    def __init__(self, like: Tensor, levels: int, filter: str = "binomial") -> None:
        taps = torch.tensor([1, 4, 6, 4, 1], dtype=like.dtype, device=like.device) / 16
        self.kernel = torch.outer(taps, taps).expand(like.shape[1], 1, 5, 5).contiguous()
        self.spreading_kernel = 4 * self.kernel
        self.levels, self.filter = levels, filter

    def pyr_down(self, x: Tensor) -> Tensor:
        if self.filter != "binomial":
            return torch.nn.functional.avg_pool2d(x, 2, ceil_mode=True)
        return conv2d(pad(x, (2, 2, 2, 2), mode="reflect"), self.kernel, stride=2, groups=x.shape[1])

    def pyr_up(self, x: Tensor, size: Sequence[int]) -> Tensor:
        if self.filter == "box":
            return interpolate(x, size, mode="nearest")
        if self.filter != "binomial":
            return interpolate(x, size, mode="bilinear", align_corners=self.filter == "lapgan")
        # One padding, not the two that OpenCV's borders need: slightly wrong there, but faster.
        padded = pad(x, (1, 1, 1, 1), mode="reflect")
        extra = (size[0] - 2 * x.shape[2] + 1, size[1] - 2 * x.shape[3] + 1)
        return conv_transpose2d(padded, self.spreading_kernel, None, 2, 4, extra, groups=x.shape[1])

    def laplacian_pyramid(self, x: Tensor) -> list[Tensor]:
        bands = []
        for _ in range(self.levels):
            coarse = self.pyr_down(x)
            bands.append(x - self.pyr_up(coarse, x.shape[2:]))
            x = coarse
        return [*bands, x]

    def reconstruct(self, bands: Sequence[Tensor]) -> Tensor:
        x = bands[-1]
        for band in reversed(bands[:-1]):
            x = band + self.pyr_up(x, band.shape[2:])
        return x

    def laplacian_loss(self, pred: Tensor, target: Tensor) -> Tensor:
        return sum(band.abs().mean() for band in self.laplacian_pyramid(pred - target))


def convolution_jobs(op: str, arguments: Sequence[Any], peer: Convolutions) -> dict[str, Job]:
    def channels_last(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().contiguous(memory_format=torch.channels_last).requires_grad_(value.requires_grad)
        return [channels_last(item) for item in value] if isinstance(value, list) else value

    def job(function: Callable[..., Any], given: Sequence[Any]) -> Job:
        if op == "laplacian_loss":
            return lambda: torch.autograd.grad(function(*given), given[0])
        return lambda: function(*given)

    eager = getattr(peer, op)
    return {
        "conv": job(eager, arguments),
        "conv channels-last": job(eager, [channels_last(argument) for argument in arguments]),
        "torch.compile": job(torch.compile(eager, dynamic=False), arguments),
    }


def kornia_jobs(op: str, arguments: Sequence[Any], levels: int) -> dict[str, Job]:
    from kornia.geometry import transform

    def reconstruct(bands: Sequence[Tensor]) -> Tensor:
        x = bands[-1]
        for band in reversed(bands[:-1]):
            x = band + transform.pyrup(x)[..., : band.shape[2], : band.shape[3]]
        return x

    functions = {
        "pyr_down": transform.pyrdown,
        "pyr_up": transform.pyrup,
        "laplacian_pyramid": lambda x: transform.build_laplacian_pyramid(x, levels + 1),
        "reconstruct": reconstruct,
    }
    return {"kornia": lambda: functions[op](arguments[0])}


def _one_image(op: str, down: Any, up: Any, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """An op on one image, into given outputs. down(x, out) and up(x, like, out) may ignore `out`."""
    import cv2

    x, integer = inputs[-1], inputs[0].dtype.kind != "f"
    if op == "pyr_down":
        down(x, outputs[0])
    elif op == "pyr_up":
        up(x, outputs[0], outputs[0])
    elif op == "laplacian_pyramid":
        for band in outputs[:-1]:
            coarse = down(x, None)
            cv2.subtract(x, up(coarse, x, None if integer else band), band, dtype=cv2.CV_16S if integer else -1)
            x = coarse
        outputs[-1][...] = x
    else:
        for band in reversed(inputs[:-1]):
            out = outputs[0] if band is inputs[0] else None
            depth = cv2.CV_8U if integer else -1
            x = cv2.add(up(x, band, None if integer else out), band, out, dtype=depth)


def image_library_jobs(op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> dict[str, Job]:
    """OpenCV and kornia-rs, handed arrays that already have their layout. `outputs` gives shapes and types."""
    import cv2
    from kornia_rs import imgproc

    cv2.setNumThreads(torch.get_num_threads())
    opencv = (cv2.pyrDown, lambda x, like, out: cv2.pyrUp(x, out, like.shape[1::-1]))
    kornia_rs = (
        lambda x, out: imgproc.pyrdown(x),
        lambda x, like, out: imgproc.pyrup(x)[: like.shape[0], : like.shape[1]],
    )

    def job(library: tuple[Any, Any], planar: bool, threads: int) -> Job:
        def arrays(tensors: Sequence[Tensor]) -> list[np.ndarray]:
            return [(x.flatten(0, 1) if planar else x.movedim(1, -1)).contiguous().numpy() for x in tensors]

        sources, models = arrays(inputs), arrays(outputs)

        def run() -> list[np.ndarray]:
            results = [np.empty_like(model) for model in models]
            images = list(zip(zip(*sources), zip(*results)))

            def share(start: int) -> None:
                for image in images[start::threads]:
                    _one_image(op, *library, *image)

            list((POOL.map if threads > 1 else map)(share, range(threads)))
            return results

        return run

    jobs = {}
    for suffix, threads in (("", 1), (", pool", torch.get_num_threads())):
        jobs["OpenCV planar" + suffix] = job(opencv, True, threads)
        jobs["OpenCV interleaved" + suffix] = job(opencv, False, threads)
    if inputs[0].dtype != torch.float64:
        jobs["kornia-rs"] = job(kornia_rs, False, 1)
    return jobs
