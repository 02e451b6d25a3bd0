"""The scores on features, against the packages and the plain formulas that define them."""

import parzen_truth
import plain_fld
import pytest
import torch
from parzen_methods import force

import lapgan_fast as lf
from lapgan_fast.evaluation import distances, mixture_fit
from lapgan_fast.parzen.balls import pairs_within
from lapgan_fast.parzen.jobs import Method


def embedded(*counts, dimensions=96):
    """Sets from one distribution, which lies near a curved surface of few dimensions."""
    mixing = torch.randn(8, dimensions) / 2
    return [(torch.randn(count, 8) @ mixing).tanh() + 0.2 * torch.randn(count, dimensions) for count in counts]


@pytest.mark.parametrize(("counts", "dimensions"), [((40, 70), 2), ((300, 200), 96), ((1800, 1600), 256)])
@pytest.mark.parametrize("k", [1, 5])
def test_precision_and_recall_equal_the_prdc_package(counts, dimensions, k):
    prdc = pytest.importorskip("prdc")
    samples, real = embedded(*counts, dimensions=dimensions)
    samples = 0.9 * samples + 0.1
    expected = prdc.compute_prdc(real.double().numpy(), samples.double().numpy(), k)
    assert 0 < expected["recall"] < 1
    assert lf.precision_recall(samples, real.numpy(), k)._asdict() == pytest.approx(expected, abs=1e-12)


def test_a_set_against_itself_has_perfect_scores_despite_its_ties():
    (real,) = embedded(500)
    assert lf.precision_recall(real + 300, real + 300) == (1, 1, 1, 1)
    collapsed = lf.precision_recall(real[:1].expand(50, -1), real)
    assert (collapsed.precision, collapsed.recall) == (1, 0) and collapsed.coverage < 0.1
    assert lf.precision_recall(real + 9, real) == (0, 0, 0, 0)


@pytest.mark.parametrize("method", [Method.STREAM, Method.DENSE, Method.PROJECTED, Method.QUANTISED], ids=str)
def test_a_ball_holds_exactly_the_pairs_inside_it(backend, slow_backend, method, monkeypatch):
    if (backend == "reference" and method != Method.STREAM) or (backend != "cpu" and method == Method.QUANTISED):
        pytest.skip("this back end lacks the method")
    force(monkeypatch, method)
    x, y = parzen_truth.draw("smooth", *((5, 60) if slow_backend else (30, 400)), 70)
    y[-1] = y[0]
    radius = lf.nearest(x, y, 7)[0][:, -1]
    found = torch.zeros(len(x), len(y), dtype=torch.bool)
    for i, j, _ in pairs_within(x, y, radius):
        found[i, j] = True
    exact = parzen_truth.distances(x, y)
    assert torch.equal(found, exact < exact.kthvalue(7, keepdim=True).values)


@pytest.mark.parametrize("most_pairs", [512, 0], ids=["listed", "engine"])
@pytest.mark.parametrize("dimensions", [3, 96])
def test_fld_equals_its_plain_formula(dimensions, most_pairs, monkeypatch):
    monkeypatch.setattr(mixture_fit, "_BATCH_SIZE", 250)
    monkeypatch.setattr(mixture_fit, "_MAX_PAIRS_PER_POINT", most_pairs)
    samples, train, test = embedded(200, 400, 300, dimensions=dimensions)
    sets = (0.8 * samples + 0.3, train, test)
    expected = plain_fld.feature_likelihood(*(rows.double() for rows in sets), seed=3, batch_size=250)
    assert expected[0] > 5
    assert lf.feature_likelihood(*sets, seed=3) == pytest.approx(expected, rel=0.01, abs=0.1)


def test_fld_is_near_zero_for_real_data_and_punishes_copies():
    fresh, train, test = embedded(300, 600, 500)
    train[:, 0] = test[:, 0] = 1  # A dead feature has no scale.
    with torch.inference_mode():
        honest = lf.feature_likelihood(fresh, train, test)
    copier = lf.feature_likelihood(train[:300] + 0.05 * torch.randn(300, 96), train, test)
    assert abs(honest.fld) < 3 and -10 < honest.gap < 0
    assert copier.fld > 50 and copier.gap < -50


def test_real_data_has_no_advantage_in_fld_from_outnumbering_the_training_set():
    fresh, train, test = embedded(1500, 200, 500)
    assert abs(lf.feature_likelihood(fresh, train, test).fld) < 3


@pytest.mark.parametrize("shape", [(20, 300), (700, 300), (5000, 20)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_fid_and_kid_agree_with_torchmetrics(shape, dtype):
    fid, kid = pytest.importorskip("torchmetrics.image.fid"), pytest.importorskip("torchmetrics.image.kid")
    sets = (torch.randn(2, *shape) @ torch.rand(2, shape[1], shape[1]) / shape[1] ** 0.5).relu().to(dtype)
    sets[0, :, 3] = 0  # One covariance is singular.
    x, y = sets.double()
    expected = fid._compute_fid(x.mean(0), x.T.cov(), y.mean(0), y.T.cov())
    assert lf.frechet_distance(*sets) == pytest.approx(expected.item(), rel=1e-5)
    assert lf.kernel_distance(*sets) == pytest.approx(
        kid.poly_mmd(x, y).item(), abs=1e-6 if dtype == torch.float32 else 1e-12
    )
    assert lf.frechet_distance(x[:10], x[:10] + 2) == pytest.approx(4 * shape[1])


def test_the_kernel_distance_of_large_sorted_sets_is_near_that_of_all_pairs(monkeypatch):
    x, y = torch.randn(3000, 8).sort(0).values + 0.5, torch.randn(2000, 8).sort(0).values
    expected = lf.kernel_distance(x, y)
    monkeypatch.setattr(distances, "MAX_KERNEL_PAIRS", 3 * 10**6)
    assert lf.kernel_distance(x, y) == pytest.approx(expected, rel=0.1) and lf.kernel_distance(x, y) != expected


@pytest.mark.parametrize("name", ["frechet_distance", "kernel_distance", "precision_recall", "feature_likelihood"])
def test_bad_features_are_refused(name):
    good = torch.rand(20, 4)
    others = [good] * (2 if name == "feature_likelihood" else 1)
    for wrong, message in [
        (good[:1], "at least"),
        (good[:, :3], "one F"),
        (good[..., None], "N, F"),
        (good / 0, "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            getattr(lf, name)(wrong, *others)
