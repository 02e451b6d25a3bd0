"""The sliced Wasserstein distance between patches of Laplacian bands (Karras et al. 2018)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lapgan_fast import _core, dispatch
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.parzen.samples import value_range
from lapgan_fast.pyramid.ops import laplacian_pyramid

PATCHES, SIDE, DIRECTIONS, SMALLEST = 128, 7, 4 * 128, 16
# A band that deviates by less than this share of the images' largest value holds nothing but float32's rounding.
_ROUNDING = 16 * 2**-24
# Projections are counted in bins this wide, in deviations of a band. That moves a score by under 0.1.
_BIN_WIDTH = 1 / 512
# The patches that are projected at once, and the most directions and bins. Each of these then stays in the cache.
_TILE_PATCHES, _TILE_DIRECTIONS, _TILE_BINS = 4096, 256, 2**24


def _patches(band: Tensor, rounding: float, source: torch.Generator) -> Tensor:
    """[n * PATCHES, SIDE * SIDE * C], standardised per channel. A channel that deviates only by `rounding` is zero."""
    count, channels, height, width = band.shape
    top, left = (torch.randint(side - SIDE + 1, (count, PATCHES), generator=source) for side in (height, width))
    corners = (torch.arange(count)[:, None] * height + top) * width + left
    # Each row of a patch is one run of channels-last memory, so it is copied whole.
    runs = band.permute(0, 2, 3, 1).flatten().unfold(0, SIDE * channels, channels)
    starts = (corners.view(-1, 1) + width * torch.arange(SIDE)).flatten()
    patches = runs.index_select(0, starts).view(count * PATCHES, -1)

    # The patches' statistics are those of the band's pixels, each weighted by the number of patches that hold it.
    corner_counts = corners.flatten().bincount(minlength=count * height * width).view(count, height, width)
    weights = _window_sums(_window_sums(corner_counts, 1), 2).flatten().double() / (len(patches) * SIDE**2)
    pixels = band.permute(0, 2, 3, 1).reshape(-1, channels).double()
    mean = weights @ pixels
    deviation = (weights @ (pixels - mean).square_()).sqrt()
    gain = torch.where(deviation > rounding, 1 / deviation, 0)
    return patches.sub_(mean.float().repeat(SIDE**2)).mul_(gain.float().repeat(SIDE**2))


def _window_sums(values: Tensor, axis: int) -> Tensor:
    """Along one axis, each value plus the SIDE - 1 before it."""
    totals = values.cumsum(axis).movedim(axis, 0)
    return torch.cat([totals[:SIDE], totals[SIDE:] - totals[:-SIDE]]).movedim(0, axis)


def _mean_distance(sets: Sequence[Tensor], directions: Tensor) -> float:
    """The Wasserstein distance between two sets [n, F] along unit directions [K, F], averaged over those.

    It is the mean difference of the sorted projections, and equally the area between their cumulative histograms.
    """
    reach = max(torch.linalg.vector_norm(patches, dim=1).max().item() for patches in sets)
    half = math.ceil(reach / _BIN_WIDTH) + 1
    bins, threads = 2 * half + 1, torch.get_num_threads()
    # Each direction's bins start elsewhere, so that their errors cancel even where many patches are equal.
    origins = half + (torch.arange(len(directions), dtype=torch.float32) + 0.5) / len(directions)
    height = max(1, min(_TILE_DIRECTIONS, _TILE_BINS // bins))
    counts, areas = torch.zeros(height, bins, dtype=torch.int32), torch.empty(height, dtype=torch.int64)
    area = 0
    for some, their_origins in zip((directions / _BIN_WIDTH).split(height), origins.split(height)):
        for sign, patches in zip((1, -1), sets):
            for tile in patches.split(_TILE_PATCHES):
                projections = (some @ tile.T).contiguous()
                addresses = (projections.data_ptr(), their_origins.data_ptr(), counts.data_ptr())
                _core.count_values(*addresses, len(some), len(tile), bins, sign, threads)
        _core.take_areas(counts.data_ptr(), areas.data_ptr(), len(some), bins, threads)
        area += int(areas[: len(some)].sum())
    return area * _BIN_WIDTH / (len(sets[0]) * len(directions))


@dispatch.without_autocast
def sliced_wasserstein(samples: Array, real: Array, seed: int = 0) -> dict[str, float]:
    """Times 1000, by the size of each level, as in {"32x32": 12.5, "16x16": 8.1}. Lower is better.

    The sets [N, C, H, W] have one shape. Levels go down to 16 pixels, and the last is the low-pass. Each set is
    standardised by itself, so the scale of its pixels does not matter.
    """
    samples, real = (inputs.tensor(images, "images").detach().float().cpu() for images in (samples, real))
    if samples.shape != real.shape or samples.ndim != 4 or min(real.shape[2:]) < SIDE or not len(real):
        raise ValueError(
            f"both sets must be [N, C, H, W] of one shape, at least {SIDE}x{SIDE}: {samples.shape}, {real.shape}"
        )
    source, distances = torch.Generator().manual_seed(seed), {}
    levels = max((min(real.shape[2:]) // SMALLEST).bit_length() - 1, 0)
    roundings = [_ROUNDING * max(map(abs, value_range(images))) for images in (samples, real)]
    if not math.isfinite(sum(roundings)):
        raise ValueError("the images have values that are not finite")
    with torch.device("cpu"):  # The core gets the addresses of new tensors.
        for bands in zip(*(laplacian_pyramid(images, levels) for images in (samples, real))):
            patches = [_patches(band, rounding, source) for band, rounding in zip(bands, roundings)]
            drawn = torch.randn(DIRECTIONS, real.shape[1], SIDE**2, generator=source, dtype=torch.float32)
            directions = torch.nn.functional.normalize(drawn.mT.flatten(1), dim=1)
            distances[f"{bands[0].shape[2]}x{bands[0].shape[3]}"] = 1000 * _mean_distance(patches, directions)
    return distances
