"""Starting a run from another's weights."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast.config import Layers, presets
from lapgan_fast.data.manifest import Manifest
from lapgan_fast.level_model import Level
from lapgan_fast.runs import Run
from lapgan_fast.training.class_weights import with_classes

SMALL = {"generator_width": 4, "discriminator_width": 4, "batch_size": 8, "device": "cpu"}
STILL = {"steps": 1, "learning_rate": 1e-12}


def weights(cascade, level):
    return dict(cascade.level_model(level).named_parameters())


def test_a_refusal_names_the_way_on_and_that_way_keeps_the_weights(trained, shapes_file, cli, tmp_path):
    shutil.copytree(trained, parent := tmp_path / "parent")
    np.save(other := tmp_path / "other.npy", np.load(shapes_file)["images"][1:])
    for change in ([shapes_file, "--learning-rate", 1e-12], [shapes_file, "--size", 32], [other]):
        assert f"--init {parent}" in cli("train", *change, "--out", parent, fails=True)
    command = ["train", shapes_file, "--init", parent, "--learning-rate", 1e-12, "--out", tmp_path / "child"]
    cli(*command, "--steps", 1)
    child = lf.load(tmp_path / "child")
    for level in range(2):
        assert_close(weights(child, level), weights(lf.load(parent), level))
        old, new = (Run(run).restore(level)[0]["discriminator"] for run in (parent, tmp_path / "child"))
        assert_close(new["verdict.linear.weight"], old["verdict.linear.weight"])
    assert child.config.levels[0].batch_size == 16

    shutil.rmtree(parent)
    cli(*command, "--steps", 2)
    cli("train", "--out", tmp_path / "child", "--steps", 3)
    assert Run(tmp_path / "child").progress(0).step == 3
    assert "did not start from" in cli("train", "--init", trained, "--out", tmp_path / "child", fails=True)
    assert "from itself" in cli("train", "--init", tmp_path / "child", "--out", tmp_path / "child", fails=True)


@pytest.mark.parametrize(("size", "sides"), [(32, [32, 16, 8]), (24, [24, 16, 8]), (70, [70, 35, 18, 16, 8])])
def test_a_larger_size_adds_levels_and_keeps_the_old(trained, shapes, tmp_path, size, sides):
    child = lf.train(shapes, tmp_path, init=trained, size=size, batch_size=2, **STILL)
    assert [side for side, _ in child.config.level_sizes] == sides
    for level in (-1, -2):
        assert_close(weights(child, level), weights(lf.load(trained), level))


def test_one_level_can_start_afresh_beside_the_parents_others(trained, shapes, tmp_path):
    child = lf.train(shapes, tmp_path, init=trained, levels=[0], retrain=True, **STILL)
    assert_close(weights(child, 1), weights(lf.load(trained), 1))
    assert child.level_model(0).generator.layers[-1].weight.abs().max() < 1e-9  # An untrained refiner only enlarges.


def test_classes_keep_their_weights_by_name(trained, shapes, tmp_path):
    labels = np.array(["green", "red", "wet blue"])[np.arange(120) % 3]
    child, parent = lf.train((shapes[0], labels), tmp_path, init=trained, **STILL), lf.load(trained)
    for level, key, axis in [(0, "generator.classes.weight", 0), (1, "generator.project.weight", 1)]:
        old, new = (weights(cascade, level)[key].movedim(axis, 0) for cascade in (parent, child))
        assert_close(new, torch.cat([old[:-2], old[-2:].mean(0, keepdim=True), old[-2:]]))


@pytest.mark.parametrize("preset", presets())
@pytest.mark.parametrize(("old", "new"), [("ab", "cb"), ("", "ab"), ("ab", "")])
def test_every_net_takes_other_classes(preset, old, new):
    """A kept class gives what it gave, and so does any class where there were none before."""
    small = {"generator_width": 4, "discriminator_width": 4}
    small |= {"size": 16, "crop": 16, "sizes": [8]} if "paper" in preset else {}
    configs = [
        Layers(preset, None, small).resolve(
            (3, 16, 16), classes=[*names], class_counts=[1] * len(names), training_images=1, fingerprint=""
        )
        for names in (old, new)
    ]
    for level in range(len(configs[0].levels)):
        before, after = (Level(config, level).eval() for config in configs)
        moved = with_classes(before.generator.state_dict(), type(after.generator), after.spec, old, new)
        after.generator.load_state_dict(moved)
        inputs = (before.noise(2), None if before.spec.coarsest else torch.rand(2, 3, 8, 8))
        results = [
            level_model(*inputs, torch.ones(2).long() if names else None)
            for level_model, names in ((before, old), (after, new))
        ]
        assert results[1].isfinite().all()
        if new:
            assert_close(*results)


@pytest.mark.parametrize("size", [None, 32])
def test_what_the_parent_learnt_from_is_never_held_out(noise_file, tmp_path, size):
    (photos := tmp_path / "photos").mkdir()
    images = np.load(noise_file)["x_train"]
    for number, image in enumerate(images[1:], 1):
        Image.fromarray(image).save(photos / f"{number:02}.png")

    def learnt(run):
        manifest = Manifest.load(Run(run).manifest)
        return {name for name, used in zip(manifest.file_names, np.isin(manifest.hashes, manifest.trained_on)) if used}

    lf.train(photos, tmp_path / "parent", steps=1, **SMALL)
    Image.fromarray(images[0]).save(photos / "00.png")
    lf.train(photos, tmp_path / "child", init=tmp_path / "parent", steps=1, **({"size": size} if size else {}))
    held_out = {path.name for path in photos.iterdir()} - learnt(tmp_path / "child")
    assert len(held_out) >= 10 and not held_out & learnt(tmp_path / "parent")


def test_the_shipped_model_and_what_cannot_start_from_it(shapes, tmp_path):
    child = lf.train(shapes, tmp_path / "child", init="shipped", batch_size=2, **STILL)
    assert child.classes == ("red", "wet blue") and child.config.crop == (32, 32)
    assert_close(child.level_model(0).generator.first.weight, lf.load().level_model(0).generator.first.weight)
    for change, message in [({"generator_width": 8}, "generator_width was 96"), ({"size": (20, 40)}, "no level")]:
        with pytest.raises(ValueError, match=message):
            lf.train(shapes, tmp_path / "refused", init="shipped", **change)
    assert not (tmp_path / "refused").exists()
