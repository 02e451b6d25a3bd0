"""What users of other density estimators pass, and drawing from the mixture."""

import numpy as np
import pandas as pd
import parzen_truth as truth
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import lapgan_fast as lf

X, Y = torch.tensor([[0.0, 1], [3, -2]]), torch.tensor([[1.0, 1], [2, 5], [-4, 0]])
FORMS = {
    "lists": lambda rows: rows.tolist(),
    "lists of integers": lambda rows: rows.long().tolist(),
    "tuples": lambda rows: tuple(map(tuple, rows.tolist())),
    "int64": lambda rows: rows.long(),
    "int8": lambda rows: rows.numpy().astype(np.int8),
    "DataFrame": lambda rows: pd.DataFrame(rows.numpy(), columns=["height", "weight"]),
    "mixed DataFrame": lambda rows: pd.DataFrame(rows.numpy(), columns=["height", "weight"]).astype(
        {"height": "Int64"}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_values(form):
    x, y = FORMS[form](X), FORMS[form](Y)
    for values in (lf.parzen_log_prob(x, y, 2), lf.Parzen(y).log_prob(X, 2), lf.Parzen(Y, copy=True).log_prob(x, 2)):
        assert_close(values, truth.log_prob(X, Y, 2))
    assert_close(lf.parzen_mean(x, y, 2).double(), truth.mean(X, Y, 2), atol=1e-6, rtol=0)
    assert lf.nearest(x, y)[0].tolist() == [[1], [13]]


def test_a_flat_list_is_samples_of_one_dimension():
    assert lf.parzen_log_prob([0], [0, 2], 1, log_weights=np.log([1, 3])).item() == pytest.approx(-1.96447994)


def test_large_integers_stay_exact():
    assert lf.nearest([2**40], [2**40 + 3, 2**40 - 2])[0].item() == 4


def test_a_series_counts_by_position():
    log_weights = pd.Series([0.0, -1, -5], index=[2, 1, 0])
    expected = truth.log_prob(X, Y, 2, torch.tensor([0.0, -1, -5]))
    assert_close(lf.parzen_log_prob(X, Y, 2, log_weights=log_weights), expected)


def test_columns_in_another_order_are_refused():
    x, y = FORMS["DataFrame"](X)[["weight", "height"]], FORMS["DataFrame"](Y)
    calls = [lambda: lf.parzen_log_prob(x, y, 1), lambda: lf.Parzen([y, x]), lambda: lf.Parzen(iter([y, y])).nearest(x)]
    for call in calls:
        with pytest.raises(ValueError, match="columns"):
            call()


def test_a_column_of_text_is_named_as_the_fault():
    with pytest.raises(TypeError, match=r"samples must hold numbers.*rose"):
        lf.Parzen(pd.DataFrame({"length": [1.0], "kind": ["rose"]}))


def test_a_sigma_shaped_as_diffusion_code_has_it():
    x, y, sigma = torch.rand(4, 3, 2, 2), torch.rand(9, 3, 2, 2), (0.2 + torch.rand(4, 1, 1, 1)).requires_grad_()
    assert_close(lf.parzen_log_prob(x, y, sigma), truth.log_prob(x, y, sigma.view(4, 1)))
    # Tweedie's formula: the ideal denoiser is the input plus sigma^2 times the score.
    (score,) = torch.autograd.grad(truth.log_prob(x.requires_grad_(), y, sigma.view(4, 1)).sum(), x)
    assert_close(lf.parzen_mean(x, y, sigma), x + sigma**2 * score)


def test_draws_follow_the_mixture():
    centres, sigmas, weights = np.array([-3.0, 0, 50, 4]), np.array([0.5, 1, 1, 2]), np.array([0.2, 0.5, 0, 0.3])
    draws = lf.Parzen(centres).sample(20_000, sigmas[None], seed=0, log_weights=torch.tensor(weights).log())
    assert draws.shape == (20_000,) and draws.dtype == torch.float64
    assert stats.kstest(draws, lambda at: stats.norm.cdf(at[:, None], centres, sigmas) @ weights).pvalue > 0.01


def test_draws_have_the_shape_and_scale_of_the_samples():
    y = torch.tensor([10, 250], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 4, 5)
    parzen = lf.Parzen(y.contiguous(memory_format=torch.channels_last))
    draws = parzen.sample(400, 2, seed=3)
    assert draws.shape == (400, 3, 4, 5) and draws.dtype == torch.float32
    bright = draws[:, 0, 0, 0] > 130
    assert 160 < bright.sum() < 240 and (draws[bright] - 250).std().item() == pytest.approx(2, rel=0.03)
    assert torch.equal(draws, parzen.sample(400, 2, seed=3)) and not torch.equal(draws, parzen.sample(400, 2, seed=4))
    assert not torch.equal(parzen.sample(3, 2), parzen.sample(3, 2)) and parzen.sample(0, 2).shape == (0, 3, 4, 5)
