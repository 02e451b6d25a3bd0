"""Inputs that other libraries get wrong. The answers are closed forms."""

import math

import numpy as np
import pytest
import torch

import lapgan_fast as lf


def column(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)[:, None]


def near(value, exponent=0.0):
    return pytest.approx(value, abs=1e-5 + 3e-7 * exponent, rel=1e-15)


def value_and_gradient(x, *arguments, **options):
    value = lf.parzen_log_prob(x.requires_grad_(), *arguments, **options)
    return value.item(), torch.autograd.grad(value, x)[0].item()


def test_the_normaliser_does_not_overflow(method):
    x = torch.zeros(1, 3072)
    assert lf.parzen_sweep(x, x, [1, 0.1])[:, 0].tolist() == [near(-2822.97917400), near(4250.56223167)]


def test_underflow(method):
    assert value_and_gradient(column(40), column(0), 1) == (near(-800.91893853), pytest.approx(-40))


def test_there_is_no_finite_stand_in_for_minus_infinity(method):
    assert lf.parzen_log_prob(column(0), column(1000), 1e-3).item() == pytest.approx(-499999999994.011, abs=1e-3)
    assert lf.parzen_mean(column(0), column(1000), 1e-3).item() == 1000


def test_cancellation(method):
    assert lf.parzen_log_prob(column(512695), column(512804), 100).item() == near(-6.11815872)
    assert lf.parzen_log_prob(column(1e6), column(-1e6, 1e6 + 1), 1).item() == near(-2.11208571)


def test_self_distance(method):
    x = torch.rand(32, 3072)
    assert lf.parzen_log_prob(x, x, 0.002).tolist() == [near(16268.29690435 - math.log(32))] * 32


@pytest.mark.parametrize("sigma", [1e-4, 1e-9])
@pytest.mark.parametrize("log_weights", [None, [0.3, -1.0]])
def test_gradient_at_a_tie(method, sigma, log_weights):
    assert value_and_gradient(column(0), column(1, 1), sigma, log_weights=log_weights)[1] == pytest.approx(sigma**-2)


def test_empty_tiles(method, slow_backend):
    count = 150 if slow_backend else 100_000
    samples, log_weights = torch.rand(count, 1), torch.full((count,), -torch.inf)
    samples[count - 9], log_weights[count - 9] = 1, 0
    inputs = [value.requires_grad_() for value in (column(0), samples, log_weights)]
    value = lf.parzen_log_prob(inputs[0], samples, 1, log_weights=log_weights)
    assert value.item() == near(-1.41893853)
    gradients = torch.autograd.grad(value, inputs)
    assert gradients[0].item() == pytest.approx(1) and all(gradient.isfinite().all() for gradient in gradients)


def test_second_derivative(method):
    x = column(0).requires_grad_()
    (first,) = torch.autograd.grad(lf.parzen_log_prob(x, column(-2, 2), 1), x, create_graph=True)
    assert (first.item(), torch.autograd.grad(first, x)[0].item()) == (near(0), near(3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(method, dtype):
    x = torch.zeros(1, 3072, dtype=dtype)
    with torch.autocast(x.device.type, dtype):
        assert lf.parzen_log_prob(x, x + 8, 8).item() == near(-10747.02359005, 1536)


def test_uint8_does_not_wrap(method):
    assert lf.parzen_log_prob(column(0, dtype=torch.uint8), column(255, dtype=torch.uint8), 100).item() == near(
        -8.77535872
    )


def test_leave_one_out_goes_by_index(method):
    assert lf.Parzen(column(0, 1, 3)).leave_one_out(1)[0].item() == near(-2.09393579)
    assert lf.Parzen(column(0, 0, 3)).leave_one_out(1)[0].item() == near(-1.60103797)
    assert lf.Parzen(column(0, 1)).leave_one_out(1, log_weights=[0, -900]).tolist() == [near(-1.41893853)] * 2


def test_per_sample_sigma_and_weights(method):
    assert lf.parzen_log_prob(column(0), column(0, 1), [[1, 2]]).item() == near(-1.24657600)
    assert lf.parzen_log_prob(column(0), column(0, 2), 1, log_weights=np.log([1, 3])).item() == near(-1.96447994)


def test_more_dimensions_than_samples(method):
    assert lf.parzen_log_prob(torch.zeros(1, 3), torch.tensor([[0.0, 0, 0], [1, 0, 0]]), 1).item() == near(-2.97588580)


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e12, 1e30])
def test_values_whose_squares_leave_float32(method, scale):
    x, samples = column(0), column(1, -3) * scale
    expected = math.log((math.exp(-0.5) + math.exp(-4.5)) / 2 / math.sqrt(2 * math.pi) / scale)
    assert lf.parzen_log_prob(x, samples, scale).item() == near(expected)
    assert lf.parzen_log_prob(x, column(1, scale + 1e25, *[-1] * 300), 1).item() == near(
        -1.41893853 + math.log(301 / 302)
    )


@pytest.mark.slow
def test_past_two_to_the_31_elements(backend, slow_backend):
    if backend == "reference" or slow_backend:
        pytest.skip("too slow")
    samples = torch.full((700_000, 3072), 255, dtype=torch.uint8)
    samples[-1] = 0
    for queries in (1, 20, 300):
        values = lf.parzen_log_prob(torch.zeros_like(samples[:queries]), samples, 1)
        assert values.tolist() == [near(-2822.97917400 - math.log(700_000))] * queries


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_query_spoils_its_row_and_a_bad_sample_raises(method, bad):
    x, samples = torch.rand(4, 5), torch.rand(40, 5, requires_grad=True)
    x[1, 2] = bad
    values = lf.parzen_log_prob(x.requires_grad_(), samples, 0.5)
    good = [0, 2, 3]
    torch.testing.assert_close(values[good], lf.parzen_log_prob(x[good], samples, 0.5), atol=1e-5, rtol=0)
    of_x, of_samples = torch.autograd.grad(values.sum(), [x, samples])
    for rows in (values[:, None], of_x, lf.parzen_mean(x, samples, 0.5), lf.nearest(x, samples)[0]):
        assert rows.isnan().any(1).tolist() == [False, True, False, False]
    assert of_samples.isfinite().all()
    samples = samples.detach()
    samples[33, 1] = bad
    for call in (lambda: lf.parzen_log_prob(x, samples, 1), lambda: lf.nearest(x, samples), lambda: lf.Parzen(samples)):
        with pytest.raises(ValueError, match=r"samples\[33\]"):
            call()


X = torch.zeros(3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[(lambda s=s: lf.parzen_log_prob(X, X, s), "sigma") for s in (0, -1, math.nan, math.inf, torch.ones(3), [1])],
        (lambda: lf.parzen_log_prob(X, X, torch.ones(3, 3)), "sigma"),
        (lambda: lf.parzen_sweep(X, X, []), "sigmas"),
        (lambda: lf.parzen_sweep(X, X, [1, -1]), "sigmas"),
        (lambda: lf.parzen_log_prob(X, X[:0], 1), "samples is empty"),
        (lambda: lf.parzen_log_prob(X, X[:, :1], 1), "samples has"),
        (lambda: lf.parzen_log_prob(X, X.byte(), 1), "one scale"),
        (lambda: lf.parzen_log_prob(X.long() + 2**53, X.long(), 1), "too large"),
        (lambda: lf.parzen_log_prob(X.cfloat(), X, 1), "x must hold"),
        (lambda: lf.parzen_log_prob([[0.0, 0.0], [0.0]], X, 1), "x must hold numbers"),
        (lambda: lf.parzen_log_prob([["a", "b"]], X, 1), "x must hold"),
        (lambda: lf.parzen_log_prob(None, X, 1), "x must hold"),
        (lambda: lf.parzen_log_prob(X, X, torch.ones(3, 2, 1)), "sigma"),
        (lambda: lf.Parzen(X).sample(-1, 1), "n must"),
        (lambda: lf.Parzen(X).sample(2, torch.ones(3, 1)), "sigma"),
        (lambda: lf.parzen_log_prob(X, X, 1, tol=-1), "tol"),
        (lambda: lf.parzen_log_prob(X, X, 1, log_weights=[0, 0]), "log_weights"),
        (lambda: lf.parzen_log_prob(X, X, 1, log_weights=[0, 0, math.nan]), "log_weights"),
        (lambda: lf.parzen_log_prob(X, X, 1, log_weights=[-math.inf] * 3), "zero weight"),
        (lambda: lf.parzen_conditional(X, X[:2, None], 1), "samples must be"),
        (lambda: lf.parzen_conditional(X, X[:, None] * math.nan, 1), r"samples\[0, 0\]"),
        (lambda: lf.nearest(X, X, 4), "k must"),
        (lambda: lf.Parzen([X, X[:, :1]]), "chunks"),
        (lambda: lf.Parzen(X[:1]).leave_one_out(1), "two samples"),
        (lambda: lf.Parzen(X).select_sigma(X), "without bound"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
