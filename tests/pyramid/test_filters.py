"""The table of named filters. One entry in it is all that a new filter needs."""

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast.config import Settings
from lapgan_fast.pyramid import filters, tables


def nearest_entries(inputs, outputs):
    row = np.arange(outputs)
    return row, row * inputs // outputs, np.ones(outputs)


@pytest.mark.parametrize(("width", "coarse_width"), [(12, 8), (128, 64)], ids=["any ratio", "stretched table"])
@pytest.mark.parametrize("periodic", [(), ("reduce", "expand")], ids=["plain", "periodic"])
def test_one_entry_adds_a_filter_of_any_ratio(backend, monkeypatch, periodic, width, coarse_width):
    name = f"nearest, periodic in {periodic}"  # Tables are cached by name.
    monkeypatch.setitem(filters.NAMED, name, filters.Resampler(nearest_entries, nearest_entries, periodic))
    x = torch.rand(1, 1, 4, width, requires_grad=True)
    low = interpolate(x, (2, coarse_width))
    expected = [x - interpolate(low, (4, width)), low]

    bands = lf.laplacian_pyramid(x, sizes=[(2, coarse_width)], filter=name)
    assert_close(bands, expected)
    seeds = [torch.rand_like(band) for band in bands]
    assert_close(torch.autograd.grad(bands, x, seeds), torch.autograd.grad(expected, x, seeds))


def test_one_entry_adds_a_filter_of_taps(monkeypatch):
    tent = lf.Filter([1, 2, 1], "replicate")
    monkeypatch.setitem(filters.NAMED, "tent", tent)
    pred, target = torch.rand(2, 9, 50)
    assert lf.laplacian_loss(pred, target, filter="tent") == lf.laplacian_loss(pred, target, filter=tent)
    with pytest.raises(ValueError, match="lapgan, tent or"):
        lf.pyr_down(pred, filter="teepee")
    assert Settings(filter="tent").filter == "tent"
    with pytest.raises(ValueError, match="lapgan, tent, not"):
        Settings(filter="teepee")


@pytest.mark.parametrize("name", filters.NAMED)
@pytest.mark.parametrize("operator", ["reduce", "expand"])
def test_every_named_filter_keeps_its_promises(name, operator):
    """Blending relies on rows that sum to one, and long axes on the matrix being periodic where that is claimed."""
    described = filters.describe(name)
    for fine, coarse in [(7, 4), (200, 100), (201, 101)]:
        matrix = tables.table(operator, False, *described, fine, coarse).unrolled().dense()
        whole = tables.Matrix.from_entries(*matrix.shape, filters.entries(operator, *described, fine, coarse))
        assert_close(matrix, whole.dense(), rtol=0, atol=1e-14)
        assert not filters.keeps_constants(described[0]) or np.allclose(matrix.sum(1), 1)
