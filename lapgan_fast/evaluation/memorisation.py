"""Whether a model copies its training images."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.data.images import spread_indices
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.functions import nearest
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.parzen.terms import Neighbours, closest
from lapgan_fast.pixels import on_one_scale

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


@dispatch.without_autocast
def memorisation(samples: Array, train: Array | Iterable[Array], held_out: Array, k: int = 3) -> Memorisation:
    """Compare samples with the training images, in pixels or in any features [N, F]. `train` may come in chunks.

    Blurred images are close to everything, so `closer` alone proves nothing. A copy is close to one training image
    and not to the held-out ones. Half of `held_out` stands in for an honest model, and half is the yardstick.
    """
    if len(held_out) < 2:
        raise ValueError("the memorisation check needs at least two held-out images")
    given = {"samples": inputs.tensor(samples, "samples"), "held_out": inputs.tensor(held_out, "held_out")}
    (samples, held_out), white = on_one_scale(given)
    honest, yardstick = _halves(held_out)
    queries, count = torch.cat([samples, honest]), len(samples)
    chunks: Iterable[Any] = [train] if inputs.is_one_array(train) else train
    distance, index = _nearest_in_chunks(queries, chunks, k)
    to_yardstick = nearest(queries, yardstick)[0][:, 0].sqrt() / white
    copies = (distance[:, 0] < COPY_RATIO * to_yardstick).double()
    closer = (distance[:count, 0] < distance[count:, 0].median()).double().mean().item()
    return Memorisation(
        closer, copies[:count].mean().item(), copies[count:].mean().item(), distance[:count], index[:count]
    )


def _halves(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each gets one of every two neighbours, at random, so that both have all classes however the set is ordered."""
    chosen = torch.zeros(len(images), dtype=torch.bool, device=images.device)
    chosen[spread_indices(len(images), (len(images) + 1) // 2)] = True
    return images[chosen], images[~chosen]


def _nearest_in_chunks(queries: Tensor, chunks: Iterable[Array], k: int) -> Neighbours:
    """With distances, not their squares, for pixels in [0, 1]."""
    found: list[Neighbours] = []
    start = 0
    for chunk in chunks:
        (x, rows), white = on_one_scale({"samples": queries, "train": inputs.tensor(chunk, "train")})
        squares, index = nearest(x, rows, min(k, len(rows)))
        found = [closest([*found, Neighbours(squares.sqrt() / white, index + start)], k)]
        start += len(rows)
    if not found:
        raise ValueError("train has no images")
    return found[0]
