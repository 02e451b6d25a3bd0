import numpy as np
import pytest
import torch
from PIL import Image

import lapgan_fast as lf
from lapgan_fast import image_output, runs
from lapgan_fast.nets.precision import uses_bfloat16


@pytest.fixture(scope="module")
def cascade(trained):
    return lf.load(trained)


def test_a_seed_gives_the_same_image_for_any_count(cascade):
    many = cascade.sample(300, seed=3)
    assert torch.equal(cascade.sample(1, seed=3), many[:1]) and torch.equal(
        cascade.train().sample(130, seed=3), many[:130]
    )
    assert len(many.unique(dim=0)) == 300 and not torch.equal(cascade.eval().sample(1, seed=4), many[:1])
    assert cascade.sample(0).shape == (0, 3, 16, 16)


def test_labels_by_name_number_or_list(cascade):
    by_name = cascade.sample(2, "wet blue", seed=0)
    assert torch.equal(by_name, cascade.sample(2, torch.tensor([1, 1]), seed=0))
    assert torch.equal(by_name[1], cascade.sample(2, ["red", 1], seed=0)[1])
    for labels, message in [("green", "red, wet blue"), (2, "no class 2"), (-1, "no class"), ([0], "one class or 2")]:
        with pytest.raises(ValueError, match=message):
            cascade.sample(2, labels)


def test_refine_keeps_the_given_image_and_varies_the_detail(cascade, shapes):
    coarse = cascade.pyramid(torch.from_numpy(shapes[0][:1]).permute(0, 3, 1, 2).to(cascade.device) / 255)[-1]
    draws = cascade.refine(coarse.expand(2, -1, -1, -1), "red", seed=0)
    assert (cascade.pyramid(draws)[-1] - coarse).abs().mean() < 0.03 and not torch.equal(*draws)
    for wrong, message in [(255 * coarse, r"\[0, 1\]"), (coarse[..., :5], "one of")]:
        with pytest.raises(ValueError, match=message):
            cascade.refine(wrong)


def test_interpolation_joins_two_samples(cascade):
    path = cascade.interpolate(2, 5, "red", seed=7)
    allowed = 0.03 if uses_bfloat16(cascade.config.precision, cascade.device) else 2e-3
    for end, seed in ((0, 7), (-1, 8)):
        torch.testing.assert_close(path[:, end], cascade.sample(2, "red", seed), atol=allowed, rtol=0)


def test_the_command_writes_grids_arrays_and_folders(trained, cascade, cli, tmp_path):
    expected = image_output.to_bytes(cascade.sample(140, "red", seed=1))
    for name in ("new/all.npy", "folder", "grid.png"):
        cli("sample", trained, "-n", 140, "--class", "red", "--seed", 1, "--out", tmp_path / name)
    assert np.array_equal(np.load(tmp_path / "new/all.npy"), expected)
    assert np.array_equal(Image.open(tmp_path / "folder/139.png"), expected[139])
    assert np.array_equal(np.asarray(Image.open(tmp_path / "grid.png"))[:16, 17:33], expected[1])
    assert "not an empty folder" in cli("sample", trained, "--out", tmp_path / "folder", fails=True)
    assert "too many" in cli("sample", trained, "-n", 10**7, "--out", tmp_path / "grid.png", fails=True)
    assert "is not a run" in cli("sample", tmp_path, fails=True)

    np.save(tmp_path / "small.npy", expected[:3, ::2, ::2])
    modes = {
        (8, 2): ["--strip"],
        (3, 6): ["--interpolate", 6, "-n", 3],
        (5, 4): ["--from", tmp_path / "folder", "-n", 5, "--draws", 4],
        (3, 2): ["--from", tmp_path / "small.npy", "--strip"],
    }
    for (rows, columns), options in modes.items():
        cli("sample", trained, *options, "--out", tmp_path / "grid.png")
        assert Image.open(tmp_path / "grid.png").size == (17 * columns - 1, 17 * rows - 1)


def test_the_shipped_model_draws_its_classes(cli, tmp_path):
    cli("sample", "-n", 64, "--class", "ship", "--seed", 0, "--out", tmp_path / "ships.npy")
    ships, frogs = np.load(tmp_path / "ships.npy") / 255, lf.load().sample(64, "frog", seed=0).movedim(1, -1).cpu()
    # CIFAR-10's ships are bluer than they are red, and its frogs the other way.
    assert (ships[..., 2] - ships[..., 0]).mean() > 0.03 and (frogs[..., 2] - frogs[..., 0]).mean() < -0.08
    assert ships.shape == (64, 32, 32, 3) and ships.std(0).mean() > 0.15
    assert sum(path.stat().st_size for path in runs.SHIPPED.iterdir()) < 8e6
