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


@pytest.fixture(params=[0, 2, 4], ids=["no integer products", "AVX2", "VNNI"])
def speedup(request, monkeypatch):
    """Plans as for each kind of CPU. This one's own loops then carry the plan out."""
    traits = cpu.traits()._replace(integer_speedup=request.param)
    monkeypatch.setattr(cpu, "traits", lambda: traits)
    return request.param


def as_bytes(rows):
    return rows.mul(40).add(128).clamp(0, 255).byte()


@pytest.mark.parametrize(
    ("kind", "shape", "sigma", "expected"),
    [
        ("smooth", (3000, 16_000, 768), 0.3, Method.PROJECTED),
        ("smooth", (300, 4000, 768), 30, Method.DENSE),
        ("noise", (600, 4000, 768), 0.3, Method.QUANTISED),
        ("smooth", (2, 1000, 768), 0.3, Method.STREAM),
        ("clustered", (300, 4000, 2), 0.3, Method.DIRECT),
        ("bytes", (300, 4000, 768), 1200, Method.BYTES),
        ("bytes", (3000, 16_000, 768), 12, Method.PROJECTED),
    ],
)
def test_it_chooses_well(kind, shape, sigma, expected, speedup, monkeypatch):
    if not speedup and expected in (Method.QUANTISED, Method.BYTES):
        expected = Method.DENSE
    x, y = map(as_bytes, truth.draw("smooth", *shape)) if kind == "bytes" else truth.draw(kind, *shape)
    choices = recorded(monkeypatch)
    for values in (lf.parzen_log_prob(x, y, sigma), lf.Parzen(y).log_prob(x, sigma)):
        truth.assert_within_contract(values[-4:], x[-4:], y, sigma)
    assert [choice.method for choice in choices] == [expected, expected]


def test_a_small_job_of_few_dimensions_needs_no_statistics(monkeypatch):
    x, y = (rows.requires_grad_() for rows in truth.draw("offset", 50, 200, 2))
    choices = recorded(monkeypatch)
    values = lf.parzen_log_prob(x, y, 0.3)
    assert choices == [(Method.DIRECT, None, None)]
    truth.assert_within_contract(values, x, y, 0.3)
    found, expected = (torch.autograd.grad(v.sum(), [x, y]) for v in (values, truth.log_prob(x, y, 0.3)))
    assert_close(found, expected, atol=1e-4, rtol=0)
    for bad in (torch.nan, torch.inf):
        y.data[33, 1] = bad
        for call in (lambda: lf.parzen_log_prob(x, y, 0.3), lambda: lf.nearest(x, y)):
            with pytest.raises(ValueError, match=r"samples\[33\]"):
                call()


def test_one_call_projects_long_rows_as_integers(speedup, monkeypatch):
    (x, y), choices = truth.draw("smooth", 3000, 8000, 2048), recorded(monkeypatch)
    truth.assert_within_contract(lf.parzen_log_prob(x, y, 0.3)[-8:], x[-8:], y, 0.3)
    assert choices[0].method == Method.PROJECTED
    assert isinstance(choices[0].index.bound, ByteProjectionBound) == bool(speedup)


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
