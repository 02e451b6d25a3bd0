"""The check of whether a model copies its training images."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.data.images import spread_indices
from lapgan_fast.evaluation.alignment import AlignedQueries, AlignedSearch
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.functions import nearest
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.parzen.terms import Neighbours, closest
from lapgan_fast.pixels import on_one_scale, unit_images

# An image is a copy if its distance to a training image is under this share of that to the nearest reference image.
_COPY_RATIO = 0.5
_NOT_A_COPY = -1
# A model is flagged when its share of copies exceeds that of held-out images by this much.
_FLAG_MARGIN = 0.02
# Where the data is full of near-duplicates, a small set can pass that margin by chance. So the excess must also be
# this many standard errors.
_FLAG_STANDARD_ERRORS = 2
# The aligned search needs floats. Training images are converted this many values at a time, which is 256 MiB.
_CONVERTED_VALUES = 2**26


@dataclass(frozen=True)
class Memorisation:
    """The result of `memorisation`, which describes the fields."""

    closer: float
    copies: float
    held_out_copies: float
    distance: Tensor  # [M, k]
    index: Tensor  # [M, k]
    original: Tensor  # [M]
    flagged: bool

    def summary(self) -> dict[str, Any]:
        """Return the fields that are not tensors, and the number of samples."""
        return {
            "closer": self.closer,
            "copies": self.copies,
            "held_out_copies": self.held_out_copies,
            "flagged": self.flagged,
            "samples": len(self.distance),
        }


@dispatch.without_autocast
def memorisation(samples: Array, train: Array | Iterable[Array], held_out: Array, k: int = 3) -> Memorisation:
    """Check whether samples are copies of training images.

    A sample counts as a copy if its nearest training image is under half as far away as its nearest held-out image.
    Half of `held_out` serves for that comparison. The other half is checked as if it were samples, which shows how
    many copies a model that copies nothing would have. Images are also compared mirrored, and shifted by up to four
    pixels.

    - `samples`: images `[M, C, H, W]`, as uint8 or as floats in `[0, 1]`, or features `[M, F]` on any scale.
    - `train`: the training set in the same form, or an iterable of chunks of it, which is read once.
    - `held_out`: at least two real images, or their features, that the model has not seen.
    - `k`: how many of each sample's nearest training images to return.

    The result has these fields:

    - `flagged`: whether the samples hold clearly more copies than held-out images do.
    - `copies`: the share of samples that are copies.
    - `held_out_copies`: the same share among held-out images. It is often above zero, since data sets hold duplicates.
    - `closer`: the share of samples that are nearer to the training set than the median held-out image is. Real images
      score about 0.5. A higher value alone proves nothing, because blurred images are close to everything.
    - `original`: `[M]`, the index of the training image that each sample copies, or -1.
    - `distance` and `index`: `[M, k]`, each sample's nearest training images without mirroring or shifting, nearest
      first. Distances are Euclidean, for pixels in `[0, 1]`.
    """
    if len(held_out) < 2 or not len(samples):
        raise ValueError("the memorisation check needs a sample, and at least two held-out images")
    given = {"samples": inputs.tensor(samples, "samples"), "held_out": inputs.tensor(held_out, "held_out")}
    (samples, held_out), white = on_one_scale(given)
    control, reference = _halves(held_out)
    queries = torch.cat([samples, control])
    chunks: Iterable[Any] = [train] if inputs.is_one_array(train) else train

    train_search = reference_search = None
    if queries.ndim == 4:
        aligned_queries = AlignedQueries(unit_images(queries, "samples"))
        train_search = AlignedSearch(aligned_queries)
        reference_search = AlignedSearch(aligned_queries)
        reference_search.add(unit_images(reference, "held_out"))

    distance, index = _nearest_in_chunks(queries, chunks, k, train_search)
    squared_to_reference, _ = nearest(queries, reference)
    to_reference = squared_to_reference[:, 0].sqrt() / white
    original = torch.where(distance[:, 0] < _COPY_RATIO * to_reference, index[:, 0], _NOT_A_COPY)
    if train_search is not None and reference_search is not None:
        aligned_to_train, aligned_index = train_search.nearest()
        aligned_to_reference, _ = reference_search.nearest()
        is_aligned_copy = aligned_to_train < _COPY_RATIO * aligned_to_reference
        original = torch.where(is_aligned_copy & (original == _NOT_A_COPY), aligned_index, original)

    count = len(samples)
    sample_distance, control_distance = distance[:, 0].split([count, len(control)])
    copies = _share(original[:count] != _NOT_A_COPY)
    control_copies = _share(original[count:] != _NOT_A_COPY)
    return Memorisation(
        closer=_share(sample_distance < control_distance.median()),
        copies=copies,
        held_out_copies=control_copies,
        distance=distance[:count],
        index=index[:count],
        original=original[:count],
        flagged=_is_flagged(copies, control_copies, sample_distance, control_distance),
    )


def _share(flags: Tensor) -> float:
    return flags.double().mean().item()


def _is_flagged(copies: float, control_copies: float, sample_distance: Tensor, control_distance: Tensor) -> bool:
    """Decide from the two shares of copies, and from each image's distance to its nearest training image."""
    excess = copies - control_copies
    if excess <= _FLAG_MARGIN:
        return False
    variance = control_copies * (1 - control_copies) * (1 / len(sample_distance) + 1 / len(control_distance))
    if excess > _FLAG_STANDARD_ERRORS * math.sqrt(variance):
        return True
    # Chance cannot bring the typical sample far closer to the training set than every held-out image.
    return bool(sample_distance.median() < _COPY_RATIO * control_distance.min())


def _halves(images: Tensor) -> tuple[Tensor, Tensor]:
    """Split each two consecutive images between the halves at random, so that both get all classes in any order."""
    in_first = torch.zeros(len(images), dtype=torch.bool, device=images.device)
    in_first[spread_indices(len(images), (len(images) + 1) // 2)] = True
    return images[in_first], images[~in_first]


def _nearest_in_chunks(
    queries: Tensor, chunks: Iterable[Array], k: int, aligned_search: AlignedSearch | None
) -> Neighbours:
    """Return each query's k nearest training images, with distances that are not squared, for pixels in [0, 1].

    The chunks can be read only once, so this also feeds them to `aligned_search`.
    """
    best: Neighbours | None = None
    images_seen = 0
    for given in chunks:
        (scaled_queries, chunk), white = on_one_scale({"samples": queries, "train": inputs.tensor(given, "train")})
        squared_distance, index = nearest(scaled_queries, chunk, min(k, len(chunk)))
        in_chunk = Neighbours(squared_distance.sqrt() / white, index + images_seen)
        best = in_chunk if best is None else closest([best, in_chunk], k)
        images_seen += len(chunk)
        if aligned_search is not None:
            for piece in chunk.split(max(1, _CONVERTED_VALUES // chunk[0].numel())):
                aligned_search.add(piece / white if white != 1 else piece)
    if best is None:
        raise ValueError("train has no images")
    return best
