"""`lf.load_images`: the loader, with plain arguments and a tensor for a result."""

import math
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import limits
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.sources import ImageFormat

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
    """Read a set of images into one tensor, in the same way as training and evaluation read them.

    - `source`: a folder, an archive, a `.npy` or `.npz` file, an array or a tensor, a pair `(images, labels)`, a
      Dataset, or one of the names `"cifar10"`, `"stl10"` and `"digits"`.
    - `split`: `"train"`, `"validation"` or `"test"`. It must be a split of the source's own, since nothing is held out
      here; a validation split stands in for a missing test split. By default, a source with several splits gives its
      training images, and any other gives all its images.
    - `size`: a side, or `(H, W)`. Each image is scaled to cover it and cropped at the centre. By default the images
      keep their size, which must then be the same for all.
    - `channels`: 1 for grey or 3 for colour. By default, the result is grey only if every image is.
    - `dtype`: a floating-point type for values in `[0, 1]`, or `torch.uint8` for values from 0 to 255.
    - `layout`: `"NHWC"` or `"NCHW"`, for an array whose shape fits both.
    - `pixel_range`: the stored values of black and of white, such as `(-1, 1)`. By default they are 0 and 1 for an
      array of floats, 0 and 255 for one of integers, and those of its format for a picture.

    Returns a CPU tensor `[N, C, H, W]`. The images are in the source's own order, which for a folder is that of the
    sorted paths. A line on standard error says what was found.
    """
    if split is not None and split not in _SPLITS:
        raise ValueError(f"split must be one of {', '.join(_SPLITS)}, not {split!r}")
    if channels not in (None, 1, 3) or not (dtype.is_floating_point or dtype == torch.uint8):
        raise ValueError(f"channels must be 1 or 3, and dtype a float or uint8, not {channels} and {dtype}")
    if isinstance(size, int):
        size = (size, size)
    image_format = ImageFormat(size, channels, exact=True)
    hints = Hints(layout, pixel_range)
    images = loader.load_images(source, image_format, hints, prefer=split or "train", insist=split is not None)

    needed = len(images) * math.prod(images.shape) * dtype.itemsize
    limits.require_memory(needed, torch.device("cpu"), f"{len(images):,} images", "give a smaller size, or uint8")
    result = torch.empty(len(images), *images.shape, dtype=dtype, device="cpu")
    for part in images.parts():
        if dtype == torch.uint8:
            # NumPy does the copy, because torch warns of a tensor over a read-only memory map.
            channels_last = result[part].movedim(1, -1).numpy()
            channels_last[:] = images.as_bytes(part)
        else:
            result[part] = images.tensor(part)
    return result
