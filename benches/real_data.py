"""Real data for the benchmarks. LAPGAN_CIFAR10, LAPGAN_PHOTOS, LAPGAN_FEATURES and LAPGAN_RUN say where it is."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.loader import load_data, load_images
from lapgan_fast.data.sources import Wanted


def location(variable: str) -> str:
    return os.environ.get(variable) or pytest.skip(f"set {variable}")


@functools.cache
def cifar10() -> tuple[Tensor, Tensor]:
    """Test [10000, 3072] and training [50000, 3072] images in [0, 1]."""
    test, train = (load_images(location("LAPGAN_CIFAR10"), Wanted(), Hints(), split) for split in ("test", "train"))
    return test.tensor().permute(0, 2, 3, 1).flatten(1), train.tensor().permute(0, 2, 3, 1).flatten(1)


def cifar10_bytes() -> tuple[Tensor, Tensor]:
    return tuple(rows.mul(255).round().byte() for rows in cifar10())


@functools.cache
def embeddings(encoder: str) -> tuple[Tensor, Tensor]:
    """Of CIFAR-10's test and training images, from ENCODER.npz. docs/benchmarks.md says how ours were made."""
    arrays = np.load(Path(location("LAPGAN_FEATURES"), f"{encoder}.npz"))
    return torch.from_numpy(arrays["test"]), torch.from_numpy(arrays["train"])


def z_scored() -> tuple[Tensor, Tensor]:
    test, train = cifar10()
    deviation, mean = torch.std_mean(train, 0)
    return (test - mean) / deviation, (train - mean) / deviation


def generated() -> tuple[Tensor, Tensor]:
    return cifar10()[0], lf.load(location("LAPGAN_RUN")).sample(50_000, seed=0).permute(0, 2, 3, 1).flatten(1)


def photos() -> tuple[Tensor, Tensor]:
    """64x64 crops, a grid of 25 from each photo at 96x96: 10,000 of held-out photos and 50,000 of others."""
    data = load_data(location("LAPGAN_PHOTOS"), Wanted((96, 96), 3), Hints())
    test, train = (images.spread(count).tensor() for images, count in [(data.test, 400), (data.train, 2000)])
    return tuple(x.unfold(2, 64, 8).unfold(3, 64, 8).movedim(1, -1).reshape(-1, 64 * 64 * 3) for x in (test, train))


def white_noise() -> tuple[Tensor, Tensor]:
    return torch.rand(10_000, 3072), torch.rand(50_000, 3072)
