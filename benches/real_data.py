"""Real data for the benchmarks. LAPGAN_CIFAR10 and LAPGAN_PHOTOS say where it is."""

import functools
import os

import pytest
import torch
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.loader import load_data
from lapgan_fast.data.sources import ImageFormat

SPLITS = ("test", "train")
# name: the weights, the side at which they see an image, and the training images to encode. The sides are below the
# networks' own, so that two cores take minutes and not hours.
ENCODERS = {"dinov2": ("dinov2", 70, 20_000), "inception": ("timm/inception_v3.tv_in1k", 107, 10_000)}


def location(variable: str) -> str:
    return os.environ.get(variable) or pytest.skip(f"set {variable}")


@functools.cache
def cifar10() -> tuple[Tensor, Tensor]:
    """Test [10000, 3072] and training [50000, 3072] images in [0, 1]."""
    test, train = (lf.load_images(location("LAPGAN_CIFAR10"), split=split) for split in SPLITS)
    return test.permute(0, 2, 3, 1).flatten(1), train.permute(0, 2, 3, 1).flatten(1)


def cifar10_bytes() -> tuple[Tensor, Tensor]:
    return tuple(rows.mul(255).round().byte() for rows in cifar10())


@functools.cache
def embeddings(encoder: str) -> tuple[Tensor, Tensor]:
    """The features of CIFAR-10's test images and of its first training images. They are computed once, and cached."""
    weights, side, training_images = ENCODERS[encoder]
    network = lf.FeatureNetwork(weights, side)
    test, train = (lf.load_images(location("LAPGAN_CIFAR10"), split=split, dtype=torch.uint8) for split in SPLITS)
    return network(test, cached=True), network(train[:training_images], cached=True)


def z_scored() -> tuple[Tensor, Tensor]:
    test, train = cifar10()
    deviation, mean = torch.std_mean(train, 0)
    return (test - mean) / deviation, (train - mean) / deviation


def generated() -> tuple[Tensor, Tensor]:
    return cifar10()[0], lf.load().sample(50_000, seed=0).permute(0, 2, 3, 1).flatten(1)


def photos() -> tuple[Tensor, Tensor]:
    """64x64 crops, a grid of 25 from each photo at 96x96: 10,000 of held-out photos and 50,000 of others."""
    data = load_data(location("LAPGAN_PHOTOS"), ImageFormat((96, 96), 3), Hints())
    test, train = (images.spread(count).tensor() for images, count in [(data.test, 400), (data.train, 2000)])
    return tuple(x.unfold(2, 64, 8).unfold(3, 64, 8).movedim(1, -1).reshape(-1, 64 * 64 * 3) for x in (test, train))


def white_noise() -> tuple[Tensor, Tensor]:
    return torch.rand(10_000, 3072), torch.rand(50_000, 3072)
