"""The nets of the default preset, made to learn quickly on little compute.

Generators end with an ordinary convolution at their level's size. Unfolding pixels from half the size is cheaper,
but leaves a grid that the discriminator finds at once.

The order in which layers are built decides which random weights each gets, and their positions are their names in a
checkpoint. So neither may change.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_unshuffle

from lapgan_fast.nets import native
from lapgan_fast.nets.spec import Spec, ceil_div, channels_last, padded_to_multiple, same_conv, with_labels

_LEAKY_SLOPE = 0.2  # as in DCGAN
_LABEL_GAIN = 4  # At the scale of one value of the noise, a one-hot label would be lost among all the others.
_REFINER_NOISE_GAIN = 0.3  # It sets how strong a refiner's noise is at first, against the coarse image beside it.
_BAND_GAIN = 4  # A band is much fainter than an image, and this brings it nearer to an image's scale.


def _leaky() -> nn.Module:
    return nn.LeakyReLU(_LEAKY_SLOPE, inplace=True)


def _normed(layer: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    """Return the layer followed by a norm and an activation. The norm would cancel its bias, so that is removed."""
    layer.bias = None
    return [layer, nn.BatchNorm2d(layer.out_channels), _leaky()]


def _halving_conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel_size=4, stride=2, padding=1)


def _doubling_conv(inputs: int, outputs: int) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(inputs, outputs, kernel_size=4, stride=2, padding=1)


def _class_embedding(classes: int, features: int) -> nn.Embedding | None:
    """Return a learnt vector for each class, which starts at zero, or None if there are no classes."""
    return nn.Embedding.from_pretrained(torch.zeros(classes, features), freeze=False) if classes else None


class _Residual(native.Layers):
    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


class CompactGenerator(nn.Module):
    """For the coarsest level. It projects the noise to maps of a quarter of the size, and doubles them twice."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        width = spec.width
        self.first_shape = (ceil_div(spec.size[0], 4), ceil_div(spec.size[1], 4), 4 * width)  # [H, W, C]
        self.project = nn.Linear(spec.noise_shape[0] + spec.classes, math.prod(self.first_shape))
        self.layers = native.Layers(nn.BatchNorm2d(4 * width), _leaky())
        for channels in (2 * width, width):
            self.layers.extend(_normed(_doubling_conv(2 * channels, channels)))
            for _ in range(spec.depth):
                self.layers.append(_Residual(*_normed(same_conv(channels, channels))))
        self.layers.append(same_conv(width, spec.channels))
        # On pure black or white, a generator that cannot saturate loses to the discriminator and collapses. On
        # photographs, a tanh only slows learning.
        if spec.saturated:
            self.layers.append(nn.Tanh())

    def forward(self, noise: Tensor, low: None, labels: Tensor | None) -> Tensor:
        code = with_labels(noise / _LABEL_GAIN, labels, self.spec.classes) * _LABEL_GAIN
        maps = native.run([self.project], code).view(-1, *self.first_shape).permute(0, 3, 1, 2)
        image = self.layers(channels_last(maps))
        return image[:, :, : self.spec.size[0], : self.spec.size[1]]


class _ProjectionHead(nn.Module):
    """A logit for each position, plus the agreement of its features with the class (Miyato and Koyama 2018)."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1)
        self.classes = _class_embedding(classes, features)

    def forward(self, features: Tensor, labels: Tensor | None) -> Tensor:
        """Return the logits [B, positions, 1] of features [B, positions, F]."""
        direction = self.linear.weight if self.classes is None else self.linear.weight + self.classes(labels)
        # A matrix product with one column is slower than this.
        return (features * direction[:, None]).sum(2, keepdim=True) + self.linear.bias


class CompactDiscriminator(nn.Module):
    """For the coarsest level. It halves the image twice, and gives one logit for all of it."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        width = ceil_div(spec.width, 2)
        self.layers = native.Layers(same_conv(spec.channels, width), _leaky())
        for channels in (2 * width, 4 * width):
            self.layers.extend(_normed(_halving_conv(channels // 2, channels)))
            for _ in range(spec.depth):
                self.layers.extend(_normed(same_conv(channels, channels)))
        positions = ceil_div(spec.size[0], 4) * ceil_div(spec.size[1], 4)
        self.verdict = _ProjectionHead(4 * width * positions, spec.classes)

    def forward(self, image: Tensor, low: None, labels: Tensor | None) -> Tensor:
        maps = self.layers(channels_last(padded_to_multiple(image, 4)))
        features = maps.permute(0, 2, 3, 1).reshape(len(image), 1, -1)
        return self.verdict(features, labels)


class DetailGenerator(nn.Module):
    """A refiner. It works at half its level's size, and with depth also at a quarter, where it sees further."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.size = spec.size
        width = spec.width
        # Each 2x2 block of the coarser image and of the plane of noise becomes one position.
        self.first = same_conv(4 * (spec.channels + 1), width)
        self.classes = _class_embedding(spec.classes, width)
        self.layers = native.Layers(_leaky())
        if spec.depth:
            down = nn.Conv2d(width, 2 * width, kernel_size=2, stride=2)
            up = nn.ConvTranspose2d(2 * width, width, kernel_size=2, stride=2)
            at_a_quarter = [_Residual(same_conv(2 * width, 2 * width), _leaky()) for _ in range(2 * spec.depth)]
            self.layers.append(_Residual(down, _leaky(), *at_a_quarter, up))
            for _ in range(spec.depth):
                self.layers.append(_Residual(same_conv(width, width), _leaky()))
        last_width = ceil_div(width, 2)
        last = nn.Conv2d(last_width, spec.channels, kernel_size=3, padding=1, bias=False)
        nn.init.zeros_(last.weight)  # An untrained refiner only enlarges.
        self.layers.extend([same_conv(width, width), _leaky(), _doubling_conv(width, last_width), _leaky(), last])

    def forward(self, noise: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        # Joined along the last axis of their memory, the planes stay channels-last.
        planes = torch.cat([low.movedim(1, -1), _REFINER_NOISE_GAIN * noise.movedim(1, -1)], dim=-1).movedim(-1, 1)
        planes = padded_to_multiple(planes, 4, "replicate")
        maps = native.run([self.first], channels_last(pixel_unshuffle(planes, 2)))
        if self.classes is not None:
            maps += self.classes(labels)[:, :, None, None]
        return self.layers(maps)[:, :, : self.size[0], : self.size[1]]


class PatchDiscriminator(nn.Module):
    """For a refiner, with a logit for each patch.

    It sees the band, magnified, beside the image. In the image alone, the band is too faint to learn from.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        width = spec.width
        self.stride = 2 ** (2 + spec.depth)
        self.layers = native.Layers(_halving_conv(2 * spec.channels, width), _leaky())
        self.layers.extend(_normed(same_conv(width, width)))
        for _ in range(1 + spec.depth):
            self.layers.extend(_normed(_halving_conv(width, 2 * width)))
            width *= 2
        self.verdict = _ProjectionHead(width, spec.classes)

    def forward(self, image: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        planes = torch.cat([image, _BAND_GAIN * (image - low)], dim=1)
        maps = self.layers(channels_last(padded_to_multiple(planes, self.stride)))
        return self.verdict(maps.flatten(2).mT, labels)


def without_norms(kind: type[CompactDiscriminator | PatchDiscriminator], spec: Spec) -> nn.Module:
    """Build a discriminator with no batch norms. It starts more slowly, but in long runs does not overpower G."""
    net = kind(spec)
    net.layers = native.Layers(*(layer for layer in net.layers if not isinstance(layer, nn.BatchNorm2d)))
    for layer in net.layers:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=_LEAKY_SLOPE)
            layer.bias = nn.Parameter(torch.zeros(layer.out_channels))
    return net
