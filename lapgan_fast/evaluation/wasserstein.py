"""The sliced Wasserstein distance between patches of Laplacian bands (Karras et al. 2018)."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.inputs import Array
from lapgan_fast.pyramid.ops import laplacian_pyramid

PATCHES, SIDE, DIRECTIONS, SMALLEST = 128, 7, 4 * 128, 16
# A band that deviates by less than this share of the images' largest value holds nothing but float32's rounding.
_ROUNDING = 16 * 2**-24


def _patches(band: Tensor, rounding: float, source: torch.Generator) -> Tensor:
    """[n * PATCHES, C * SIDE * SIDE], standardised per channel. A channel that deviates only by `rounding` is zero."""
    windows = band.permute(0, 2, 3, 1).contiguous().unfold(1, SIDE, 1).unfold(2, SIDE, 1)
    top, left = (torch.randint(count, (len(band), PATCHES), generator=source) for count in windows.shape[1:3])
    patches = windows[torch.arange(len(band))[:, None], top, left].flatten(0, 1).flatten(2)
    deviation, mean = torch.std_mean(patches, (0, 2), keepdim=True)
    return patches.sub_(mean).div_(deviation.masked_fill(deviation <= rounding, torch.inf)).flatten(1)


@dispatch.without_autocast
def sliced_wasserstein(samples: Array, real: Array, seed: int = 0) -> dict[str, float]:
    """Times 1000, by level, for sets of one shape. Levels go down to 16 pixels, and the last is the low-pass.

    Each set is standardised by itself, so the scale of its pixels does not matter.
    """
    samples, real = (inputs.tensor(images, "images").detach().float().cpu() for images in (samples, real))
    if samples.shape != real.shape or samples.ndim != 4 or min(real.shape[2:]) < SIDE or not len(real):
        raise ValueError(
            f"both sets must be [N, C, H, W] of one shape, at least {SIDE}x{SIDE}: {samples.shape}, {real.shape}"
        )
    source, distances = torch.Generator().manual_seed(seed), {}
    levels = max((min(real.shape[2:]) // SMALLEST).bit_length() - 1, 0)
    roundings = [_ROUNDING * images.abs().max().item() for images in (samples, real)]
    if not math.isfinite(sum(roundings)):
        raise ValueError("the images have values that are not finite")
    for bands in zip(*(laplacian_pyramid(images, levels) for images in (samples, real))):
        patches = [_patches(band, rounding, source) for band, rounding in zip(bands, roundings)]
        directions = torch.nn.functional.normalize(
            torch.randn(DIRECTIONS, patches[0].shape[1], generator=source), dim=1
        )
        total = 0.0
        with ThreadPoolExecutor(2) as pool:
            for some in directions.split(64):
                # NumPy's sort is vectorised, and several times faster than torch's.
                ours, theirs = pool.map(np.sort, [(some @ side.T).numpy() for side in patches])
                total += np.abs(ours - theirs).mean(1).sum(dtype=np.float64)
        distances[f"{bands[0].shape[2]}x{bands[0].shape[3]}"] = float(1000 * total / DIRECTIONS)
    return distances
