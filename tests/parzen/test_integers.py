"""The integer products on each instruction set. The baseline runs the portable twin of VNNI's instruction."""

import math

import parzen_truth as truth
import pytest
import torch
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast import _core
from lapgan_fast.parzen import cpu, reference, soundness
from lapgan_fast.parzen.jobs import Method

on_the_cpu = pytest.mark.parametrize("backend", ["baseline", "avx2", "avx512"], indirect=True)
exact_tiles = pytest.mark.parametrize("method", [Method.BYTES], indirect=True)


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@on_the_cpu
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 33, 3), (125, 17, 513), (13, 70, 1027), (6, 16, 2048)])
def test_the_product_is_exact(backend, shape):
    rows, columns, depth = shape
    left, right = random_bytes(rows, depth + 3)[:, 1:-2], random_bytes(columns, depth)
    left[0], right[0], right[-1] = 255, 0, 255  # These would saturate a 16-bit sum.
    assert torch.equal(cpu.byte_product(left, right), ((left.long() - 128) @ (right.long() - 128).T).float())


@on_the_cpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.uint8], ids=str)
@pytest.mark.parametrize("dimensions", [1, 37, 1100])
def test_a_rounded_row_is_within_its_error(backend, dtype, dimensions):
    rows = (100 * torch.rand(20, dimensions)).to(dtype)
    centre = rows[0].to(torch.promote_types(dtype, torch.float32))
    rounded = cpu.quantise(rows, centre)
    rebuilt = (rounded.bytes.double() - soundness.BYTE_ZERO) * rounded.scale[:, None]
    error = torch.linalg.vector_norm(rows.double() - centre - rebuilt, dim=1)
    assert (error <= rounded.error).all()
    assert_close(rounded.norm, rebuilt.square().sum(1))
    assert_close(rounded.error, reference.quantise(rows, centre).error, rtol=1e-3, atol=2e-3)


@exact_tiles
@pytest.mark.parametrize("dimensions", [9, 700])
def test_tiles_of_bytes_at_any_sigma(method, dimensions):
    x, y = random_bytes(37, dimensions), random_bytes(300, dimensions)
    y[5], y[250] = x[3], x[3]
    sigmas = [1e-3, 30, 400, 1e5]
    for sigma, values in zip(sigmas, lf.parzen_sweep(x, y, sigmas), strict=True):
        truth.assert_within_contract(values, x, y, sigma)
    sigma, log_weights = 300 + 9 * torch.rand(1, len(y)), 5 * torch.randn(len(y))
    truth.assert_within_contract(lf.parzen_log_prob(x, y, sigma, log_weights=log_weights), x, y, sigma, log_weights)
    truth.assert_within_contract(lf.parzen_log_prob(x, y, 400, tol=0), x, y, 400, tol=0)
    distance, index = lf.nearest(x, y, 3)
    expected = truth.distances(x, y).sort(stable=True)
    assert torch.equal(distance, expected.values[:, :3]) and torch.equal(index, expected.indices[:, :3])
    left_out = truth.terms(y, y, 400)[0].fill_diagonal_(-torch.inf).logsumexp(1) + math.log(300 / 299)
    assert_close(lf.Parzen(y).leave_one_out(400), left_out, atol=1e-4, rtol=0)


@exact_tiles
def test_the_mean_and_the_gradient_of_bytes(method):
    x, y, sigma = random_bytes(20, 300), random_bytes(150, 300), torch.tensor(400.0, requires_grad=True)
    assert_close(lf.parzen_mean(x, y, sigma), truth.mean(x, y, sigma).float(), atol=1e-3, rtol=0)
    found, expected = (torch.autograd.grad(f(x, y, sigma).sum(), sigma) for f in (lf.parzen_log_prob, truth.log_prob))
    assert_close(found, expected)


@pytest.mark.parametrize("dimensions", [soundness.MOST_BYTE_DIMENSIONS, 70_000])
def test_the_farthest_bytes_do_not_overflow(dimensions):
    x, y = torch.zeros(8, dimensions, dtype=torch.uint8), torch.full((3, dimensions), 255, dtype=torch.uint8)
    assert (
        lf.nearest(x, y)[0].unique().tolist()
        == lf.nearest(255 - x, 255 - y)[0].unique().tolist()
        == [255**2 * dimensions]
    )
    truth.assert_within_contract(lf.parzen_log_prob(x, y, 9000), x, y, 9000)


def test_the_core_refuses_a_missing_or_wrong_argument():
    x, one = torch.ones(2, 3), torch.ones(1, 2, dtype=torch.float64)
    arrays = {"x": x, "y": x, "query_precision": one, "floor": one}
    given = {name: cpu._array(values) for name, values in arrays.items()}
    given |= {"sample_precision": None, "log_weight": None, "left_out": None, "window": 1.0, "block": 16, "segments": 1}
    _core.parzen.Scan(**given)
    for name in given:
        with pytest.raises(TypeError):
            _core.parzen.Scan(**{key: value for key, value in given.items() if key != name})
    for name, wrong in [("floor", one.float()), ("floor", one[:, :1]), ("y", x.T), ("left_out", one)]:
        with pytest.raises(ValueError, match=name):
            _core.parzen.Scan(**given | {name: cpu._array(wrong)})
