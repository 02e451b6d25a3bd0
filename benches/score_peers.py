"""The scores as their defining packages compute them, or as a skilled user would where no package does."""

import contextlib
import io

import numpy as np
import torch
from torch import Tensor

KID_SUBSETS, KID_SUBSET_ROWS = 100, 1000  # torchmetrics' defaults
# The settings of Karras et al. (2018), which are also ours.
SWD_PATCHES, SWD_SIDE, SWD_DIRECTIONS = 128, 7, 512


def frechet_distance(samples: Tensor, real: Tensor) -> float:
    from torchmetrics.image.fid import _compute_fid

    def moments(rows: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the covariance, as the metric's own update and compute make them."""
        rows = rows.double()
        mean = rows.mean(0)
        return mean, (rows.T @ rows - len(rows) * mean.outer(mean)) / (len(rows) - 1)

    return _compute_fid(*moments(samples), *moments(real)).item()


def kernel_distance(samples: Tensor, real: Tensor) -> float:
    """The mean over random subsets. A set that is no larger than one subset is taken once, whole."""
    from torchmetrics.image.kid import poly_mmd

    if len(samples) <= KID_SUBSET_ROWS:
        return poly_mmd(samples, real).item()

    def subset(rows: Tensor) -> Tensor:
        return rows[torch.randperm(len(rows))[:KID_SUBSET_ROWS]]

    return torch.stack([poly_mmd(subset(samples), subset(real)) for _ in range(KID_SUBSETS)]).mean().item()


def precision_recall(samples: Tensor, real: Tensor) -> dict[str, float]:
    import prdc

    with contextlib.redirect_stdout(io.StringIO()):
        return prdc.compute_prdc(real.numpy(), samples.numpy(), 5)


def sliced_wasserstein(sample_bands: list[Tensor], real_bands: list[Tensor]) -> list[float]:
    """From pyramids that are made beforehand. Torch gathers and projects, and NumPy's vectorised sort does the rest."""

    def patches(band: Tensor) -> Tensor:
        windows = band.unfold(2, SWD_SIDE, 1).unfold(3, SWD_SIDE, 1)
        image = torch.arange(len(band)).repeat_interleave(SWD_PATCHES)
        top, left = (torch.randint(side, image.shape) for side in windows.shape[2:4])
        chosen = windows[image, :, top, left]
        deviation, mean = torch.std_mean(chosen, (0, 2, 3), keepdim=True)
        return chosen.sub_(mean).div_(deviation).flatten(1)

    def sorted_projections(rows: Tensor, directions: Tensor) -> Tensor:
        projections = directions @ rows.T
        projections.numpy().sort()
        return projections

    distances = []
    for bands in zip(sample_bands, real_bands):
        sets = [patches(band) for band in bands]
        directions = torch.nn.functional.normalize(torch.randn(SWD_DIRECTIONS, sets[0].shape[1]))
        means = []
        for some in directions.split(128):
            one, other = (sorted_projections(rows, some) for rows in sets)
            means.append(one.sub_(other).abs_().mean().item())
        distances.append(1000 * float(np.mean(means)))
    return distances
