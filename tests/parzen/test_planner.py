"""The real planner, on inputs large enough for it to have a choice, against float64 direct sums."""

import parzen_truth as truth
import pytest
import torch
from parzen_methods import recorded
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast.parzen import cpu, tuning
from lapgan_fast.parzen.bounds import ByteProjectionBound
from lapgan_fast.parzen.jobs import Method

CHECKED = slice(None, None, 41)


def with_integers(method, otherwise):
    return method if cpu.traits().integer_speedup else otherwise


def as_bytes(rows):
    return rows.mul(40).add(128).clamp(0, 255).byte()


@pytest.mark.parametrize(
    ("kind", "shape", "sigma", "expected"),
    [
        ("smooth", (900, 4000, 768), 0.3, Method.PROJECTED),
        ("smooth", (300, 4000, 768), 30, Method.DENSE),
        ("noise", (600, 4000, 768), 0.3, with_integers(Method.QUANTISED, Method.DENSE)),
        ("smooth", (2, 1000, 768), 0.3, Method.STREAM),
        ("clustered", (300, 4000, 2), 0.3, Method.DIRECT),
        ("bytes", (300, 4000, 768), 1200, with_integers(Method.BYTES, Method.DENSE)),
        ("bytes", (900, 4000, 768), 12, Method.PROJECTED),
    ],
)
def test_it_chooses_well(kind, shape, sigma, expected, monkeypatch):
    x, y = map(as_bytes, truth.draw("smooth", *shape)) if kind == "bytes" else truth.draw(kind, *shape)
    choices = recorded(monkeypatch)
    for values in (lf.parzen_log_prob(x, y, sigma), lf.Parzen(y).log_prob(x, sigma)):
        truth.assert_within_contract(values[CHECKED], x[CHECKED], y, sigma)
    assert [choice.method for choice in choices] == [expected, expected]


def test_one_call_projects_long_rows_as_integers(monkeypatch):
    (x, y), choices = truth.draw("smooth", 900, 2000, 2048), recorded(monkeypatch)
    truth.assert_within_contract(lf.parzen_log_prob(x, y, 0.3)[CHECKED], x[CHECKED], y, 0.3)
    assert isinstance(choices[0].index.bound, ByteProjectionBound) == bool(cpu.traits().integer_speedup)


@pytest.mark.parametrize("kind", truth.DATA)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("prepare", [False, True])
def test_whatever_it_chooses_is_within_the_contract(kind, dtype, prepare, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_PREPARED_VALUES", 0)
    x, y = (rows.to(dtype) for rows in truth.draw(kind, 480, 1700, 260))
    parzen, sigmas = lf.Parzen(y, prepare=prepare), 0.4 + 0.1 * torch.rand(1, len(y))
    for sigma in (0.02, 1.5, sigmas):
        truth.assert_within_contract(parzen.log_prob(x, sigma)[CHECKED], x[CHECKED], y, sigma)
    expected = truth.distances(x[CHECKED], y).topk(4, largest=False).values
    assert_close(parzen.nearest(x, 4)[0][CHECKED], expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize(("kind", "width"), [("noise", 0.9), ("smooth", 0.5), ("smooth", 6)])
def test_gradients_with_a_sigma_for_each_sample(kind, width):
    x, y = truth.draw(kind, 480, 1700, 260)
    inputs = [values.requires_grad_() for values in (x, y, width * (1 + 0.02 * torch.rand(1, len(y))))]
    found = torch.autograd.grad(lf.parzen_log_prob(*inputs)[CHECKED].sum(), inputs)
    expected = torch.autograd.grad(truth.log_prob(x[CHECKED], *inputs[1:]).sum(), inputs)
    for ours, right in zip(found, expected):
        assert_close(ours, right, atol=1e-4 * right.abs().max().item(), rtol=0)
