import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import parzen_truth
import pytest
import torch
from PIL import Image
from processes import torchrun

import lapgan_fast as lf
from lapgan_fast.cascade import Cascade

QUICK = ["--samples", 200, "--draws", 2]


def test_evaluate_prints_runs_beside_controls(trained, shapes_file, cli, tmp_path):
    flat = tmp_path / "<b>[flat]"
    lf.train(shapes_file, flat, "dcgan", steps=1, generator_width=4, discriminator_width=4)
    text = cli("evaluate", trained, flat, *QUICK, "--html", tmp_path / "report.html")
    assert all(words in text for words in ("[flat]", "pixels [0, 1]", "Multi-scale", "control: no detail", "passes"))
    page = (tmp_path / "report.html").read_text()
    assert (
        "&lt;b&gt;[flat]" in page
        and "<b>" not in page
        and page.count('src="data:image/png') == page.count("src=") == 12
    )

    rows = json.loads(cli("evaluate", trained, flat, *QUICK, "--json"))["rows"]
    assert ["multiscale" in row for row in rows] == [True, False, True, True]
    assert rows[2]["flat"]["mean"] > rows[0]["flat"]["mean"] > rows[1]["flat"]["mean"]
    assert (rows[0]["flat"]["samples"], rows[0]["flat"]["images"], rows[2]["flat"]["samples"]) == (200, 12, 96)


def test_the_flat_score_is_that_of_the_samples_in_z_scored_pixels(trained, shapes_file):
    from lapgan_fast.data import arrays, loader, sources

    data = loader.load_data(shapes_file, sources.ImageFormat(), arrays.Hints())
    score = lf.evaluate(trained, samples=100, draws=1, z_scored=True, device="cpu").scores["rows"][0]["flat"]
    deviation, mean = torch.std_mean(data.train.tensor(), 0, correction=0)
    test, samples = (
        (x - mean) / deviation for x in (data.test.tensor(), lf.load(trained, device="cpu").sample(100, seed=0))
    )
    assert score["mean"] == pytest.approx(
        parzen_truth.log_prob(test, samples, score["sigma"][0]).mean().item(), abs=0.01
    )


def test_a_model_that_copies_is_flagged(trained, shapes, cli, monkeypatch):
    monkeypatch.setattr(
        Cascade,
        "stream",
        lambda self, *_, **__: [torch.from_numpy(shapes[0]).permute(0, 3, 1, 2).to(self.device) / 256],
    )
    assert "COPIES ITS DATA" in cli("evaluate", trained, *QUICK)


def test_only_a_model_that_copies_is_flagged(trained, noise_file, cli, monkeypatch):
    assert "COPIES ITS DATA" not in cli("evaluate", trained, *QUICK, "--data", noise_file)
    monkeypatch.setattr(Cascade, "stream", lambda self, *_, **__: [lf.load_images(noise_file).to(self.device) * 0.99])
    assert "COPIES ITS DATA" in cli("evaluate", trained, *QUICK, "--data", noise_file)


def test_fid_and_feature_neighbours_with_weights_from_a_folder(trained, cli, tmp_path, monkeypatch):
    timm = pytest.importorskip("timm")
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    options = ["--fid", "--fid-weights", tmp_path, "--features", "--feature-weights", tmp_path, "--fid-samples", 12]
    rows = json.loads(cli("evaluate", trained, *QUICK, *options, "--json"))["rows"]
    assert rows[0]["fid"]["weights"] == str(tmp_path) and rows[0]["fid"]["fid"] > 0
    assert rows[0]["feature_memorisation"]["samples"] == 12
    network, images = lf.FeatureNetwork(str(tmp_path), 32), torch.rand(3, 1, 8, 8)
    expected = network(images, cached=True)
    monkeypatch.setattr(network, "_batch", None)
    assert torch.equal(network(images, cached=True), expected)
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    assert str(tmp_path) in cli("evaluate", trained, "--fid", "--fid-weights", tmp_path, fails=True)


def test_parzen_gives_one_answer_from_every_kind_of_file(shapes, cli, tmp_path):
    samples, queries = shapes[0][:90], shapes[0][90:]
    np.save(tmp_path / "queries.npy", queries)
    np.save(tmp_path / "bytes.npy", samples)
    np.save(tmp_path / "floats.npy", samples / 255)
    np.savez(tmp_path / "planar.npz", samples.transpose(0, 3, 1, 2).astype(np.float32) / 255)
    np.save(tmp_path / "signed.npy", samples / 127.5 - 1)
    (tmp_path / "folder").mkdir()
    for number, image in enumerate(samples):
        Image.fromarray(image).save(tmp_path / "folder" / f"{number}.png")
    expected = parzen_truth.log_prob(torch.tensor(queries / 255), torch.tensor(samples / 255), 0.1)
    for source in (["bytes.npy"], ["floats.npy"], ["planar.npz"], ["folder"], ["signed.npy", "--pixel-range", -1, 1]):
        arguments = [
            tmp_path / source[0],
            tmp_path / "queries.npy",
            *source[1:],
            "--sigma",
            0.1,
            "--out",
            tmp_path / "out.npy",
        ]
        summary = json.loads(cli("parzen", *arguments, "--json"))
        assert np.abs(np.load(tmp_path / "out.npy") - expected.numpy()).max() < 1e-3
        assert (summary["mean"], summary["deviation"]) == pytest.approx(
            (expected.mean().item(), expected.std().item()), abs=1e-3
        )

    files = [tmp_path / "bytes.npy", tmp_path / "queries.npy"]
    chosen = json.loads(cli("parzen", *files, "--validation", files[1], "--json"))["sigma"]
    assert chosen == pytest.approx(lf.Parzen(samples / 255).select_sigma(queries / 255), rel=1e-3)
    assert "27 queries, 90 samples, pixels in [0, 1]" in cli("parzen", *files)
    assert "--pixel-range" in cli("parzen", tmp_path / "signed.npy", files[1], fails=True)
    assert "--query-range" in cli("parzen", files[0], tmp_path / "signed.npy", fails=True)
    assert "sigma must be" in cli("parzen", *files, "--sigma", 0, fails=True)
    assert "would replace an input" in cli("parzen", *files, "--out", files[0], fails=True)
    np.save(files[1], queries[:, :8])
    assert "differ in shape" in cli("parzen", *files, fails=True)


def test_parzen_takes_features(cli, tmp_path):
    queries, samples = (30 * rows.double() + 1e6 for rows in parzen_truth.draw("smooth", 40, 200, 24))
    files = [tmp_path / "samples.npy", tmp_path / "queries.npy"]
    np.save(files[0], samples), np.save(files[1], queries)
    np.savez(both := tmp_path / "both.npz", train=samples, test=queries, labels=np.arange(200))
    expected = parzen_truth.log_prob(queries, samples, 9)
    for arguments in (files, [both, both]):
        assert "40 queries, 200 samples, features as stored" in cli(
            "parzen", *arguments, "--sigma", 9, "--out", tmp_path / "out.npy"
        )
        assert np.load(tmp_path / "out.npy") == pytest.approx(expected, abs=1e-4)
    chosen = json.loads(cli("parzen", *files, "--validation", files[1], "--json"))["sigma"]
    assert chosen == pytest.approx(lf.Parzen(samples).select_sigma(queries), rel=1e-3)
    assert "no size" in cli("parzen", *files, "--size", 8, fails=True)
    assert "does not exist" in cli("parzen", files[0], tmp_path / "missing.npy", fails=True)
    queries[7, 3] = torch.nan
    wrong = {
        "row 7 of": queries,
        "has 24 and": queries[:, 1:],
        "holds images": np.zeros((3, 8, 8)),
        "uint8": queries.byte(),
    }
    for message, array in wrong.items():
        np.save(files[1], array)
        assert message in cli("parzen", *files, "--sigma", 9, fails=True)


def test_parzen_under_torchrun_gives_the_answer_of_one_process(shapes, cli, tmp_path):
    files = [tmp_path / "samples.npy", tmp_path / "queries.npy"]
    np.save(files[0], shapes[0][:91]), np.save(files[1], shapes[0][91:])
    shared = json.loads(torchrun("-m", "lapgan_fast", "parzen", *files, "--json", "--out", tmp_path / "values.npy"))
    alone = json.loads(cli("parzen", *files, "--json"))
    assert [shared[key] for key in ("mean", "sigma")] == pytest.approx([alone["mean"], alone["sigma"]], rel=1e-3)
    samples, queries = torch.tensor(shapes[0] / 255).split([91, 29])
    expected = parzen_truth.log_prob(queries, samples, shared["sigma"])
    assert np.load(tmp_path / "values.npy") == pytest.approx(expected, abs=1e-3)


def test_ctrl_c_stops_a_long_scan():
    code = "import torch, lapgan_fast as lf; x = torch.rand(10**6, 64); print(flush=True); lf.parzen_log_prob(x, x, 5)"
    # A shell's background jobs, and so their children, start with Ctrl-C ignored.
    code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {code}"
    process = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        process.stdout.readline()
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    finally:
        process.kill()


def test_info_checks_every_back_end(cli, few_programs):
    text = cli("info", "--check")
    assert f"instruction set: {lf.backends.instruction_set()}" in text and "check cpu (baseline): agrees" in text
    assert lf.backends.why_missing("triton") or "check triton: agrees" in text


def test_help_and_import_stay_light():
    code = "import sys, lapgan_fast_cli; assert 'torch' not in sys.modules; import lapgan_fast; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "pydantic", "triton", "torch._dynamo", "PIL"} & set(loaded)
