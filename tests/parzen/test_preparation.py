"""A prepared Parzen answers for its samples as they now are, however they were changed."""

import copy
import pickle

import numpy as np
import parzen_truth as truth
import pytest
import torch

import lapgan_fast as lf
from lapgan_fast.parzen import cpu, planner, preparation, tuning
from lapgan_fast.parzen.backend import backend_for

SIGMA = 0.3
LAYOUTS = {
    "contiguous": lambda y: y,
    "channels-last": lambda y: y.contiguous(memory_format=torch.channels_last),
    "crop": lambda y: torch.nn.functional.pad(y, (1, 2))[..., 1:-2],
    "transposed": lambda y: y.movedim(0, -1).contiguous().movedim(-1, 0),
}


@pytest.fixture(autouse=True)
def _small_sets_are_prepared(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_PREPARED_VALUES", 0)


def drawn():
    """Enough samples to be screened, and so to have codes that can go stale."""
    return (rows.unflatten(1, (4, 8, 8)) for rows in truth.draw("smooth", 3, 1600, 256))


EDITS = {
    "torch": lambda y, row: y[900].copy_(row),
    "data": lambda y, row: y.data[900].copy_(row),
    "numpy": lambda y, row: np.copyto(y.numpy()[900], row.numpy()),
    "swapped rows": lambda y, row: np.copyto(y.numpy(), y.numpy()[::-1].copy()),
}


def assert_current(parzen, x, y):
    truth.assert_within_contract(parzen.log_prob(x, SIGMA), x, y.detach(), SIGMA)
    assert torch.equal(parzen.nearest(x)[1][:, 0], truth.distances(x, y).argmin(1))


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_edit_is_seen(layout, edit):
    x, y = drawn()
    parzen = lf.Parzen(y := LAYOUTS[layout](y))
    assert_current(parzen, x, y)
    EDITS[edit](y, x[0])
    assert_current(parzen, x, y)


@pytest.mark.parametrize("detached", [False, True])
def test_a_fused_optimiser_is_seen(detached):
    x, y = drawn()
    y[900] = x[0] + 5
    y.requires_grad_().grad = torch.zeros_like(y).index_fill_(0, torch.tensor([900]), 1)
    parzen = lf.Parzen(y.detach() if detached else y)
    torch.optim.Adam([y], lr=5, fused=True).step()
    assert parzen.nearest(x)[1][0].item() == 900
    assert_current(parzen, x, y)


def test_inference_mode_is_seen():
    with torch.inference_mode():
        x, y = drawn()
        parzen = lf.Parzen(y)
        y[900] = x[0]
        assert_current(parzen, x, y)


def test_a_file_that_changes_under_its_map_is_seen(tmp_path):
    x, y = drawn()
    np.save(tmp_path / "y.npy", y.numpy())
    parzen = lf.Parzen(np.load(tmp_path / "y.npy", mmap_mode="r"))
    np.load(tmp_path / "y.npy", mmap_mode="r+")[900] = y[900] = x[0]
    assert_current(parzen, x, y)


def test_a_sample_that_turns_nan_raises():
    x, y = drawn()
    parzen = lf.Parzen(y)
    y.numpy()[900] = np.nan
    with pytest.raises(ValueError, match=r"samples\[900\]"):
        parzen.log_prob(x, SIGMA)


@pytest.mark.parametrize("owner", [lambda y: lf.Parzen(y, copy=True), lambda y: lf.Parzen([y])], ids=["copy", "chunks"])
def test_samples_of_our_own_stay_as_they_were_and_are_not_read_again(owner, monkeypatch):
    x, y = drawn()
    parzen, before = owner(y), y.clone()
    y[900] = x[0]
    monkeypatch.setattr(cpu, "checksums", None)
    assert_current(parzen, x, before)


def test_unchanged_samples_are_prepared_once(monkeypatch):
    x, y = drawn()
    parzen = lf.Parzen(y := LAYOUTS["crop"](y))
    monkeypatch.setattr(planner, "prepare", None)
    assert_current(parzen, x, y.add_(0))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda parzen: pickle.loads(pickle.dumps(parzen))])
def test_a_copy_is_independent(duplicate):
    x, y = drawn()
    parzen, before = lf.Parzen(y), y.clone()
    other = duplicate(parzen)
    y[900] = x[0]
    assert_current(parzen, x, y)
    del parzen
    assert_current(other, x, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8], ids=str)
def test_a_checksum_sees_one_bit_and_the_order_of_values(backend, dtype):
    row = torch.randint(1, 100, (1, 304)).to(dtype)
    row[0, 1:3] = torch.tensor([5, 6])
    y = row.repeat(6, 1)[:, 1:-2]  # Rows that are neither aligned, adjacent, nor a whole number of words.
    y.view(torch.uint8)[2, 0] ^= 1
    y.view(torch.uint8)[3, -1] ^= 128
    y[4, :2] = y[4, :2].flip(0)
    y[5] = y[5].roll(4)
    checksums = backend_for(backend, y.device).checksums(y, preparation.checksum_keys(y)).tolist()
    assert checksums[0] == checksums[1] and len(set(checksums)) == 5
