"""The nets of the default preset, made to learn quickly on little compute.

Generators end with an ordinary convolution at their level's size. Unfolding pixels from half the size is cheaper,
but leaves a grid that the discriminator finds at once.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_unshuffle

from lapgan_fast.nets import native
from lapgan_fast.nets.spec import Spec, channels_last, padded_to_multiple, with_labels


def _leaky() -> nn.Module:
    return nn.LeakyReLU(0.2, inplace=True)


def _normed(layer: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    layer.bias = None
    return [layer, nn.BatchNorm2d(layer.out_channels), _leaky()]


def _same(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class _Residual(native.Layers):
    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


class CompactGenerator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, width = spec, spec.width
        self.start = (-(-spec.size[0] // 4), -(-spec.size[1] // 4), 4 * width)
        self.project = nn.Linear(spec.noise_shape[0] + spec.classes, self.start[0] * self.start[1] * 4 * width)
        self.layers = native.Layers(nn.BatchNorm2d(4 * width), _leaky())
        for maps in (2 * width, width):
            self.layers.extend(_normed(nn.ConvTranspose2d(2 * maps, maps, 4, 2, 1)))
            self.layers.extend(_Residual(*_normed(_same(maps, maps))) for _ in range(spec.depth))
        self.layers.append(_same(width, spec.channels))
        # Unable to saturate, G loses to D on pure black or white and collapses. On photographs a tanh learns slower.
        if spec.saturated:
            self.layers.append(nn.Tanh())

    def forward(self, noise: Tensor, low: None, labels: Tensor | None) -> Tensor:
        # At a weight of one, a label would be lost among the noise.
        code = with_labels(noise / 4, labels, self.spec.classes) * 4
        image = self.layers(channels_last(native.run([self.project], code).view(-1, *self.start).permute(0, 3, 1, 2)))
        return image[:, :, : self.spec.size[0], : self.spec.size[1]]


class _Verdict(nn.Module):
    """A logit for each position, plus the agreement of its features with the class (Miyato and Koyama 2018)."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1)
        self.classes = nn.Embedding(classes, features, _weight=torch.zeros(classes, features)) if classes else None

    def forward(self, features: Tensor, labels: Tensor | None) -> Tensor:
        """features is [B, positions, F]."""
        direction = self.linear.weight if self.classes is None else self.linear.weight + self.classes(labels)
        # A matrix product with one column is slower than this.
        return (features * direction[:, None]).sum(2, keepdim=True) + self.linear.bias


class CompactDiscriminator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        width = -(-spec.width // 2)
        self.layers = native.Layers(_same(spec.channels, width), _leaky())
        for maps in (2 * width, 4 * width):
            self.layers.extend(_normed(nn.Conv2d(maps // 2, maps, 4, 2, 1)))
            self.layers.extend(layer for _ in range(spec.depth) for layer in _normed(_same(maps, maps)))
        self.verdict = _Verdict(4 * width * -(-spec.size[0] // 4) * -(-spec.size[1] // 4), spec.classes)

    def forward(self, image: Tensor, low: None, labels: Tensor | None) -> Tensor:
        maps = self.layers(channels_last(padded_to_multiple(image, 4)))
        return self.verdict(maps.permute(0, 2, 3, 1).reshape(len(image), 1, -1), labels)


class DetailGenerator(nn.Module):
    """Works at half its level's size, and with depth also at a quarter, where it sees more of the image."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.size, width, half = spec.size, spec.width, -(-spec.width // 2)
        self.first = _same(4 * (spec.channels + 1), width)
        self.classes = (
            nn.Embedding(spec.classes, width, _weight=torch.zeros(spec.classes, width)) if spec.classes else None
        )
        self.layers = native.Layers(_leaky())
        if spec.depth:
            inner = (_Residual(_same(2 * width, 2 * width), _leaky()) for _ in range(2 * spec.depth))
            down, up = nn.Conv2d(width, 2 * width, 2, 2), nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.layers.append(_Residual(down, _leaky(), *inner, up))
            self.layers.extend(_Residual(_same(width, width), _leaky()) for _ in range(spec.depth))
        last = nn.Conv2d(half, spec.channels, 3, padding=1, bias=False)
        nn.init.zeros_(last.weight)  # An untrained refiner only enlarges.
        self.layers.extend([_same(width, width), _leaky(), nn.ConvTranspose2d(width, half, 4, 2, 1), _leaky(), last])

    def forward(self, noise: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        # Joined along the last axis of their memory, the planes stay channels-last.
        planes = torch.cat([low.movedim(1, -1), 0.3 * noise.movedim(1, -1)], -1).movedim(-1, 1)
        planes = padded_to_multiple(planes, 4, "replicate")
        maps = native.run([self.first], channels_last(pixel_unshuffle(planes, 2)))
        if self.classes is not None:
            maps += self.classes(labels)[:, :, None, None]
        return self.layers(maps)[:, :, : self.size[0], : self.size[1]]


class PatchDiscriminator(nn.Module):
    """Sees the band, magnified, beside the image; in the image alone the band is too faint to learn from."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        width, self.stride = spec.width, 4 << spec.depth
        self.layers = native.Layers(
            nn.Conv2d(2 * spec.channels, width, 4, 2, 1), _leaky(), *_normed(_same(width, width))
        )
        for _ in range(1 + spec.depth):
            self.layers.extend(_normed(nn.Conv2d(width, 2 * width, 4, 2, 1)))
            width *= 2
        self.verdict = _Verdict(width, spec.classes)

    def forward(self, image: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        maps = self.layers(channels_last(padded_to_multiple(torch.cat([image, 4 * (image - low)], 1), self.stride)))
        return self.verdict(maps.flatten(2).mT, labels)


def without_norms(kind: type[CompactDiscriminator | PatchDiscriminator], spec: Spec) -> nn.Module:
    """Slower to start, but in long runs it does not overpower the generator."""
    net = kind(spec)
    net.layers = native.Layers(*(layer for layer in net.layers if not isinstance(layer, nn.BatchNorm2d)))
    for layer in net.layers:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, 0.2)
            layer.bias = nn.Parameter(torch.zeros(layer.out_channels))
    return net
