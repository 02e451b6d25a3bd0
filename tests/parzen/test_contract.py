"""Every method against float64 direct sums."""

import numpy as np
import parzen_truth as truth
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast import backends
from lapgan_fast.parzen import cpu, index, reference, tuning
from lapgan_fast.parzen.backend import JobShape
from lapgan_fast.parzen.bounds import ByteProjectionBound, QuantisationBound
from lapgan_fast.parzen.engine import Call
from lapgan_fast.parzen.samples import SampleSet

SIGMAS = [0.003, 0.1, 1.0, 4.0, 30.0]


@pytest.mark.parametrize("kind", truth.DATA)
@pytest.mark.parametrize("dimensions", [2, 300])
def test_sweeps_and_neighbours(method, slow_backend, kind, dimensions):
    x, y = truth.draw(kind, *((5, 70) if slow_backend else (37, 2100)), dimensions)
    for sigma, values in zip(SIGMAS, lf.parzen_sweep(x, y, SIGMAS), strict=True):
        truth.assert_within_contract(values, x, y, sigma)
    distance, found = lf.nearest(x, y, 5)
    expected = truth.distances(x, y).sort(stable=True)
    assert_close(distance, expected.values[:, :5], rtol=1e-13, atol=0)
    assert kind == "flat" or torch.equal(found, expected.indices[:, :5])  # Flat rows tie only up to rounding.


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(data=st.data())
@pytest.mark.parametrize("dimensions", [(1, 8), (9, 600)], ids=["low", "high"])
def test_property_any_options(method, slow_backend, example_wanted, dimensions, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    queries, samples = (
        data.draw(st.integers(1, 4 if slow_backend else 40)),
        data.draw(st.integers(1, 30 if slow_backend else 400)),
    )
    x, y = truth.draw(
        data.draw(st.sampled_from(list(truth.DATA))), queries, samples, data.draw(st.integers(*dimensions))
    )
    dtype = data.draw(st.sampled_from([torch.float32, torch.float32, torch.float64, torch.bfloat16]))
    x, y = x.to(dtype), y.to(dtype)
    shape = data.draw(st.sampled_from([(), (queries, 1), (1, samples)]))
    sigma = data.draw(st.sampled_from(SIGMAS)) * (torch.rand(shape, dtype=torch.float64) + 0.5)
    log_weights = data.draw(st.sampled_from([None, torch.randn(samples), 300 * torch.randn(samples)]))
    tol = data.draw(st.sampled_from([None, None, 0, 1e-8, 0.1]))
    if example_wanted():
        values = lf.parzen_log_prob(x, y, sigma, tol=tol, log_weights=log_weights)
        truth.assert_within_contract(values, x, y, sigma, log_weights, tol)


@pytest.mark.parametrize("kind", truth.DATA)
@pytest.mark.parametrize("scale", [1, 1e-7, 1e7])
def test_the_bound_never_exceeds_the_distance(backend, slow_backend, kind, scale):
    if slow_backend and scale != 1:
        pytest.skip("too slow in the interpreter")
    if backend == "reference":
        pytest.skip("the reference does not screen")
    x, y = truth.draw(kind, 10, 100 if slow_backend else 600, 520)
    x, y = torch.cat([x, y[:6]]) * scale, y * scale
    samples = SampleSet(y, y.device, backends.choice.override)
    centre, exact = samples.measure().centre, truth.distances(x, y).T
    projection = index.fit_projection(samples, centre, 96)
    assert torch.linalg.matrix_norm(projection.basis.double(), 2) <= 1 + 1e-6
    bounds = [projection]
    if backend == "cpu":
        bounds += [rounded := ByteProjectionBound.rounded(projection), QuantisationBound(cpu, centre)]
        assert torch.linalg.matrix_norm(rounded.whitening.double() @ (rounded.basis.double() - 128), 2) <= 1 + 1e-6
    for bound in bounds:
        stages = bound.lower_bounds(bound.encode(x), bound.encode(y))
        assert all((lower <= exact).all() for lower in stages)
        assert kind != "smooth" or (stages[-1] / exact)[:, :10].median() > 0.95


@pytest.mark.parametrize("wide", [0, 1])
def test_float32_against_float64_far_from_the_origin(method, slow_backend, wide):
    rows = [0.02 * values.double() + 1e5 for values in truth.draw("smooth", 9, 70 if slow_backend else 900, 130)]
    rows[1 - wide] = rows[1 - wide].float()
    assert torch.equal(lf.nearest(*rows, 3)[1], truth.distances(*rows).argsort(stable=True)[:, :3])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_narrow_types(method, dtype):
    x, y = (rows.mul(40).add(128).clamp(0, 255).to(dtype) for rows in truth.draw("smooth", 9, 120, 700))
    truth.assert_within_contract(lf.parzen_log_prob(x, y, 60), x, y, 60)
    assert_close(lf.nearest(x, y)[0][:, 0], truth.distances(x, y).amin(1), rtol=1e-14, atol=0)


def test_many_chunks_give_the_same_answer(method, slow_backend, monkeypatch):
    x, y = truth.draw("smooth", 21, 130, 7)
    monkeypatch.setattr(Call, "job_shape", lambda _: JobShape(16, 50))
    monkeypatch.setattr(tuning, "MOST_KEPT_CODE_BYTES", 50 * (256 if method.name == "PROJECTED" else 7))
    sigma, log_weights = torch.rand(1, 130) + 0.3, torch.randn(130)
    truth.assert_within_contract(lf.parzen_log_prob(x, y, sigma, log_weights=log_weights), x, y, sigma, log_weights)
    assert torch.equal(lf.nearest(x, y, 60)[1], truth.distances(x, y).argsort()[:, :60])
    y = y[:55] if slow_backend else y  # That is still four chunks of queries by two of samples.
    left_out = truth.terms(y, y, 0.5)[0].fill_diagonal_(-torch.inf).logsumexp(1) + np.log(len(y) / (len(y) - 1))
    assert_close(lf.Parzen(y).leave_one_out(0.5), left_out, atol=1e-4, rtol=0)


def test_a_collapsed_generator_keeps_every_pair():
    x, y = truth.draw("smooth", 210, 1, 256)
    copies = y + 1e-4 * torch.randn(3000, 256)
    truth.assert_within_contract(lf.Parzen(copies).log_prob(x[:5], 0.05), x[:5], copies, 0.05)
    truth.assert_within_contract(lf.parzen_log_prob(x, copies, 0.05), x, copies, 0.05)


@pytest.mark.parametrize("shape", [(600, 3000, 512), (40, 5000, 512), (1, 40000, 3), (700, 3000, 5)])
@pytest.mark.parametrize("sigma", [0.3, 8.0])
def test_bitwise_equal_for_any_thread_count(threads, shape, sigma):
    x, y = truth.draw("smooth", *shape)
    inputs = [value.requires_grad_() for value in (x, y, torch.tensor(sigma), torch.randn(len(y)))]

    def results(count):
        threads(count)
        values = lf.parzen_log_prob(*inputs[:3], log_weights=inputs[3])
        return [values, *torch.autograd.grad(values.sum(), inputs), lf.parzen_mean(x, y, sigma), *lf.nearest(x, y, 3)]

    expected = results(1)
    for count in (2, 5):
        assert all(map(torch.equal, results(count), expected))


def test_the_product_on_awkward_shapes(backend):
    if backend != "cpu":
        pytest.skip("native only")
    for rows, columns, depth in [(1, 1, 1), (7, 33, 257), (250, 530, 3), (121, 17, 700)]:
        left, right, centre = torch.rand(rows, depth), torch.rand(depth, columns).T, torch.rand(depth)
        out, norms = cpu.product(left, centre, right)
        assert_close(out.double(), (left - centre).double() @ right.double().T, atol=3e-5, rtol=0)
        assert_close(norms, (left - centre).double().square().sum(1), atol=0, rtol=1e-6)


@pytest.mark.parametrize("backend", ["baseline", "avx2", "avx512"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8], ids=str)
def test_the_core_measures_rows_as_torch_does(backend, dtype):
    for count, dimensions in [(1, 1), (9, 3), (64, 1100)]:
        rows = (200 * torch.rand(2 * count, dimensions)).to(dtype)[::2]
        assert_close(tuple(cpu.mean_and_radii(rows)), tuple(reference.mean_and_radii(rows)), atol=0, rtol=1e-13)
    if dtype.is_floating_point:
        rows[5, 7] = torch.nan
        assert np.isnan(cpu.mean_and_radii(rows).largest_mean)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
def test_conditional(backend, dtype):
    x, samples = (9 * torch.rand(4, 3, 200)).to(dtype), (9 * torch.rand(4, 11, 3, 200)).to(dtype)
    sigma, log_weights = torch.rand(1, 11) + 3, torch.randn(4, 11)
    plain, weighted = (
        lf.parzen_conditional(x, samples, 2),
        lf.parzen_conditional(x, samples, sigma, log_weights=log_weights),
    )
    for i in range(4):
        truth.assert_within_contract(plain[i, None], x[i, None], samples[i], 2)
        truth.assert_within_contract(weighted[i, None], x[i, None], samples[i], sigma, log_weights[i])
    lower = lf.parzen_conditional(x, samples, 2, dim=450)
    assert_close(lower - plain, torch.full_like(plain, 150 * np.log(2 * np.sqrt(2 * np.pi))))
