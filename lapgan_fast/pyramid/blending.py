"""Multi-band blending (Burt and Adelson 1983)."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from lapgan_fast import checks, dispatch
from lapgan_fast.backends import choice
from lapgan_fast.pyramid import arrays, axes, dtypes, filters
from lapgan_fast.pyramid.arrays import Array
from lapgan_fast.pyramid.autograd import can_fuse, run
from lapgan_fast.pyramid.axes import Dims
from lapgan_fast.pyramid.ops import analysis, gaussian_pyramid, pyr_up
from lapgan_fast.pyramid.programs import Recipe


@dispatch.profiled
def blend(
    images: Sequence[Array],
    weights: Sequence[Array | float],
    levels: int,
    *,
    valid: Sequence[Array | None] | None = None,
    dims: Dims = None,
    filter: str | filters.Filter = "binomial",
) -> Array:
    """Mix images band by band, each band under its weight's Gaussian level.

    Each weight is non-negative and broadcasts to the images. They are scaled to sum to one at each pixel; where
    all are zero, the images count equally. `valid` has a mask for each image, or None, that is nonzero where the image
    has content. Nothing outside it reaches the result, which is zero where no image has content.
    """
    if len(images) == 0 or len(images) != len(weights):
        raise ValueError(f"blend needs one weight for each image, not {len(weights)} for {len(images)}")
    if valid is not None and len(valid) != len(images):
        raise ValueError(f"valid needs one mask for each image, not {len(valid)} for {len(images)}")
    tensors = [arrays.image(image, dims, "images") for image in images]
    dtype = dtypes.common_type([image.dtype for image in tensors], "images")
    real, device = dtypes.real_type(dtype), tensors[0].device
    recipe = analysis("laplacian", tensors[0].shape, real, levels, None, dims, filter)
    maps = _weight_maps(weights, real, device)
    masks = [] if valid is None else [_tensor(1 if mask is None else mask, real, device) != 0 for mask in valid]
    shape = _common_shape(recipe, tensors, maps + masks)
    tensors = [image.expand(shape) for image in tensors]

    shares, covered = _Shares(maps, masks, real), functools.reduce(torch.logical_or, masks) if masks else None

    def image(index: int) -> Tensor:
        return _extended(recipe, tensors[index], masks[index]) if masks else tensors[index]

    def share(index: int) -> Tensor:
        return shares.of(index) if covered is None else _extended(recipe, shares.of(index), covered)

    # Where the shares sum to one at every level, the blend is the first image plus the others' blended differences from
    # it, which spares a pyramid. Among floats, though, a huge value of no weight would swallow the others' digits.
    anchored = len(tensors) > 1 and not dtype.is_floating_point and filters.keeps_constants(recipe.filter)
    anchor = image(0) if anchored else None
    result = _weighted(recipe, image(0), share(0), []) if anchor is None else anchor
    for index in range(1, len(tensors)):
        result = _weighted(recipe, image(index), share(index), [result] if anchor is None else [result, anchor])
    if covered is not None:
        result = torch.where(covered, result, 0)
    if dtype.is_floating_point:
        result = result.to(dtype)
    else:
        result = run(recipe.linear("rounded", dtype, 0), choice.forced, [result.detach()])[0]
    return result if isinstance(images[0], Tensor) else result.numpy()


def _tensor(value: Array | float, real: torch.dtype, device: torch.device) -> Tensor:
    """A tensor or an array keeps its type."""
    if isinstance(value, (int, float)):  # Filling a tensor, unlike copying one, does not wait for a GPU.
        return torch.ones((), dtype=real, device=device) * value
    if isinstance(value, Tensor) or arrays.is_array(value):
        return arrays.tensor(value, "weights").to(device)
    return torch.as_tensor(value, dtype=real, device=device)


def _weight_maps(weights: Sequence[Array | float], real: torch.dtype, device: torch.device) -> list[Tensor]:
    maps = [_tensor(weight, real, device) for weight in weights]
    maps = [weight.to(real) if weight.is_floating_point() else weight for weight in maps]
    for weight in maps:
        checks.require_non_negative(weight, "weights")
    if all([weight.dtype == torch.uint8 and weight.numel() for weight in maps]):
        # In uint8, 1 - mask wraps around instead of turning negative, so that the weights sum to 1 or to 257.
        total = sum(maps[1:], maps[0])
        wrapped = (total.min() == 1) & (total.max() == 1) & (torch.stack([weight.max() for weight in maps]).max() > 1)
        checks.require(~wrapped, "uint8 weights have wrapped around: for a mask of 0..255, use 255 - mask", wait=False)
    return maps


def _common_shape(recipe: Recipe, images: Sequence[Tensor], maps: Sequence[Tensor]) -> Sequence[int]:
    for image in images:
        if axes.size_of(image.shape, axes.from_the_end(recipe.dims, image.shape, "images")) != recipe.size(0):
            raise ValueError(f"images must have one height and width, not {[list(image.shape) for image in images]}")
    shape: Sequence[int] = images[0].shape
    for values in (*images[1:], *maps):
        shape = axes.broadcast(values.shape, shape, "weights, masks and images")
    if axes.size_of(shape, recipe.dims) != recipe.size(0):
        raise ValueError(f"weights and masks do not broadcast to images of size {list(recipe.size(0))}")
    return shape


class _Shares:
    """The weights, scaled to sum to one. Where they are all zero, the images that have content count equally."""

    def __init__(self, weights: Sequence[Tensor], masks: Sequence[Tensor], real: torch.dtype) -> None:
        self._weights, self._masks, self._real = weights, masks, real
        self._total = self._weight(0)
        for index in range(1, len(weights)):
            self._total = self._total + self._weight(index)
        self._images_with_content = sum([mask.to(real) for mask in masks], self._total.new_zeros(())).clamp(min=1)

    def _weight(self, index: int) -> Tensor:
        weight = self._weights[index].to(self._real)
        return torch.where(self._masks[index], weight, 0) if self._masks else weight

    def of(self, index: int) -> Tensor:
        weight, total = self._weight(index), self._total
        if not self._masks and can_fuse([total]) and not torch.compiler.is_compiling():
            # The fewest passes, but 0 / 0 would spoil a gradient.
            return (weight / total).nan_to_num_(1 / len(self._weights))
        equal: Tensor | float = 1 / len(self._weights)
        if self._masks:
            equal = self._masks[index].to(self._real) / self._images_with_content
        return torch.where(total == 0, equal, weight / total.masked_fill(total == 0, 1))


def _full_size(recipe: Recipe, values: Tensor) -> Tensor:
    """Expanded along the filtered axes only, so that one pyramid serves all the channels that share it."""
    missing = max(-recipe.dims[0] - values.ndim, 0)
    return values.expand(recipe.shape([1] * missing + list(values.shape), 0))


def _extended(recipe: Recipe, image: Tensor, valid: Tensor) -> Tensor:
    """The image where it is valid, and elsewhere a smooth continuation that adds no edge to its bands.

    This is pull-push interpolation. Each level of the valid part is topped up from the next coarser one, by as much as
    it lacks of full coverage.
    """
    real, dims, to_one_pixel = recipe.dtype, recipe.dims, 0
    while any([side > 2**to_one_pixel for side in recipe.size(0)]):
        to_one_pixel += 1
    sums = gaussian_pyramid(_full_size(recipe, torch.where(valid, image.to(real), 0)), to_one_pixel, dims=dims)
    coverage = gaussian_pyramid(_full_size(recipe, valid.to(real)), to_one_pixel, dims=dims)
    filled = sums[-1] / coverage[-1].masked_fill(coverage[-1] == 0, 1)
    for known, covered in zip(sums[-2::-1], coverage[-2::-1]):
        filled = torch.addcmul(known, pyr_up(filled, axes.size_of(known.shape, dims), dims=dims), 1 - covered)
    return filled


def _weighted(recipe: Recipe, image: Tensor, share: Tensor, others: Sequence[Tensor]) -> Tensor:
    """`total + reconstruct(gaussian_pyramid(share) * laplacian_pyramid(image - anchor))`

    `others` holds the total and the anchor, or only the total, or neither.
    """
    real, depth = recipe.dtype, recipe.depth

    def linear(kind: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return run(recipe.linear(kind, real, depth), choice.forced, tensors) if depth else tensors

    share = _full_size(recipe, share)
    shares = [share, *linear("gaussian", [share])] if depth else [share]
    if can_fuse([image, share, *others]) and not torch.compiler.is_compiling():
        kind = ("blend", "blend_onto", "blend_difference_onto")[len(others)]
        expanded = [values.expand(recipe.shape(image.shape, level)) for level, values in enumerate(shares)]
        return run(recipe.linear(kind, real, depth), choice.forced, [image, *expanded, *others])[0]
    image = image.to(real) - others[1].to(real) if len(others) == 2 else image.to(real)
    # As in the kernel, a band that is not finite counts for nothing where its share is zero.
    levels = zip(shares, linear("laplacian", [image]))
    weighted = [share * band.masked_fill((share == 0) & ~band.isfinite(), 0) for share, band in levels]
    result = linear("reconstruct", weighted)[0]
    return others[0].to(real) + result if others else result
