"""One level's term of the multi-scale likelihood: a Parzen window over the detail that reducing an image loses."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lapgan_fast.parzen.conditional import log_density, squared_distances
from lapgan_fast.parzen.selection import best_sigma
from lapgan_fast.pyramid import filters, tables

# Draws are generated and compared in batches of about this many pixels, which bounds the generator's memory.
_BATCH_PIXELS = 2**17
# A reduction counts as singular if a singular value is under this. Those of the usual filters are many orders larger.
_MIN_SINGULAR_VALUE = 1e-10


class DetailEstimator:
    """The density of an image's detail, given its coarser image.

    Let R be the linear map that reduces the image. The detail is the image's projection on the null space of R.
    `fine` [M, C, H, W] and `coarse` [M, C, h, w] give only the shapes and the device.
    """

    def __init__(self, filter: str | filters.Filter, fine: Tensor, coarse: Tensor) -> None:
        self._dimensions = fine[0].numel() - coarse[0].numel()  # of the null space
        self._log_jacobian = 0.0  # logdet(R R^T) / 2, which turns the density into one over images
        self._projectors = []  # R acts on each axis by a matrix. These project on the row spaces of the two.
        name, taps = filters.describe(filter)
        channels = math.prod(fine.shape[1:-2])
        for axis, other_axis in ((-2, -1), (-1, -2)):
            table = tables.table("reduce", False, name, taps, fine.shape[axis], coarse.shape[axis])
            _, singular_values, row_space = np.linalg.svd(table.unrolled().dense(), full_matrices=False)
            if singular_values[-1] < _MIN_SINGULAR_VALUE:
                raise ValueError("this filter's reduction is singular, so coarse images have no density")
            # The projector stays in float64, because autocast and TF32 would round float32 products.
            self._projectors.append(torch.tensor(row_space.T @ row_space, device=fine.device))
            self._log_jacobian += channels * coarse.shape[other_axis] * np.log(singular_values).sum()

    def _detail(self, images: Tensor) -> Tensor:
        vertical, horizontal = self._projectors
        images = images.to(vertical.dtype).contiguous()
        return images - vertical @ (images @ horizontal)

    def distances_to_draws(
        self, fine: Tensor, coarse: Tensor, refine: Callable[[Tensor], Tensor], draws: int
    ) -> Tensor:
        """Return squared distances [M, draws] from each fine image's detail to that of draws from its coarse image.

        The draws come from `refine` in batches, and are not kept.
        """
        batch_size = max(1, _BATCH_PIXELS // math.prod(fine.shape[-2:]))
        draws_per_batch = min(draws, batch_size)
        images_per_batch = batch_size // draws_per_batch
        rows = []
        for fine_batch, coarse_batch in zip(fine.split(images_per_batch), coarse.split(images_per_batch)):
            real_detail = self._detail(fine_batch)
            columns = []
            for start in range(0, draws, draws_per_batch):
                count = min(draws_per_batch, draws - start)
                drawn = refine(coarse_batch.repeat_interleave(count, dim=0))
                drawn_detail = self._detail(drawn).unflatten(0, (-1, count))
                columns.append(squared_distances(real_detail, drawn_detail))
            rows.append(torch.cat(columns, 1))
        return torch.cat(rows)

    def select_sigma(self, distances: Tensor) -> float:
        """Return the bandwidth with the highest mean log-density, given the result of `distances_to_draws`."""

        def mean_log_density(sigmas: Tensor) -> Tensor:
            sigmas = sigmas.to(distances.device)[:, None, None]
            return log_density(distances, sigmas, self._dimensions).mean(1)

        return best_sigma(mean_log_density, distances.amin(1), self._dimensions)

    def log_density(self, distances: Tensor, sigma: float) -> Tensor:
        """Return this level's term [M] of each image's log-density, given the result of `distances_to_draws`."""
        return log_density(distances, distances.new_tensor(sigma), self._dimensions) + self._log_jacobian
