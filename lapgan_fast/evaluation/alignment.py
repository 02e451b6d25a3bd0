"""The search for a query's nearest image when the query may be mirrored or shifted, as augmentation leaves it.

Comparing every pair at every shift would be too slow. So thumbnails at a few shifts pick some candidates, and only
those are compared in full at every shift. Just the middle of an image counts, which makes it irrelevant what a shift
has moved in at the edges.
"""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from lapgan_fast.parzen.conditional import squared_distances
from lapgan_fast.parzen.functions import nearest

Shift = tuple[int, int]  # in pixels, down and to the right

# The usual augmentation of 32x32 images pads them by four pixels and takes a random crop.
_MAX_SHIFT = 4
# A shift is also at most the side divided by this, so that small images keep most of their pixels to compare.
_SIDE_PER_SHIFT = 7
# Smaller thumbnails are quicker to search and change less with a shift. Larger ones tell more images apart.
_THUMBNAIL_SIDE = 6
# The candidates that are kept for each query, and again for its mirror image. Each costs a comparison at every shift.
_CANDIDATES = 2


class AlignedQueries:
    """Queries [M, C, H, W] in [0, 1], prepared once for any number of searches."""

    def __init__(self, queries: Tensor) -> None:
        self.images = torch.cat([queries, queries.flip(3)]).float()  # [2M, C, H, W]: the queries, then their mirrors
        self.max_shift = min(_MAX_SHIFT, min(queries.shape[2:]) // _SIDE_PER_SHIFT)
        # Every shift is within one pixel of one of these, and a thumbnail hardly notices one pixel.
        step = max(self.max_shift - 1, 0)
        steps = sorted({-step, 0, step})
        thumbnails = [self.thumbnails_of(self.images, shift) for shift in itertools.product(steps, steps)]
        self.thumbnails = torch.stack(thumbnails, 1)  # [2M, shifts, thumbnail values]

    def windows_of(self, images: Tensor, shift: Shift = (0, 0)) -> Tensor:
        """Return a view of the images without a border of `max_shift` pixels, moved by `shift`."""
        top = self.max_shift + shift[0]
        left = self.max_shift + shift[1]
        height, width = (side - 2 * self.max_shift for side in images.shape[2:])
        return images[:, :, top : top + height, left : left + width]

    def thumbnails_of(self, images: Tensor, shift: Shift = (0, 0)) -> Tensor:
        """Return the windows' thumbnails as rows of uint8, the type with the fastest exact search."""
        windows = self.windows_of(images, shift)
        height, width = (min(_THUMBNAIL_SIDE, side) for side in windows.shape[2:])
        thumbnails = adaptive_avg_pool2d(windows, (height, width))
        return thumbnails.mul(255).round().clamp(0, 255).byte().flatten(1)


class AlignedSearch:
    """A search through one set of images, which arrives in chunks and is never held whole."""

    def __init__(self, queries: AlignedQueries) -> None:
        self._queries = queries
        shape = (len(queries.images), _CANDIDATES)
        window_values = queries.windows_of(queries.images[:1]).numel()
        # These describe the best candidates so far. An infinite distance marks a place that has no candidate yet.
        self._thumbnail_distance = queries.images.new_full(shape, torch.inf, dtype=torch.float64)
        self._index = queries.images.new_zeros(shape, dtype=torch.int64)
        self._windows = queries.images.new_zeros(*shape, window_values)
        self._images_seen = 0

    def add(self, images: Tensor) -> None:
        """Search the next chunk of images [n, C, H, W] in [0, 1]."""
        queries = self._queries
        count = len(queries.images)
        distance, index = nearest(queries.thumbnails.flatten(0, 1), queries.thumbnails_of(images.float()))

        # The old candidates compete with the chunk's nearest image at each shift.
        distances = torch.cat([self._thumbnail_distance, distance.view(count, -1)], 1)
        indices = torch.cat([self._index, index.view(count, -1) + self._images_seen], 1)
        self._thumbnail_distance, winners = distances.topk(_CANDIDATES, largest=False)
        self._index = indices.gather(1, winners)

        # Old winners take their windows to their new places, and new winners then get theirs from the chunk.
        rows = torch.arange(count, device=winners.device)[:, None]
        self._windows = self._windows[rows, winners.clamp(max=_CANDIDATES - 1)]
        is_new = winners >= _CANDIDATES
        index_in_chunk = self._index[is_new] - self._images_seen
        self._windows[is_new] = queries.windows_of(images)[index_in_chunk].float().flatten(1)
        self._images_seen += len(images)

    def nearest(self) -> tuple[Tensor, Tensor]:
        """Return each query's distance [M] to the nearest window at the best alignment, and that image's index [M]."""
        queries = self._queries
        steps = range(-queries.max_shift, queries.max_shift + 1)
        least = torch.full_like(self._thumbnail_distance, torch.inf)
        for shift in itertools.product(steps, steps):
            least = least.minimum(squared_distances(queries.windows_of(queries.images, shift), self._windows))
        least.masked_fill_(self._thumbnail_distance.isinf(), torch.inf)

        # Put each query's candidates and those of its mirror image into one row.
        squared_distance = torch.cat(least.chunk(2), 1)
        index = torch.cat(self._index.chunk(2), 1)
        best_squared_distance, best = squared_distance.min(1)
        return best_squared_distance.sqrt(), index.gather(1, best[:, None])[:, 0]
