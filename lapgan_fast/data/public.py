"""`lf.load_images`: the loader, with plain arguments and a tensor for a result."""

import math
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import limits
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.sources import Wanted

_SPLITS = ("train", "validation", "test")


def load_images(
    source: Any,
    *,
    split: str | None = None,
    size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    dtype: torch.dtype = torch.float32,
    layout: str | None = None,
    pixel_range: tuple[float, float] | None = None,
) -> Tensor:
    """[N, C, H, W] from a folder, an archive, an array, a Dataset or a data set's name, in the source's own order.

    Floats are in [0, 1], and uint8 in 0 to 255. A source with splits gives its training images, unless another `split`
    is named. `size` scales and centre-crops the images, and is needed if theirs differ. `layout` and `pixel_range` say
    how to read an array that could be read in two ways.
    """
    if split is not None and split not in _SPLITS:
        raise ValueError(f"split must be one of {', '.join(_SPLITS)}, not {split!r}")
    if channels not in (None, 1, 3) or not (dtype.is_floating_point or dtype == torch.uint8):
        raise ValueError(f"channels must be 1 or 3, and dtype a float or uint8, not {channels} and {dtype}")
    wanted = Wanted((size, size) if isinstance(size, int) else size, channels, exact=True)
    images = loader.load_images(source, wanted, Hints(layout, pixel_range), split or "train", insist=split is not None)
    needed = len(images) * math.prod(images.shape) * dtype.itemsize
    limits.require_memory(needed, torch.device("cpu"), f"{len(images):,} images", "give a smaller size, or uint8")
    result = torch.empty(len(images), *images.shape, dtype=dtype, device="cpu")
    for part in images.parts():
        if dtype == torch.uint8:
            result[part].movedim(1, -1).numpy()[:] = images.as_bytes(part)
        else:
            result[part] = images.tensor(part)
    return result
