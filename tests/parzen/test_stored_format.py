"""A file that `Parzen.save` wrote in format 1 must load for good. Never write the fixture again.

It holds 40 channels-last uint8 images [3, 4, 8] and their codes. So small a set is prepared only with the limits
`LEAST_PREPARED_VALUES`, `LEAST_PROJECTED_SAMPLES` and `LEAST_PROJECTED_DIMENSIONS` of `tuning` at zero.
"""

from pathlib import Path

import parzen_truth as truth
import torch
from parzen_methods import recorded

import lapgan_fast as lf
from lapgan_fast.parzen import planner
from lapgan_fast.parzen.jobs import Method

FIXTURE = Path(__file__).with_name("format-1.safetensors")


def test_format_1_gives_its_samples_and_screens_with_its_stored_codes(monkeypatch):
    monkeypatch.setattr(planner, "prepare", None)
    parzen = lf.Parzen.load(FIXTURE)
    y = parzen.samples
    assert y.shape == (40, 3, 4, 8) and y.dtype == torch.uint8 and y.sum() == 519788
    assert y[0, :, 0, :2].tolist() == [[133, 137], [135, 133], [136, 141]]

    choices = recorded(monkeypatch)
    x = (y[::8] + 9 * torch.randn(5, 3, 4, 8)).clamp(0, 255).byte()
    for sigma in (3, 40):
        truth.assert_within_contract(parzen.log_prob(x, sigma), x, y, sigma)
    assert torch.equal(parzen.nearest(x, 3)[1], truth.distances(x, y).argsort(stable=True)[:, :3])
    assert [choice.method for choice in choices] == 3 * [Method.PROJECTED]
