"""Parzen windows in which each query has samples of its own. Each value is read once, and nothing is screened."""

import math
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import checks, dispatch
from lapgan_fast.backends import choice
from lapgan_fast.parzen import inputs, soundness
from lapgan_fast.parzen.backend import backend_for
from lapgan_fast.parzen.inputs import Array, Sigma
from lapgan_fast.parzen.mixture import log_normaliser
from lapgan_fast.parzen.terms import Partial
from lapgan_fast.sums import ordered_sum


@dispatch.profiled
def parzen_conditional(
    x: Array,
    samples: Array,
    sigma: Sigma,
    dim: float | None = None,
    *,
    tol: float | None = None,
    log_weights: Array | None = None,
) -> Tensor:
    """Return the log-density of each query under a Parzen window of samples that are its own.

    - `x`: the queries `[M, ...]`.
    - `samples`: `[M, N, ...]`, where `samples[i]` are the N samples of `x[i]`.
    - `sigma`: the Gaussians' standard deviation: a scalar, `[M, 1, ...]` (per query) or `[1, N]` (per sample).
    - `dim`: the number of dimensions in which the Gaussians are normalised, for values that lie in a subspace. The
      default is the number of values in one query.
    - `tol`: the error allowed, in nats, as for `parzen_log_prob`.
    - `log_weights`: the log of each sample's weight, `[N]` or `[M, N]`. They need not be normalised.

    The result is float64 nats `[M]`, and is differentiable. A query that is not finite gets NaN, and a sample that is
    not finite raises a `ValueError`.
    """
    x = inputs.tensor(x, "x")
    samples = inputs.tensor(samples, "samples")
    if samples.ndim < 2 or samples.shape[0] != x.shape[0]:
        raise ValueError(
            f"samples must be [{x.shape[0]}, N, ...], with N rows for each of x, not {list(samples.shape)}"
        )
    inputs.check_match(x, samples, samples.shape[2:], samples.device)
    queries, count = samples.shape[:2]
    if dim is not None and not 0 <= dim < math.inf:
        raise ValueError(f"dim must be finite and not negative, not {dim}")
    sigma = inputs.sigma(sigma, queries, count, x.device)
    if log_weights is not None:
        log_weights = inputs.log_weights(log_weights, [(count,), (1, count), (queries, count)], x.device)
        checks.require((log_weights.amax(-1) > -torch.inf).all(), "log_weights gives every sample zero weight")
    # With unequal weights or widths, a term of large exponent can tie with the dominant one. Float32's relative error
    # on that exponent would then exceed the contract's.
    has_unequal_terms = log_weights is not None or sigma.shape[1] != 1
    in_float64 = inputs.tolerance(tol, x, samples) < soundness.DEFAULT_TOL or has_unequal_terms
    distance = squared_distances(x, samples, in_float64)
    dimensions = math.prod(x.shape[1:]) if dim is None else dim
    return log_density(distance, sigma, dimensions, log_weights)


def _log_sum_exp(terms: Tensor) -> Tensor:
    """Return `terms.logsumexp(-1)`, with bits that do not depend on the number of threads."""
    peak = terms.detach().amax(-1)
    # The clamp keeps exp off its slow path for results that underflow.
    shares = (terms - peak[..., None]).clamp_(min=soundness.LEAST_EXPONENT).exp_()
    return Partial(peak, ordered_sum(shares, -1)).log()


def log_density(distance: Tensor, sigma: Tensor, dimensions: float, log_weights: Tensor | None = None) -> Tensor:
    """Return log-densities [..., M], from squared distances [M, N] and bandwidths that broadcast to [..., M, N]."""
    # A NaN query has NaN distances. They go in as zeros, or they would reach the gradients that all queries share.
    nan_rows = distance[:, 0].isnan()
    distance = distance.masked_fill(nan_rows[:, None], 0)
    log_heights = -log_normaliser(sigma, dimensions)
    terms = torch.addcmul(log_heights, distance, -0.5 / sigma.square())
    if log_weights is None:
        values = _log_sum_exp(terms) - terms.new_full((), distance.shape[1]).log()
    else:
        normalised_weights = log_weights - _log_sum_exp(log_weights)[..., None]
        values = _log_sum_exp(terms + normalised_weights)
    return values.masked_fill(nan_rows, torch.nan)


def squared_distances(x: Tensor, samples: Tensor, in_float64: bool = False) -> Tensor:
    """Return differentiable float64 squared distances [M, N] from x [M, ...] to their own samples [M, N, ...]."""
    x = inputs.rows(x)
    samples = samples.reshape(*samples.shape[:2], x.shape[1])
    arguments = (x, samples, in_float64, choice.override)
    if not dispatch.transforming():
        return torch.ops.lapgan_fast.grouped_distances(*arguments)
    return dispatch.untraced(_Distances.apply)(*arguments)


def _distances_op(x: Tensor, samples: Tensor, in_float64: bool, backend_override: str) -> Tensor:
    dispatch.refuse_forward_mode()
    if not len(x):
        return _distances_shape(x, samples)
    compute_dtype = torch.float64 if in_float64 or torch.float64 in (x.dtype, samples.dtype) else torch.float32
    y = samples.flatten(0, 1)
    y = y if y.stride(1) == 1 else y.contiguous()
    distance = backend_for(backend_override, x.device).grouped_distances(x.to(compute_dtype).contiguous(), y)
    if not distance.sum().isfinite():
        nonfinite_rows = ~x.isfinite().all(1, keepdim=True)
        bad = ~distance.isfinite() & ~nonfinite_rows
        if bad.any():
            raise ValueError(f"samples{bad.nonzero()[0].tolist()} has a value that is not finite, or far too large")
        distance.masked_fill_(nonfinite_rows, torch.nan)
    return distance


def _distances_shape(x: Tensor, samples: Tensor, *options: Any) -> Tensor:
    return x.new_empty(samples.shape[:2], dtype=torch.float64)


class _Distances(torch.autograd.Function):
    """The distances under torch.func, which cannot use a registered op's derivative. The op shares its backward."""

    forward = staticmethod(_distances_op)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, samples = ctx.saved_tensors
        compute_dtype = torch.promote_types(torch.promote_types(x.dtype, samples.dtype), torch.float32)
        nonfinite_rows = ~x.isfinite().all(1, keepdim=True)
        finite_x = x.to(compute_dtype).masked_fill(nonfinite_rows, 0)
        grad_samples = (2 * gradient).to(compute_dtype)[..., None] * (samples - finite_x[:, None])
        grad_x = -ordered_sum(grad_samples, 1).masked_fill(nonfinite_rows, torch.nan)
        return grad_x.to(x.dtype), grad_samples.to(samples.dtype), None, None


dispatch.register(
    "grouped_distances(Tensor x, Tensor samples, bool in_float64, str backend) -> Tensor",
    _distances_op,
    _distances_shape,
    _Distances.setup_context,
    _Distances.backward,
    synchronises=True,
)
