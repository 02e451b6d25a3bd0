"""The nets of the default preset, made to learn quickly on little compute.

Generators end at half their level's size and unfold four pixels from each position, because a convolution with
three output channels wastes most of each vector.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from lapgan_fast.nets.spec import Spec, channels_last, padded_to_multiple, with_labels


def _activated(layer: nn.Module, width: int) -> list[nn.Module]:
    return [layer, nn.BatchNorm2d(width), nn.LeakyReLU(0.2, inplace=True)]


def _unfolded(maps: Tensor, size: tuple[int, int]) -> Tensor:
    return pixel_shuffle(maps, 2)[:, :, : size[0], : size[1]]


class CompactGenerator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, width = spec, spec.width
        self.start = (-(-spec.size[0] // 4), -(-spec.size[1] // 4), 4 * width)
        self.project = nn.Linear(spec.noise_shape[0] + spec.classes, self.start[0] * self.start[1] * 4 * width)
        self.layers = nn.Sequential(
            nn.BatchNorm2d(4 * width),
            nn.LeakyReLU(0.2, inplace=True),
            *_activated(nn.ConvTranspose2d(4 * width, 2 * width, 4, 2, 1, bias=False), 2 * width),
            *_activated(nn.Conv2d(2 * width, 2 * width, 3, padding=1, bias=False), 2 * width),
            nn.Conv2d(2 * width, 4 * spec.channels, 3, padding=1),
            nn.Tanh(),
        )

    def forward(self, noise: Tensor, low: None, labels: Tensor | None) -> Tensor:
        # At a weight of one, a label would be lost among the noise.
        code = with_labels(noise / 4, labels, self.spec.classes) * 4
        return _unfolded(self.layers(self.project(code).view(-1, *self.start).permute(0, 3, 1, 2)), self.spec.size)


class _Verdict(nn.Module):
    """A logit for each position, plus the agreement of its features with the class (Miyato and Koyama 2018)."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1)
        self.classes = nn.Embedding(classes, features, _weight=torch.zeros(classes, features)) if classes else None

    def forward(self, features: Tensor, labels: Tensor | None) -> Tensor:
        """features is [B, positions, F]."""
        logits = self.linear(features)
        return logits if self.classes is None else logits + features @ self.classes(labels)[:, :, None]


class CompactDiscriminator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        width = spec.width
        self.layers = nn.Sequential(
            nn.Conv2d(spec.channels, width, 4, 2, 1),
            nn.LeakyReLU(0.2, inplace=True),
            *_activated(nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False), 2 * width),
            *_activated(nn.Conv2d(2 * width, 4 * width, 4, 2, 1, bias=False), 4 * width),
        )
        self.verdict = _Verdict(4 * width * -(-spec.size[0] // 8) * -(-spec.size[1] // 8), spec.classes)

    def forward(self, image: Tensor, low: None, labels: Tensor | None) -> Tensor:
        maps = self.layers(channels_last(padded_to_multiple(image, 8)))
        return self.verdict(maps.permute(0, 2, 3, 1).reshape(len(image), 1, -1), labels)


class SubpixelGenerator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.size, width = spec.size, spec.width
        self.first = nn.Conv2d(4 * (spec.channels + 1), width, 3, padding=1)
        self.classes = (
            nn.Embedding(spec.classes, width, _weight=torch.zeros(spec.classes, width)) if spec.classes else None
        )
        last = nn.Conv2d(width, 4 * spec.channels, 3, padding=1, bias=False)
        nn.init.zeros_(last.weight)  # An untrained refiner only enlarges.
        self.layers = nn.Sequential(
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
            nn.LeakyReLU(0.2, inplace=True),
            last,
        )

    def forward(self, noise: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        planes = padded_to_multiple(torch.cat([low, 0.1 * noise], 1), 2, "replicate")
        maps = self.first(channels_last(pixel_unshuffle(planes, 2)))
        if self.classes is not None:
            maps = maps + self.classes(labels)[:, :, None, None]
        return _unfolded(self.layers(maps), self.size)


class PatchDiscriminator(nn.Module):
    """Sees the band, magnified, beside the image; in the image alone the band is too faint to learn from."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        width = spec.width
        self.layers = nn.Sequential(
            nn.Conv2d(2 * spec.channels, width, 4, 2, 1),
            nn.LeakyReLU(0.2, inplace=True),
            *_activated(nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False), 2 * width),
            *_activated(nn.Conv2d(2 * width, 4 * width, 4, 2, 1, bias=False), 4 * width),
        )
        self.verdict = _Verdict(4 * width, spec.classes)

    def forward(self, image: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        maps = self.layers(channels_last(padded_to_multiple(torch.cat([image, 4 * (image - low)], 1), 8)))
        return self.verdict(maps.flatten(2).mT, labels)
