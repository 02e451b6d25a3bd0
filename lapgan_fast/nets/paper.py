"""The nets of Denton et al. 2015, and their fully connected baseline."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lapgan_fast.nets.spec import Spec, channels_last, one_hot, with_labels
from lapgan_fast.nets.spectral import WideConv2d


def _linears(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def _normal_weights(module: nn.Module, deviation: float) -> None:
    for layer in _linears(module):
        nn.init.normal_(layer.weight, std=deviation)
        nn.init.zeros_(layer.bias)


class DenseGenerator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, width = spec, spec.width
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
        """The last hidden units start large and rarely active, and the output near zero.

        From the usual start, all noise vectors share most of their features, so the paper's SGD moves all samples
        together and they collapse to one image.
        """
        labels = torch.randint(self.spec.classes, (256,)) if self.spec.classes else None
        features = with_labels(2 * torch.rand(256, *self.spec.noise_shape) - 1, labels, self.spec.classes)
        for layer, gain in zip(_linears(self), (2, 15, 5e-4)):
            layer.weight.normal_(std=gain / layer.in_features**0.5)
            layer.bias.zero_()
        for layer, threshold in zip(_linears(self), (0, 2)):
            deviation, mean = torch.std_mean(layer(features), 0)
            layer.bias.sub_(mean + threshold * deviation)
            features = layer(features).relu()

    def forward(self, noise: Tensor, low: None, labels: Tensor | None) -> Tensor:
        return self.layers(with_labels(noise, labels, self.spec.classes)).view(-1, self.spec.channels, *self.spec.size)


class DenseDiscriminator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.classes, width = spec.classes, spec.width
        self.layers = nn.Sequential(
            nn.Linear(spec.values + spec.classes, width),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(width, 1),
        )
        # G's samples move along the first layer's rows. Small ones are soon learnt; large ones stay white noise.
        for layer, gain in zip(_linears(self), (0.1, 3, 3)):
            nn.init.normal_(layer.weight, std=gain / layer.in_features**0.5)

    def forward(self, image: Tensor, low: None, labels: Tensor | None) -> Tensor:
        return self.layers(with_labels(image.flatten(1), labels, self.classes))


class GoodfellowGenerator(DenseGenerator):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.layers[3] = nn.Sigmoid()

    def initialise(self) -> None:
        _normal_weights(self, 0.05)


class GoodfellowDiscriminator(DenseDiscriminator):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        _normal_weights(self, 0.005)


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


def _same(inputs: int, outputs: int, side: int, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, side, padding=side // 2, groups=groups)


def _at_least(image: Tensor, side: int) -> Tensor:
    """Unpadded convolutions need this much to leave one pixel."""
    rows, columns = (max(side - length, 0) for length in image.shape[2:])
    return pad(image, (columns // 2, (columns + 1) // 2, rows // 2, (rows + 1) // 2)) if rows or columns else image


class RefinerGenerator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.first = nn.Sequential(_same(1 + spec.channels, spec.width, 7), nn.ReLU(inplace=True))
        self.label = ClassPlane(spec.classes, spec.size)
        self.rest = nn.Sequential(
            WideConv2d(spec.width + self.label.planes, spec.width, 7),
            nn.ReLU(inplace=True),
            _same(spec.width, spec.channels, 5),
        )

    def forward(self, noise: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        return self.rest(self.label(self.first(channels_last(torch.cat([noise, low], 1))), labels))


class RefinerDiscriminator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        height, width = (max(side, 9) - 4 for side in spec.size)
        self.first = nn.Sequential(nn.Conv2d(spec.channels, spec.width, 5), nn.ReLU(inplace=True))
        self.label = ClassPlane(spec.classes, (height, width))
        self.rest = nn.Sequential(
            nn.Conv2d(spec.width + self.label.planes, spec.width, 5, stride=2),
            nn.ReLU(inplace=True),
            nn.Dropout(0.5),
            nn.Flatten(),
            nn.Linear(spec.width * ((height - 3) // 2) * ((width - 3) // 2), 1),
        )

    def forward(self, image: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        return self.rest(self.label(self.first(channels_last(_at_least(image, 9))), labels))


class PairPooling(nn.Module):
    """The L2 norm of each pair of channels."""

    def forward(self, maps: Tensor) -> Tensor:
        return (maps[:, 0::2].square() + maps[:, 1::2].square() + 1e-8).sqrt()


class LsunGenerator(nn.Module):
    """The class plane joins the input, as in the authors' code: 65 maps would not divide into groups."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, side: int, groups: int) -> list[nn.Module]:
            return [_same(inputs, outputs, side, groups), nn.ReLU(inplace=True), nn.BatchNorm2d(outputs, affine=False)]

        self.label = ClassPlane(spec.classes, spec.size)
        self.layers = nn.Sequential(
            *block(1 + spec.channels + self.label.planes, 64, 7, 1),
            *block(64, 368, 7, 4),
            nn.Dropout2d(0.5),
            *block(368, 128, 7, 4),
            PairPooling(),
            *block(64, 224, 5, 2),
            nn.Dropout2d(0.5),
            _same(224, spec.channels, 7),
            nn.BatchNorm2d(spec.channels, affine=False),  # Without it, the paper's SGD swings the colours or diverges.
        )
        # The norm leaves unit variance, and a band has less.
        self.log_gain = nn.Parameter(torch.full((spec.channels, 1, 1), math.log(0.3)))

    def forward(self, noise: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        return self.log_gain.exp() * self.layers(self.label(torch.cat([noise, low], 1), labels))


class LsunDiscriminator(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        height, width = (max(side, 13) for side in spec.size)
        self.label = ClassPlane(spec.classes, (height, width))
        # SGD moves a logit in proportion to the number of its inputs, which reaches a million at 64x64.
        self.gain = min(1, 8 / ((height - 12) * (width - 12)) ** 0.5)
        self.layers = nn.Sequential(
            nn.Conv2d(spec.channels + self.label.planes, 48, 3),
            nn.ReLU(inplace=True),
            nn.Conv2d(48, 448, 5, groups=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(448, 416, 7, groups=16),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(416 * (height - 12) * (width - 12), 1),
        )

    def forward(self, image: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        return self.gain * self.layers(self.label(_at_least(image, 13), labels))
