"""The Fréchet and kernel distances between two sets of features. With Inception's features they are FID and KID."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.backends import choice
from lapgan_fast.data.splits import fixed_shuffle
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.backend import backend_for
from lapgan_fast.parzen.inputs import ArrayLike
from lapgan_fast.parzen.jobs import slices
from lapgan_fast.parzen.samples import value_range

# The kernel distance takes all pairs up to this many, which two sets of 10,000 have.
MOST_KERNEL_PAIRS = 2 * 10**8
_KERNEL_ROWS, _KERNEL_COLUMNS = 512, 4096  # of one tile
_COVARIANCE_ROWS = 4096
# A symmetric matrix is computed in this many bands that start at its diagonal, which saves over a third of the work.
_BANDS, _NARROWEST_BAND = 4, 96


def checked_features(sets: Mapping[str, ArrayLike], least_rows: int = 2) -> list[Tensor]:
    """The named sets as finite floats [N, F] of one type, on the first one's device."""
    tensors = {name: inputs.tensor(values, name).detach() for name, values in sets.items()}
    first = next(iter(tensors.values()))
    if any(rows.ndim != 2 or len(rows) < least_rows or rows.shape[1:] != first.shape[1:] for rows in tensors.values()):
        shapes = ", ".join(f"{name} {list(rows.shape)}" for name, rows in tensors.items())
        raise ValueError(f"features must be [N, F] with one F and at least {least_rows} rows, not {shapes}")
    dtype = torch.float64 if any(rows.dtype == torch.float64 for rows in tensors.values()) else torch.float32
    for name, rows in tensors.items():
        if not all(map(math.isfinite, value_range(rows))):
            raise ValueError(f"features must be finite, and those of {name} are not")
    return [rows.to(first.device, dtype).contiguous() for rows in tensors.values()]


def _band_height(side: int) -> int:
    return max(_NARROWEST_BAND, -(-side // _BANDS))


def _mean_and_root(features: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 mean [F], and a matrix A [min(N, F), F] whose A^T A is the covariance."""
    count, width = features.shape
    mean = features.sum(0, dtype=torch.float64) / count
    if count <= width:
        return mean, (features - mean) / math.sqrt(count - 1)
    covariance = mean.new_zeros(width, width)
    for rows in features.split(_COVARIANCE_ROWS):
        centred = rows - mean
        # Only the lower triangle is read below.
        for band in slices(width, _band_height(width)):
            covariance[band.start :, band].addmm_(centred[:, band.start :].T, centred[:, band], alpha=1 / (count - 1))
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if not failed:
        return mean, factor.T
    values, vectors = torch.linalg.eigh(covariance)  # The covariance is singular.
    return mean, (vectors * values.clamp(min=0).sqrt()).T


@dispatch.without_autocast
def frechet_distance(samples: ArrayLike, real: ArrayLike) -> float:
    """The squared Fréchet distance between Gaussians fitted to features [N, F] and [M, F]. Lower is better."""
    (mean, root), (real_mean, real_root) = map(_mean_and_root, checked_features({"samples": samples, "real": real}))
    # With covariances A^T A and B^T B, the trace of the root of their product is the sum of A B^T's singular values.
    cross = root @ real_root.T if len(root) <= len(real_root) else real_root @ root.T
    singular_values = torch.linalg.eigvalsh(cross @ cross.T).clamp(min=0).sqrt()
    shift, traces = (mean - real_mean).square().sum(), root.square().sum() + real_root.square().sum()
    return max(0.0, float(shift + traces - 2 * singular_values.sum()))


def _kernel_sums(rows: Tensor, others: Tensor) -> Tensor:
    """[len(others)] float64: for each of the others, the sum over the rows of (row . other / F + 1)^3."""
    backend, totals = backend_for(choice.forced, rows.device), others.new_zeros(len(others), dtype=torch.float64)
    for some_rows in rows.split(_KERNEL_ROWS):
        scaled = some_rows / rows.shape[1]
        for some_others, their_totals in zip(others.split(_KERNEL_COLUMNS), totals.split(_KERNEL_COLUMNS)):
            their_totals += backend.product(some_others, None, scaled).dots.add_(1).pow_(3).sum(1)
    return totals


def _kernel_mean_within(rows: Tensor) -> float:
    """Over the pairs of different rows. Each is computed once, except for those inside a band."""
    total = -(torch.linalg.vector_norm(rows, dim=1).double().square() / rows.shape[1] + 1).pow(3).sum()
    for band in slices(len(rows), min(_KERNEL_ROWS, _band_height(len(rows)))):
        sums = _kernel_sums(rows[band], rows[band.start :])
        total += 2 * sums.sum() - sums[: band.stop - band.start].sum()
    return float(total) / (len(rows) * (len(rows) - 1))


def _discrepancy(x: Tensor, y: Tensor) -> float:
    return _kernel_mean_within(x) + _kernel_mean_within(y) - 2 * float(_kernel_sums(x, y).mean()) / len(x)


@dispatch.without_autocast
def kernel_distance(samples: ArrayLike, real: ArrayLike) -> float:
    """The unbiased squared discrepancy under the cubic kernel, between features [N, F] and [M, F]. Lower is better.

    It takes all pairs of up to 20,000 rows in all. Larger sets are dealt into random groups, whose estimates are
    averaged. That is still unbiased and uses every row, and its time hardly grows with the sets.
    """
    x, y = checked_features({"samples": samples, "real": real})
    groups = min(math.ceil((len(x) + len(y)) ** 2 / 2 / MOST_KERNEL_PAIRS), len(x) // 2, len(y) // 2)
    if groups == 1:
        return _discrepancy(x, y)
    x_groups, y_groups = (torch.from_numpy(fixed_shuffle(len(rows))).tensor_split(groups) for rows in (x, y))
    return sum(_discrepancy(x[ours], y[theirs]) for ours, theirs in zip(x_groups, y_groups)) / groups
