"""Writing images as a grid, an array or a folder of PNGs."""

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
# A grid is built in memory, at 12 bytes for each colour pixel in each of a few copies. This allows about 5,800 x 5,800.
MAX_GRID_PIXELS = 2**25

Shape = tuple[int, int, int, int]  # N, C, H, W


def to_bytes(images: Tensor) -> np.ndarray:
    """Return images [..., C, H, W] in [0, 1] as uint8 [..., H, W, C]."""
    rounded = images.detach().clamp(0, 1).mul(255).round().byte()
    return rounded.movedim(-3, -1).contiguous().cpu().numpy()


def to_picture(pixels: np.ndarray) -> Image.Image:
    """Return uint8 pixels [H, W, C] as a Pillow image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def side_by_side(stages: Sequence[Tensor]) -> Tensor:
    """Stack sets [n, C, h, w] of any sizes as [n, len(stages), C, H, W]. Smaller ones repeat their pixels to fit."""
    size = max(tuple(stage.shape[2:]) for stage in stages)
    return torch.stack([interpolate(stage, size, mode="nearest-exact") for stage in stages], dim=1)


def grid(images: Tensor, columns: int | None = None) -> Image.Image:
    """Return images [n, C, H, W] or [rows, columns, C, H, W] as one picture, with white lines between them.

    By default, the first form gives a grid that is about square.
    """
    if images.ndim == 5:
        columns = images.shape[1]
        images = images.flatten(0, 1)
    columns = columns or math.ceil(math.sqrt(len(images)))
    empty_cells = -len(images) % columns
    # Each cell gets a white line on its right and below it, and white cells fill up the last row.
    cells = pad(images, (0, 1, 0, 1, 0, 0, 0, empty_cells), value=1)
    cells = cells.unflatten(0, (-1, columns))  # [rows, columns, C, H + 1, W + 1]
    cells = cells.permute(2, 0, 3, 1, 4)  # [C, rows, H + 1, columns, W + 1]
    sheet = cells.flatten(3, 4).flatten(1, 2)
    return to_picture(to_bytes(sheet[:, :-1, :-1]))


def save_picture(picture: Image.Image, path: Path) -> None:
    with files.replacing(path) as partial:
        picture.save(partial)


def is_grid(path: Path) -> bool:
    """Return whether `save` would write a grid to this path."""
    return path.suffix.lower() in GRID_SUFFIXES


def save(
    blocks: Iterable[Tensor],
    shape: Shape,
    path: Path,
    columns: int | None = None,
    names: Iterator[str] | None = None,
) -> None:
    """Write blocks of images, which together have `shape`, as a grid, a .npy or a folder, by the suffix of `path`.

    Only a grid is held in memory whole, and it has this many `columns`. The files of a folder are numbered, unless
    `names` gives their paths inside it. Everything is checked before the first block is asked for.
    """
    _check_destination(shape, path)
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    if is_grid(path):
        images = torch.cat([block.cpu() for block in blocks])
        save_picture(grid(images, columns), path)
    elif path.suffix.lower() == ".npy":
        _save_array(blocks, shape, path)
    else:
        count = shape[0]
        _save_folder(blocks, path, names or (f"{number}.png" for number in padded_numbers(count)))


def padded_numbers(count: int) -> Iterator[str]:
    """Yield the numbers below `count`, padded with zeros so that names that hold them sort in order."""
    digits = len(str(count - 1))
    return (f"{number:0{digits}}" for number in range(count))


def _check_destination(shape: Shape, path: Path) -> None:
    count, _, height, width = shape
    if path.suffix.lower() not in (*GRID_SUFFIXES, ".npy", "") and not path.is_dir():
        raise ValueError(f"{path} must end in {', '.join(GRID_SUFFIXES)} or .npy, or be a folder")
    if is_grid(path) and count * height * width > MAX_GRID_PIXELS:
        raise ValueError(f"{count:,} images are too many for one grid; write a .npy or a folder")
    limits.require_disk(math.prod(shape), path, f"{count:,} images")


def _save_array(blocks: Iterable[Tensor], shape: Shape, path: Path) -> None:
    count, channels, height, width = shape
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, height, width, channels)}
    with files.replacing(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block in blocks:
            file.write(to_bytes(block).data)


def _save_folder(blocks: Iterable[Tensor], folder: Path, names: Iterator[str]) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder, and new samples would mix with what it holds")
    folder.mkdir(exist_ok=True)
    for block in blocks:
        for pixels in to_bytes(block):
            path = folder / next(names)
            with files.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    to_picture(pixels).save(file, "png")
