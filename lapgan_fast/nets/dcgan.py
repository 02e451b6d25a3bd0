"""The conditional DCGAN baseline (Radford et al. 2016; Mirza and Osindero 2014)."""

import itertools
import math

from torch import Tensor, nn

from lapgan_fast.nets.spec import Spec, ceil_div, channels_last, padded_to_multiple, with_labels

# These are Radford et al.'s values. Their widths double at each halving of the maps, up to 8 times the base width.
_SMALLEST_MAP_SIDE = 4
_MOST_DOUBLINGS = 3
_WEIGHT_DEVIATION = 0.02
_LEAKY_SLOPE = 0.2


def _architecture(spec: Spec) -> tuple[list[int], tuple[int, int]]:
    """Return the widths from the largest maps to the smallest, and the size of the smallest, which is at most 4x4."""
    halvings = max(2, math.ceil(math.log2(max(spec.size) / _SMALLEST_MAP_SIDE)))
    widths = [spec.width * 2 ** min(doublings, _MOST_DOUBLINGS) for doublings in range(halvings)]
    height, width = spec.size
    return widths, (ceil_div(height, 2**halvings), ceil_div(width, 2**halvings))


def _initialise(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d)):
            nn.init.normal_(layer.weight, std=_WEIGHT_DEVIATION)


class Generator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        widths, smallest_size = _architecture(spec)
        project = nn.ConvTranspose2d(spec.noise_shape[0] + spec.classes, widths[-1], smallest_size, bias=False)
        self.layers = nn.Sequential(project)
        for inputs, outputs in itertools.pairwise([*reversed(widths), spec.channels]):
            enlarge = nn.ConvTranspose2d(inputs, outputs, kernel_size=4, stride=2, padding=1, bias=False)
            self.layers.extend([nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), enlarge])
        self.layers.append(nn.Tanh())
        _initialise(self)

    def forward(self, noise: Tensor, low: None, labels: Tensor | None) -> Tensor:
        code = with_labels(noise, labels, self.spec.classes)
        image = self.layers(code[:, :, None, None])
        return image[:, :, : self.spec.size[0], : self.spec.size[1]]


class Discriminator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        widths, smallest_size = _architecture(spec)
        self.classes = spec.classes
        self.stride = 2 ** len(widths)
        self.layers = nn.Sequential()
        for number, (inputs, outputs) in enumerate(itertools.pairwise([spec.channels + spec.classes, *widths])):
            self.layers.append(nn.Conv2d(inputs, outputs, kernel_size=4, stride=2, padding=1, bias=False))
            if number > 0:
                self.layers.append(nn.BatchNorm2d(outputs))
            self.layers.append(nn.LeakyReLU(_LEAKY_SLOPE, inplace=True))
        self.layers.append(nn.Conv2d(widths[-1], 1, smallest_size, bias=False))
        _initialise(self)

    def forward(self, image: Tensor, low: None, labels: Tensor | None) -> Tensor:
        planes = with_labels(padded_to_multiple(image, self.stride), labels, self.classes)
        return self.layers(channels_last(planes))
