"""Whether a model copies its training images."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapgan_fast.parzen.estimator import nearest
from lapgan_fast.parzen.terms import Neighbours, closest

# A copy is at most this share of the distance to the nearest held-out image away from a training image.
COPY_RATIO = 0.5
# A model is flagged when its share of copies exceeds that of held-out images by this much.
FLAG_MARGIN = 0.02


@dataclass(frozen=True)
class Memorisation:
    closer: float  # the share of samples nearer to the training set than the median held-out image is
    copies: float  # the share of samples that are copies
    held_out_copies: float  # the same for held-out images, since data sets hold duplicates
    distance: Tensor  # [M, k], from each sample to its nearest training images
    index: Tensor  # [M, k]

    @property
    def flagged(self) -> bool:
        return self.copies > self.held_out_copies + FLAG_MARGIN

    def summary(self) -> dict[str, Any]:
        shares = {"closer": self.closer, "copies": self.copies, "held_out_copies": self.held_out_copies}
        return shares | {"flagged": self.flagged, "samples": len(self.distance)}


def _nearest_in_chunks(x: Tensor, chunks: Iterable[Tensor], k: int) -> Neighbours:
    found: list[Neighbours] = []
    start = 0
    for chunk in chunks:
        distance, index = nearest(x, chunk, min(k, len(chunk)))
        found, start = [closest([*found, Neighbours(distance, index + start)], k)], start + len(chunk)
    return Neighbours(found[0].distance.sqrt(), found[0].index)


def memorisation(samples: Tensor, train: Tensor | Iterable[Tensor], held_out: Tensor, k: int = 3) -> Memorisation:
    """Compare samples with the training images, in pixels or in any features. `train` may come in chunks.

    Blurred images are close to everything, so `closer` alone proves nothing. A copy is close to one training image
    and not to the held-out ones. Half of `held_out` stands in for an honest model, and half is the yardstick.
    """
    if len(held_out) < 2:
        raise ValueError("the memorisation check needs at least two held-out images")
    honest, yardstick = held_out[0::2], held_out[1::2]
    queries, count = torch.cat([samples, honest]), len(samples)
    distance, index = _nearest_in_chunks(queries, [train] if isinstance(train, Tensor) else train, k)
    copies = (distance[:, 0] < COPY_RATIO * nearest(queries, yardstick)[0][:, 0].sqrt()).double()
    closer = (distance[:count, 0] < distance[count:, 0].median()).double().mean().item()
    return Memorisation(
        closer, copies[:count].mean().item(), copies[count:].mean().item(), distance[:count], index[:count]
    )
