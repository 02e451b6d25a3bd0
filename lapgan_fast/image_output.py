"""Images out: grids, strips, arrays and folders."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad

from lapgan_fast import files, limits

GRID_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
MAX_GRID_PIXELS = 2**25


def to_bytes(images: Tensor) -> np.ndarray:
    """[..., C, H, W] in [0, 1] to uint8 [..., H, W, C]."""
    return images.detach().clamp(0, 1).mul(255).round().byte().movedim(-3, -1).contiguous().cpu().numpy()


def to_picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def side_by_side(stages: Sequence[Tensor]) -> Tensor:
    """Sets [n, C, h, w] of any sizes as [n, len(stages), C, H, W], each enlarged by repeating its pixels."""
    size = max(tuple(stage.shape[2:]) for stage in stages)
    return torch.stack([interpolate(stage, size, mode="nearest-exact") for stage in stages], 1)


def grid(images: Tensor, columns: int | None = None) -> Image.Image:
    """[n, C, H, W], or [rows, columns, C, H, W], with white lines between."""
    if images.ndim == 5:
        images, columns = images.flatten(0, 1), images.shape[1]
    columns = columns or math.ceil(math.sqrt(len(images)))
    cells = pad(images, (0, 1, 0, 1, 0, 0, 0, -len(images) % columns), value=1).unflatten(0, (-1, columns))
    return to_picture(to_bytes(cells.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)[:, :-1, :-1]))


def save_picture(picture: Image.Image, path: Path) -> None:
    with files.replacing(path) as partial:
        picture.save(partial)


def check_room(shape: tuple[int, int, int, int], path: Path) -> None:
    """Raise unless `save` can write images of this shape there."""
    (count, channels, height, width), suffix = shape, path.suffix.lower()
    if suffix not in (*GRID_SUFFIXES, ".npy", "") and not path.is_dir():
        raise ValueError(f"{path} must end in {', '.join(GRID_SUFFIXES)} or .npy, or be a folder")
    if suffix in GRID_SUFFIXES and count * height * width > MAX_GRID_PIXELS:
        raise ValueError(f"{count} images are too many for one grid; write a .npy or a folder")
    limits.require_disk(count * channels * height * width, path, f"{count:,} images")


def save(
    blocks: Iterable[Tensor],
    shape: tuple[int, int, int, int],
    path: Path,
    columns: int | None = None,
    names: Iterator[str] | None = None,
) -> None:
    """Write images of `shape` [N, C, H, W] as a grid, a .npy or a folder, by the suffix. Only a grid is held whole.

    In a folder they are numbered, unless `names` gives their paths inside it.
    """
    (count, channels, height, width), suffix = shape, path.suffix.lower()
    check_room(shape, path)
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    if suffix in GRID_SUFFIXES:
        save_picture(grid(torch.cat([block.cpu() for block in blocks]), columns), path)
        return
    if suffix == ".npy":
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, height, width, channels)}
        with files.replacing(path) as partial, partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for block in blocks:
                file.write(to_bytes(block).data)
        return
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise FileExistsError(f"{path} is not an empty folder, and new samples would mix with what it holds")
    path.mkdir(exist_ok=True)
    for number, pixels in enumerate(image for block in blocks for image in to_bytes(block)):
        with files.writing(name := path / (next(names) if names else f"{number:0{len(str(count - 1))}}.png")):
            name.parent.mkdir(parents=True, exist_ok=True)
            with name.open("xb") as picture:
                to_picture(pixels).save(picture, "png")
