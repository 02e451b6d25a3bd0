"""Levels train side by side, and no result depends on how the threads fell."""

import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import lapgan_fast as lf
from lapgan_fast.config import Layers
from lapgan_fast.runs import Run
from lapgan_fast.training import schedule
from lapgan_fast.training.level_trainer import LevelTrainer

SMALL = {"generator_width": 4, "discriminator_width": 4, "batch_size": 8, "device": "cpu"}
CPU = torch.device("cpu")


def configured(preset, side):
    facts = {"classes": [], "class_counts": [], "training_images": 1, "fingerprint": ""}
    return Layers(preset, None, {}).resolve((3, side, side), **facts)


def test_cores_and_minutes_go_by_the_levels_shares():
    three_levels = configured("default", 64)  # whose shares are 1, 1 and 3
    assert schedule.allot(three_levels, [2, 1, 0], CPU, 1) == (
        1,
        {0: 1, 1: 1, 2: 1},
        pytest.approx({0: 0.2, 1: 0.2, 2: 0.6}),
    )
    assert schedule.allot(three_levels, [2, 1, 0], CPU, 2) == (2, {0: 1, 1: 1, 2: 1}, {0: 0.5, 1: 0.5, 2: 1})
    assert schedule.allot(three_levels, [2, 1, 0], CPU, 10) == (3, {0: 2, 1: 2, 2: 6}, {0: 1, 1: 1, 2: 1})
    assert schedule.allot(three_levels, [0], CPU, 4) == (1, {0: 4}, {0: 1})
    assert schedule.allot(configured("cifar10-paper", 32), [2, 1, 0], CPU, 4)[:2] == (1, {0: 4, 1: 4, 2: 4})


class Noisy(nn.Sequential):
    """A user's net that draws from torch's default generator."""

    def __init__(self, spec):
        super().__init__(nn.Flatten(), nn.Dropout(0.3), nn.Linear(spec.values, 1))

    def forward(self, image, low, labels):
        return super().forward(image + 0.1 * torch.randn_like(image))


@pytest.mark.parametrize("nets", [{}, {"discriminator": Noisy}], ids=["built in", "own"])
def test_side_by_side_equals_in_turn(shapes, tmp_path, threads, monkeypatch, nets):
    seen, step = set(), LevelTrainer.step

    def watched(trainer, number):
        seen.add(threading.get_ident())
        return step(trainer, number)

    monkeypatch.setattr(LevelTrainer, "step", watched)
    for cores in (1, 2):
        threads(cores)
        for steps in (7, 25) if cores == 2 else (25,):
            seen.clear()
            lf.train(shapes, tmp_path / str(cores), steps=steps, sizes=[8, 4], mirror=True, **SMALL, **nets)
        assert len(seen) == cores == torch.get_num_threads()
    for level in range(3):
        torch.testing.assert_close(*(load_file(Run(tmp_path / n).checkpoint(level)) for n in "12"), atol=0, rtol=0)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("cores", [1, 2])
def test_when_one_level_fails_the_other_is_saved(shapes, tmp_path, threads, monkeypatch, cores, failing):
    step = LevelTrainer.step

    def fails(trainer, number):
        return 1 / 0 if (trainer.level, number) == (failing, 3) else step(trainer, number)

    threads(cores)
    monkeypatch.setattr(LevelTrainer, "step", fails)
    with pytest.raises(ZeroDivisionError):
        lf.train(shapes, tmp_path, steps=10**6, **SMALL)
    assert Run(tmp_path).restore(1 - failing)[1].step > 0 and torch.get_num_threads() == cores


def test_a_run_resumes_with_its_own_settings_after_its_preset_has_changed(shapes, tmp_path, monkeypatch):
    lf.train(shapes, tmp_path, steps=1, **SMALL)
    changed = lf.config.presets()
    changed["default"]["refiner"]["l1"] = 7.0
    monkeypatch.setattr(lf.config, "presets", lambda: changed)
    assert lf.train(shapes, tmp_path, steps=2, **SMALL).config.levels[0].l1 != 7
    assert lf.train(shapes, tmp_path, steps=1, levels=[0], retrain=True, **SMALL).config.levels[0].l1 == 7
