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

_LAYER_CHANNELS = (16, 32, 64)  # Each layer also halves the height and the width.
_KERNEL_SIDE = 3
# Whitening adds this share of the mean variance to each variance. That damps the weakest directions, which are mostly
# noise.
_RIDGE = 0.01
_MIN_VARIANCE = 1e-12  # This prevents a division by zero when all images are equal.

# More samples give a steadier score, and take time from training.
_MAX_SAMPLES = 2048
_MIN_SAMPLES = 64
# Images larger than 32x32 get fewer samples, so that the pixels stay within this many.
_MAX_PIXELS = _MAX_SAMPLES * 32 * 32
# Where one set is much smaller than the other, its own noise dominates, and more of the other would not help.
_MAX_SAMPLES_PER_VALIDATION_IMAGE = 4
_MAX_VALIDATION_IMAGES_PER_SAMPLE = 2
# Real images go through the net in blocks of this many values, which bounds the memory of its feature maps.
_BLOCK_VALUES = 2**19


def sample_count(crop: Size, validation_images: int) -> int:
    """Return how many samples one score takes."""
    by_size = _MAX_PIXELS // math.prod(crop)
    by_validation_set = _MAX_SAMPLES_PER_VALIDATION_IMAGE * validation_images
    return max(min(_MAX_SAMPLES, by_size, by_validation_set), _MIN_SAMPLES)


def _random_filters(image_channels: int, device: torch.device) -> list[Tensor]:
    """Return each layer's weights. Every filter has unit length and sums to zero, so it ignores a constant input."""
    random = np.random.RandomState(0)  # NumPy promises never to change this generator's stream.
    filters = []
    for in_channels, out_channels in zip((image_channels, *_LAYER_CHANNELS), _LAYER_CHANNELS):
        drawn = random.standard_normal((out_channels, in_channels * _KERNEL_SIDE**2))
        weights = torch.from_numpy(drawn).float()
        weights = normalize(weights - weights.mean(1, keepdim=True), dim=1)
        filters.append(weights.view(out_channels, in_channels, _KERNEL_SIDE, _KERNEL_SIDE).to(device))
    return filters


class ValidationScore:
    """Scores cascades against validation images. Lower is better, and `floor` is what the training images score."""

    def __init__(self, train: Images, validation: Images, crop: Size, device: torch.device) -> None:
        self._crop = crop
        self._device = device
        self._filters = _random_filters(train.shape[0], device)
        self._sample_count = sample_count(crop, len(validation))

        train_features = self._features(self._blocks(train, self._sample_count))
        variances, directions = torch.linalg.eigh(train_features.T.cov(correction=0))
        damped_variances = variances.clamp(min=0) + _RIDGE * variances.mean() + _MIN_VARIANCE
        self._whitening = directions / damped_variances.sqrt()

        validation_count = _MAX_VALIDATION_IMAGES_PER_SAMPLE * self._sample_count
        self._real = self._whitened(self._features(self._blocks(validation, validation_count)))
        self.floor = frechet_distance(self._whitened(train_features), self._real)

    def of(self, cascade: Cascade) -> float:
        """Return the cascade's score, from the same noise at every call. Samples that are not finite score infinity."""
        features = self._features(cascade.stream(self._sample_count, seed=0))
        if not features.isfinite().all():
            return math.inf
        return frechet_distance(self._whitened(features), self._real)

    def _blocks(self, images: Images, count: int) -> Iterator[Tensor]:
        subset = images.spread(count)
        for part in subset.parts(_BLOCK_VALUES):
            yield centre_crop(subset.tensor(part, self._device), self._crop)

    @dispatch.without_autocast
    def _features(self, blocks: Iterable[Tensor]) -> Tensor:
        """Return the mean of every feature map of every layer, as [n, F] in float64 on the CPU."""
        features = []
        for images in blocks:
            maps = (images - 0.5).contiguous(memory_format=torch.channels_last)
            means = []
            for layer, weights in enumerate(self._filters):
                padding = 0 if layer == 0 else 1  # Padding the images themselves would add an edge that is not in them.
                maps = conv2d(maps, weights, stride=2, padding=padding).relu_()
                means.append(maps.mean((2, 3)))
            features.append(torch.cat(means, 1))
        return torch.cat(features).cpu().double()

    def _whitened(self, features: Tensor) -> Tensor:
        if len(features) == 1:  # A tiny data set may have one validation image, and a covariance needs two rows.
            features = features.repeat(2, 1)
        return features @ self._whitening
