"""No command destroys its input or a run, none locks a run's owner out, and none starts what cannot fit."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from made_folders import fill

import lapgan_fast as lf
from lapgan_fast import limits
from lapgan_fast.level_model import Level
from lapgan_fast.runs import Run
from lapgan_fast.training import loop

SMALL = {"generator_width": 4, "discriminator_width": 4, "batch_size": 4, "device": "cpu"}


def steps(run):
    return [Run(run).restore(level)[1].step for level in (0, 1)]


def test_no_output_replaces_an_input_the_data_or_a_runs_files(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path / "photos", range(20), (16, 16))
    np.save("y.npy", np.zeros((2, 8, 8, 3), np.uint8))
    np.save("data.npy", np.random.default_rng(0).integers(0, 256, (20, 16, 16, 3), dtype=np.uint8))
    lf.train("photos", "photos/run", steps=1, **SMALL)
    lf.train("data.npy", "other", steps=1, **SMALL)
    os.link("y.npy", "linked.npy")
    (tmp_path / "album").symlink_to("photos")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for command in [
        "sample other --from y.npy --out y.npy",
        "sample other --from y.npy --out linked.npy",
        "sample other --from photos --out photos/3.png",
        "sample other --out data.npy",
        "sample photos/run --out photos/samples.png",
        "sample photos/run --out album/more",
        "sample photos/run --out other/losses.png",
        "sample other --out other/grids/level-0-step-0000001.png",
        "evaluate other --html other/run.json",
        "evaluate other --html photos/run/../run/level-0.safetensors",
        "evaluate other --html data.npy",
        "evaluate other --data y.npy --html y.npy",
    ]:
        assert " would " in cli(*command.split(), fails=True), command
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    for out in ("photos/run/grid.png", "photos/run/grid.png", "photos/samples.npy"):
        cli("sample", "photos/run", "--out", out)
    lf.train("photos", "photos/run", steps=2, **SMALL)


def test_an_interrupted_retraining_resumes_and_a_finished_one_starts_again(shapes, tmp_path, monkeypatch, threads):
    threads(1)
    lf.train(shapes, tmp_path, steps=9, **SMALL)
    taken, step = [], loop.LevelTrainer.step

    def interrupted_once(trainer, number):
        taken.append((trainer.level, number))
        if taken[-1] == (0, 0) and taken.count((0, 0)) == 1:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, number)

    monkeypatch.setattr(loop.LevelTrainer, "step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        lf.train(shapes, tmp_path, steps=3, levels=[0, 1], retrain=True, **SMALL)
    lf.train(shapes, tmp_path, steps=3, levels=[0, 1], retrain=True, **SMALL)
    assert steps(tmp_path) == [3, 3] and len(taken) == 6 and not list(tmp_path.glob("*replaced-2*"))
    lf.train(shapes, tmp_path, steps=2, levels=[0], retrain=True, **SMALL)
    assert steps(tmp_path) == [2, 3]


@pytest.mark.parametrize("ending", [b"", bytes(30), b"\xff\n"], ids=["cut", "zeros", "noise"])
def test_a_torn_log_does_not_block_training(shapes, tmp_path, ending):
    lf.train(shapes, tmp_path, steps=21, **SMALL)
    for level in (0, 1):
        Run(tmp_path).log(level).write_bytes(Run(tmp_path).log(level).read_bytes()[:-30] + ending)
    lf.train(shapes, tmp_path, steps=22, **SMALL)
    lines = Run(tmp_path).log(0).read_bytes().splitlines()
    assert [json.loads(line)["step"] for line in (lines[0], lines[-1])] == [20, 22]


def test_a_closed_pipe_does_not_end_training(shapes_file, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "lapgan_fast", "train", shapes_file, "--out", tmp_path, "--steps", "2"]
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    assert steps(tmp_path) == [2, 2]


@pytest.mark.skipif(sys.platform == "darwin", reason="its file systems take only UTF-8")
def test_a_run_folder_need_not_be_utf8(trained, tmp_path, cli):
    run = shutil.copytree(trained, tmp_path / os.fsdecode(b"caf\xe9"))
    assert torch.equal(lf.load(run).sample(2, seed=0), lf.load(trained).sample(2, seed=0))
    assert "caf\\udce9" in cli("evaluate", run, "--samples", 20, "--draws", 1, "--html", run / "report.html")


@pytest.mark.parametrize("out", ["grid.png", "samples.npy", "folder"])
def test_a_write_error_names_the_file(trained, tmp_path, cli, out):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        message = cli("sample", trained, "--out", tmp_path / out, fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert f"cannot write {tmp_path / out}" in message and "File too large" in message


def test_what_cannot_fit_is_refused_before_it_starts(trained, shapes_file, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(limits, "memory_bytes", lambda _: 2**31)
    monkeypatch.setattr(Level, "forward", None)
    run, grid = tmp_path / "run", tmp_path / "grid.png"
    assert "lower the batch size" in cli("train", shapes_file, "--out", run, "--batch-size", 65536, fails=True)
    with pytest.raises(ValueError, match="the nets' widths"):
        lf.train(shapes_file, run, generator_width=16384)
    assert "too many" in cli("sample", trained, "--from", shapes_file, "--draws", 10**9, "--out", grid, fails=True)
    assert "fewer steps" in cli("sample", trained, "--interpolate", 10**5, "--out", tmp_path / "a.npy", fails=True)
    assert "lower --draws" in cli("evaluate", trained, "--draws", 20_000, fails=True)
    assert "the disk of" in cli("evaluate", trained, "--samples", 10**12, fails=True)
    with pytest.raises(ValueError, match="use `stream`"):
        lf.load(trained).sample(10**7)
    assert not list(tmp_path.iterdir())


def test_draws_repeat_each_image_without_copying_it(trained):
    cascade, coarse = lf.load(trained, device="cpu"), torch.rand(3, 3, 8, 8)
    streamed = torch.cat(list(cascade.stream(15, seed=0, coarse=coarse, draws=5)))
    assert torch.equal(streamed, cascade.refine(coarse.repeat_interleave(5, 0), seed=0))
