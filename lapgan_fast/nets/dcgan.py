"""The conditional DCGAN baseline (Radford et al. 2016; Mirza and Osindero 2014)."""

import math

from torch import Tensor, nn

from lapgan_fast.nets.spec import Spec, channels_last, padded_to_multiple, with_labels


def _plan(spec: Spec) -> tuple[list[int], tuple[int, int]]:
    """The widths from the finest maps to the coarsest, and the size of those, at most 4x4."""
    depth = max(2, math.ceil(math.log2(max(spec.size) / 4)))
    return [spec.width * 2 ** min(i, 3) for i in range(depth)], (
        -(-spec.size[0] // 2**depth),
        -(-spec.size[1] // 2**depth),
    )


def _initialise(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d)):
            nn.init.normal_(layer.weight, std=0.02)


class Generator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, (widths, start) = spec, _plan(spec)
        self.layers = nn.Sequential(
            nn.ConvTranspose2d(spec.noise_shape[0] + spec.classes, widths[-1], start, bias=False)
        )
        for inputs, outputs in zip(widths[::-1], [*widths[-2::-1], spec.channels]):
            enlarge = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)
            self.layers.extend([nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), enlarge])
        self.layers.append(nn.Tanh())
        _initialise(self)

    def forward(self, noise: Tensor, low: None, labels: Tensor | None) -> Tensor:
        image = self.layers(with_labels(noise, labels, self.spec.classes)[:, :, None, None])
        return image[:, :, : self.spec.size[0], : self.spec.size[1]]


class Discriminator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        widths, end = _plan(spec)
        self.classes, self.stride, self.layers = spec.classes, 2 ** len(widths), nn.Sequential()
        for inputs, outputs in zip([spec.channels + spec.classes, *widths], widths):
            norm = [nn.BatchNorm2d(outputs)] if len(self.layers) else []
            self.layers.extend(
                [nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), *norm, nn.LeakyReLU(0.2, inplace=True)]
            )
        self.layers.append(nn.Conv2d(widths[-1], 1, end, bias=False))
        _initialise(self)

    def forward(self, image: Tensor, low: None, labels: Tensor | None) -> Tensor:
        return self.layers(channels_last(with_labels(padded_to_multiple(image, self.stride), labels, self.classes)))
