import subprocess
import sys
from pathlib import Path

import numpy as np
import parzen_truth as truth
import pytest
import torch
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
    for source in [*sources, y.mT.contiguous().mT, y.flip(0).numpy()[::-1]]:
        assert torch.equal(lf.Parzen(source).log_prob(x.numpy(), 0.4), expected)


def test_samples_changed_in_place_are_prepared_again():
    x, y = truth.draw("smooth", 3, 1600, 256)
    parzen = lf.Parzen(y)
    y[900] = x[0]
    assert parzen.nearest(x)[1][0].item() == 900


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
    script = Path(__file__).with_name("sharded.py")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.stdout.count("agreed") == 2, result.stderr


def test_settings_of_torch_do_not_matter():
    x, y = truth.draw("smooth", 210, 1600, 256)
    expected = lf.parzen_sweep(x, y, [0.3, 20])
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(lf.parzen_sweep(x, y, [0.3, 20]), expected, atol=0, rtol=0)
