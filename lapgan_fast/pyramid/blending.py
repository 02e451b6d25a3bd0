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
from lapgan_fast.pyramid.ops import gaussian_pyramid, pyr_up, pyramid_recipe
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
    """Blend images band by band, so that a seam is wide for coarse features and narrow for fine ones.

    Each band of an image's Laplacian pyramid is multiplied by the same level of its weight's Gaussian pyramid, and
    the result is rebuilt from the sums (Burt and Adelson 1983).

    - `images`: tensors or NumPy arrays `[..., H, W]` of one height and width, whose other dimensions broadcast. They
      are all floating point, or all of one type among uint8, uint16 and int16.
    - `weights`: a number, tensor or array for each image, which broadcasts to the images. They must be finite and not
      negative. They are scaled to sum to one at each pixel, and where all are zero the images count equally.
    - `levels`: the number of bands. With 0 the result is a plain weighted mean.
    - `valid`: for each image, a mask that is nonzero where the image has content, or `None` if it has content
      everywhere. Nothing outside the mask reaches the result, which is zero where no image has content.
    - `dims`, `filter`: as for `pyr_down`.

    Returns the blend, with the images' type and the shape to which all arguments broadcast. Integers are rounded and
    saturated. It is an array if the first image is one.
    """
    if len(images) == 0 or len(images) != len(weights):
        raise ValueError(f"blend needs one weight for each image, not {len(weights)} for {len(images)}")
    if valid is not None and len(valid) != len(images):
        raise ValueError(f"valid needs one mask for each image, not {len(valid)} for {len(images)}")
    tensors = [arrays.image(image, dims, "images") for image in images]
    dtype = dtypes.common_type([image.dtype for image in tensors], "images")
    compute_dtype = dtypes.compute_dtype_for(dtype)
    device = tensors[0].device
    recipe = pyramid_recipe("laplacian", tensors[0].shape, compute_dtype, levels, None, dims, filter)
    weight_maps = _checked_weights(weights, compute_dtype, device)
    masks = []
    if valid is not None:
        masks = [_as_tensor(1 if mask is None else mask, compute_dtype, device) != 0 for mask in valid]
    shape = _common_shape(recipe, tensors, weight_maps + masks)
    tensors = [_expanded(image, shape) for image in tensors]

    shares = _Shares(weight_maps, masks, compute_dtype)
    covered = functools.reduce(torch.logical_or, masks) if masks else None

    # These are made on demand, so that only one image's temporaries exist at a time.
    def image(index: int) -> Tensor:
        return _extended(recipe, tensors[index], masks[index]) if masks else tensors[index]

    def share(index: int) -> Tensor:
        return shares.of(index) if covered is None else _extended(recipe, shares.of(index), covered)

    # Where the shares sum to one at every level, the blend equals the first image, the anchor, plus the blended
    # differences of the others from it, which spares a pyramid. Floats cannot take this shortcut: a huge value or a NaN
    # in the anchor would spoil those differences even where its weight is zero.
    anchored = len(tensors) > 1 and not dtype.is_floating_point and filters.keeps_constants(recipe.filter)
    anchor = image(0) if anchored else None
    result = _contribution(recipe, image(0), share(0)) if anchor is None else anchor
    for index in range(1, len(tensors)):
        result = _contribution(recipe, image(index), share(index), total=result, anchor=anchor)
    if covered is not None:
        result = torch.where(covered, result, 0)
    if dtype.is_floating_point:
        result = result.to(dtype)
    else:
        result = run(recipe.linear("rounded", dtype, depth=0), choice.override, [result.detach()])[0]
    return result if isinstance(images[0], Tensor) else result.numpy()


def _as_tensor(value: Array | float, compute_dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a weight or a mask as a tensor on the device. Numbers get `compute_dtype`, and others keep their type."""
    if isinstance(value, (int, float)):  # Filling a tensor, unlike copying one, does not wait for a GPU.
        return torch.ones((), dtype=compute_dtype, device=device) * value
    if isinstance(value, Tensor) or arrays.is_array(value):
        return arrays.tensor(value, "weights").to(device)
    return torch.as_tensor(value, dtype=compute_dtype, device=device)


def _checked_weights(
    weights: Sequence[Array | float], compute_dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    weight_maps = [_as_tensor(weight, compute_dtype, device) for weight in weights]
    weight_maps = [weight.to(compute_dtype) if weight.is_floating_point() else weight for weight in weight_maps]
    for weight in weight_maps:
        checks.require_non_negative(weight, "weights")
    if all([weight.dtype == torch.uint8 and weight.numel() for weight in weight_maps]):
        # In uint8, 1 - mask wraps around instead of turning negative, so that the weights sum to 1 or to 257.
        total = sum(weight_maps[1:], weight_maps[0])
        sums_to_one = (total.min() == 1) & (total.max() == 1)
        largest = torch.stack([weight.max() for weight in weight_maps]).max()
        wrapped = sums_to_one & (largest > 1)
        checks.require(~wrapped, "uint8 weights have wrapped around: for a mask of 0..255, use 255 - mask", wait=False)
    return weight_maps


def _expanded(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `values.expand(shape)`, but skip a needless view, whose cost shows in a small blend."""
    return values if dispatch.is_plain(values) and values.shape == shape else values.expand(shape)


def _common_shape(recipe: Recipe, images: Sequence[Tensor], weight_maps: Sequence[Tensor]) -> Sequence[int]:
    for image in images:
        if axes.size_of(image.shape, axes.negative_dims(recipe.dims, image.shape, "images")) != recipe.size(0):
            raise ValueError(f"images must have one height and width, not {[list(image.shape) for image in images]}")
    shape: Sequence[int] = images[0].shape
    for values in (*images[1:], *weight_maps):
        shape = axes.broadcast(values.shape, shape, "weights, masks and images")
    if axes.size_of(shape, recipe.dims) != recipe.size(0):
        raise ValueError(f"weights and masks do not broadcast to images of size {list(recipe.size(0))}")
    return shape


class _Shares:
    """The weights, scaled to sum to one. Where they are all zero, the images that have content count equally."""

    def __init__(self, weights: Sequence[Tensor], masks: Sequence[Tensor], compute_dtype: torch.dtype) -> None:
        self._weights = weights
        self._masks = masks
        self._compute_dtype = compute_dtype
        self._total = self._weight(0)
        for index in range(1, len(weights)):
            self._total = self._total + self._weight(index)
        if masks:
            self._images_with_content = sum(
                [mask.to(compute_dtype) for mask in masks], self._total.new_zeros(())
            ).clamp(min=1)
        # Dividing first and mending 0 / 0 afterwards takes the fewest passes, but would spoil a gradient.
        self._divides_first = not masks and can_fuse([self._total]) and not torch.compiler.is_compiling()
        self._may_have_zeros = not (self._divides_first and _is_known_positive(self._total))

    def _weight(self, index: int) -> Tensor:
        weight = self._weights[index].to(self._compute_dtype)
        return torch.where(self._masks[index], weight, 0) if self._masks else weight

    def of(self, index: int) -> Tensor:
        """Return the share of one image, in the shape to which all the weights and masks broadcast."""
        weight = self._weight(index)
        total = self._total
        equal_share: Tensor | float = 1 / len(self._weights)
        if self._divides_first:
            share = weight / total
            return share.nan_to_num_(1 / len(self._weights)) if self._may_have_zeros else share
        if self._masks:
            equal_share = self._masks[index].to(self._compute_dtype) / self._images_with_content
        return torch.where(total == 0, equal_share, weight / total.masked_fill(total == 0, 1))


def _is_known_positive(values: Tensor) -> bool:
    """Whether all values are above zero. It is False where finding out would mean waiting for a GPU."""
    return values.is_cpu and dispatch.has_memory([values]) and values.numel() > 0 and values.amin().item() > 0


def _full_size(recipe: Recipe, values: Tensor) -> Tensor:
    """Expand a weight or a mask along the filtered axes only, so that one pyramid serves all channels that share it."""
    missing = max(-recipe.dims[0] - values.ndim, 0)
    return _expanded(values, recipe.shape([1] * missing + list(values.shape), level=0))


def _extended(recipe: Recipe, image: Tensor, valid: Tensor) -> Tensor:
    """Return the image where it is valid, and elsewhere a smooth continuation that adds no edge to its bands.

    This is pull-push interpolation. Each level of the valid part is topped up from the next coarser one, by as much as
    it lacks of full coverage.
    """
    compute_dtype = recipe.dtype
    dims = recipe.dims
    to_one_pixel = 0  # the number of reductions that leave a single pixel
    while any([side > 2**to_one_pixel for side in recipe.size(0)]):
        to_one_pixel += 1
    content = torch.where(valid, image.to(compute_dtype), 0)
    sums = gaussian_pyramid(_full_size(recipe, content), to_one_pixel, dims=dims)
    coverage = gaussian_pyramid(_full_size(recipe, valid.to(compute_dtype)), to_one_pixel, dims=dims)
    filled = sums[-1] / coverage[-1].masked_fill(coverage[-1] == 0, 1)
    for known, covered in zip(sums[-2::-1], coverage[-2::-1]):
        from_coarser = pyr_up(filled, axes.size_of(known.shape, dims), dims=dims)
        filled = torch.addcmul(known, from_coarser, 1 - covered)
    return filled


def _contribution(
    recipe: Recipe, image: Tensor, share: Tensor, total: Tensor | None = None, anchor: Tensor | None = None
) -> Tensor:
    """Return `total + reconstruct(gaussian_pyramid(share) * laplacian_pyramid(image - anchor))`.

    A missing total or anchor counts as zero. There is an anchor only where there is a total.
    """
    compute_dtype = recipe.dtype
    depth = recipe.depth

    def apply(kind: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return run(recipe.linear(kind, compute_dtype, depth), choice.override, tensors)

    shares = [_full_size(recipe, share)]
    if depth:
        shares += apply("gaussian", shares)
    kind = "blend"
    last_inputs = []
    if total is not None:
        kind = "blend_onto"
        last_inputs.append(total)
    if anchor is not None:
        kind = "blend_difference_onto"
        last_inputs.append(anchor)
    if can_fuse([image, shares[0], *last_inputs]) and not torch.compiler.is_compiling():
        shares = [_expanded(values, recipe.shape(image.shape, level)) for level, values in enumerate(shares)]
        return apply(kind, [image, *shares, *last_inputs])[0]

    # The same from the linear ops and torch's own, which gives derivatives.
    image = image.to(compute_dtype)
    if anchor is not None:
        image = image - anchor.to(compute_dtype)
    bands = apply("laplacian", [image]) if depth else [image]
    weighted = []
    for level_share, band in zip(shares, bands):
        ignored = (level_share == 0) & ~band.isfinite()  # As in the kernel, a NaN with no share counts for nothing.
        weighted.append(level_share * band.masked_fill(ignored, 0))
    result = apply("reconstruct", weighted)[0] if depth else weighted[0]
    return result if total is None else total.to(compute_dtype) + result
