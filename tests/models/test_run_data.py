"""A run resumes only on its own data, and is scored only on images that it has not seen."""

import shutil

import numpy as np
import pytest
from made_folders import fill, reds
from PIL import Image

import lapgan_fast as lf
from lapgan_fast import run_data
from lapgan_fast.data import splits, standard
from lapgan_fast.data.arrays import Hints
from lapgan_fast.runs import Run

SMALL = {"generator_width": 4, "discriminator_width": 4, "batch_size": 4, "device": "cpu"}


@pytest.fixture
def photos(tmp_path):
    fill(tmp_path / "photos" / "a", range(20), (16, 16))
    fill(tmp_path / "photos" / "b", range(100, 120), (16, 16))
    return tmp_path / "photos"


def evaluated_on(run, data=None):
    return run_data.for_evaluation([run], [Run(run).read()[0]], data, Hints())


CHANGES = {
    "added: grid.png": lambda root: Image.new("RGB", (99, 50)).save(root / "a" / ".." / "b" / "grid.png"),
    "removed: a/7.png": lambda root: (root / "a" / "7.png").unlink(),
    "changed: a/7.png": lambda root: Image.new("RGB", (30, 30)).save(root / "a" / "7.png"),
    "added: b/7.png; removed: a/7.png": lambda root: (root / "a" / "7.png").rename(root / "b" / "7.png"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_files_are_named_and_trained_images_are_never_held_out(photos, tmp_path, change):
    lf.train(photos, run := tmp_path / "run", steps=1, **SMALL)
    trained_on = set(reds(evaluated_on(run).train))
    CHANGES[change](photos)
    with pytest.raises(ValueError, match=rf"\({change.replace('grid', 'b/grid')}\).*`accept_data=True`"):
        lf.train(photos, run, steps=2, **SMALL)
    for _ in range(2):
        data = evaluated_on(run)
        assert len(data.test) >= 3 and not trained_on & {*reds(data.test), *reds(data.validation)}
        lf.train(photos, run, steps=2, accept_data=True, **SMALL)
    lf.train(None, run, steps=3, **SMALL)
    assert Run(run).restore(0)[1].step == 3


def test_one_changed_pixel_or_label_among_thousands_is_seen(tmp_path):
    images, labels = np.random.default_rng(0).integers(0, 256, (3000, 16, 16, 1), dtype=np.uint8), np.arange(3000) % 2
    lf.train((images, labels), tmp_path, steps=1, **SMALL)
    lf.train((images / 255, labels), tmp_path, steps=2, **SMALL)
    labels[[10, 11]] = 1, 0
    images[1234, 5, 5] ^= 1
    with pytest.raises(ValueError, match="changed: image 1234; relabelled: image 10, image 11"):
        lf.train((images, labels), tmp_path, steps=3, **SMALL)


@pytest.mark.parametrize("manifest", [True, False], ids=["with a manifest", "as released"])
def test_swapped_splits_are_refused(tmp_path, manifest):
    fill(tmp_path / "data" / "train", range(30), (16, 16))
    fill(tmp_path / "data" / "test", range(100, 130), (16, 16))
    lf.train(tmp_path / "data", run := tmp_path / "run", steps=1, **SMALL)
    if not manifest:
        Run(run).manifest.unlink()
    for old, new in (("train", "was train"), ("test", "train"), ("was train", "test")):
        (tmp_path / "data" / old).rename(tmp_path / "data" / new)
    with pytest.raises(ValueError, match="have the splits been swapped"):
        lf.evaluate(run)


def test_images_that_may_be_ours_in_another_encoding_are_not_held_out(trained, shapes, cli, tmp_path):
    np.save(tmp_path / "other.npy", shapes[0][1:] ^ 1)
    assert "may have been training images" in cli("evaluate", trained, "--data", tmp_path / "other.npy", fails=True)


def test_a_released_run_whose_held_out_images_have_copies_resumes_and_is_scored_fairly(photos, tmp_path, monkeypatch):
    for value in range(0, 20, 2):
        shutil.copy(photos / "a" / f"{value}.png", photos / "a" / f"{value} copy.png")

    def by_the_shuffle_alone(images, count, _):
        order = splits.fixed_shuffle(len(images))
        return order[: 5 * count], np.sort(order[5 * count :])

    with monkeypatch.context() as patch:
        patch.setattr(splits, "_hold_out", by_the_shuffle_alone)
        lf.train(photos, run := tmp_path / "run", steps=1, **SMALL)
        leaky = evaluated_on(run)
    Run(run).manifest.unlink()
    assert set(reds(leaky.train)) & {*reds(leaky.test), *reds(leaky.validation)}
    for _ in range(2):
        data = evaluated_on(run)
        assert len(data.test) and not set(reds(leaky.train)) & {*reds(data.test), *reds(data.validation)}
        lf.train(photos, run, steps=2, **SMALL)


def test_a_released_run_whose_data_now_reads_differently_has_a_way_on(photos, tmp_path):
    lf.train(photos, run := tmp_path / "run", steps=1, **SMALL)
    held_out = evaluated_on(run).test.names()
    Run(run).manifest.unlink()
    for path in photos.glob("a/*"):  # as if a colour profile were now applied
        Image.eval(Image.open(path), lambda value: value + 30).save(path)
    for call in (lambda: lf.train(photos, run, steps=2, **SMALL), lambda: lf.evaluate(run)):
        with pytest.raises(ValueError, match=r"this version reads it differently.*`accept_data=True`"):
            call()
    lf.train(photos, run, steps=2, accept_data=True, **SMALL)
    assert evaluated_on(run).test.names() == held_out


def test_a_folder_does_not_hide_the_built_in_set_of_a_run(shapes, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(standard, "digits", lambda: shapes)
    assert "give the data" in cli("train", "--out", "run", fails=True) and not (tmp_path / "run").exists()
    cli("train", "digits", "--out", "run", "--steps", 1)
    cli("sample", "run", "-n", 9, "--out", "digits")
    cli("train", "digits", "--out", "run", "--steps", 2)
    cli("train", "--out", "run", "--steps", 3)
    assert len(evaluated_on(tmp_path / "run").test) == 12 and Run("run").restore(0)[1].step == 3
