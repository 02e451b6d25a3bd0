"""`sample --from`, and the grids."""

import numpy as np
import pytest
import torch
from PIL import Image

import lapgan_fast as lf
from lapgan_fast import image_output, starting_images, terminal


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    """Of 64, 32 and 16 pixels. Its refiners have hardly begun, so they only enlarge."""
    folder = tmp_path_factory.mktemp("run")
    lf.train(
        shapes, folder, size=64, steps=1, batch_size=2, generator_width=2, discriminator_width=2, learning_rate=1e-9
    )
    return folder


def picture(path, height, width):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = lf.pyr_up(torch.rand(3, height // 4, width // 4), (height, width), filter="linear")
    Image.fromarray(image_output.to_bytes(image)).save(path)
    return image


def test_an_image_starts_at_the_largest_level_that_it_covers(run):
    sizes = [(8, 8), (16, 16), (31, 90), (32, 32), (48, 48), (40, 33), (64, 64), (900, 700)]
    config = lf.load(run).config
    assert [starting_images.starting_level(config, size) for size in sizes] == [2, 2, 2, 1, 1, 1, 1, 1]


def test_names_and_labels_are_kept_and_crops_are_told(run, cli, tmp_path, capsys, monkeypatch):
    files = {"red/a.png": (48, 48), "red/A.bmp": (20, 20), "wet blue/b.c.png": (48, 96), "z.png": (48, 48)}
    images = {name: picture(tmp_path / "in" / name, *size) for name, size in files.items()}
    asked = []
    stages = lf.Cascade.stages

    def recorded_stages(cascade, n, *, labels, coarse, **options):
        asked.append((labels, coarse.shape[-1]))
        return stages(cascade, n, labels=labels, coarse=coarse, **options)

    notes = []
    monkeypatch.setattr(lf.Cascade, "stages", recorded_stages)
    monkeypatch.setattr(terminal, "note", notes.append)
    cli("sample", run, "--from", tmp_path / "in", "--out", out := tmp_path / "out")
    written = sorted(str(path.relative_to(out)) for path in out.rglob("*.png"))
    assert written == ["red/A (0).png", "red/a (1).png", "wet blue/b.c.png", "z.png"]
    assert asked == [(["red"], 16), (["red", "wet blue"], 32), (None, 32)]
    assert "Cropped 1 image to the centre, losing up to 50% of the area: wet blue/b.c.png" in notes

    cli("sample", run, "--from", tmp_path / "in", "--start", 16, "--out", tmp_path / "coarse")
    truth = image_output.to_bytes(lf.pyr_up(images["z.png"], 64, filter="linear")).astype(float)
    fine, coarse = (np.square(Image.open(tmp_path / name / "z.png") - truth).mean() for name in ("out", "coarse"))
    assert 3 * fine < coarse


def test_a_label_from_a_file_cannot_lead_out_of_the_folder(run, cli, tmp_path):
    np.savez(given := tmp_path / "in.npz", images=np.zeros((2, 16, 16, 3), np.uint8), labels=["../up", "red"])
    cli("sample", run, "--from", given, "--draws", 2, "--out", out := tmp_path / "out")
    written = sorted(str(path.relative_to(out)) for path in tmp_path.rglob("*.png"))
    assert written == [".._up/0-0.png", ".._up/0-1.png", "red/1-0.png", "red/1-1.png"]


def cells(path, side):
    grid = np.pad(np.asarray(Image.open(path)), [(0, 1), (0, 1), (0, 0)])
    return grid.reshape(-1, side + 1, grid.shape[1] // (side + 1), side + 1, 3).swapaxes(1, 2)[:, :, :side, :side]


def test_a_comparison_has_the_image_its_reduction_and_its_draws(run, cli, tmp_path):
    image = picture(tmp_path / "in" / "a.png", 64, 64)
    picture(tmp_path / "in" / "b.png", 20, 20)
    cli("sample", run, "--from", tmp_path / "in", "--compare", "--draws", 3, "--out", tmp_path / "grid.png")
    grid = cells(tmp_path / "grid.png", 64).astype(int)
    assert grid.shape[:2] == (2, 5) and np.array_equal(grid[0, 0], image_output.to_bytes(image))
    assert np.abs(grid[0, 1, ::2, ::2] - image_output.to_bytes(lf.pyr_down(image, filter="linear"))).max() <= 1
    cli("sample", run, "--from", tmp_path / "in", "--strip", "--out", tmp_path / "grid.png")
    assert (cells(tmp_path / "grid.png", 64) == 255).all((2, 3, 4)).tolist() == [[1, 0, 0], [0, 0, 0]]
    assert "--compare needs images" in cli("sample", run, "--compare", fails=True)
    assert "--draws needs images" in cli("sample", run, "--draws", 2, fails=True)
    assert "32x32, 16x16" in cli("sample", run, "--from", tmp_path / "in", "--start", 20, fails=True)


def test_a_row_for_each_class(trained, cli, tmp_path):
    cli("sample", trained, "--by-class", "-n", 6, "--out", tmp_path / "grid.png")
    red, blue = cells(tmp_path / "grid.png", 16).mean((2, 3))
    assert len(red) == 6 and (red[:, 0] > red[:, 2]).all() and (blue[:, 2] > blue[:, 0]).all()
