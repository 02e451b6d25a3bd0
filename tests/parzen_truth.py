"""Parzen windows by float64 direct differences, and data that breaks shortcuts."""

import math

import torch
from torch.nn.functional import interpolate


def distances(x, y):
    x, y = x.reshape(len(x), -1).double(), y.reshape(len(y), -1).double()
    return torch.stack([(y - row).square().sum(1) for row in x])


def terms(x, y, sigma, log_weights=None):
    """The log of each mixture term [M, N], and its exponent."""
    sigma = torch.as_tensor(sigma, dtype=torch.float64)
    log_weights = torch.zeros(len(y), device=y.device) if log_weights is None else log_weights
    exponent = distances(x, y) / (2 * sigma**2)
    volume = x[0].numel() * (sigma * math.sqrt(2 * math.pi)).log()
    return log_weights.double().log_softmax(0) - exponent - volume, exponent


def log_prob(*arguments):
    return terms(*arguments)[0].logsumexp(1)


def mean(x, y, *arguments):
    return terms(x, y, *arguments)[0].softmax(1) @ y.double()


def assert_within_contract(actual, x, y, sigma, log_weights=None, tol=None):
    logs, exponent = terms(x, y, sigma, log_weights)
    wide = x.dtype == torch.float64
    expected, dominant = logs.logsumexp(1), exponent.gather(1, logs.argmax(1, keepdim=True))[:, 0]
    allowed = ((1e-12 if wide else 1e-4) if tol is None else tol) + (1e-12 if wide else 1e-6) * dominant
    allowed = allowed + 2e-15 * (expected.abs() + x[0].numel() + 10)  # the truth's own rounding
    assert actual.dtype == torch.float64
    assert ((actual - expected).abs() <= allowed).all(), ((actual - expected).abs() / allowed).max()


def _smooth(count, dimensions):
    coarse = torch.randn(count, 1, max(2, dimensions // 32))
    return interpolate(coarse, dimensions, mode="linear")[:, 0] + 0.05 * torch.randn(count, dimensions)


DATA = {
    "smooth": _smooth,
    "noise": torch.randn,
    "clustered": lambda n, d: _smooth(n, d) + 300 * (2 * torch.randint(2, (n, 1)) - 1),
    "offset": lambda n, d: _smooth(n, d) + 10000,
    "duplicated": lambda n, d: _smooth(7, d)[torch.randint(7, (n,))],
    "heavy-tailed": lambda n, d: _smooth(n, d) / torch.rand(n, 1).clamp(min=1e-4) ** 2,
    "flat": lambda n, d: torch.randint(9, (n, 1)).expand(n, d) / 7,
}


def draw(kind, queries, samples, dimensions):
    rows = DATA[kind](queries + samples, dimensions).contiguous()
    return rows[:queries], rows[queries:]
