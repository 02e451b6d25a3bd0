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

MAX_LEVELS = 64  # far more than any side can be halved, so that a mistaken count fails at once
# By default a pyramid ends before a side falls below this, where a level would be little but border.
SHORTEST_DEFAULT_SIDE = 4


@profiled
def pyr_down(x: Array, size: Size | None = None, *, dims: Dims = None, filter: str | Filter = "binomial") -> Array:
    """Blur an image and reduce it, by default to half its size, as `cv2.pyrDown` does.

    - `x`: a tensor or NumPy array `[..., H, W]`. It is floating point, uint8, uint16 or int16.
    - `size`: the size of the result, as one integer for all filtered axes or one for each. The default is
      `(ceil(H / 2), ceil(W / 2))`. Other sizes need the filter `"box"`, `"linear"` or `"lapgan"`.
    - `dims`: the one to three axes to filter, by default the last two. For `[H, W, C]`, pass `(0, 1)`.
    - `filter`: `"binomial"`, `"box"`, `"linear"`, `"lapgan"` or a `Filter`.

    Returns `[..., h, w]`, with the type of `x`. Integers are rounded half up. An array gives an array.
    """
    image = arrays.image(x, dims, "x")
    sizes = None if size is None else (size,)
    (result,) = _pyramid("gaussian", image, 1, sizes, dims, filter)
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
    """Expand an image smoothly, by default to twice its size, as `cv2.pyrUp` does.

    - `x`: a tensor or NumPy array `[..., h, w]`. It is floating point, uint8, uint16 or int16.
    - `size`: the size of the result, as one integer for all filtered axes or one for each. The default is that of
      `add`, or else `(2 * h, 2 * w)`. With `"binomial"` or a `Filter`, a side of `n` can become `2 * n` or `2 * n - 1`.
    - `add`: an image or a band `[..., H, W]` to add in the same pass. Its other dimensions broadcast with those of `x`.
    - `dims`, `filter`: as for `pyr_down`.

    Returns `[..., H, W]`, as an array if `x` is one. An integer result has the type of `x`, and saturates. A
    floating-point one has the type that torch would give `x + add`.
    """
    image = arrays.image(x, dims, "x")
    if add is None:
        result = run(_expand_recipe(image.shape, image.dtype, size, dims, filter), choice.override, (image,))[0]
    else:
        result = _expand_onto(arrays.tensor(add, "add"), image, size, dims, filter)
    return result if image is x else result.numpy()


def _expand_onto(base: Tensor, x: Tensor, size: Size | None, dims: Dims, filter: str | Filter) -> Tensor:
    """Return `base` plus `x` expanded, which is the reconstruction of a pyramid with one band."""
    positions = axes.negative_dims(dims, x.shape, "x")
    fine = axes.size_of(base.shape, axes.negative_dims(positions, base.shape, "add"))
    if size is not None and axes.given_size(size, positions) != fine:
        raise ValueError(f"size is {size}, but add has shape {list(base.shape)}")
    shape = axes.resized(x.shape, positions, fine)
    if shape != list(base.shape):
        common = axes.broadcast(shape, base.shape, "x, once expanded, and add")
        coarse = axes.size_of(x.shape, positions)
        x = x.expand(axes.resized(common, positions, coarse))
        base = base.expand(common)
    dtype = None if x.is_floating_point() or base.is_floating_point() else x.dtype
    recipe = _reconstruct_recipe(tuple(positions), filter, dtype, (base.shape, base.dtype), (x.shape, x.dtype))
    return run(recipe, choice.override, (base, x))[0]


@profiled
def gaussian_pyramid(
    x: Array,
    levels: int | None = None,
    *,
    sizes: Sequence[Size] | None = None,
    dims: Dims = None,
    filter: str | Filter = "binomial",
) -> list[Array]:
    """Return an image and its repeated reductions by `pyr_down`.

    - `x`: a tensor or NumPy array `[..., H, W]`. It is floating point, uint8, uint16 or int16.
    - `levels`: the number of reductions, from 0 to 64. By default they go on while every side stays at least 4.
    - `sizes`: the sizes of the coarser levels, in place of `levels`, such as `[14, 8]` or `[(14, 20), (8, 10)]`.
    - `dims`, `filter`: as for `pyr_down`.

    Returns a list of `levels + 1` images of the type of `x`, from fine to coarse. The first is `x` itself, not a copy.
    """
    image = arrays.image(x, dims, "x")
    coarser = _pyramid("gaussian", image, levels, sizes, dims, filter)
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
    """Split an image into bands of detail and a low-pass image, from which `reconstruct` rebuilds it.

    Band `i` is level `i` of the Gaussian pyramid minus level `i + 1` expanded by `pyr_up`. The low-pass is the last
    Gaussian level.

    - `x`: a tensor or NumPy array `[..., H, W]`. It is floating point, uint8, uint16 or int16.
    - `levels`: the number of reductions, from 0 to 64. By default they go on while every side stays at least 4.
    - `sizes`: the sizes of the coarser levels, in place of `levels`, such as `[14, 8]` or `[(14, 20), (8, 10)]`.
    - `dims`, `filter`: as for `pyr_down`.

    Returns a list of `levels` bands, from fine to coarse, and then the low-pass. The first has the shape of `x`.
    Floats keep their type. Integer images lose nothing: uint8 gives int16, and uint16 and int16 give int32.
    """
    image = arrays.image(x, dims, "x")
    bands = _pyramid("laplacian", image, levels, sizes, dims, filter)
    return bands if image is x else [band.numpy() for band in bands]


def _pyramid(
    kind: str, image: Tensor, levels: int | None, sizes: Sequence[Size] | None, dims: Dims, filter: str | Filter
) -> list[Tensor]:
    """Return the bands of a "laplacian" pyramid, or the levels of a "gaussian" one without the image itself.

    Looking things up takes most of a small call's time, so a call that needs nothing of torch's looks in one cache.
    """
    if is_plain(image) and not image.requires_grad:
        spec = (image.shape, image.stride(), image.dtype, image.device)
        executable = _pyramid_executable(kind, choice.override, *spec, levels, sizes, dims, filter)
        if executable:
            return executable([image])
    recipe = pyramid_recipe(kind, image.shape, image.dtype, levels, sizes, dims, filter)
    if recipe.depth:
        return [*run(recipe, choice.override, (image,))]
    return [image.to(recipe.dtype, copy=True)] if kind == "laplacian" else []


@cache_of_executables
def _pyramid_executable(
    kind: str,
    backend_override: str,
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    *options: Any,
) -> Executable | None:
    recipe = pyramid_recipe(kind, shape, dtype, *options)
    return prepare(recipe, backend_override, (shape, strides, dtype, device)) if recipe.depth else None


@profiled
def reconstruct(
    bands: Sequence[Array], *, dims: Dims = None, filter: str | Filter = "binomial", dtype: Any = None
) -> Array:
    """Rebuild an image from its Laplacian pyramid. This is the inverse of `laplacian_pyramid`.

    - `bands`: tensors or NumPy arrays `[..., h, w]`, from fine to coarse, with the low-pass last.
    - `dims`, `filter`: those that made the bands.
    - `dtype`: the torch or NumPy type of the result. By default floats keep their type, int16 bands give uint8, and
      int32 bands give int32. Values outside the range of an integer type saturate.

    Returns an image with the shape of the first band. It is an array if that band is one.
    """
    if isinstance(bands, Tensor) or arrays.is_array(bands) or not bands:
        raise ValueError("bands must be a non-empty sequence of tensors")
    bands = list(bands)
    if is_plain(*bands) and not wants_gradient(bands):
        specs = [(band.shape, band.stride(), band.dtype, band.device) for band in bands]
        if executable := _reconstruct_executable(choice.override, dims, filter, dtype, *specs):
            return executable([*bands])[0]
    finest, *others = bands
    tensors = [arrays.image(finest, dims, "bands"), *[arrays.tensor(band, "bands") for band in others]]
    recipe = _reconstruct_recipe(
        dims, filter, arrays.torch_type(dtype), *[(band.shape, band.dtype) for band in tensors]
    )
    if recipe.depth:
        result = run(recipe, choice.override, tensors)[0]
    elif recipe.dtype.is_floating_point:
        result = tensors[0].to(recipe.dtype, copy=True)
    else:
        result = tensors[0].long().clamp(*dtypes.limits(recipe.dtype)).to(recipe.dtype)
    return result if tensors[0] is finest else result.numpy()


@cache_of_executables
def _reconstruct_executable(
    backend_override: str, dims: Dims, filter: str | Filter, dtype: Any, *specs: tuple[Any, ...]
) -> Executable | None:
    bands = [(shape, band_type) for shape, _, band_type, _ in specs]
    recipe = _reconstruct_recipe(dims, filter, arrays.torch_type(dtype), *bands)
    return prepare(recipe, backend_override, *specs) if recipe.depth else None


def _recipe(
    kind: str, filter: str | Filter, dims: Sequence[int], sizes: Sequence[Sequence[int]], dtype: torch.dtype
) -> Recipe:
    name, taps = describe(filter)
    if len(sizes) > MAX_LEVELS + 1:
        raise ValueError(f"a pyramid has at most {MAX_LEVELS} levels, not {len(sizes) - 1}")
    for level in range(1, len(sizes)):
        for fine, coarse in zip(sizes[level - 1], sizes[level]):
            check_sizes(name, fine, coarse)
    sides = tuple([side for size in sizes for side in size])
    return Recipe(kind, name, taps, sides, dtype, dims=tuple(sorted(dims)))


def _halved(size: Sequence[int]) -> tuple[int, ...]:
    return tuple([(side + 1) // 2 for side in size])


@cached_when_eager
def pyramid_recipe(
    kind: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    levels: int | None,
    sizes: Sequence[Size] | None,
    dims: Dims,
    filter: str | Filter,
) -> Recipe:
    """Check the arguments of a "gaussian" or a "laplacian" pyramid, and return its recipe."""
    positions = axes.negative_dims(dims, shape, "x")
    dtype = dtypes.common_type([dtype], "x")
    if levels is not None and not 0 <= axes.as_integer(levels, "levels") <= MAX_LEVELS:
        raise ValueError(f"levels must be between 0 and {MAX_LEVELS}, not {levels}")
    if sizes is not None and levels is not None and levels != len(sizes):
        raise ValueError(f"levels is {levels}, but sizes names {len(sizes)}")
    level_sizes = [axes.size_of(shape, positions)]
    if sizes is not None:
        level_sizes += [axes.given_size(size, positions) for size in sizes]
    elif levels is not None:
        while len(level_sizes) <= levels:
            level_sizes.append(_halved(level_sizes[-1]))
    else:
        while not any([side < SHORTEST_DEFAULT_SIDE for side in _halved(level_sizes[-1])]):
            level_sizes.append(_halved(level_sizes[-1]))
    if kind == "laplacian" and not dtype.is_floating_point:
        dtype = dtypes.BAND_DTYPES[dtype]
    return _recipe(kind, filter, positions, level_sizes, dtype)


@cached_when_eager
def _expand_recipe(
    shape: torch.Size, dtype: torch.dtype, size: Size | None, dims: Dims, filter: str | Filter
) -> Recipe:
    positions = axes.negative_dims(dims, shape, "x")
    coarse = axes.size_of(shape, positions)
    fine = tuple([2 * side for side in coarse]) if size is None else axes.given_size(size, positions)
    return _recipe("expand", filter, positions, [fine, coarse], dtypes.common_type([dtype], "x"))


@cached_when_eager
def _reconstruct_recipe(
    dims: Dims, filter: str | Filter, wanted: torch.dtype | None, *bands: tuple[torch.Size, torch.dtype]
) -> Recipe:
    positions = axes.negative_dims(dims, bands[0][0], "bands")
    sizes = [axes.size_of(shape, axes.negative_dims(positions, shape, "bands")) for shape, _ in bands]
    return _recipe("reconstruct", filter, positions, sizes, dtypes.rebuilt_type([dtype for _, dtype in bands], wanted))
