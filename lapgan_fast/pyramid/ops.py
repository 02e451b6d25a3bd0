"""The public pyramid functions. Levels run from fine to coarse.

Each filters the axes `dims`, by default the last two. It takes tensors or NumPy arrays, and returns the same kind.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lapgan_fast.backends import choice
from lapgan_fast.dispatch import cached_when_eager, is_plain, profiled, wants_gradient
from lapgan_fast.pyramid import arrays, axes, dtypes
from lapgan_fast.pyramid.arrays import Array
from lapgan_fast.pyramid.autograd import run
from lapgan_fast.pyramid.axes import Dims, Size
from lapgan_fast.pyramid.execute import Executable, cache_of_executables, prepare
from lapgan_fast.pyramid.filters import Filter, check_sizes, describe
from lapgan_fast.pyramid.programs import Recipe

MAX_LEVELS = 64
SHORTEST_DEFAULT_SIDE = 4


@profiled
def pyr_down(x: Array, size: Size | None = None, *, dims: Dims = None, filter: str | Filter = "binomial") -> Array:
    """Reduce [..., H, W] to `size`, by default [..., ceil(H / 2), ceil(W / 2)]."""
    image = arrays.image(x, dims, "x")
    levels, sizes = (1, None) if size is None else (None, (size,))
    (result,) = _analysed("gaussian", image, levels, sizes, dims, filter)
    return result if image is x else result.numpy()


@profiled
def pyr_up(
    x: Array,
    size: Size | None = None,
    *,
    add: Array | None = None,
    dims: Dims = None,
    filter: str | Filter = "binomial",
) -> Array:
    """Expand [..., h, w] to `size`, by default that of `add` or else [..., 2h, 2w], and add `add` in the same pass."""
    image = arrays.image(x, dims, "x")
    if add is None:
        result = run(_expansion(image.shape, image.dtype, size, dims, filter), choice.forced, (image,))[0]
    else:
        result = _expand_onto(arrays.tensor(add, "add"), image, size, dims, filter)
    return result if image is x else result.numpy()


def _expand_onto(base: Tensor, x: Tensor, size: Size | None, dims: Dims, filter: str | Filter) -> Tensor:
    positions = axes.from_the_end(dims, x.shape, "x")
    fine = axes.size_of(base.shape, axes.from_the_end(positions, base.shape, "add"))
    if size is not None and axes.given_size(size, positions) != fine:
        raise ValueError(f"size is {size}, but add has shape {list(base.shape)}")
    shape = axes.resized(x.shape, positions, fine)
    if shape != list(base.shape):
        common = axes.broadcast(shape, base.shape, "x, once expanded, and add")
        x, base = x.expand(axes.resized(common, positions, axes.size_of(x.shape, positions))), base.expand(common)
    dtype = None if x.is_floating_point() or base.is_floating_point() else x.dtype
    recipe = _synthesis(tuple(positions), filter, dtype, (base.shape, base.dtype), (x.shape, x.dtype))
    return run(recipe, choice.forced, (base, x))[0]


@profiled
def gaussian_pyramid(
    x: Array,
    levels: int | None = None,
    *,
    sizes: Sequence[Size] | None = None,
    dims: Dims = None,
    filter: str | Filter = "binomial",
) -> list[Array]:
    """x and its `levels` reductions. `sizes` names them instead; with neither, the shortest side stays at least 4."""
    image = arrays.image(x, dims, "x")
    coarser = _analysed("gaussian", image, levels, sizes, dims, filter)
    return [x, *coarser] if image is x else [x, *[level.numpy() for level in coarser]]


@profiled
def laplacian_pyramid(
    x: Array,
    levels: int | None = None,
    *,
    sizes: Sequence[Size] | None = None,
    dims: Dims = None,
    filter: str | Filter = "binomial",
) -> list[Array]:
    """Each Gaussian level minus the next one expanded, and last the low-pass.

    Integer images lose nothing: uint8 gives int16 bands, and uint16 and int16 give int32 bands.
    """
    image = arrays.image(x, dims, "x")
    bands = _analysed("laplacian", image, levels, sizes, dims, filter)
    return bands if image is x else [band.numpy() for band in bands]


def _analysed(
    kind: str, image: Tensor, levels: int | None, sizes: Sequence[Size] | None, dims: Dims, filter: str | Filter
) -> list[Tensor]:
    """The results of `analysis`. Looking things up is most of a small call's time, so a plain one looks once."""
    if is_plain(image) and not image.requires_grad:
        shape, strides, dtype, device = image.shape, image.stride(), image.dtype, image.device
        if executable := _plain_analysis(
            kind, choice.forced, shape, strides, dtype, device, levels, sizes, dims, filter
        ):
            return executable([image])
    recipe = analysis(kind, image.shape, image.dtype, levels, sizes, dims, filter)
    if recipe.depth:
        return [*run(recipe, choice.forced, (image,))]
    return [image.to(recipe.dtype, copy=True)] if kind == "laplacian" else []


@cache_of_executables
def _plain_analysis(
    kind: str,
    forced: str,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    *options: Any,
) -> Executable | None:
    recipe = analysis(kind, shape, dtype, *options)
    return prepare(recipe, forced, (shape, strides, dtype, device)) if recipe.depth else None


@profiled
def reconstruct(
    bands: Sequence[Array], *, dims: Dims = None, filter: str | Filter = "binomial", dtype: Any = None
) -> Array:
    """The inverse of `laplacian_pyramid`, as an image of `dtype`, which saturates if it is an integer type.

    By default floats keep their type, int16 bands give uint8, and int32 bands give int32.
    """
    if isinstance(bands, Tensor) or arrays.is_array(bands) or not bands:
        raise ValueError("bands must be a non-empty sequence of tensors")
    bands = list(bands)
    if is_plain(*bands) and not wants_gradient(bands):
        specs = [(band.shape, band.stride(), band.dtype, band.device) for band in bands]
        if executable := _plain_synthesis(choice.forced, dims, filter, dtype, *specs):
            return executable([*bands])[0]
    finest, *others = bands
    tensors = [arrays.image(finest, dims, "bands"), *[arrays.tensor(band, "bands") for band in others]]
    recipe = _synthesis(dims, filter, arrays.torch_type(dtype), *[(band.shape, band.dtype) for band in tensors])
    if recipe.depth:
        result = run(recipe, choice.forced, tensors)[0]
    elif recipe.dtype.is_floating_point:
        result = tensors[0].to(recipe.dtype, copy=True)
    else:
        result = tensors[0].long().clamp(*dtypes.limits(recipe.dtype)).to(recipe.dtype)
    return result if tensors[0] is finest else result.numpy()


@cache_of_executables
def _plain_synthesis(
    forced: str, dims: Dims, filter: str | Filter, dtype: Any, *specs: tuple[Any, ...]
) -> Executable | None:
    bands = [(shape, band_type) for shape, _, band_type, _ in specs]
    recipe = _synthesis(dims, filter, arrays.torch_type(dtype), *bands)
    return prepare(recipe, forced, *specs) if recipe.depth else None


def _recipe(
    kind: str, filter: str | Filter, dims: Sequence[int], sizes: Sequence[Sequence[int]], dtype: torch.dtype
) -> Recipe:
    name, taps = describe(filter)
    if len(sizes) > MAX_LEVELS + 1:
        raise ValueError(f"a pyramid has at most {MAX_LEVELS} levels, not {len(sizes) - 1}")
    for level in range(1, len(sizes)):
        for fine, coarse in zip(sizes[level - 1], sizes[level]):
            check_sizes(name, fine, coarse)
    return Recipe(kind, name, taps, tuple([side for size in sizes for side in size]), dtype, dims=tuple(sorted(dims)))


@cached_when_eager
def analysis(
    kind: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    levels: int | None,
    sizes: Sequence[Size] | None,
    dims: Dims,
    filter: str | Filter,
) -> Recipe:
    """The recipe of a "gaussian" or a "laplacian" pyramid."""
    positions, dtype = axes.from_the_end(dims, shape, "x"), dtypes.common_type([dtype], "x")
    if levels is not None and not 0 <= axes.whole(levels, "levels") <= MAX_LEVELS:
        raise ValueError(f"levels must be between 0 and {MAX_LEVELS}, not {levels}")
    if sizes is not None and levels is not None and levels != len(sizes):
        raise ValueError(f"levels is {levels}, but sizes names {len(sizes)}")
    chain = [axes.size_of(shape, positions)]
    chain += [axes.given_size(size, positions) for size in (() if sizes is None else sizes)]
    while sizes is None:
        half = tuple([(side + 1) // 2 for side in chain[-1]])
        if any([side < SHORTEST_DEFAULT_SIDE for side in half]) if levels is None else len(chain) > levels:
            break
        chain.append(half)
    if kind == "laplacian" and not dtype.is_floating_point:
        dtype = dtypes.BANDS_OF[dtype]
    return _recipe(kind, filter, positions, chain, dtype)


@cached_when_eager
def _expansion(shape: torch.Size, dtype: torch.dtype, size: Size | None, dims: Dims, filter: str | Filter) -> Recipe:
    positions = axes.from_the_end(dims, shape, "x")
    coarse = axes.size_of(shape, positions)
    fine = tuple([2 * side for side in coarse]) if size is None else axes.given_size(size, positions)
    return _recipe("expand", filter, positions, [fine, coarse], dtypes.common_type([dtype], "x"))


@cached_when_eager
def _synthesis(
    dims: Dims, filter: str | Filter, wanted: torch.dtype | None, *bands: tuple[torch.Size, torch.dtype]
) -> Recipe:
    positions = axes.from_the_end(dims, bands[0][0], "bands")
    sizes = [axes.size_of(shape, axes.from_the_end(positions, shape, "bands")) for shape, _ in bands]
    return _recipe("reconstruct", filter, positions, sizes, dtypes.rebuilt_type([dtype for _, dtype in bands], wanted))
