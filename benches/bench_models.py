"""Training steps and sampling beside plain and tuned PyTorch, on random pixels."""

import itertools
from typing import Any

import model_peers as peers
import numpy as np
import pytest
import torch
from race import Job

import lapgan_fast as lf
from lapgan_fast import runs
from lapgan_fast.config import Config, Layers
from lapgan_fast.data.images import Images
from lapgan_fast.training.batches import Store, shifted
from lapgan_fast.training.duel import Duel
from lapgan_fast.training.graphs import Lane
from lapgan_fast.training.ranks import Team

PRESETS = ("default", "cifar10-paper")


def configured(preset: str, **settings: Any) -> Config:
    facts = {"classes": [*"0123456789"], "class_counts": [1] * 10, "training_images": 10, "fingerprint": ""}
    return Layers(preset, None, settings).resolve((3, 32, 32), **facts)


def duels(config: Config) -> list[Duel]:
    pixels = np.random.default_rng(0).integers(0, 256, (45_000, 32, 32, 3), dtype=np.uint8)
    store = Store(Images(pixels, np.arange(len(pixels)) % 10), runs.default_device())
    return [Duel(config, index, store, Team()) for index in range(len(config.levels))]


def training_rivals(config: Config, tuned: bool = True) -> dict[str, Job]:
    """Each job takes one step at every level."""
    levels, steps = duels(config), itertools.count()
    lanes = [Lane(duel.device) for duel in levels]

    def ours() -> None:
        step = next(steps)
        for duel, lane in zip(levels, lanes):
            with lane.entered():
                duel.step(step)

    def peer(tuned: bool) -> Job:
        trainers = [peers.Trainer(duel, tuned) for duel in levels]
        return lambda: [trainer.step() for trainer in trainers]

    jobs = {"ours": ours, "plain": peer(False)} | ({"tuned": peer(True)} if tuned else {})
    for _ in range(2):  # Ours is captured in its third call.
        ours()
    return jobs


def sampling_rivals(config: Config, count: int, tuned: bool = True) -> dict[str, Job]:
    cascade = lf.Cascade(config, [runs.Level(config, i) for i in range(len(config.levels))]).to(runs.default_device())
    return {"ours": lambda: cascade.sample(count)} | peers.sampling_jobs(cascade, count, tuned=tuned)


@pytest.mark.parametrize("preset", PRESETS)
def test_training(compare: Any, preset: str) -> None:
    compare(training_rivals(configured(preset)), rounds=5)


@pytest.mark.parametrize("preset", PRESETS)
def test_outside_the_nets(compare: Any, preset: str) -> None:
    """Whole steps, beside all that they do besides nets, losses and optimisers: on our pyramids and on torch's."""
    levels, steps = duels(configured(preset)), itertools.count()

    def feeding() -> None:
        step = next(steps)
        for duel in levels:
            fetched = duel.fetch(step)
            for batch in map(duel.batches.prepare, fetched[::2], fetched[1::2]):
                duel.level.noise(len(batch.real))
            if most := duel.settings.shift:
                image = batch.real.requires_grad_()
                *_, last = (shifted(image, most) for _ in range(3))  # D's three passes; only G's goes back.
                torch.autograd.grad(last, image, image)
            duel.update_average(step)

    jobs = {"outside": feeding, "outside, on torch's pyramids": lf.backend("reference")(feeding)}
    compare({"ours": lambda: [duel.step(next(steps)) for duel in levels], **jobs}, rounds=3)


@pytest.mark.parametrize(("preset", "count"), [("default", 50_000), ("cifar10-paper", 1024)])
def test_sampling(compare: Any, preset: str, count: int) -> None:
    compare(sampling_rivals(configured(preset), count), rounds=3, warm_up=False)
