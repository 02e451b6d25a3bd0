"""The public pyramid functions. Images are [..., H, W], and levels run from fine to coarse."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import checks
from lapgan_fast.backends import choice
from lapgan_fast.dispatch import cached_when_eager
from lapgan_fast.pyramid.autograd import run
from lapgan_fast.pyramid.filters import Filter, check_sizes, describe
from lapgan_fast.pyramid.layout import real_type
from lapgan_fast.pyramid.programs import Recipe

Size = int | tuple[int, int]

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
MAX_LEVELS = 64
SHORTEST_DEFAULT_SIDE = 4


def pyr_down(x: Tensor, size: Size | None = None, *, filter: str | Filter = "binomial") -> Tensor:
    """Reduce [..., H, W] to `size`, by default [..., ceil(H / 2), ceil(W / 2)]."""
    levels, sizes = (1, None) if size is None else (None, (size,))
    return run(analysis("gaussian", shape_of(x), x.dtype, levels, sizes, filter), choice.forced, (x,))[0]


def pyr_up(
    x: Tensor, size: Size | None = None, *, add: Tensor | None = None, filter: str | Filter = "binomial"
) -> Tensor:
    """Expand [..., h, w] to `size`, by default that of `add` or else [..., 2h, 2w], and add `add` in the same pass."""
    if add is None:
        return run(_expansion(shape_of(x), x.dtype, size, filter), choice.forced, (x,))[0]
    if size is not None and _pair(size) != tuple(shape_of(add, "add")[-2:]):
        raise ValueError(f"size is {size}, but add has shape {list(add.shape)}")
    if shape_of(x)[:-2] != shape_of(add, "add")[:-2]:
        leading = _broadcast(x.shape[:-2], add.shape[:-2], "x and add")
        x, add = x.expand(*leading, -1, -1), add.expand(*leading, -1, -1)
    return reconstruct((add, x), filter=filter)


def gaussian_pyramid(
    x: Tensor, levels: int | None = None, *, sizes: Sequence[Size] | None = None, filter: str | Filter = "binomial"
) -> list[Tensor]:
    """x and its `levels` reductions. `sizes` names them instead; with neither, the shorter side stays at least 4."""
    recipe = analysis("gaussian", shape_of(x), x.dtype, levels, sizes, filter)
    return [x, *run(recipe, choice.forced, (x,))] if len(recipe.sizes) > 2 else [x]


def laplacian_pyramid(
    x: Tensor, levels: int | None = None, *, sizes: Sequence[Size] | None = None, filter: str | Filter = "binomial"
) -> list[Tensor]:
    """Each Gaussian level minus the next one expanded, and last the low-pass. uint8 gives lossless int16 bands."""
    recipe = analysis("laplacian", shape_of(x), x.dtype, levels, sizes, filter)
    return [*run(recipe, choice.forced, (x,))] if len(recipe.sizes) > 2 else [x.to(recipe.dtype, copy=True)]


def reconstruct(bands: Sequence[Tensor], *, filter: str | Filter = "binomial") -> Tensor:
    """The inverse of `laplacian_pyramid`. Integer bands come back as saturated uint8."""
    if isinstance(bands, Tensor) or not bands:
        raise ValueError("bands must be a non-empty sequence of tensors")
    recipe = _synthesis(filter, *[(shape_of(band, "bands"), band.dtype) for band in bands])
    if len(bands) > 1:
        return run(recipe, choice.forced, bands)[0]
    return bands[0].clone() if recipe.dtype.is_floating_point else bands[0].clamp(0, 255).to(torch.uint8)


def blend(
    images: Sequence[Tensor], weights: Sequence[Tensor | float], levels: int, *, filter: str | Filter = "binomial"
) -> Tensor:
    """Mix images band by band, each band under its weight's Gaussian level (Burt and Adelson).

    Each weight is non-negative and broadcasts to the images. They are scaled to sum to one at each pixel; where
    all are zero, the images count equally.
    """
    if len(images) == 0 or len(images) != len(weights):
        raise ValueError(f"blend needs one weight for each image, not {len(weights)} for {len(images)}")
    dtype = _common_type([image.dtype for image in images], "images")
    real, size = real_type(dtype), shape_of(images[0], "images")[-2:]
    if any([shape_of(image, "images")[-2:] != size for image in images]):
        raise ValueError(f"images must have one height and width, not {[list(image.shape) for image in images]}")
    maps = [_blending_weight(weight, real, images[0].device) for weight in weights]
    total = sum(maps[1:], maps[0])
    if all([isinstance(weight, Tensor) and weight.dtype == torch.uint8 for weight in weights]) and total.numel():
        # In uint8, 1 - mask wraps around instead of turning negative, so that the weights sum to 1 or to 257.
        wrapped = (total % 256 == 1).all() & (total > 1).any()
        checks.require(~wrapped, "uint8 weights have wrapped around: for a mask of 0..255, use 255 - mask", wait=False)
    if _broadcast(total.shape, images[0].shape, "weights and images")[-2:] != size:
        raise ValueError(f"weights of shape {list(total.shape)} do not broadcast to images of size {list(size)}")
    unweighted = total == 0
    total = total.masked_fill(unweighted, 1)
    mixed: list[Tensor] = []
    for image, weight in zip(images, maps):
        share = (weight / total).masked_fill_(unweighted, 1 / len(images))
        shares = gaussian_pyramid(share.expand(*share.shape[:-2], *size), levels, filter=filter)
        bands = laplacian_pyramid(image.to(real), levels, filter=filter)
        mixed = [*map(torch.addcmul, mixed, bands, shares)] if mixed else [*map(torch.mul, bands, shares)]
        del share, shares, bands  # The next image's can then reuse their memory.
    result = reconstruct(mixed, filter=filter)
    return (result if dtype.is_floating_point else (result + 0.5).floor().clamp(0, 255)).to(dtype)


def _blending_weight(weight: Tensor | float, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(weight, (int, float)):  # Filling a tensor, unlike copying one, does not wait for a GPU.
        weight = torch.ones((), dtype=dtype, device=device) * weight
    values = torch.as_tensor(weight, dtype=dtype, device=device)
    checks.require_non_negative(values, "weights")
    return values


def shape_of(x: Tensor, name: str = "x") -> torch.Size:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    shape = x.shape
    if len(shape) < 2 or shape[-1] == 0 or shape[-2] == 0:
        raise ValueError(f"{name} must be [..., H, W] with H and W at least 1, not {list(shape)}")
    return shape


def _broadcast(one: torch.Size, other: torch.Size, names: str) -> torch.Size:
    if any([a != b and a != 1 and b != 1 for a, b in zip(reversed(one), reversed(other))]):
        raise ValueError(f"{names} do not broadcast: {list(one)} and {list(other)}")
    return torch.broadcast_shapes(one, other)


def _whole(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[return-value]


def _pair(size: Size) -> tuple[int, int]:
    sides = size if isinstance(size, (tuple, list, torch.Size)) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"a size is one integer or (height, width), not {size!r}")
    return _whole(sides[0], "size"), _whole(sides[1], "size")


def _common_type(dtypes: list[torch.dtype], name: str, integers: Sequence[torch.dtype] = (torch.uint8,)) -> torch.dtype:
    if all([dtype in integers for dtype in dtypes]):
        return torch.uint8
    if not all([dtype in FLOATS for dtype in dtypes]):
        raise TypeError(f"{name} must be floating point or {' or '.join(map(str, integers))}, unmixed, not {dtypes}")
    common = dtypes[0]
    for dtype in dtypes[1:]:
        common = torch.promote_types(common, dtype)
    return common


def _recipe(kind: str, filter: str | Filter, sizes: list[tuple[int, int]], dtype: torch.dtype) -> Recipe:
    name, taps = describe(filter)
    if len(sizes) > MAX_LEVELS + 1:
        raise ValueError(f"a pyramid has at most {MAX_LEVELS} levels, not {len(sizes) - 1}")
    for level in range(1, len(sizes)):
        check_sizes(name, sizes[level - 1][0], sizes[level][0])
        check_sizes(name, sizes[level - 1][1], sizes[level][1])
    return Recipe(kind, name, taps, tuple([side for size in sizes for side in size]), dtype)


@cached_when_eager
def analysis(
    kind: str,
    shape: torch.Size,
    dtype: torch.dtype,
    levels: int | None,
    sizes: Sequence[Size] | None,
    filter: str | Filter,
) -> Recipe:
    """The recipe of a "gaussian" or a "laplacian" pyramid."""
    dtype = _common_type([dtype], "x")
    if levels is not None and not 0 <= _whole(levels, "levels") <= MAX_LEVELS:
        raise ValueError(f"levels must be between 0 and {MAX_LEVELS}, not {levels}")
    if sizes is not None and levels is not None and levels != len(sizes):
        raise ValueError(f"levels is {levels}, but sizes names {len(sizes)}")
    chain = [(shape[-2], shape[-1])] + [_pair(size) for size in (() if sizes is None else sizes)]
    while sizes is None:
        height, width = (chain[-1][0] + 1) // 2, (chain[-1][1] + 1) // 2
        if min(height, width) < SHORTEST_DEFAULT_SIDE if levels is None else len(chain) > levels:
            break
        chain.append((height, width))
    return _recipe(kind, filter, chain, torch.int16 if kind == "laplacian" and dtype == torch.uint8 else dtype)


@cached_when_eager
def _expansion(shape: torch.Size, dtype: torch.dtype, size: Size | None, filter: str | Filter) -> Recipe:
    fine = (2 * shape[-2], 2 * shape[-1]) if size is None else _pair(size)
    return _recipe("expand", filter, [fine, (shape[-2], shape[-1])], _common_type([dtype], "x"))


@cached_when_eager
def _synthesis(filter: str | Filter, *bands: tuple[torch.Size, torch.dtype]) -> Recipe:
    dtype = _common_type([dtype for _, dtype in bands], "bands", (torch.int16, torch.uint8))
    return _recipe("reconstruct", filter, [(shape[-2], shape[-1]) for shape, _ in bands], dtype)
