"""The nearest image when it may be mirrored, or moved by a few pixels, as augmentation does.

Thumbnails at a few offsets pick some candidates. Those are then compared in full at every offset. Only the middle of
an image counts, so it does not matter what a shift has moved in at the edges.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from lapgan_fast.parzen.conditional import squared_distances
from lapgan_fast.parzen.functions import nearest

MOST_SHIFT = 4
_SIDE_PER_SHIFT = 7  # Small images get a smaller shift, which leaves most of their pixels to compare.
_THUMBNAIL_SIDE = 6
_CANDIDATES = 2  # for each query, and as many for its mirror image


class AlignedSearch:
    """Queries [M, C, H, W] in [0, 1], against images of that shape which are added in chunks."""

    def __init__(self, queries: Tensor) -> None:
        self._queries = torch.cat([queries, queries.flip(3)]).float()
        self._margin = min(MOST_SHIFT, min(queries.shape[2:]) // _SIDE_PER_SHIFT)
        # Every offset is within one pixel of one of these, which a thumbnail hardly notices.
        outer = max(self._margin - 1, 0)
        offsets = itertools.product(sorted({-outer, 0, outer}), repeat=2)
        self._thumbnails = torch.stack([self._thumbnail(self._queries, offset) for offset in offsets], 1)
        count, window = len(self._queries), self._window(self._queries[:1]).numel()
        self._score = self._queries.new_full((count, _CANDIDATES), torch.inf, dtype=torch.float64)
        self._index = torch.zeros_like(self._score, dtype=torch.int64)
        self._candidates = self._queries.new_zeros(count, _CANDIDATES, window)
        self._added = 0

    def _window(self, images: Tensor, offset: Sequence[int] = (0, 0)) -> Tensor:
        top, left = (self._margin + step for step in offset)
        height, width = (side - 2 * self._margin for side in images.shape[2:])
        return images[:, :, top : top + height, left : left + width]

    def _thumbnail(self, images: Tensor, offset: Sequence[int] = (0, 0)) -> Tensor:
        """As bytes, which have the fastest exact search."""
        window = self._window(images, offset)
        size = [min(_THUMBNAIL_SIDE, side) for side in window.shape[2:]]
        return adaptive_avg_pool2d(window, (size[0], size[1])).mul(255).round().clamp(0, 255).byte().flatten(1)

    def add(self, images: Tensor) -> None:
        distance, index = nearest(self._thumbnails.flatten(0, 1), self._thumbnail(images.float()))
        scores = torch.cat([self._score, distance.view(len(self._queries), -1)], 1)
        indices = torch.cat([self._index, index.view(len(self._queries), -1) + self._added], 1)
        self._score, chosen = scores.topk(_CANDIDATES, largest=False)
        self._index = indices.gather(1, chosen)
        rows = torch.arange(len(chosen), device=chosen.device)[:, None]
        self._candidates = self._candidates[rows, chosen.clamp(max=_CANDIDATES - 1)]
        is_new = chosen >= _CANDIDATES
        self._candidates[is_new] = self._window(images)[self._index[is_new] - self._added].float().flatten(1)
        self._added += len(images)

    def nearest(self) -> tuple[Tensor, Tensor]:
        """For each query [M], the distance between the windows at the best alignment, and the image's index."""
        least = torch.full_like(self._score, torch.inf)
        for offset in itertools.product(range(-self._margin, self._margin + 1), repeat=2):
            least = least.minimum(squared_distances(self._window(self._queries, offset), self._candidates))
        least.masked_fill_(self._score.isinf(), torch.inf)  # These places were never filled.
        # A query's candidates, then those of its mirror image.
        distance, best = torch.cat(least.chunk(2), 1).min(1)
        return distance.sqrt(), torch.cat(self._index.chunk(2), 1).gather(1, best[:, None])[:, 0]
