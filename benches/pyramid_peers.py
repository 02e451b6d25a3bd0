"""The pyramids that people use today, each called in its fastest way."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from race import Job
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d, interpolate, pad

from lapgan_fast.pyramid import filters, tables

POOL = ThreadPoolExecutor(torch.get_num_threads())
# A dense product's work grows with the cube of the side, and above this it has long lost to the other peers.
LONGEST_DENSE_SIDE = 512
PENALTIES = {"l1": torch.abs, "l2": torch.square, "charbonnier": lambda band: (band * band + 1e-6).sqrt()}


class TorchPyramid:
    """The ops on [N, C, H, W], from a way to reduce and a way to expand."""

    levels: int

    def pyr_down(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def pyr_up(self, x: Tensor, size: Sequence[int]) -> Tensor:
        raise NotImplementedError

    def add_expanded(self, base: Tensor, coarse: Tensor, sign: int) -> Tensor:
        return torch.add(base, self.pyr_up(coarse, base.shape[2:]), alpha=sign)

    def gaussian_pyramid(self, x: Tensor) -> list[Tensor]:
        levels = [x]
        for _ in range(self.levels):
            levels.append(self.pyr_down(levels[-1]))
        return levels

    def laplacian_pyramid(self, x: Tensor) -> list[Tensor]:
        levels = self.gaussian_pyramid(x)
        return [*(self.add_expanded(fine, coarse, -1) for fine, coarse in zip(levels[:-1], levels[1:])), levels[-1]]  # noqa: RUF007

    def reconstruct(self, bands: Sequence[Tensor]) -> Tensor:
        x = bands[-1]
        for band in reversed(bands[:-1]):
            x = self.add_expanded(band, x, 1)
        return x

    def blend(self, x: Tensor, other: Tensor, mask: Tensor) -> Tensor:
        """Blending is linear, so one pyramid of the difference does for two."""
        levels = zip(self.laplacian_pyramid(x - other), self.gaussian_pyramid(mask))
        return other + self.reconstruct([band * share for band, share in levels])

    def laplacian_loss(
        self,
        pred: Tensor,
        target: Tensor,
        weights: Tensor | None = None,
        mask: Tensor | None = None,
        norm: str = "l1",
        reduction: str = "mean",
    ) -> Tensor:
        if mask is None:
            over = (1, 2, 3) if reduction == "none" else None
            terms = [PENALTIES[norm](band).mean(over) for band in self.laplacian_pyramid(pred - target)]
        else:
            levels = zip(self.laplacian_pyramid(torch.where(mask != 0, pred - target, 0)), self.gaussian_pyramid(mask))
            terms = [(share * band.abs()).mean() / share.mean() for band, share in levels]
        return sum(terms) if weights is None else torch.stack(terms) @ weights


class Convolutions(TorchPyramid):
    """Strided depthwise convolutions. For "box" and "lapgan", torch's own resizing."""

    def __init__(self, like: Tensor, levels: int, filter: str = "binomial") -> None:
        taps = torch.tensor([1, 4, 6, 4, 1], dtype=like.dtype, device=like.device) / 16
        self.kernel = torch.outer(taps, taps).expand(like.shape[1], 1, 5, 5).contiguous()
        self.spreading_kernel = 4 * self.kernel
        self.levels, self.filter = levels, filter

    def pyr_down(self, x: Tensor) -> Tensor:
        if self.filter != "binomial":
            return torch.nn.functional.avg_pool2d(x, 2, ceil_mode=True)
        return conv2d(pad(x, (2, 2, 2, 2), mode="reflect"), self.kernel[: x.shape[1]], stride=2, groups=x.shape[1])

    def pyr_up(self, x: Tensor, size: Sequence[int]) -> Tensor:
        if self.filter == "box":
            return interpolate(x, size, mode="nearest")
        if self.filter != "binomial":
            return interpolate(x, size, mode="bilinear", align_corners=self.filter == "lapgan")
        # One padding, not the two that OpenCV's borders need: slightly wrong there, but faster.
        padded = pad(x, (1, 1, 1, 1), mode="reflect")
        extra = (size[0] - 2 * x.shape[2] + 1, size[1] - 2 * x.shape[3] + 1)
        return conv_transpose2d(padded, self.spreading_kernel, None, 2, 4, extra, groups=x.shape[1])


class DenseProducts(TorchPyramid):
    """`Rh @ x @ Rw.T` with dense matrices, which are made beforehand. The rows go through one large product."""

    def __init__(self, like: Tensor, levels: int, filter: str = "binomial") -> None:
        self.levels = levels
        sides = {-(-side // 2**level) for side in like.shape[2:] for level in range(levels)}

        def matrix(operator: str, fine: int) -> Tensor:
            dense = tables.table(operator, False, *filters.describe(filter), fine, (fine + 1) // 2).unrolled().dense()
            return torch.from_numpy(dense).to(like)

        self.reductions, self.expansions = ({n: matrix(name, n) for n in sides} for name in ("reduce", "expand"))

    def pyr_down(self, x: Tensor) -> Tensor:
        return self.reductions[x.shape[2]] @ (x @ self.reductions[x.shape[3]].T)

    def pyr_up(self, x: Tensor, size: Sequence[int]) -> Tensor:
        return self.expansions[size[0]] @ (x @ self.expansions[size[1]].T)

    def add_expanded(self, base: Tensor, coarse: Tensor, sign: int) -> Tensor:
        widened = (coarse @ self.expansions[base.shape[3]].T).flatten(0, 1)
        rows = self.expansions[base.shape[2]].expand(len(widened), -1, -1)
        return torch.baddbmm(base.flatten(0, 1), rows, widened, alpha=sign).view(base.shape)


def gradients(loss: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(loss.sum() if loss.ndim else loss, leaves)


def _in_float32(function: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    """`function(x.float()).half()`, which wins where the hardware lacks arithmetic in the half type."""

    def widened(x: Any, *others: Any) -> Any:
        result = function(x.float() if isinstance(x, Tensor) else [band.float() for band in x], *others)
        return result.to(dtype) if isinstance(result, Tensor) else [level.to(dtype) for level in result]

    return widened


def torch_jobs(
    op: str, arguments: Sequence[Any], like: Tensor, levels: int, filter: str = "binomial", compiled: bool = True
) -> dict[str, Job]:
    """Convolutions and dense products for images `like`, eager and perhaps compiled. A loss includes its backward."""

    def channels_last(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 4:
            return value.detach().contiguous(memory_format=torch.channels_last).requires_grad_(value.requires_grad)
        return [channels_last(item) for item in value] if isinstance(value, list) else value

    def job(function: Callable[..., Any], given: Sequence[Any]) -> Job:
        if op == "laplacian_loss":
            leaves = [value for value in given if isinstance(value, Tensor) and value.requires_grad]
            return lambda: gradients(function(*given), leaves)
        return lambda: function(*given)

    kinds: dict[str, Any] = {"conv": Convolutions}
    if max(like.shape[2:]) <= LONGEST_DENSE_SIDE:
        kinds["dense"] = DenseProducts
    jobs = {}
    for name, kind in kinds.items():
        functions = {name: getattr(kind(like, levels, filter), op)}
        if like.element_size() == 2:
            functions[f"{name} in float32"] = _in_float32(getattr(kind(like.float(), levels, filter), op), like.dtype)
        for title, function in functions.items():
            jobs[title] = job(function, arguments)
            if kind is Convolutions:
                jobs[f"{title}, channels-last"] = job(function, [channels_last(value) for value in arguments])
            if compiled:
                jobs[f"{title}, compiled"] = job(torch.compile(function, dynamic=False), arguments)
    return jobs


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
        "gaussian_pyramid": lambda x: transform.build_pyramid(x, levels + 1),
        "laplacian_pyramid": lambda x: transform.build_laplacian_pyramid(x, levels + 1),
        "reconstruct": reconstruct,
    }
    return {"kornia": lambda: functions[op](arguments[0])}


def _one_image(op: str, down: Any, up: Any, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """An op on one image, into given outputs. down(x, out) and up(x, like, out) may ignore `out`."""
    import cv2

    x, integer = inputs[-1], inputs[0].dtype.kind != "f"
    if op in ("pyr_down", "gaussian_pyramid"):
        for level in outputs:
            x = down(x, level)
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


def _bare_opencv_job(op: str, inputs: Sequence[np.ndarray], outputs: Sequence[Tensor]) -> Job:
    """One interleaved image, with no loop over a batch, whose cost would show on a small one."""
    import cv2

    x, size = inputs[-1], tuple(outputs[0].shape[:1:-1])

    def gaussian_pyramid() -> list[np.ndarray]:
        levels = [x]
        for _ in range(len(outputs) - (op == "laplacian_pyramid")):
            levels.append(cv2.pyrDown(levels[-1]))
        return levels

    def laplacian_pyramid() -> list[np.ndarray]:
        levels = gaussian_pyramid()
        pairs = itertools.pairwise(levels)
        return [*(cv2.subtract(fine, cv2.pyrUp(coarse, None, fine.shape[1::-1])) for fine, coarse in pairs), levels[-1]]

    def reconstruct() -> np.ndarray:
        image = x
        for band in inputs[-2::-1]:
            image = cv2.add(cv2.pyrUp(image, None, band.shape[1::-1]), band)
        return image

    single = {"pyr_down": lambda: cv2.pyrDown(x), "pyr_up": lambda: cv2.pyrUp(x, None, size)}
    return (single | {job.__name__: job for job in (gaussian_pyramid, laplacian_pyramid, reconstruct)})[op]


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

    dtype = inputs[0].dtype
    half = dtype in (torch.float16, torch.bfloat16)  # These libraries have no such pyramids, and go through float32.

    def widened(x: Tensor) -> Tensor:
        return x.float() if half else x

    def job(library: tuple[Any, Any], planar: bool, threads: int) -> Job:
        def laid(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [(x.flatten(0, 1) if planar else x.movedim(1, -1)).contiguous() for x in tensors]

        laid_out, models = laid(inputs), [widened(x).numpy() for x in laid(outputs)]
        arrays = [widened(x).numpy() for x in laid_out]

        def run() -> list[Any]:
            sources = [widened(x).numpy() for x in laid_out] if half else arrays
            results = [np.empty_like(model) for model in models]
            images = list(zip(zip(*sources), zip(*results)))

            def share(start: int) -> None:
                for image in images[start::threads]:
                    _one_image(op, *library, *image)

            list((POOL.map if threads > 1 else map)(share, range(threads)))
            return [torch.from_numpy(result).to(dtype) for result in results] if half else results

        return run

    jobs, channels = {}, inputs[0].shape[1]
    for suffix, threads in (("", 1), (", pool", torch.get_num_threads())):
        jobs["OpenCV planar" + suffix] = job(opencv, True, threads)
        if channels > 1:
            jobs["OpenCV interleaved" + suffix] = job(opencv, False, threads)
    if len(inputs[0]) == 1 and dtype in (torch.float32, torch.float64):
        jobs["OpenCV, bare calls"] = _bare_opencv_job(
            op, [x[0].movedim(0, -1).contiguous().numpy() for x in inputs], outputs
        )
    if dtype != torch.float64 and channels == 3:
        jobs["kornia-rs"] = job(kornia_rs, False, 1)
    return jobs
