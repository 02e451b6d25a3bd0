"""The validation score, and the weights that it keeps."""

import json
import signal

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast import image_output
from lapgan_fast.data.images import Images
from lapgan_fast.evaluation.validation_score import ValidationScore
from lapgan_fast.runs import Run
from lapgan_fast.training import rounds, validation
from lapgan_fast.training.level_trainer import LevelTrainer

SMALL = {"generator_width": 4, "discriminator_width": 4, "batch_size": 8, "device": "cpu"}


class Given:
    """In place of a cascade."""

    def __init__(self, images):
        self.images = images

    def stream(self, n, seed):
        return [self.images[:n]]


def test_the_score_ranks_real_images_above_blur_noise_and_collapse():
    images = lf.load(device="cpu").sample(768, seed=0)
    train, held_out = (Images(some.permute(0, 2, 3, 1).numpy(), range=(0, 1)) for some in images[:512].split(256))
    score, real = ValidationScore(train, held_out, (32, 32), torch.device("cpu")), images[512:]
    assert score.of(Given(real)) == pytest.approx(score.floor, rel=0.35)
    for spoilt in (lf.pyr_up(lf.pyr_down(real)), real + 0.1 * torch.randn_like(real), real[:4].repeat(64, 1, 1, 1)):
        assert score.of(Given(spoilt)) > 1.3 * score.of(Given(real))
    assert score.of(Given(real * torch.nan)) == np.inf


@pytest.fixture
def scores(monkeypatch):
    """A list of the scores to give, in rounds of two steps."""
    given = []
    monkeypatch.setattr(rounds, "steps_of_a_round", lambda *_: 2)
    monkeypatch.setattr(ValidationScore, "of", lambda *_: given.pop(0))
    return given


def samples(run, weights="best"):
    return lf.load(run, weights=weights).sample(3, seed=0)


def test_a_collapse_does_not_cost_the_good_weights(shapes, scores, cli, tmp_path, rendered_plots):
    scores += [50, 20, 21, 80, np.inf, 50, 20, 21]
    lf.train(shapes, tmp_path / "long", steps=10, **SMALL)
    lf.train(shapes, tmp_path / "short", steps=6, **SMALL)
    history = validation.history(Run(tmp_path / "long"))
    assert [(entry.steps[0], entry.kept) for entry in history] == [(2, 1), (4, 1), (6, 1), (8, 0), (10, 0)]
    assert (tmp_path / "long" / "losses.png").read_bytes().startswith(b"\x89PNG")
    assert torch.equal(samples(tmp_path / "long"), samples(tmp_path / "short", "last"))
    assert not torch.equal(samples(tmp_path / "long"), samples(tmp_path / "long", "last"))
    cli("sample", tmp_path / "long", "--last", "-n", 3, "--seed", 0, "--out", tmp_path / "last.npy")
    assert np.array_equal(np.load(tmp_path / "last.npy"), image_output.to_bytes(samples(tmp_path / "long", "last")))


def test_a_slow_decline_is_measured_against_the_lowest_score(shapes, scores, tmp_path):
    scores += [20, 21.5, 23, 24.5]
    lf.train(shapes, tmp_path, steps=8, **SMALL)
    assert [entry.kept for entry in validation.history(Run(tmp_path))] == [True, True, False, False]


def test_retraining_one_level_keeps_the_best_of_the_other(shapes, scores, tmp_path):
    scores += [10, 90, 70]
    before = lf.train(shapes, tmp_path, steps=4, **SMALL)
    after = lf.train(shapes, tmp_path, steps=2, levels=[0], retrain=True, level={0: {"generator_width": 6}}, **SMALL)
    assert_close(after.level_model(1).state_dict(), before.level_model(1).state_dict(), atol=0, rtol=0)
    assert after.level_model(0).spec.width == 6 and (tmp_path / "best.replaced-1.safetensors").exists()


def test_the_best_weights_are_scored_again_on_changed_data(shapes, scores, tmp_path):
    scores += [10, 60, 55]
    lf.train(shapes, tmp_path, steps=2, **SMALL)
    lf.train((255 - shapes[0], shapes[1]), tmp_path, steps=4, accept_data=True, **SMALL)
    assert not scores and torch.equal(samples(tmp_path), samples(tmp_path, "last"))


def test_rounds_change_no_weight_and_resuming_keeps_the_same_ones(shapes, tmp_path, monkeypatch):
    lf.train(shapes, tmp_path / "one round", steps=9, **SMALL)
    monkeypatch.setattr(rounds, "steps_of_a_round", lambda *_: 3)
    lf.train(shapes, tmp_path / "rounds", steps=9, **SMALL)
    for steps in (6, 9):
        lf.train(shapes, tmp_path / "resumed", steps=steps, **SMALL)
    assert torch.equal(samples(tmp_path / "one round", "last"), samples(tmp_path / "rounds", "last"))
    assert torch.equal(samples(tmp_path / "rounds"), samples(tmp_path / "resumed"))
    found = [[entry.score for entry in validation.history(Run(tmp_path / name))] for name in ("rounds", "resumed")]
    assert found[0] == found[1] and len(found[0]) == 3


@pytest.mark.parametrize("cores", [1, 2])
def test_ctrl_c_at_the_first_step_leaves_a_run_to_sample(shapes, tmp_path, threads, monkeypatch, cores):
    step = LevelTrainer.step

    def interrupted(trainer, number):
        if (trainer.level, number) == (2, 0):
            signal.raise_signal(signal.SIGINT)
        return step(trainer, number)

    threads(cores)
    monkeypatch.setattr(LevelTrainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lf.train(shapes, tmp_path, minutes=5, sizes=[8, 4], **SMALL)
    assert all(Run(tmp_path).progress(level).step for level in range(3)) and samples(tmp_path).std() > 0


def test_a_run_records_its_score_beside_the_floor(trained):
    record = json.loads((trained / "validation.json").read_text())
    assert record["format"] == 1 and record["scores"][-1]["score"] > record["scores"][-1]["floor"] > 0
