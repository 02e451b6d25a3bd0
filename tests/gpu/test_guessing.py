"""A prepared Parzen on a GPU starts before its plan is certain. It waits only once, and keeps no wrong guess."""

import host_work
import parzen_truth as truth
import pytest
import torch
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast.parzen import tuning

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture
def rows(backend, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_PREPARED_VALUES", 0)
    monkeypatch.setattr(tuning, "LEAST_PROJECTED_SAMPLES", 0)
    return truth.draw("smooth", 8, 260, 192)


@pytest.mark.parametrize(
    ("call", "kernel", "launches", "allocations"),
    [
        (lambda parzen, x: parzen.log_prob(x, 0.05), "screen", 56, 61),
        (lambda parzen, x: parzen.log_prob(x, 20), "dense", 58, 64),
        (lambda parzen, x: parzen.sweep(x, [0.04, 0.05]), "screen", 66, 71),  # with the copy to a GPU
        (lambda parzen, x: parzen.nearest(x, 2), "screen", 78, 80),
    ],
    ids=["a narrow window", "a wide one", "a sweep", "nearest"],
)
def test_a_prepared_call_waits_once(rows, call, kernel, launches, allocations):
    parzen = lf.Parzen(rows[1])
    work = host_work.count(lambda: call(parzen, rows[0]))
    assert kernel in work.launches and work.synchronisations == ["tolist"]
    assert len(work.launches) <= launches and work.allocations <= allocations, work


def test_results_do_not_depend_on_the_call_before(rows):
    x, y = rows
    parzen, calls = lf.Parzen(y), [(x, 0.05), (x, 20), (1e20 * x, 0.05), (x, 1e-15), (x, 0.05)]
    for queries, sigma in calls:
        after_another = parzen.log_prob(queries, sigma)
        truth.assert_within_contract(after_another, queries, y, sigma)
        assert torch.equal(after_another, parzen.log_prob(queries, sigma))


def test_a_query_that_is_not_finite_spoils_only_its_row(rows):
    x, y = rows
    parzen = lf.Parzen(y)
    expected = parzen.log_prob(x, 0.05)
    for value in (torch.nan, -torch.inf):
        x[3, 5], expected[3] = value, torch.nan
        assert_close(parzen.log_prob(x, 0.05), expected, equal_nan=True)
        assert parzen.nearest(x)[1][3] == -1


def test_samples_that_changed_unseen_are_prepared_again(rows):
    x, y = rows
    parzen = lf.Parzen(y)
    y.data[77] = x[2]
    assert parzen.nearest(x)[1][2] == 77
    y.data[78] = x[4]
    truth.assert_within_contract(parzen.log_prob(x, 0.05), x, y, 0.05)
    y.data[9, 9] = torch.nan
    with pytest.raises(ValueError, match=r"samples\[9\]"):
        parzen.log_prob(x, 0.05)
