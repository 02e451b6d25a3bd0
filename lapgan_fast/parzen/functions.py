"""Parzen calls that prepare nothing for later. Each is a method of `Parzen`, which describes the arguments."""

from torch import Tensor

from lapgan_fast import dispatch
from lapgan_fast.parzen.estimator import Parzen, Samples
from lapgan_fast.parzen.inputs import ArrayLike, Sigma


def _unprepared(samples: Samples, x: ArrayLike) -> Parzen:
    """The work is done on the GPU if the queries are there, even when the samples are not."""
    on_gpu = isinstance(x, Tensor) and x.is_cuda
    return Parzen(samples, prepare=False, device=x.device if on_gpu else None)  # type: ignore[union-attr]


@dispatch.profiled
def parzen_log_prob(
    x: ArrayLike, samples: Samples, sigma: Sigma, *, tol: float | None = None, log_weights: ArrayLike | None = None
) -> Tensor:
    """[M]: `logsumexp(-cdist(x, samples)**2 / (2 sigma**2), 1) - log(N) - D log(sigma sqrt(2 pi))`. See `Parzen`."""
    return _unprepared(samples, x).log_prob(x, sigma, tol=tol, log_weights=log_weights)


@dispatch.profiled
def parzen_sweep(
    x: ArrayLike, samples: Samples, sigmas: ArrayLike, *, tol: float | None = None, log_weights: ArrayLike | None = None
) -> Tensor:
    """[S, M]: `parzen_log_prob` at each of S scalar bandwidths, in one pass."""
    return _unprepared(samples, x).sweep(x, sigmas, tol=tol, log_weights=log_weights)


@dispatch.profiled
def parzen_mean(
    x: ArrayLike, samples: Samples, sigma: Sigma, *, tol: float | None = None, log_weights: ArrayLike | None = None
) -> Tensor:
    """Shaped as x: `softmax(-cdist(x, samples)**2 / (2 sigma**2), 1) @ samples`."""
    return _unprepared(samples, x).mean(x, sigma, tol=tol, log_weights=log_weights)


@dispatch.profiled
def nearest(x: ArrayLike, samples: Samples, k: int = 1) -> tuple[Tensor, Tensor]:
    """Exact float64 squared distances and indices, both [M, k], nearest first. Ties go to the lower index."""
    return _unprepared(samples, x).nearest(x, k)
