"""The parts of Parzen that only the Triton back end has."""

import parzen_truth as truth
import pytest
import torch
from parzen_methods import force
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast import torch_private
from lapgan_fast.parzen import engine, planner, soundness, tuning
from lapgan_fast.parzen.jobs import Method
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.parzen.terms import Terms

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture
def gpu(backend, monkeypatch):
    monkeypatch.setattr(tuning, "SMALL_JOB", 0)
    return pytest.importorskip("lapgan_fast.parzen.gpu")


def planned(x, y, sigma):
    terms = Terms(x.new_full((1, len(x)), 0.5 / sigma**2, dtype=torch.float64))
    return engine.plan_call(SampleSet(y, y.device, "triton"), None, x, terms, 1e-4)


@pytest.mark.parametrize("depth", [1, 33, 1100])
def test_products_keep_float32s_digits_far_outside_float16s_range(gpu, depth, monkeypatch):
    monkeypatch.setattr(gpu.gpu_rows, "_MOST_SPLIT", 4 * depth)
    left = torch.randn(7, depth) * torch.tensor([0, 1e-18, 1e-9, 1, 65504, 1e9, 1e34])[:, None]
    right = torch.randn(3, depth) * torch.tensor([1e-9, 1e-3, 1])[:, None]
    left[3, 0] = 1e6
    dots, norms = gpu.product(left, None, right)
    left, right = left.double(), right.double()
    assert ((dots - left @ right.T).abs() <= 1e-6 * (left.abs() @ right.abs().T)).all()
    assert_close(norms, left.square().sum(1), rtol=1e-12, atol=0)


def test_pairs_listed_in_pieces_give_the_same_results(gpu, monkeypatch):
    monkeypatch.setattr("lapgan_fast.parzen.gpu_scan._MOST_LISTED", 97)
    force(monkeypatch, Method.PROJECTED)
    x, y = truth.draw("duplicated", 4, 200, 70)
    y = y + 0.01 * torch.randn_like(y)
    truth.assert_within_contract(lf.parzen_log_prob(x, y, 0.1), x, y, 0.1)
    assert_close(lf.parzen_mean(x, y, 0.1), truth.mean(x, y, 0.1).float())
    assert torch.equal(lf.nearest(x, y, 5)[1], truth.distances(x, y).topk(5, largest=False).indices)


def test_a_dense_tile_refines_only_the_pairs_whose_errors_count(gpu, monkeypatch):
    force(monkeypatch, Method.DENSE)
    (x, y), refined, refine = truth.draw("smooth", 8, 600, 300), [], gpu.gpu_rows.refine
    monkeypatch.setattr(gpu.gpu_rows, "refine", lambda *given: refined.append(len(given[2])) or refine(*given))
    truth.assert_within_contract(lf.parzen_log_prob(x, y, 1.5), x, y, 1.5)
    logs = truth.terms(x, y, 1.5)[0]
    window = soundness.window(len(y), 1e-4)
    assert 8 <= refined[-1] < (logs > logs.amax(1, keepdim=True) - window).sum() / 2


@pytest.mark.parametrize(("sigma", "chosen"), [(0.05, Method.PROJECTED), (20, Method.DENSE)])
def test_a_screen_is_not_tried_when_its_window_spans_the_data(gpu, sigma, chosen):
    x, y = truth.draw("smooth", 700, 1500, 192)
    assert planned(x, y, sigma).plan.method == chosen


@pytest.mark.parametrize(("sigma", "used"), [(0.05, Method.PROJECTED), (20, Method.DENSE)])
def test_a_screen_that_prunes_little_gives_way_to_dense_tiles(gpu, sigma, used, monkeypatch):
    monkeypatch.setattr("lapgan_fast.parzen.gpu_scan._FEW_MARKED", 0)
    force(monkeypatch, Method.PROJECTED)
    x, y = truth.draw("smooth", 8, 600, 96)
    assert engine.sums(planned(x, y, sigma)).call.plan.method == used
    truth.assert_within_contract(lf.parzen_log_prob(x, y, sigma), x, y, sigma)


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 33, 3), (64, 32, 96), (13, 70, 1027)])
def test_the_integer_product_is_exact_and_in_the_form_that_cublas_takes(gpu, shape, monkeypatch):
    product = torch_private.integer_product

    def checked(left, right):  # The CPU's would take any shape.
        assert len(left) > 16 and left.shape[1] % 8 == 0 and right.shape[1] % 8 == 0
        assert left.is_contiguous() and right.T.is_contiguous()
        return product(left, right)

    monkeypatch.setattr(torch_private, "integer_product", checked)
    rows, columns, depth = shape
    left, right = torch.randint(256, (rows, depth + 3)).byte()[:, 1:-2], torch.randint(256, (columns, depth)).byte()
    left[0], right[0], right[-1] = 255, 0, 255
    assert torch.equal(gpu.byte_product(left, right), ((left.double() - 128) @ (right.double() - 128).T).float())


@pytest.mark.parametrize(
    ("dtype", "sigma", "tried"),
    [
        (torch.float32, 0.02, [Method.QUANTISED]),
        (torch.float32, 1.0, [Method.QUANTISED, Method.DENSE]),
        (torch.uint8, 5.0, [Method.BYTES]),
    ],
    ids=str,
)
def test_what_follows_a_projection_that_prunes_little(gpu, dtype, sigma, tried, monkeypatch):
    """Noise has no leading directions."""
    monkeypatch.setattr("lapgan_fast.parzen.gpu_scan._FEW_MARKED", 0)
    monkeypatch.setattr("lapgan_fast.parzen.gpu_scan._MOST_PASSING", 0.2)
    monkeypatch.setattr(tuning, "LEAST_QUANTISED_QUERIES", 0)
    force(monkeypatch, Method.PROJECTED)
    choices, after_failure = [], planner.after_failure
    monkeypatch.setattr(planner, "after_failure", lambda *given: choices.append(after_failure(*given)) or choices[-1])
    x, y = (torch.rand(count, 300).mul(255 if dtype == torch.uint8 else 1).to(dtype) for count in (8, 400))
    truth.assert_within_contract(lf.parzen_log_prob(x, y, sigma), x, y, sigma)
    assert [choice.method for choice in choices] == tried
