"""The public Parzen functions. Each calls one method of a `Parzen` that keeps nothing for later."""

from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.parzen.estimator import Parzen, Samples
from lapgan_fast.parzen.inputs import ArrayLike, Sigma


def _unprepared(samples: Samples, x: ArrayLike) -> Parzen:
    """Return a `Parzen` that works on the GPU if the queries are there, even when the samples are not."""
    device = x.device if isinstance(x, Tensor) and x.is_cuda else None
    return Parzen(samples, prepare=False, device=device)


@dispatch.profiled
def parzen_log_prob(
    x: ArrayLike, samples: Samples, sigma: Sigma, *, tol: float | None = None, log_weights: ArrayLike | None = None
) -> Tensor:
    """Return the log-density of each query under a mixture of isotropic Gaussians, one around each sample.

    For N samples of D values each, this is
    `logsumexp(-cdist(x, samples)**2 / (2 * sigma**2), 1) - log(N) - D * log(sigma * sqrt(2 * pi))`, but the matrix of
    distances is never stored.

    - `x`: the queries `[M, ...]`.
    - `samples`: `[N, ...]`, with the same trailing shape. They may be a memory map or an iterable of chunks.
    - `sigma`: the Gaussians' standard deviation, in the units of the data. It is a scalar, `[M, 1, ...]` for one per
      query, or `[1, N]` for one per sample.
    - `tol`: the error allowed, in nats. A result is within `tol + 1e-6 * d / (2 * sigma**2)` of the truth, where `d`
      is the squared distance to the sample that adds most to it. The default is 1e-4. For float64 inputs both
      constants are 1e-12.
    - `log_weights`: `[N]`, the log of each sample's weight. They need not be normalised.

    The result is float64 nats `[M]`, with gradients to `x`, `samples`, `sigma` and `log_weights`. A query that is not
    finite gets NaN, and a sample that is not finite raises a `ValueError`.
    """
    return _unprepared(samples, x).log_prob(x, sigma, tol=tol, log_weights=log_weights)


@dispatch.profiled
def parzen_sweep(
    x: ArrayLike, samples: Samples, sigmas: ArrayLike, *, tol: float | None = None, log_weights: ArrayLike | None = None
) -> Tensor:
    """Return `parzen_log_prob` at each of several bandwidths, in one pass over the samples.

    - `x`, `samples`: the queries `[M, ...]` and the samples `[N, ...]`.
    - `sigmas`: a sequence of S scalar bandwidths.
    - `tol`, `log_weights`: as for `parzen_log_prob`.

    The result is float64 nats `[S, M]`.
    """
    return _unprepared(samples, x).sweep(x, sigmas, tol=tol, log_weights=log_weights)


@dispatch.profiled
def parzen_mean(
    x: ArrayLike, samples: Samples, sigma: Sigma, *, tol: float | None = None, log_weights: ArrayLike | None = None
) -> Tensor:
    """Return each query's posterior mean: the average of the samples, weighted by their shares of its density.

    This is `softmax(-cdist(x, samples)**2 / (2 * sigma**2), 1) @ samples`.

    - `x`, `samples`: the queries `[M, ...]` and the samples `[N, ...]`.
    - `sigma`, `tol`, `log_weights`: as for `parzen_log_prob`.

    The result has the shape and the type of `x`, except that uint8 gives float32. It is differentiable.
    """
    return _unprepared(samples, x).mean(x, sigma, tol=tol, log_weights=log_weights)


@dispatch.profiled
def nearest(x: ArrayLike, samples: Samples, k: int = 1) -> tuple[Tensor, Tensor]:
    """Find the samples that are nearest to each query, exactly.

    - `x`, `samples`: the queries `[M, ...]` and the samples `[N, ...]`.
    - `k`: how many to find for each query, from 1 to N.

    The result is the float64 squared distances and the int64 indices, both `[M, k]`, nearest first. Ties go to the
    lower index. A query that is not finite gets NaN distances and indices of -1. There is no gradient.
    """
    return _unprepared(samples, x).nearest(x, k)
