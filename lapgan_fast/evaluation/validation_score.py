"""A quick score of a model's samples for use during training, which needs no pretrained network.

It is the Fréchet distance between the features of a small convolutional net with fixed random weights. The features
are first whitened by their covariance over real images. Without that, colour and brightness would drown the fine
texture in which models differ most.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, normalize

from lapgan_fast import dispatch
from lapgan_fast.cascade import Cascade
from lapgan_fast.data.images import Images, Size, centre_crop
from lapgan_fast.evaluation.distances import frechet_distance

_WIDTHS = (16, 32, 64)  # of the layers, each of which halves the maps
# Whitening leaves out directions whose variance is under this share of the mean one, since they are mostly noise.
_RIDGE = 0.01
_LEAST_VARIANCE = 1e-12  # for data that is all one image
# Images of 32x32 get the most. Larger ones get fewer, and so does a small validation set, whose own noise is larger.
_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_PIXELS, _SAMPLES_PER_VALIDATION_IMAGE = 2048, 64, 2**21, 4
_VALIDATION_IMAGES_PER_SAMPLE = 2


def sample_count(crop: Size, validation_images: int) -> int:
    most = min(_MOST_SAMPLES, _MOST_PIXELS // math.prod(crop), _SAMPLES_PER_VALIDATION_IMAGE * validation_images)
    return max(most, _FEWEST_SAMPLES)


def _random_filters(channels: int, device: torch.device) -> list[Tensor]:
    """Each has unit length and ignores a constant. NumPy keeps this generator's stream fixed."""
    random, filters = np.random.RandomState(0), []
    for inputs, outputs in zip((channels, *_WIDTHS), _WIDTHS):
        weights = torch.from_numpy(random.standard_normal((outputs, inputs * 9))).float()
        weights = normalize(weights - weights.mean(1, keepdim=True), dim=1)
        filters.append(weights.view(outputs, inputs, 3, 3).to(device))
    return filters


class ValidationScore:
    """Lower is better. `floor` is what the training images themselves score."""

    def __init__(self, train: Images, validation: Images, crop: Size, device: torch.device) -> None:
        self._crop, self._device, self._filters = crop, device, _random_filters(train.shape[0], device)
        self._count = sample_count(crop, len(validation))
        of_training = self._features(self._blocks(train, self._count))
        variances, directions = torch.linalg.eigh(of_training.T.cov(correction=0))
        self._whitening = directions / (variances.clamp(min=0) + _RIDGE * variances.mean() + _LEAST_VARIANCE).sqrt()
        self._real = self._features(self._blocks(validation, _VALIDATION_IMAGES_PER_SAMPLE * self._count))
        self.floor = self._distance(of_training)

    def of(self, cascade: Cascade) -> float:
        """Its noise is always the same. Samples that are not finite score infinity."""
        features = self._features(cascade.stream(self._count, seed=0))
        return self._distance(features) if features.isfinite().all() else math.inf

    def _blocks(self, images: Images, count: int) -> Iterator[Tensor]:
        some = images.spread(count)
        return (centre_crop(some.tensor(part, self._device), self._crop) for part in some.parts(2**19))

    @dispatch.without_autocast
    def _features(self, blocks: Iterable[Tensor]) -> Tensor:
        """[n, F] in float64 on the CPU: the mean of each map of each layer."""
        features = []
        for images in blocks:
            maps, means = (images - 0.5).contiguous(memory_format=torch.channels_last), []
            for layer, weights in enumerate(self._filters):
                # Padding the images would add an edge that is not in them.
                maps = conv2d(maps, weights, stride=2, padding=int(layer > 0)).relu_()
                means.append(maps.mean((2, 3)))
            features.append(torch.cat(means, 1))
        return torch.cat(features).cpu().double()

    def _distance(self, features: Tensor) -> float:
        # A covariance needs two rows, and a tiny data set may have one validation image.
        sets = (rows.repeat(2, 1) if len(rows) == 1 else rows for rows in (features, self._real))
        return frechet_distance(*(rows @ self._whitening for rows in sets))
