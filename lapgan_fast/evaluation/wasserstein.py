"""The sliced Wasserstein distance between patches of Laplacian bands (Karras et al. 2018)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lapgan_fast import _core, dispatch
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.parzen.samples import value_range
from lapgan_fast.pyramid.ops import laplacian_pyramid

# These are the settings of Karras et al.
PATCH_SIDE = 7
_PATCHES_PER_IMAGE = 128
_DIRECTIONS = 512
_COARSEST_SIDE = 16
_SCORE_SCALE = 1000

# A band whose standard deviation is under this share of the images' largest value holds only float32's rounding
# errors. It is 16 roundings.
_ROUNDING_NOISE = 16 * 2**-24
# Projections are counted in bins instead of being sorted. The width is in standard deviations of the band, and at this
# width the score moves by less than 0.1.
_BIN_WIDTH = 1 / 512
# Patches are projected in tiles of this shape, so that the projections are still in the cache when they are counted.
_TILE_PATCHES = 4096
_TILE_DIRECTIONS = 256
# An outlier makes every histogram long. A tile then takes fewer directions, to keep its bins within this many.
_TILE_BINS = 2**24


@dispatch.without_autocast
def sliced_wasserstein(samples: Array, real: Array, seed: int = 0) -> dict[str, float]:
    """Compare the textures of two sets of images, by the sliced Wasserstein distance at each pyramid level.

    Random 7x7 patches of each Laplacian band are projected on random directions, and the two sets' distributions are
    compared along each direction. The work is done on the CPU.

    - `samples`: images `[N, C, H, W]` of at least 7x7 pixels. Each set is standardised by itself, so the pixels may
      have any scale.
    - `real`: images of the same shape, with the same N.
    - `seed`: chooses the patches and the directions.

    The result maps each level's size to its distance times 1000, as in `{"32x32": 12.5, "16x16": 8.1}`. Lower is
    better. The levels go down to 16 pixels, and the last one is the low-pass image.
    """
    samples = inputs.tensor(samples, "images").detach().float().cpu()
    real = inputs.tensor(real, "images").detach().float().cpu()
    if samples.shape != real.shape or samples.ndim != 4 or min(real.shape[2:]) < PATCH_SIDE or not len(real):
        raise ValueError(
            f"both sets must be [N, C, H, W] of one shape, at least {PATCH_SIDE}x{PATCH_SIDE}: "
            f"{samples.shape}, {real.shape}"
        )
    sample_noise = _rounding_noise(samples)
    real_noise = _rounding_noise(real)
    halvings = max((min(real.shape[2:]) // _COARSEST_SIDE).bit_length() - 1, 0)
    generator = torch.Generator().manual_seed(seed)

    distances = {}
    # The core reads new tensors by their addresses, so they must be on the CPU whatever the default device is.
    with torch.device("cpu"):
        for sample_band, real_band in zip(laplacian_pyramid(samples, halvings), laplacian_pyramid(real, halvings)):
            _, channels, height, width = real_band.shape
            sample_patches = _random_patches(sample_band, sample_noise, generator)
            real_patches = _random_patches(real_band, real_noise, generator)
            directions = _random_directions(channels, generator)
            distances[f"{height}x{width}"] = _SCORE_SCALE * _mean_distance(sample_patches, real_patches, directions)
    return distances


def _rounding_noise(images: Tensor) -> float:
    """Return the standard deviation that rounding alone can give a band of these images."""
    lowest, highest = value_range(images)
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        raise ValueError("the images have values that are not finite")
    return _ROUNDING_NOISE * max(abs(lowest), abs(highest))


def _random_directions(channels: int, generator: torch.Generator) -> Tensor:
    """Return unit vectors [directions, 7 * 7 * C], with the channels last as in a patch."""
    drawn = torch.randn(_DIRECTIONS, channels, PATCH_SIDE**2, generator=generator, dtype=torch.float32)
    return normalize(drawn.mT.flatten(1), dim=1)


def _random_patches(band: Tensor, noise: float, generator: torch.Generator) -> Tensor:
    """Return patches [N * 128, 7 * 7 * C] of a band [N, C, H, W], standardised per channel.

    A channel whose standard deviation is no more than `noise` becomes zero.
    """
    count, channels, height, width = band.shape
    top = torch.randint(height - PATCH_SIDE + 1, (count, _PATCHES_PER_IMAGE), generator=generator)
    left = torch.randint(width - PATCH_SIDE + 1, (count, _PATCHES_PER_IMAGE), generator=generator)
    corners = (torch.arange(count)[:, None] * height + top) * width + left  # as indices into `pixels`
    pixels = band.permute(0, 2, 3, 1).reshape(-1, channels)

    # With the channels last, each row of a patch is contiguous, so it is copied in one piece.
    row_at_each_pixel = pixels.flatten().unfold(0, size=PATCH_SIDE * channels, step=channels)
    row_starts = (corners.view(-1, 1) + width * torch.arange(PATCH_SIDE)).flatten()
    patches = row_at_each_pixel.index_select(0, row_starts).view(count * _PATCHES_PER_IMAGE, -1)

    # Patches overlap, so it is quicker to take their statistics from the band's pixels, each weighted by the number of
    # patches that hold it.
    corner_counts = corners.flatten().bincount(minlength=len(pixels)).view(count, height, width)
    patch_counts = _window_sums(_window_sums(corner_counts, axis=1), axis=2)
    weights = patch_counts.flatten().double() / (len(patches) * PATCH_SIDE**2)
    pixels = pixels.double()
    mean = weights @ pixels
    deviation = (weights @ (pixels - mean).square_()).sqrt()
    gain = torch.where(deviation > noise, 1 / deviation, 0)

    patches -= mean.float().repeat(PATCH_SIDE**2)
    patches *= gain.float().repeat(PATCH_SIDE**2)
    return patches


def _window_sums(values: Tensor, axis: int) -> Tensor:
    """Return each value plus the PATCH_SIDE - 1 values before it along one axis."""
    totals = values.cumsum(axis).movedim(axis, 0)
    sums = torch.cat([totals[:PATCH_SIDE], totals[PATCH_SIDE:] - totals[:-PATCH_SIDE]])
    return sums.movedim(0, axis)


def _mean_distance(sample_patches: Tensor, real_patches: Tensor, directions: Tensor) -> float:
    """Return the mean, over unit directions [K, F], of the Wasserstein distance between two sets [n, F] along each.

    In one dimension that distance is the area between the two cumulative histograms. So one histogram for each
    direction counts samples up and real patches down, and the area is the sum of its absolute running totals.
    """
    # No projection is longer than the longest patch.
    longest = max(torch.linalg.vector_norm(patches, dim=1).max().item() for patches in (sample_patches, real_patches))
    middle_bin = math.ceil(longest / _BIN_WIDTH) + 1
    bins = 2 * middle_bin + 1
    # Each direction's bins are offset by another fraction of a bin, so that the errors of binning cancel even where
    # many patches are equal.
    origins = middle_bin + (torch.arange(len(directions), dtype=torch.float32) + 0.5) / len(directions)
    directions = directions / _BIN_WIDTH  # Projections then come out in bins.

    tile_height = max(1, min(_TILE_DIRECTIONS, _TILE_BINS // bins))
    histograms = torch.zeros(tile_height, bins, dtype=torch.int32)
    areas = torch.empty(tile_height, dtype=torch.int64)
    threads = torch.get_num_threads()
    total_area = 0
    for tile_directions, tile_origins in zip(directions.split(tile_height), origins.split(tile_height)):
        rows = len(tile_directions)
        for sign, patches in ((1, sample_patches), (-1, real_patches)):
            for tile_patches in patches.split(_TILE_PATCHES):
                projections = (tile_directions @ tile_patches.T).contiguous()
                addresses = (projections.data_ptr(), tile_origins.data_ptr(), histograms.data_ptr())
                _core.count_values(*addresses, rows, len(tile_patches), bins, sign, threads)
        _core.take_areas(histograms.data_ptr(), areas.data_ptr(), rows, bins, threads)  # It also clears the histograms.
        total_area += int(areas[:rows].sum())
    return total_area * _BIN_WIDTH / (len(sample_patches) * len(directions))
