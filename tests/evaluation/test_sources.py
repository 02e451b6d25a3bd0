"""`evaluate` on other models' samples and features, and its report."""

import json
import re
import shutil

import numpy as np
import parzen_truth
import pytest
import torch
from PIL import Image
from processes import torchrun

import lapgan_fast as lf


@pytest.fixture(scope="module")
def files(shapes, tmp_path_factory):
    """Data with its own splits, samples from the same distribution, and a tiny encoder."""
    folder, images = tmp_path_factory.mktemp("sources"), shapes[0]
    np.savez(folder / "data.npz", x_train=images[:60], x_val=images[60:70], x_test=images[70:95])
    np.save(folder / "good.npy", images[95:])
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    timm.models.save_for_hf(model, folder / "encoder", safe_serialization=True)
    return folder


def scores_of(cli, *arguments):
    return json.loads(cli("evaluate", *arguments, "--json"))


def test_every_form_of_the_same_samples_scores_alike(files, shapes, cli, tmp_path):
    samples = shapes[0][95:]
    np.savez(tmp_path / "packed.npz", samples.transpose(0, 3, 1, 2) / np.float32(255))
    (tmp_path / "folder").mkdir()
    for number, image in enumerate(samples):
        Image.fromarray(image).save(tmp_path / "folder" / f"{number:02}.png")
    np.save(tmp_path / "signed.npy", samples / 127.5 - 1)
    data = ["--data", files / "data.npz"]
    rows = scores_of(cli, files / "good.npy", tmp_path / "packed.npz", tmp_path / "folder", *data)["rows"][:3]
    assert "--sample-range" in cli("evaluate", tmp_path / "signed.npy", *data, fails=True)
    rows += scores_of(cli, tmp_path / "signed.npy", *data, "--sample-range", -1, 1)["rows"][:1]
    rows += lf.evaluate({"mine": torch.from_numpy(samples)}, files / "data.npz").scores["rows"][:1]
    test, ours = torch.tensor(shapes[0][70:] / 255).split(25)
    for row in rows:
        expected = parzen_truth.log_prob(test, ours, row["flat"]["sigma"][0]).mean().item()
        assert row["flat"]["mean"] == pytest.approx(expected, abs=0.01)
        assert row["swd"] == pytest.approx(rows[0]["swd"], abs=0.05) and not row["memorisation"]["flagged"]
    assert rows[-1]["name"] == "mine"


def test_a_run_and_a_file_of_its_samples_are_scored_alike_on_one_crop(trained, shapes, cli, tmp_path):
    samples = lf.load(trained).sample(40, seed=0).cpu()
    np.save(tmp_path / "cropped.npy", samples[..., 1:15, 1:15])
    scores = scores_of(cli, trained, tmp_path / "cropped.npy", "--draws", 1)
    run, file, real, _ = scores["rows"]
    assert scores["shape"] == [3, 14, 14] and "centre-cropped to 14x14" in scores["notes"][0]
    assert run["flat"]["samples"] == file["flat"]["samples"] == real["flat"]["samples"] == 40
    assert run["flat"]["mean"] == pytest.approx(file["flat"]["mean"], abs=0.01)
    assert "multiscale" in run and "multiscale" not in file and "no test split" in scores["notes"][1]

    np.save(tmp_path / "large.npy", shapes[0].repeat(2, 1).repeat(2, 2)[..., :1])
    assert "--size" in cli("evaluate", trained, tmp_path / "large.npy", fails=True)
    assert scores_of(cli, trained, tmp_path / "large.npy", "--size", 16, "--draws", 1)["shape"] == [3, 16, 16]
    # Without a run, the data is scaled to the samples.
    assert scores_of(cli, tmp_path / "cropped.npy", "--data", tmp_path / "large.npy")["shape"] == [3, 14, 14]


def test_an_encoders_scores_are_those_of_the_functions(files, cli, tmp_path):
    network = lf.FeatureNetwork(files / "encoder")
    train, test = (network(lf.load_images(files / "data.npz", split=split)) for split in ("train", "test"))
    samples = network(lf.load_images(files / "good.npy"))
    np.save(tmp_path / "samples.npy", samples)
    np.savez(tmp_path / "real.npz", train=train, test=test)
    np.save(tmp_path / "test.npy", test)
    encoded = ["--data", files / "data.npz", "--encoder", files / "encoder"]
    rows = scores_of(cli, files / "good.npy", tmp_path / "samples.npy", *encoded)["rows"][:2]
    rows += scores_of(cli, tmp_path / "samples.npy", "--data", tmp_path / "real.npz")["rows"][:1]
    for row in rows:
        assert row["fid"]["fid"] == pytest.approx(lf.frechet_distance(samples, test), rel=1e-3)
        assert row["precision_recall"]["coverage"] == lf.precision_recall(samples, test).coverage
        assert row["fld"]["fld"] == pytest.approx(lf.feature_likelihood(samples, train, test).fld, abs=0.5)
    assert not rows[2]["feature_memorisation"]["flagged"]

    text = cli("evaluate", files / "good.npy", *encoded)
    assert f"Fréchet distance with {files / 'encoder'} at 32 px" in text and not re.search(r"\b[FK]ID\b", text)
    assert "need two real sets" in cli("evaluate", tmp_path / "samples.npy", "--data", tmp_path / "test.npy")
    refused = {
        "give the real data": [files / "good.npy"],
        "the encoder that made them": [tmp_path / "samples.npy", "--data", files / "data.npz"],
        "has images": [files / "good.npy", "--data", tmp_path / "real.npz"],
        "does not exist": [tmp_path / "missing.npy", *encoded],
        "would replace an input": [files / "good.npy", *encoded, "--html", files / "good.npy"],
    }
    for message, arguments in refused.items():
        assert message in cli("evaluate", *arguments, fails=True)


def test_a_source_may_have_the_name_of_a_real_set(tmp_path):
    train, test, other = np.random.default_rng(0).random((3, 20, 4))
    np.savez(tmp_path / "real.npz", train=train, test=test)
    sources = {"the test set": other, "the training set": other + 1, "control: training images": other + 2}
    rows = lf.evaluate(sources, tmp_path / "real.npz").scores["rows"]
    expected = [lf.frechet_distance(samples, test) for samples in (*sources.values(), train)]
    assert [row["fid"]["fid"] for row in rows] == pytest.approx(expected)


def test_features_are_made_once_and_ranks_share_the_work(files, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("LAPGAN_CACHE", str(tmp_path / "cache"))
    np.save(tmp_path / "many.npy", np.random.default_rng(0).integers(0, 256, (600, 16, 16, 3), np.uint8))
    arguments = [tmp_path / "many.npy", "--data", files / "data.npz", "--encoder", files / "encoder"]
    shared = json.loads(torchrun("-m", "lapgan_fast", "evaluate", *arguments, "--device", "cpu", "--json"))["rows"][0]
    network = lf.FeatureNetwork(files / "encoder")
    sets = lf.load_images(tmp_path / "many.npy"), lf.load_images(files / "data.npz", split="test")
    assert shared["fid"]["fid"] == pytest.approx(lf.frechet_distance(*map(network, sets)), rel=1e-3)
    monkeypatch.setattr(lf.FeatureNetwork, "_batch", None)
    assert scores_of(cli, *arguments, "--device", "cpu")["rows"][0]["fid"]["fid"] == pytest.approx(shared["fid"]["fid"])


def test_load_images(files, shapes):
    expected = torch.from_numpy(shapes[0]).movedim(-1, 1)
    assert torch.equal(lf.load_images(files / "data.npz"), expected[:60] / 255)
    assert torch.equal(lf.load_images(files / "data.npz", split="validation", dtype=torch.uint8), expected[60:70])
    assert lf.load_images(shapes[0], size=8, channels=1).shape == (120, 1, 8, 8)
    with pytest.raises(ValueError, match="none for test"):
        lf.load_images(files / "good.npy", split="test")


def test_the_report_fits_the_screen_and_leads_with_its_verdict(files, trained, noise_file, cli, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    np.save(copier := tmp_path / f"{'a_very_long_name_' * 5}.npy", lf.load_images(noise_file).flip(3))
    options = ["--encoder", files / "encoder", "--draws", 1, "--html", tmp_path / "report.html"]
    cli("evaluate", trained, copier, "--data", noise_file, *options)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        for width in (390, 1280):
            page = browser.new_page(viewport={"width": width, "height": 800})
            page.goto((tmp_path / "report.html").as_uri())
            assert_report_fits_and_leads_with_its_verdict(page, width)


def assert_report_fits_and_leads_with_its_verdict(page, width):
    rights = page.evaluate("[...document.querySelectorAll('body *')].map(e => e.getBoundingClientRect().right)")
    assert max(rights) <= width and page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.get_by_text("It COPIES ITS DATA").bounding_box()["y"] < 800
    titles, text = page.locator("h2").all_inner_texts(), page.inner_text("body")
    assert titles[:3] == ["Summary", "Scores that rank models", "Real images and samples"]
    assert titles.index("The paper's likelihoods") > titles.index("Nearest training images")
    assert all(words in text for words in ("noise.npz", "favour blur", "lower is better", "Second nearest"))
