"""Runs survive: resuming, killing, a full disk, and refusals that overwrite nothing."""

import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import time

import filelock
import processes
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import lapgan_fast as lf
from lapgan_fast.runs import Run
from lapgan_fast.training import loop

SMALL = {"generator_width": 4, "discriminator_width": 4, "batch_size": 8, "device": "cpu"}


def tensors(run):
    return {path.name: load_file(path) for path in sorted(run.glob("level-?.safetensors"))}


def assert_same(run, other):
    torch.testing.assert_close(tensors(run), tensors(other), atol=0, rtol=0)


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != "run.lock"}


def step(run, level):
    return Run(run).restore(level)[1].step if Run(run).checkpoint(level).exists() else 0


def test_a_run_learns_and_leaves_its_files(trained):
    cascade = lf.load(trained, device="cpu")
    red, blue = (cascade.sample(50, name, seed=0).mean((0, 2, 3)) for name in ("red", "wet blue"))
    assert red[0] > red[2] + 0.1 and blue[2] > blue[0] + 0.1
    assert all((trained / name).exists() for name in ("losses.png", "samples.png", "grids/level-1-step-0000300.png"))
    assert [json.loads(line)["step"] for line in (trained / "level-0.jsonl").open()] == list(range(20, 301, 20))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "bfloat16", "size": 20, "crop": 16, "mirror": True},
        {"preset": "cifar10-paper", "validate_every": 4},
    ],
    ids=["default", "cropped", "paper"],
)
def test_a_resumed_run_equals_an_unbroken_one(shapes, tmp_path, settings):
    before = torch.get_rng_state()
    lf.train(shapes, tmp_path / "whole", steps=17, **SMALL, **settings)
    assert torch.equal(before, torch.get_rng_state())
    for steps in (1, 6, 17):
        lf.train(shapes, tmp_path / "parts", steps=steps, **SMALL, **settings)
    assert_same(tmp_path / "whole", tmp_path / "parts")


def test_the_papers_rule_picks_by_a_parzen_score(shapes, tmp_path, monkeypatch):
    options = {"preset": "cifar10-paper", "sizes": [], "validate_every": 2, **SMALL}
    scores = iter([1, 5, 3, 3, 1, 5, 5])
    monkeypatch.setattr(loop, "level_score", lambda *_: next(scores))
    longer, best = (lf.train(shapes, tmp_path / str(steps), steps=steps, **options) for steps in (6, 4))
    assert torch.equal(longer.sample(2, seed=0), best.sample(2, seed=0))


def test_one_level_can_be_extended_or_retrained_alone(shapes, tmp_path):
    assert lf.train(shapes, tmp_path, steps=2, levels=[1], **SMALL) is None
    with pytest.warns(UserWarning, match=r"level 0 .* not trained yet, and only enlarges"):
        fine, coarse = next(lf.load(tmp_path).stages(2, seed=0))
    torch.testing.assert_close(fine, lf.pyr_up(coarse, filter="linear"))
    lf.train(shapes, tmp_path, steps=2, **SMALL)
    lf.train(shapes, tmp_path, steps=5, levels=[0], **SMALL)
    assert (step(tmp_path, 0), step(tmp_path, 1)) == (5, 2)
    old = [Run(tmp_path).checkpoint(level).read_bytes() for level in (0, 1)]
    lf.train(shapes, tmp_path, steps=3, levels=[0], retrain=True, level={0: {"generator_width": 6}}, **SMALL)
    assert step(tmp_path, 0) == 3 and lf.load(tmp_path).level_model(0).spec.width == 6
    assert [(tmp_path / name).read_bytes() for name in ("level-0.replaced-1.safetensors", "level-1.safetensors")] == old


def test_minutes_count_what_was_already_done(shapes, tmp_path):
    lf.train(shapes, tmp_path, minutes=0.01, **SMALL)
    assert sum(Run(tmp_path).restore(level)[1].seconds for level in (0, 1)) >= 0.6
    before = tensors(tmp_path)
    lf.train(shapes, tmp_path, minutes=0.01, **SMALL)
    torch.testing.assert_close(tensors(tmp_path), before, atol=0, rtol=0)


def test_refusals_overwrite_nothing(shapes, tmp_path):
    lf.train(shapes, tmp_path, steps=1, **SMALL)
    before = contents(tmp_path)
    changes = [
        ({"seed": 1}, "seed was 0"),
        ({"batch_size": 4}, "batch_size was 8"),
        ({"conditional": False}, "conditional"),
    ]
    changes += [
        ({"lr": 1}, "lr: there is no such"),
        ({"refiner": {"generator": "dense"}}, "must be one of"),
        ({"size": 8}, "`size=`"),
    ]
    for change, message in changes:
        with pytest.raises(ValueError, match=message):
            lf.train(shapes, tmp_path, steps=2, **SMALL | change)
    with pytest.raises(ValueError, match="images have changed"):
        lf.train((255 - shapes[0], shapes[1]), tmp_path, steps=2, **SMALL)
    with filelock.FileLock(tmp_path / "run.lock"), pytest.raises(OSError, match="another trainer"):
        lf.train(shapes, tmp_path, steps=2, **SMALL)
    with pytest.raises(FileExistsError, match="neither a run"):
        lf.train(shapes, tmp_path / "grids", steps=2, **SMALL)
    assert contents(tmp_path) == before


def test_damaged_and_newer_runs_are_named(shapes, tmp_path):
    lf.train(shapes, tmp_path, steps=1, **SMALL)
    Run(tmp_path).checkpoint(0).write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"level-0.safetensors is damaged"):
        lf.load(tmp_path, weights="last")
    Run(tmp_path).best.write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"best.safetensors is damaged"):
        lf.load(tmp_path)
    Run(tmp_path).record.write_text('{"format": 99}')
    with pytest.raises(ValueError, match="format 99"):
        lf.load(tmp_path)


class OwnGenerator(nn.Module):
    poisoned = False

    def __init__(self, spec):
        super().__init__()
        self.spec, self.linear = spec, nn.LazyLinear(spec.values)
        self.linear(torch.zeros(1, *spec.noise_shape).flatten(1))

    def forward(self, noise, low, labels):
        return self.linear(noise.flatten(1)).view(-1, self.spec.channels, *self.spec.size) * (
            torch.nan if self.poisoned else 1
        )


class OwnDiscriminator(nn.Linear):
    def __init__(self, spec):
        super().__init__(spec.values, 1)

    def forward(self, image, low, labels):
        return super().forward(image.flatten(1))


def test_own_nets_and_a_loss_that_is_not_finite(shapes, tmp_path, monkeypatch):
    nets = {"generator": OwnGenerator, "discriminator": OwnDiscriminator}
    expected = lf.train(shapes, tmp_path, steps=3, **nets).sample(2, seed=0)
    monkeypatch.setattr(OwnGenerator, "poisoned", True)
    with pytest.raises(FloatingPointError, match="checkpoint of step 3 is kept"):
        lf.train(shapes, tmp_path, steps=1000, **nets)
    monkeypatch.undo()
    assert torch.equal(lf.load(tmp_path, generator=OwnGenerator).sample(2, seed=0), expected)
    with pytest.raises(ValueError, match="generator="):
        lf.load(tmp_path)


def test_a_full_disk_keeps_the_last_checkpoint(shapes, tmp_path):
    lf.train(shapes, tmp_path, steps=2, **SMALL)
    before, limits = tensors(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="last checkpoint is intact"):
            lf.train(shapes, tmp_path, steps=4, **SMALL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    torch.testing.assert_close(tensors(tmp_path), before, atol=0, rtol=0)
    assert not list(tmp_path.glob(".*"))


def test_tensorboard(shapes, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    lf.train(shapes, tmp_path, steps=2, tensorboard=True, **SMALL)
    assert events.EventAccumulator(str(tmp_path / "tensorboard" / "level-0")).Reload().Scalars("generator")[0].step == 2


@pytest.fixture
def command(shapes_file, tmp_path):
    """The arguments of a small training command. Its settings file is as Windows' Notepad saves it."""
    (tmp_path / "small.toml").write_bytes(b"\xef\xbb\xbf[all]\r\ngenerator_width = 4\r\ndiscriminator_width = 4\r\n")
    return ["train", shapes_file, "--config", tmp_path / "small.toml", "--batch-size", "8", "--device", "cpu"]


# This is source and not a function, because another process cannot import a test's module.
COMMAND = """
import signal, sys, lapgan_fast_cli
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
sys.argv = argv
lapgan_fast_cli.main()
"""


def test_kill_and_ctrl_c_lose_nothing(command, cli, tmp_path):
    # Imports take most of a short command's time, so the commands are forked from a process that has done them.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "lapgan_fast.training.trainer"])
    run, endless = tmp_path / "broken", [*command, "--steps", 10**6]
    argv = ["lapgan-fast", *map(str, endless), "--out", str(run), "--checkpoint-seconds", "0"]
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGKILL):
        before = step(run, 1)
        process = context.Process(target=exec, args=(COMMAND, {"argv": argv}))
        process.start()
        while step(run, 1) == before and process.is_alive():
            time.sleep(0.05)
        time.sleep(random.random() * 0.5)
        os.kill(process.pid, number)
        process.join(60)
        assert process.exitcode == (-9 if number == signal.SIGKILL else 130) and step(run, 1) > before
    arguments = [*command, "--steps", max(step(run, 0), step(run, 1)) + 5]
    cli(*arguments, "--out", run)
    cli(*arguments, "--out", tmp_path / "whole")
    assert_same(run, tmp_path / "whole")
    steps = [json.loads(line)["step"] for line in (run / "level-1.jsonl").open()]
    assert steps == sorted(set(steps))


# A process group that outlives the command keeps its threads, and one of them can abort the process as Python exits.
COMMAND_THAT_FREES_ITS_GROUP = """
import weakref, torch.distributed as distributed, lapgan_fast_cli
groups, destroy = [], distributed.destroy_process_group
distributed.destroy_process_group = lambda: (groups.append(weakref.ref(distributed.group.WORLD)), destroy())
try:
    lapgan_fast_cli.main()
finally:
    assert [group() for group in groups] == [None]
"""


def torchrun(count, *arguments):
    processes.torchrun("--no-python", sys.executable, "-c", COMMAND_THAT_FREES_ITS_GROUP, *arguments, processes=count)


def test_levels_on_different_ranks_equal_one_process(command, cli, tmp_path, threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torchrun(2, *command, "--steps", "5", "--out", tmp_path / "ranks")
    threads(1)
    cli(*command, "--steps", "5", "--out", tmp_path / "alone")
    assert_same(tmp_path / "ranks", tmp_path / "alone")


def test_ranks_that_outnumber_levels_share_one(command, cli, tmp_path):
    torchrun(3, *command, "--steps", "5", "--out", tmp_path / "ranks")
    assert (step(tmp_path / "ranks", 0), step(tmp_path / "ranks", 1)) == (5, 5)
    # Without the second rank's gradients, the shared level would be that of one process with half the batch.
    cli(*command, "--steps", "1", "--out", tmp_path / "half", "--batch-size", "4", "--level", "1")
    torchrun(2, *command, "--steps", "1", "--out", tmp_path / "shared", "--level", "1")
    half, shared = (tensors(tmp_path / name)["level-1.safetensors"] for name in ("half", "shared"))
    assert not torch.allclose(*(found["discriminator_optimizer.0.exp_avg"] for found in (half, shared)), rtol=0.05)


def test_a_packed_run_goes_on_from_its_weights(trained, shapes_file, tmp_path):
    lf.export(trained, tmp_path)
    before = lf.load(tmp_path).sample(4, seed=0)
    with pytest.raises(ValueError, match="generator_width was 8"):
        lf.train(shapes_file, tmp_path, steps=302, levels=[0], generator_width=9)
    after = lf.train(shapes_file, tmp_path, steps=302, levels=[0], level={0: {"spread": 0.1}}).sample(4, seed=0)
    with pytest.raises(ValueError, match=r"spread was 0\.1"):  # Now it has a discriminator and optimisers again.
        lf.train(shapes_file, tmp_path, steps=303, levels=[0], level={0: {"spread": 0.2}})
    assert step(tmp_path, 0) == 302 and 0 < (after - before).abs().mean() < 0.01
