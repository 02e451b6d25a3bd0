import parzen_truth as truth
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast import backends
from lapgan_fast.parzen import tuning
from lapgan_fast.parzen.backend import JobShape, backend_for
from lapgan_fast.parzen.jobs import Method


def leaves(*values):
    return [value.requires_grad_() for value in values]


@pytest.mark.parametrize("sigma_shape", [(), (9, 1), (1, 60)])
@pytest.mark.parametrize(
    ("kind", "dimensions", "width"), [("clustered", 3, 0.5), ("smooth", 70, 0.8), ("smooth", 70, 9)]
)
def test_values_and_gradients_of_the_density_and_the_mean(method, slow_backend, sigma_shape, kind, dimensions, width):
    if slow_backend and sigma_shape == (9, 1):
        pytest.skip("too slow in the interpreter")
    sigma = width * (1 + 0.05 * torch.rand(sigma_shape))
    inputs = x, y, sigma, log_weights = leaves(*truth.draw(kind, 9, 60, dimensions), sigma, torch.randn(60))
    for ours, right in [(lf.parzen_log_prob, truth.log_prob), (lf.parzen_mean, truth.mean)]:
        actual, expected = ours(x, y, sigma, log_weights=log_weights).double(), right(*inputs)
        assert_close(actual, expected, atol=1e-4, rtol=1e-6)
        seed = torch.randn_like(expected)
        for found, wanted in zip(
            torch.autograd.grad(actual, inputs, seed), torch.autograd.grad(expected, inputs, seed)
        ):
            assert_close(found, wanted, atol=1e-4 * wanted.abs().max().item(), rtol=0)


@pytest.mark.parametrize("pairs", ["kept", "found again"])
def test_gradients_over_many_chunks(method, backend, slow_backend, pairs, monkeypatch):
    if pairs == "kept" and (backend != "cpu" or method.has_tiles):
        pytest.skip("only the CPU's screens and streams keep pairs")
    (queries, samples), shape = ((6, 30), JobShape(4, 17)) if slow_backend else ((21, 130), JobShape(8, 50))
    x, y = truth.draw("smooth", queries, samples, 7)
    loops, second_passes = backend_for(backends.choice.override, x.device), []
    monkeypatch.setattr(loops, "job_shape", lambda *_: shape)
    monkeypatch.setattr(loops, "pair_job_shape", lambda *_: second_passes.append(1) or shape)
    monkeypatch.setattr(tuning, "KEPT_CHUNK_VALUES", 7 * 9)
    if pairs == "found again":  # There is room for the first chunk's pairs, but not for all.
        monkeypatch.setattr(tuning, "LEAST_KEPT_PAIRS", shape.queries * shape.samples + 1)
        monkeypatch.setattr(tuning, "KEPT_PAIRS_PER_QUERY", 0)
    inputs = x, y, sigma, log_weights = leaves(x, y, 0.5 + 0.3 * torch.rand(1, samples), torch.randn(samples))
    for ours, right in [(lf.parzen_log_prob, truth.log_prob), (lf.parzen_mean, truth.mean)]:
        actual, expected = ours(x, y, sigma, log_weights=log_weights).double(), right(*inputs)
        assert_close(actual, expected, atol=1e-4, rtol=1e-6)
        seed = torch.randn_like(expected)
        found, wanted = (torch.autograd.grad(values, inputs, seed) for values in (actual, expected))
        assert_close(found, wanted, atol=3e-5, rtol=1e-4)
    assert bool(second_passes) == (pairs == "found again")


FUNCTIONS = {
    "per_sample": lambda x, y, s, w: lf.parzen_log_prob(x, y, s[None], log_weights=w),
    "sweep": lambda x, y, s, w: lf.parzen_sweep(x, y, s[:2]),
    "mean": lambda x, y, s, w: lf.parzen_mean(x, y, s[:3, None], log_weights=w),
    "left_out": lambda x, y, s, w: lf.Parzen(y).leave_one_out(s[0], log_weights=w),
    "conditional": lambda x, y, s, w: lf.parzen_conditional(x, y + x[:, None] ** 2, s[0], log_weights=w),
}


def small_inputs():
    return leaves(*(torch.rand(shape, dtype=torch.float64) + 0.5 for shape in [(3, 2), (5, 2), (5,), (5,)]))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(backend, name):
    assert gradcheck(FUNCTIONS[name], small_inputs(), fast_mode=True)
    assert gradgradcheck(FUNCTIONS[name], small_inputs(), fast_mode=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_func_grad_works_and_other_transforms_raise(name):
    x, y, *others = small_inputs()

    def scalar(y):
        return FUNCTIONS[name](x, y, *others).square().sum()

    (first,) = torch.autograd.grad(scalar(y), y, create_graph=True)
    assert_close(torch.func.grad(scalar)(y), first)
    assert_close(torch.func.grad(lambda y: torch.func.grad(scalar)(y).sum())(y), torch.autograd.grad(first.sum(), y)[0])
    with pytest.raises(NotImplementedError):
        torch.func.jvp(scalar, (y,), (y,))
    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(scalar)(y[None])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compile_has_no_graph_break(name):
    inputs = small_inputs()
    actual = torch.compile(FUNCTIONS[name], fullgraph=True, backend="aot_eager")(*inputs)
    expected = FUNCTIONS[name](*inputs)
    assert_close(actual, expected)
    ours, right = (torch.autograd.grad(v.sum(), inputs, materialize_grads=True) for v in (actual, expected))
    assert_close(ours, right)


def test_compile_a_prepared_estimator_with_dynamic_shapes():
    x, y = truth.draw("smooth", 20, 8200, 256)
    parzen = lf.Parzen(y)

    def step(x, sigma):
        return parzen.log_prob(x, sigma) + parzen.nearest(x, 2)[0][:, 1]

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for rows, sigma in [(x[:7].clone(), 0.4), (x.clone(), 0.7)]:
        rows.requires_grad_()
        assert_close(compiled(rows, sigma), step(rows, sigma))
        assert_close(*(torch.autograd.grad(f(rows, sigma).sum(), rows) for f in (compiled, step)))
    with pytest.raises((RuntimeError, ValueError), match="sigma must be positive"):
        compiled(x, -1.0)


def test_opcheck():
    x, y, b, c = small_inputs()
    calls = {
        "parzen_sum": (x, y, x.new_ones(1, 3), b / 2, -c, None, 1e-4, True, "", 0),
        "nearest": (x.detach(), y.detach(), 2, None, "", 0),
        "grouped_distances": (x, y.expand(3, 5, 2), False, ""),
    }
    for name, arguments in calls.items():
        arguments = [a.detach().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in arguments]
        assert set(torch.library.opcheck(getattr(torch.ops.lapgan_fast, name), tuple(arguments)).values()) == {
            "SUCCESS"
        }


@pytest.mark.parametrize("method", [Method.DENSE], indirect=True)
def test_a_far_outlier_costs_the_other_rows_no_digits(method):
    x, y = torch.randn(6, 20), torch.randn(600, 20)
    x[1], y[1] = 3e11, -3e11
    inputs, others = leaves(x, y), [0, 2, 3, 4, 5]
    ours, right = (
        torch.autograd.grad(log_prob(x, y, 5)[others].sum(), inputs)
        for log_prob in (lf.parzen_log_prob, truth.log_prob)
    )
    assert_close(ours, right, atol=1e-7, rtol=1e-4)
