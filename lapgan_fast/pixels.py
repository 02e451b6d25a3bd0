"""The one scale of pixels: black is 0 and white is 1. Whatever takes a user's images checks them here."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.parzen.samples import value_range

# A generator's unclamped images stray a little from [0, 1], and a few of their values stray further. Images in
# [-1, 1], in 0..255 or standardised have far more values beyond this margin.
MARGIN, MOST_STRAYING = 0.25, 0.01
# Flat rows shorter than the smallest image are points of some other space, whose ranges say nothing of a scale.
_SHORTEST_IMAGE_ROW = 16 * 16
_CHUNK_VALUES = 2**22


def _value_range(values: Tensor) -> tuple[float, float]:
    in_memory_order = values.detach().permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    return value_range(in_memory_order)


def _strays(values: Tensor) -> bool:
    """Whether too many of the values lie far outside [0, 1]."""
    chunks = values.split(max(1, _CHUNK_VALUES // values[0].numel()))
    count = sum(int(((chunk < -MARGIN) | (chunk > 1 + MARGIN)).sum()) for chunk in chunks)
    return count > MOST_STRAYING * values.numel()


def check_scale(images: Tensor, name: str) -> None:
    """Raise unless the images [N, ...] are uint8, or floats in about [0, 1]."""
    if images.dtype == torch.uint8 or not images.numel():
        return
    lowest, highest = _value_range(images)
    if not -torch.inf < lowest <= highest < torch.inf:
        raise ValueError(f"{name} has values that are not finite")
    if (lowest < -MARGIN or highest > 1 + MARGIN) and _strays(images):
        raise ValueError(
            f"{name} has values from {lowest:.3g} to {highest:.3g}, but images must be uint8 or floats in [0, 1]; "
            "for images in [-1, 1], pass (images + 1) / 2"
        )


def unit_images(images: Array, name: str) -> Tensor:
    """Floats in [0, 1], from those or from uint8."""
    images = inputs.tensor(images, name)
    check_scale(images, name)
    return images.float().div_(255) if images.dtype == torch.uint8 else images


def on_one_scale(sets: Mapping[str, Tensor]) -> tuple[list[Tensor], int]:
    """Sets of images [N, ..., H, W] or of features [N, F], ready to be compared, and the value of white in them.

    If all are uint8 they stay so, because a float copy of a large set is four times its size.
    """
    if all(values.dtype == torch.uint8 for values in sets.values()):
        return list(sets.values()), 255
    floats = {name: values for name, values in sets.items() if values.is_floating_point() and values.numel()}
    if len(floats) < len(sets) or any(values.ndim > 2 for values in floats.values()) or _flattened_images(floats):
        return [unit_images(values, name) for name, values in sets.items()], 1
    return list(sets.values()), 1


def _flattened_images(sets: Mapping[str, Tensor]) -> bool:
    """Features may have any scale. But where one set of long rows lies in [0, 1], the others must too."""
    ranges = (_value_range(rows) for rows in sets.values() if rows[0].numel() >= _SHORTEST_IMAGE_ROW)
    return any(lowest >= 0 and highest <= 1 for lowest, highest in ranges)
