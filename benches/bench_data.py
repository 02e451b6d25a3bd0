"""Reading a folder of pictures for the first time, beside torchvision's ImageFolder with a worker on each core."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from PIL import Image
from race import Job

from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.loader import load_data
from lapgan_fast.data.sources import ImageFormat

SIDE = 64
# name: pictures, their width and height, and their suffix
FOLDERS = {"camera JPEGs": (1000, (4000, 3000), "jpg"), "small PNGs": (20_000, (64, 64), "png")}
DISTINCT = 20  # The other files are links to these, which saves 3 GB of disk and changes no decoder's work.


def write_folder(root: Path, count: int, size: tuple[int, int], suffix: str) -> None:
    """Smooth colour under a sensor's noise, which gives files as large as a camera's."""
    random = np.random.default_rng(0)
    (root / "pictures").mkdir(parents=True)
    for number in range(count):
        path = root / "pictures" / f"{number}.{suffix}"
        if number < DISTINCT:
            smooth = Image.fromarray(random.integers(0, 256, (24, 32, 3), dtype=np.uint8)).resize(size)
            noisy = np.asarray(smooth) + 4 * random.standard_normal((size[1], size[0], 1), np.float32)
            Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path, quality=92)
        else:
            os.link(path.with_stem(str(number % DISTINCT)), path)


def shrinking_loader(path: str) -> Image.Image:
    """What a user who knows Pillow well would give ImageFolder: a JPEG is decoded at a fraction of its size."""
    with Image.open(path) as image:
        image.draft("RGB", (4 * SIDE, 4 * SIDE))
        return image.convert("RGB")


def image_folder(root: Path, **options: Callable[[str], Image.Image]) -> Job:
    from torchvision import datasets, transforms

    steps = transforms.Compose([transforms.Resize(SIDE), transforms.CenterCrop(SIDE), transforms.PILToTensor()])

    def read() -> torch.Tensor:
        pictures = datasets.ImageFolder(root, steps, **options)
        loader = torch.utils.data.DataLoader(pictures, 25, num_workers=torch.get_num_threads())
        return torch.cat([images for images, _ in loader])

    return read


@pytest.mark.parametrize("name", FOLDERS)
def test_folder(compare: Any, benchmark: Any, name: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    write_folder(root := tmp_path / "data", *FOLDERS[name])
    monkeypatch.setenv("LAPGAN_CACHE", str(tmp_path / "cache"))

    def cached() -> Any:
        return load_data(root, ImageFormat((SIDE, SIDE)), Hints())

    def ours() -> Any:
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        return cached()

    rivals = {"ImageFolder": image_folder(root), "ImageFolder, tuned": image_folder(root, loader=shrinking_loader)}
    compare({"ours": ours, "ours, cached": cached, **rivals}, rounds=3, warm_up=False)
    benchmark.extra_info["pictures"] = FOLDERS[name][0]
