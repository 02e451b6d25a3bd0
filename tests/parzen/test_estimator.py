from pathlib import Path

import numpy as np
import parzen_truth as truth
import pytest
import torch
from processes import torchrun
from torch.testing import assert_close

import lapgan_fast as lf


@pytest.mark.filterwarnings("error")
def test_every_source_of_samples_gives_the_same_bits(tmp_path):
    x, y = (rows.unflatten(1, (4, 64)) for rows in truth.draw("smooth", 20, 1600, 256))
    np.save(tmp_path / "samples.npy", y.numpy())
    mapped = np.load(tmp_path / "samples.npy", mmap_mode="r")
    assert lf.Parzen(mapped).samples.data_ptr() == mapped.ctypes.data
    expected = lf.Parzen(y).log_prob(x, 0.4)
    sources = [mapped, y.split(333), iter(y.split(333)), [mapped[:5], mapped[:0], mapped[5:]], y.numpy().astype(">f4")]
    for source in [*sources, y.flip(0).numpy()[::-1]]:
        assert torch.equal(lf.Parzen(source).log_prob(x.numpy(), 0.4), expected)
    assert torch.equal(lf.Parzen(mapped, copy=True).log_prob(x, 0.4), expected)


def test_samples_are_read_in_the_order_of_their_memory():
    x, y = (rows.unflatten(1, (4, 2, 32)).requires_grad_() for rows in truth.draw("smooth", 20, 1600, 256))
    parzen = lf.Parzen(y.contiguous(memory_format=torch.channels_last))
    assert parzen._mixture.sample_set().values.data_ptr() == parzen.samples.data_ptr()
    truth.assert_within_contract(values := parzen.log_prob(x, 0.9), x, y, 0.9)
    assert_close(parzen.mean(x, 0.9).flatten(1), truth.mean(x, y.flatten(1), 0.9).float(), atol=1e-3, rtol=0)
    expected = torch.autograd.grad(truth.log_prob(x, y, 0.9).sum(), [x, y])
    assert_close(torch.autograd.grad(values.sum(), [x, y]), expected, atol=1e-3, rtol=0)


def test_no_queries(backend):
    x, y = torch.rand(0, 3, requires_grad=True), torch.rand(5, 3)
    assert lf.parzen_sweep(x, y, [1, 2]).shape == (2, 0)
    assert lf.nearest(x, y, 2)[1].shape == (0, 2)
    assert torch.autograd.grad(lf.parzen_mean(x, y, 1).sum(), x)[0].shape == (0, 3)
    assert lf.parzen_conditional(x, y.expand(0, 5, 3), 1).shape == (0,)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e5])
@pytest.mark.parametrize("dimensions", [1, 8, 400])
def test_the_selected_sigma_is_a_maximum_at_any_scale(scale, dimensions):
    x, y = (scale * rows for rows in truth.draw("smooth", 50, 400, dimensions))
    parzen, around = lf.Parzen(y), torch.tensor([0.3, 0.995, 1, 1.005, 3], dtype=torch.float64)
    assert torch.stack([truth.log_prob(x, y, s).mean() for s in parzen.select_sigma(x) * around]).argmax() == 2
    assert torch.stack([parzen.leave_one_out(s).mean() for s in parzen.select_sigma() * around]).argmax() == 2


def test_the_selected_sigma_of_one_sample_is_the_deviation():
    x = torch.randn(30, 5)
    assert lf.Parzen(torch.zeros(1, 5)).select_sigma(x) == pytest.approx(x.square().mean().sqrt().item(), rel=1e-3)


def test_shards_give_the_answer_of_one_process():
    assert torchrun(Path(__file__).with_name("sharded.py")).count("agreed") == 2


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(dtype, autocast):
    x, y = (rows.to(dtype).requires_grad_() for rows in truth.draw("smooth", 210, 1600, 256))

    def results():
        parzen, sigmas = lf.Parzen([y[:900], y[900:]]), [torch.tensor(s, dtype=dtype) for s in (0.3, 20)]
        values = [parzen.sweep(x, sigmas), parzen.mean(x, 0.3), lf.parzen_conditional(x[:8], y.view(8, -1, 256), 0.3)]
        gradients = torch.autograd.grad(sum(value.double().sum() for value in values), [x, y])
        return [*values, *gradients, *lf.nearest(x, y, 2), lf.Parzen(x).leave_one_out(0.3)]

    with torch.autocast("cpu", autocast):
        actual = results()
    assert_close(actual, results(), atol=0, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("call", ["parzen_log_prob", "parzen_mean", "parzen_conditional"])
@pytest.mark.parametrize("sigma_shape", [(), (1, 7)])
def test_a_bad_query_left_out_of_the_loss_spoils_no_shared_gradient(backend, call, bad, sigma_shape):
    x, y, sigma, log_weights = torch.rand(3, 4), torch.rand(7, 4), torch.rand(sigma_shape) + 0.5, torch.rand(7)
    shared = [tensor.requires_grad_() for tensor in (y, sigma, log_weights)]
    x[2, 1] = bad

    def gradients(x):
        samples = y.expand(len(x), -1, -1) if call == "parzen_conditional" else y
        values = getattr(lf, call)(x, samples, sigma, log_weights=log_weights)
        assert values[2:].isnan().all()
        return torch.autograd.grad(values[:2].sum(), shared)

    assert_close(gradients(x), gradients(x[:2]))
