"""The nets of Denton et al. 2015, and their fully connected baseline.

Widths, kernel sizes and dropout rates are those of the paper or its code. docs/models.md lists where we differ.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lapgan_fast.nets.spec import Spec, channels_last, one_hot, same_conv, with_labels
from lapgan_fast.nets.spectral import WideConv2d

# The first weights of the dense nets have the deviation gain / sqrt(inputs), with a gain for each layer in turn. The
# classes say why they are not the usual ones.
_DENSE_GENERATOR_GAINS = (2, 15, 5e-4)
_DENSE_DISCRIMINATOR_GAINS = (0.1, 3, 3)
# A unit of each hidden layer of the dense generator starts out active this many deviations above its mean input.
_ACTIVATION_THRESHOLDS = (0, 2)
_CALIBRATION_SAMPLES = 256  # the noise vectors that those means and deviations are measured on
# The deviations of the first weights in the plain GAN of the authors' code.
_GOODFELLOW_GENERATOR_DEVIATION, _GOODFELLOW_DISCRIMINATOR_DEVIATION = 0.05, 0.005

# The discriminators' convolutions are unpadded, and need an input of this side to leave one pixel.
_REFINER_RECEPTIVE_FIELD, _LSUN_RECEPTIVE_FIELD = 9, 13
_LSUN_FIRST_GAIN = 0.3  # The LSUN generator's last norm leaves unit variance, and a band has less.
_LSUN_LONGEST_UNSCALED_SIDE = 8  # The LSUN discriminator scales its logit down if its last maps are larger.
_POOLING_EPSILON = 1e-8  # It keeps the gradient of the square root finite at zero.


def _linears(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def _normal_weights(module: nn.Module, deviation: float) -> None:
    for layer in _linears(module):
        nn.init.normal_(layer.weight, std=deviation)
        nn.init.zeros_(layer.bias)


class DenseGenerator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        width = spec.width
        self.layers = nn.Sequential(
            nn.Linear(spec.noise_shape[0] + spec.classes, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, spec.values),
        )
        self.initialise()

    @torch.no_grad()
    def initialise(self) -> None:
        """Make the last hidden units large and rarely active, and the output near zero.

        From the usual start, all noise vectors share most of their features, so the paper's SGD moves all samples
        together and they collapse to one image.
        """
        labels = torch.randint(self.spec.classes, (_CALIBRATION_SAMPLES,)) if self.spec.classes else None
        noise = 2 * torch.rand(_CALIBRATION_SAMPLES, *self.spec.noise_shape) - 1
        features = with_labels(noise, labels, self.spec.classes)
        for layer, gain in zip(_linears(self), _DENSE_GENERATOR_GAINS):
            layer.weight.normal_(std=gain / layer.in_features**0.5)
            layer.bias.zero_()
        for layer, threshold in zip(_linears(self), _ACTIVATION_THRESHOLDS):
            deviation, mean = torch.std_mean(layer(features), 0)
            layer.bias.sub_(mean + threshold * deviation)
            features = layer(features).relu()

    def forward(self, noise: Tensor, low: None, labels: Tensor | None) -> Tensor:
        values = self.layers(with_labels(noise, labels, self.spec.classes))
        return values.view(-1, self.spec.channels, *self.spec.size)


class DenseDiscriminator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.classes = spec.classes
        width = spec.width
        self.layers = nn.Sequential(
            nn.Linear(spec.values + spec.classes, width),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(width, 1),
        )
        # The generator's gradient is a mixture of the first layer's rows. If those start large, they stay close to
        # white noise, and so do the samples. Small ones are soon replaced by what training teaches.
        for layer, gain in zip(_linears(self), _DENSE_DISCRIMINATOR_GAINS):
            nn.init.normal_(layer.weight, std=gain / layer.in_features**0.5)

    def forward(self, image: Tensor, low: None, labels: Tensor | None) -> Tensor:
        return self.layers(with_labels(image.flatten(1), labels, self.classes))


class GoodfellowGenerator(DenseGenerator):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.layers[3] = nn.Sigmoid()  # in place of the second ReLU

    def initialise(self) -> None:
        _normal_weights(self, _GOODFELLOW_GENERATOR_DEVIATION)


class GoodfellowDiscriminator(DenseDiscriminator):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        _normal_weights(self, _GOODFELLOW_DISCRIMINATOR_DEVIATION)


class ClassPlane(nn.Module):
    """Appends one plane made from the class: one-hot, linear, ReLU."""

    def __init__(self, classes: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.linear = nn.Linear(classes, size[0] * size[1]) if classes else None
        self.planes = int(classes > 0)

    def forward(self, maps: Tensor, labels: Tensor | None) -> Tensor:
        if self.linear is not None and labels is not None:
            plane = self.linear(one_hot(labels, self.linear.in_features, maps)).relu()
            maps = torch.cat([maps, plane.view(-1, 1, *maps.shape[2:])], 1)
        return channels_last(maps)


def _padded_to_at_least(image: Tensor, side: int) -> Tensor:
    """Pad the image evenly with zeros, if need be, until it is at least side x side."""
    rows, columns = (max(side - length, 0) for length in image.shape[2:])
    return pad(image, (columns // 2, (columns + 1) // 2, rows // 2, (rows + 1) // 2)) if rows or columns else image


class RefinerGenerator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.first = nn.Sequential(same_conv(1 + spec.channels, spec.width, 7), nn.ReLU(inplace=True))
        self.label = ClassPlane(spec.classes, spec.size)
        self.rest = nn.Sequential(
            WideConv2d(spec.width + self.label.planes, spec.width, 7),
            nn.ReLU(inplace=True),
            same_conv(spec.width, spec.channels, 5),
        )

    def forward(self, noise: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        maps = self.first(channels_last(torch.cat([noise, low], dim=1)))
        return self.rest(self.label(maps, labels))


class RefinerDiscriminator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        # The size of the maps after each of the two unpadded 5x5 convolutions.
        height, width = (max(side, _REFINER_RECEPTIVE_FIELD) - 4 for side in spec.size)
        last_height, last_width = ((side - 5) // 2 + 1 for side in (height, width))
        self.first = nn.Sequential(nn.Conv2d(spec.channels, spec.width, 5), nn.ReLU(inplace=True))
        self.label = ClassPlane(spec.classes, (height, width))
        self.rest = nn.Sequential(
            nn.Conv2d(spec.width + self.label.planes, spec.width, 5, stride=2),
            nn.ReLU(inplace=True),
            nn.Dropout(0.5),
            nn.Flatten(),
            nn.Linear(spec.width * last_height * last_width, 1),
        )

    def forward(self, image: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        maps = self.first(channels_last(_padded_to_at_least(image, _REFINER_RECEPTIVE_FIELD)))
        return self.rest(self.label(maps, labels))


class PairPooling(nn.Module):
    """The L2 norm of each pair of channels."""

    def forward(self, maps: Tensor) -> Tensor:
        return (maps[:, 0::2].square() + maps[:, 1::2].square() + _POOLING_EPSILON).sqrt()


class LsunGenerator(nn.Module):
    """The class plane joins the input, as in the authors' code: 65 maps would not divide into groups."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, side: int, groups: int) -> list[nn.Module]:
            return [
                same_conv(inputs, outputs, side, groups),
                nn.ReLU(inplace=True),
                nn.BatchNorm2d(outputs, affine=False),
            ]

        self.label = ClassPlane(spec.classes, spec.size)
        self.layers = nn.Sequential(
            *block(1 + spec.channels + self.label.planes, 64, side=7, groups=1),
            *block(64, 368, side=7, groups=4),
            nn.Dropout2d(0.5),
            *block(368, 128, side=7, groups=4),
            PairPooling(),
            *block(64, 224, side=5, groups=2),
            nn.Dropout2d(0.5),
            same_conv(224, spec.channels, 7),
            nn.BatchNorm2d(spec.channels, affine=False),  # Without it, the paper's SGD swings the colours or diverges.
        )
        self.log_gain = nn.Parameter(torch.full((spec.channels, 1, 1), math.log(_LSUN_FIRST_GAIN)))

    def forward(self, noise: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        planes = self.label(torch.cat([noise, low], dim=1), labels)
        return self.log_gain.exp() * self.layers(planes)


class LsunDiscriminator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        height, width = (max(side, _LSUN_RECEPTIVE_FIELD) for side in spec.size)
        last_positions = (height - _LSUN_RECEPTIVE_FIELD + 1) * (width - _LSUN_RECEPTIVE_FIELD + 1)
        self.label = ClassPlane(spec.classes, (height, width))
        # SGD moves a logit in proportion to the number of its inputs, which reaches a million at 64x64.
        self.gain = min(1, _LSUN_LONGEST_UNSCALED_SIDE / last_positions**0.5)
        self.layers = nn.Sequential(
            nn.Conv2d(spec.channels + self.label.planes, 48, 3),
            nn.ReLU(inplace=True),
            nn.Conv2d(48, 448, 5, groups=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(448, 416, 7, groups=16),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(416 * last_positions, 1),
        )

    def forward(self, image: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        planes = self.label(_padded_to_at_least(image, _LSUN_RECEPTIVE_FIELD), labels)
        return self.gain * self.layers(planes)
