"""The scripts in examples/, run as users run them."""

import re
import runpy
import sys
from pathlib import Path

import cv2
import numpy as np
import parzen_truth
import pytest
import torch
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name)), capsys.readouterr().out

    return run


@pytest.fixture
def photos(shapes, tmp_path):
    for index, (image, label) in enumerate(zip(*shapes)):
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / label / f"{index}.png")
    return tmp_path / "photos"


def test_the_loss_example_learns(example):
    first, *_, last = map(float, re.findall(r"loss (\S+)", example("laplacian_loss.py")[1]))
    assert 0 < last < 0.8 * first


def test_the_scoring_example_gives_the_true_likelihood(example, shapes, tmp_path):
    paths = [tmp_path / f"{index}.npy" for index in range(3)]
    for path, images in zip(paths, np.split(shapes[0], 3)):
        np.save(path, images)
    names, _ = example("score_samples.py", *paths)
    truth = parzen_truth.log_prob(names["test"], names["samples"], names["score"]["sigma"][0])
    assert names["score"]["mean"] == pytest.approx(truth.mean().item(), abs=1e-3)


def test_the_photos_example_trains_and_resumes(example, photos, tmp_path):
    first, output = example("train_on_photos.py", photos, tmp_path / "run", 0.005)
    assert "Drew [16, 3, 16, 16]" in output and output.count(" nats") == 3
    assert torch.equal(example("train_on_photos.py", photos, tmp_path / "run", 0.005)[0]["images"], first["images"])


def test_the_fusion_example_equals_opencv(example, tmp_path):
    scene = np.random.default_rng(0).random((70, 90, 3))
    paths = [tmp_path / f"{gain}.png" for gain in (60, 250, 700)]
    for path in paths:
        Image.fromarray((scene * int(path.stem)).clip(0, 255).astype(np.uint8)).save(path)
    names, _ = example("exposure_fusion.py", *paths, tmp_path / "fused.png")
    assert names["difference"].max() < 0.1 and np.asarray(Image.open(tmp_path / "fused.png")).std() > 20


def test_the_video_example_finds_the_background(example, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (32, 16))
    for frame in range(70):
        writer.write(np.full((16, 32, 3), 100 + 40 * (-1) ** frame, np.uint8))
    writer.release()
    names, output = example("video_pyramid.py", tmp_path / "clip.avi", tmp_path / "bands.png")
    assert "70 frames exactly" in output and abs(names["background"] - 100).max() <= 2
    assert abs(names["bands"][0]).min() >= 38
