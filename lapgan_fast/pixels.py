"""The one scale of pixels: black is 0 and white is 1. Whatever takes a user's images checks them here."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.parzen.samples import value_range

# A generator's unclamped images stray a little from [0, 1], and a few of their values stray further. Images that are
# in [-1, 1], in 0 to 255 or standardised have a far larger share of their values beyond this margin.
_MARGIN = 0.25
_MOST_SHARE_BEYOND_MARGIN = 0.01
# Flat rows that are shorter than a small image are points of some other space, whose range says nothing of a scale.
_SHORTEST_IMAGE_ROW = 16 * 16
# Values are counted in chunks, so that the masks take a few megabytes however large the set is.
_CHUNK_VALUES = 2**22


def check_scale(images: Tensor, name: str) -> None:
    """Raise a ValueError unless the images [N, ...] are uint8, or floats in about [0, 1]."""
    if images.dtype == torch.uint8 or not images.numel():
        return
    lowest, highest = _value_range(images)
    if not -torch.inf < lowest <= highest < torch.inf:
        raise ValueError(f"{name} has values that are not finite")
    any_beyond_margin = lowest < -_MARGIN or highest > 1 + _MARGIN
    if any_beyond_margin and _count_beyond_margin(images) > _MOST_SHARE_BEYOND_MARGIN * images.numel():
        raise ValueError(
            f"{name} has values from {lowest:.3g} to {highest:.3g}, but images must be uint8 or floats in [0, 1]; "
            "for images in [-1, 1], pass (images + 1) / 2"
        )


def unit_images(images: Array, name: str) -> Tensor:
    """Return the images as floats in [0, 1]. Floats are only checked, and uint8 is divided by 255."""
    images = inputs.tensor(images, name)
    check_scale(images, name)
    return images.float().div_(255) if images.dtype == torch.uint8 else images


def on_one_scale(sets: Mapping[str, Tensor]) -> tuple[list[Tensor], int]:
    """Return sets of images [N, ..., H, W] or of features [N, F] on a common scale, and the value of white on it.

    If all are uint8 they stay so, because a float copy of a large set is four times its size. Float features may have
    any scale, and stay as they are too. Anything else is checked and brought to [0, 1].
    """
    if all(values.dtype == torch.uint8 for values in sets.values()):
        return list(sets.values()), 255
    are_float_rows = all(values.is_floating_point() and values.numel() and values.ndim <= 2 for values in sets.values())
    # If one set looks like flattened images, the others must be images on the same scale.
    if are_float_rows and not any(map(_looks_like_flattened_images, sets.values())):
        return list(sets.values()), 1
    return [unit_images(values, name) for name, values in sets.items()], 1


def _looks_like_flattened_images(rows: Tensor) -> bool:
    if rows[0].numel() < _SHORTEST_IMAGE_ROW:
        return False
    lowest, highest = _value_range(rows)
    return lowest >= 0 and highest <= 1


def _value_range(values: Tensor) -> tuple[float, float]:
    """Return the lowest and the highest value, reading them in the order in which they lie in memory."""
    dims_by_stride = sorted(range(values.ndim), key=values.stride, reverse=True)
    return value_range(values.detach().permute(dims_by_stride))


def _count_beyond_margin(images: Tensor) -> int:
    images_per_chunk = max(1, _CHUNK_VALUES // images[0].numel())
    masks = ((chunk < -_MARGIN) | (chunk > 1 + _MARGIN) for chunk in images.split(images_per_chunk))
    return sum(int(mask.sum()) for mask in masks)
