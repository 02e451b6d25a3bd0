"""The Fréchet and kernel distances between two sets of features. With Inception's features they are FID and KID."""

import math

import torch
from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.backends import choice
from lapgan_fast.data.splits import fixed_shuffle
from lapgan_fast.evaluation.feature_checks import checked_features
from lapgan_fast.parzen.backend import backend_for
from lapgan_fast.parzen.inputs import ArrayLike
from lapgan_fast.parzen.jobs import slices

# A symmetric matrix is computed in strips of columns, each from the diagonal down. Four strips skip 3/8 of the work.
# More would skip a little more, but narrow products are slow.
_STRIPS = 4
_NARROWEST_COVARIANCE_STRIP = 96
# Features are converted to float64 in blocks of this many rows, so that a large set is never copied whole.
_COVARIANCE_BLOCK_ROWS = 4096

# The kernel distance visits every pair up to this many, which is what two sets of 10,000 rows have between them.
MAX_KERNEL_PAIRS = 2 * 10**8
# The kernel matrix is never stored. It is summed in tiles of at most this shape, which take 8 MiB in float32.
_KERNEL_TILE_ROWS = 4096
_KERNEL_TILE_COLUMNS = 512
# The CPU's product works on whole panels of columns. A strip's width is a multiple of this, so that it fills them.
_KERNEL_STRIP_MULTIPLE = 128


def _mean_and_root(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the float64 mean [F] of features [N, F], and a matrix A [min(N, F), F] whose A^T A is their covariance."""
    count, dimensions = features.shape
    mean = features.sum(0, dtype=torch.float64) / count
    if count <= dimensions:
        return mean, (features - mean) / math.sqrt(count - 1)

    # Only the lower triangle is filled, since both factorisations below read nothing else.
    covariance = mean.new_zeros(dimensions, dimensions)
    strip_width = max(_NARROWEST_COVARIANCE_STRIP, math.ceil(dimensions / _STRIPS))
    for block in features.split(_COVARIANCE_BLOCK_ROWS):
        centred = block - mean
        for strip in slices(dimensions, strip_width):
            from_diagonal = slice(strip.start, None)
            covariance[from_diagonal, strip].addmm_(
                centred[:, from_diagonal].T, centred[:, strip], alpha=1 / (count - 1)
            )
    cholesky_factor, is_singular = torch.linalg.cholesky_ex(covariance)
    if not is_singular:
        return mean, cholesky_factor.T
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    return mean, (eigenvectors * eigenvalues.clamp(min=0).sqrt()).T


@dispatch.without_autocast
def frechet_distance(samples: ArrayLike, real: ArrayLike) -> float:
    """Return the squared Fréchet distance between Gaussians fitted to two sets of features.

    With the features of the standard Inception network, this is FID.

    - `samples`: features `[N, F]` of generated images, on any scale, with N at least 2.
    - `real`: features `[M, F]` of real images, with M at least 2.

    The result is computed in float64 and is never negative. Lower is better. Small sets inflate it, so compare only
    results from the same N and M.
    """
    samples, real = checked_features({"samples": samples, "real": real})
    sample_mean, sample_root = _mean_and_root(samples)
    real_mean, real_root = _mean_and_root(real)
    # For covariances A^T A and B^T B, the trace of the square root of their product is the sum of the singular values
    # of A B^T. The shorter root goes first, which gives the smaller eigenproblem.
    shorter_root, longer_root = sorted([sample_root, real_root], key=len)
    cross = shorter_root @ longer_root.T
    singular_values = torch.linalg.eigvalsh(cross @ cross.T).clamp(min=0).sqrt()
    mean_term = (sample_mean - real_mean).square().sum()
    traces = sample_root.square().sum() + real_root.square().sum()
    return max(0.0, float(mean_term + traces - 2 * singular_values.sum()))


def _cubic_kernel(x: Tensor, y: Tensor) -> Tensor:
    """Return `(x @ y.T / F + 1) ** 3` [N, M], for x [N, F] and y [M, F]."""
    if x.dtype == torch.float64:
        return torch.addmm(x.new_ones(()), x, y.T, alpha=1 / x.shape[1]).pow_(3)
    # Torch's settings can round its float32 products to TF32 or bfloat16. They have no effect on the back end's.
    dots = backend_for(choice.override, x.device).product(x, None, y).dots
    return dots.div_(x.shape[1]).add_(1).pow_(3)


def _total(kernel: Tensor) -> Tensor:
    """Sum a tile in float64. Only its short rows are summed in the tile's own type, which saves converting it."""
    return kernel.sum() if kernel.dtype == torch.float64 else kernel.sum(1).sum(dtype=torch.float64)


def _mean_kernel_between(x: Tensor, y: Tensor) -> float:
    """Return the mean of the kernel over all pairs of a row of x and a row of y."""
    totals = [
        _total(_cubic_kernel(y[rows], x[columns]))
        for columns in slices(len(x), _KERNEL_TILE_COLUMNS)
        for rows in slices(len(y), _KERNEL_TILE_ROWS)
    ]
    return math.fsum(map(float, totals)) / (len(x) * len(y))


def _mean_kernel_within(x: Tensor) -> float:
    """Return the mean of the kernel over all pairs of two different rows of x."""
    count = len(x)
    strip_width = _KERNEL_STRIP_MULTIPLE * math.ceil(count / (_STRIPS * _KERNEL_STRIP_MULTIPLE))
    totals = []
    for strip in slices(count, min(strip_width, _KERNEL_TILE_COLUMNS)):
        columns = x[strip]
        for start in range(strip.start, count, _KERNEL_TILE_ROWS):
            kernel = _cubic_kernel(x[start : start + _KERNEL_TILE_ROWS], columns)
            if start == strip.start:
                # The strip begins with a square on the diagonal, which holds each of its pairs in both orders.
                kernel.diagonal().zero_()
                totals.append(_total(kernel[: len(columns)]))
                kernel = kernel[len(columns) :]
            if len(kernel):
                totals.append(2 * _total(kernel))  # These pairs also stand for their mirror images above the diagonal.
    return math.fsum(map(float, totals)) / (count * (count - 1))


def _squared_mmd(x: Tensor, y: Tensor) -> float:
    """Return the unbiased estimate of the squared maximum mean discrepancy."""
    return _mean_kernel_within(x) + _mean_kernel_within(y) - 2 * _mean_kernel_between(x, y)


@dispatch.without_autocast
def kernel_distance(samples: ArrayLike, real: ArrayLike) -> float:
    """Return the squared maximum mean discrepancy between two sets of features, under the kernel `(x . y / F + 1)^3`.

    With the features of the standard Inception network, this is KID.

    - `samples`: features `[N, F]` of generated images, on any scale, with N at least 2.
    - `real`: features `[M, F]` of real images, with M at least 2.

    Lower is better. The result is not multiplied by 1000. It is unbiased, so two sets from one distribution score zero
    on average, and may score a little below it.

    Up to N + M = 20,000, every pair of rows counts. Larger sets are split into random groups, which are the same at
    every call, and the groups' estimates are averaged. That uses every row and is still unbiased, and its time hardly
    grows with the sets.
    """
    samples, real = checked_features({"samples": samples, "real": real})
    pairs = (len(samples) + len(real)) ** 2 / 2
    # Each group needs two rows of each set.
    groups = min(math.ceil(pairs / MAX_KERNEL_PAIRS), len(samples) // 2, len(real) // 2)
    if groups == 1:
        return _squared_mmd(samples, real)
    sample_groups = torch.from_numpy(fixed_shuffle(len(samples))).tensor_split(groups)
    real_groups = torch.from_numpy(fixed_shuffle(len(real))).tensor_split(groups)
    estimates = [
        _squared_mmd(samples[sample_rows], real[real_rows])
        for sample_rows, real_rows in zip(sample_groups, real_groups)
    ]
    return sum(estimates) / groups
