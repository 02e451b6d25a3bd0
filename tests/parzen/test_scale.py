"""Samples that are streamed to the queries' device, and a Parzen in a file."""

import json
import pickle

import numpy as np
import parzen_truth as truth
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast import backends
from lapgan_fast.parzen import planner, storage, tuning
from lapgan_fast.parzen.backend import backend_for
from lapgan_fast.parzen.samples import SampleSet


def test_a_back_end_sees_remote_samples_only_as_small_copies(method, slow_backend, monkeypatch):
    """The two devices are one here. tests/gpu/test_device.py has the real thing."""
    x, y = (rows.requires_grad_() for rows in truth.draw("smooth", 4, 50 if slow_backend else 130, 7))
    loops, seen = backend_for(backends.choice.override, x.device), []
    monkeypatch.setattr(SampleSet, "is_remote", True)
    monkeypatch.setattr(tuning, "MOST_COPIED_VALUES", 30 * 7)
    monkeypatch.setattr(tuning, "KEPT_CHUNK_VALUES", 30 * 7)
    for name in ("sums", "neighbours", "pairs"):
        scan = getattr(loops, name)
        monkeypatch.setattr(loops, name, lambda job, *others, scan=scan: seen.append(job.y) or scan(job, *others))
    values = lf.parzen_log_prob(x, y, 0.4)
    truth.assert_within_contract(values, x, y, 0.4)
    found, expected = (torch.autograd.grad(v.sum(), [x, y]) for v in (values, truth.log_prob(x, y, 0.4)))
    assert_close(found, expected, atol=1e-4, rtol=0)
    assert torch.equal(lf.nearest(x, y, 2)[1], truth.distances(x, y).argsort()[:, :2])
    assert max(len(rows) for rows in seen) == 30
    assert all(rows.untyped_storage().data_ptr() != y.untyped_storage().data_ptr() for rows in seen)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Queries, a prepared Parzen of channels-last images, and its file."""
    monkeypatch.setattr(tuning, "LEAST_PREPARED_VALUES", 0)
    x, y = (rows.unflatten(1, (8, 8, 4)).movedim(-1, 1) for rows in truth.draw("smooth", 5, 1600, 256))
    parzen = lf.Parzen(y)
    parzen.save(tmp_path / "parzen.safetensors")
    return x, parzen, tmp_path / "parzen.safetensors"


def test_a_loaded_parzen_is_already_prepared(saved, monkeypatch):
    x, parzen, path = saved
    monkeypatch.setattr(planner, "prepare", None)
    loaded = lf.Parzen.load(path)
    assert torch.equal(loaded.samples, parzen.samples)
    assert torch.equal(loaded.log_prob(x, 0.3), parzen.log_prob(x, 0.3))
    loaded.save(path)  # over the file that it is mapped from
    for other in (loaded, lf.Parzen.load(path)):
        truth.assert_within_contract(other.log_prob(x, 0.3), x, parzen.samples, 0.3)


def test_a_saved_file_has_the_permissions_of_any_new_file(saved, tmp_path):
    (tmp_path / "ordinary").touch()
    assert saved[2].stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_codes_are_made_again_for_a_back_end_that_rounds_more(saved):
    assert storage.load(saved[2], torch.device("cpu"), backend_for("", torch.device("cpu"))).prepared is not None
    assert storage.load(saved[2], torch.device("cpu"), pytest.importorskip("lapgan_fast.parzen.gpu")).prepared is None


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(9,), (9, 3), (9, 2, 3, 4)], ids=str)
def test_small_sets_of_any_type_come_back(dtype, shape, tmp_path):
    y = (99 * torch.rand(shape)).to(dtype)
    if y.ndim == 4:
        y = y.permute(0, 3, 1, 2)
    lf.Parzen(y, prepare=False).save(tmp_path / "file")
    loaded = lf.Parzen.load(tmp_path / "file")
    assert loaded.samples.dtype == dtype and torch.equal(loaded.samples, y)
    truth.assert_within_contract(loaded.log_prob(y[:2], 30), y[:2], y, 30)


@pytest.mark.parametrize("name", ["samples", "head", "norm", "basis"])
def test_a_damaged_file_is_refused(saved, name):
    data = bytearray(saved[2].read_bytes())
    length = int.from_bytes(data[:8], "little")
    data[8 + length + json.loads(data[8 : 8 + length])[name]["data_offsets"][0] + 7] ^= 1
    saved[2].write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        lf.Parzen.load(saved[2])


def test_other_files_are_refused(saved, tmp_path):
    (tmp_path / "short").write_bytes(saved[2].read_bytes()[:-9])
    (tmp_path / "pickle").write_bytes(pickle.dumps(np.ones(3)))
    safetensors.torch.save_file({"weight": torch.ones(3)}, tmp_path / "weights")
    safetensors.torch.save_file({}, tmp_path / "later", {"lapgan_fast.Parzen": '{"format": 2}'})
    for name in ("short", "pickle", "weights"):
        with pytest.raises(ValueError, match=f"{name} is damaged, or is not a saved Parzen"):
            lf.Parzen.load(tmp_path / name)
    with pytest.raises(ValueError, match="has format 2"):
        lf.Parzen.load(tmp_path / "later")
    with pytest.raises(OSError, match=r"cannot write .*missing"):
        saved[1].save(tmp_path / "missing" / "file")
