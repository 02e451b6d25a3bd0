"""Whether a model copies its training images."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.data.images import spread_indices
from lapgan_fast.evaluation.alignment import AlignedSearch
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.functions import nearest
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.parzen.terms import Neighbours, closest
from lapgan_fast.pixels import on_one_scale, unit_images

# A copy is at most this share of the distance to the nearest held-out image away from a training image.
COPY_RATIO = 0.5
# A model is flagged when its share of copies exceeds that of held-out images by this much. Where the data is full of
# near-duplicates, a small set can do that by chance. So the excess must also be this many standard errors, unless the
# typical sample is far closer to the training set than any held-out image is.
FLAG_MARGIN, FLAG_STANDARD_ERRORS = 0.02, 2
_PIECE_VALUES = 2**26  # of uint8 images that are made floats at once


@dataclass(frozen=True)
class Memorisation:
    closer: float  # the share of samples nearer to the training set than the median held-out image is
    copies: float  # the share of samples that are copies
    held_out_copies: float  # the same for held-out images, since data sets hold duplicates
    distance: Tensor  # [M, k], from each sample to its nearest training images
    index: Tensor  # [M, k]
    original: Tensor  # [M], the training image that each sample is a copy of, or -1
    flagged: bool

    def summary(self) -> dict[str, Any]:
        shares = {"closer": self.closer, "copies": self.copies, "held_out_copies": self.held_out_copies}
        return shares | {"flagged": self.flagged, "samples": len(self.distance)}


@dispatch.without_autocast
def memorisation(samples: Array, train: Array | Iterable[Array], held_out: Array, k: int = 3) -> Memorisation:
    """Compare samples with the training images, in pixels or in any features [N, F]. `train` may come in chunks.

    Blurred images are close to everything, so `closer` alone proves nothing. A copy is close to one training image
    and not to the held-out ones. Half of `held_out` stands in for an honest model, and half is the yardstick.
    Images [N, C, H, W] are also compared mirrored, and moved by up to four pixels.
    """
    if len(held_out) < 2 or not len(samples):
        raise ValueError("the memorisation check needs a sample, and at least two held-out images")
    given = {"samples": inputs.tensor(samples, "samples"), "held_out": inputs.tensor(held_out, "held_out")}
    (samples, held_out), white = on_one_scale(given)
    honest, yardstick = _halves(held_out)
    queries, count = torch.cat([samples, honest]), len(samples)
    chunks: Iterable[Any] = [train] if inputs.is_one_array(train) else train
    aligned = AlignedSearch(unit_images(queries, "samples")) if queries.ndim == 4 else None
    distance, index = _nearest_in_chunks(queries, chunks, k, aligned)
    to_yardstick = nearest(queries, yardstick)[0][:, 0].sqrt() / white
    original = torch.where(distance[:, 0] < COPY_RATIO * to_yardstick, index[:, 0], -1)
    if aligned is not None:
        aligned_yardstick = AlignedSearch(unit_images(queries, "samples"))
        aligned_yardstick.add(unit_images(yardstick, "held_out"))
        aligned_distance, aligned_index = aligned.nearest()
        is_moved_copy = aligned_distance < COPY_RATIO * aligned_yardstick.nearest()[0]
        original = torch.where(is_moved_copy & (original < 0), aligned_index, original)
    copies, held_out_copies = ((part >= 0).double().mean().item() for part in (original[:count], original[count:]))
    standard_error = math.sqrt(held_out_copies * (1 - held_out_copies) * (1 / count + 1 / len(honest)))
    excess, held_out_distance = copies - held_out_copies, distance[count:, 0]
    is_far_closer = bool(distance[:count, 0].median() < COPY_RATIO * held_out_distance.min())
    is_beyond_chance = excess > FLAG_STANDARD_ERRORS * standard_error or is_far_closer
    return Memorisation(
        closer=(distance[:count, 0] < held_out_distance.median()).double().mean().item(),
        copies=copies,
        held_out_copies=held_out_copies,
        distance=distance[:count],
        index=index[:count],
        original=original[:count],
        flagged=excess > FLAG_MARGIN and is_beyond_chance,
    )


def _halves(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each gets one of every two neighbours, at random, so that both have all classes however the set is ordered."""
    chosen = torch.zeros(len(images), dtype=torch.bool, device=images.device)
    chosen[spread_indices(len(images), (len(images) + 1) // 2)] = True
    return images[chosen], images[~chosen]


def _nearest_in_chunks(queries: Tensor, chunks: Iterable[Array], k: int, aligned: AlignedSearch | None) -> Neighbours:
    """With distances, not their squares, for pixels in [0, 1]. Chunks come only once, so `aligned` gets them too."""
    found: list[Neighbours] = []
    start = 0
    for chunk in chunks:
        (x, rows), white = on_one_scale({"samples": queries, "train": inputs.tensor(chunk, "train")})
        squares, index = nearest(x, rows, min(k, len(rows)))
        found = [closest([*found, Neighbours(squares.sqrt() / white, index + start)], k)]
        start += len(rows)
        if aligned is not None:
            for piece in rows.split(max(1, _PIECE_VALUES // rows[0].numel())):
                aligned.add(piece / white if white != 1 else piece)
    if not found:
        raise ValueError("train has no images")
    return found[0]
