"""Training steps and sampling beside plain and tuned PyTorch, on random pixels."""

import math
import multiprocessing
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import model_peers as peers
import pytest
import torch
from race import Job
from torch.utils.flop_counter import FlopCounterMode

import lapgan_fast as lf
from lapgan_fast import runs, terminal
from lapgan_fast.config import Config
from lapgan_fast.level_model import Level
from lapgan_fast.nets.precision import uses_bfloat16
from lapgan_fast.training import schedule
from lapgan_fast.training.loop import Budget, LevelLoop, Options
from lapgan_fast.training.signals import Stop

PRESETS = ("default", "cifar10-paper")
PRODUCT_SIDE = 2048
WARM_UP_IMAGES = 256  # a multiple of the images that a cascade makes at once
# name: the preset, the side of the images, and the steps that one job takes at each level
TRAINING = {
    "default": ("default", 32, 60),
    "default at 64x64": ("default", 64, 20),
    "default at 46x46": ("default", 46, 20),
    "cifar10-paper": ("cifar10-paper", 32, 2),
}


def our_steps(config: Config, steps: int) -> Job:
    """Through the trainer's own scheduler, with the log but without checkpoints."""
    trainers = peers.level_trainers(config)
    folder = tempfile.TemporaryDirectory()
    allotment = schedule.allot(config, range(len(trainers)), trainers[0].device, torch.get_num_threads())
    options = Options(checkpoint_seconds=math.inf, tensorboard=False)

    def run() -> None:
        budget = Budget(steps=steps)
        run_folder = runs.Run(folder.name)
        loops = [LevelLoop(run_folder, trainer, trainer.batches.images, budget, options) for trainer in trainers]
        with (
            mock.patch.object(LevelLoop, "_checkpoint"),
            mock.patch.object(terminal, "note"),
            schedule.Scheduler(loops, allotment) as scheduler,
        ):
            scheduler.train(loops, Stop(), terminal.bars(shown=False))

    return run


def peer_steps(config: Config, steps: int, tuned: bool) -> Job:
    """The levels in turn, each with all threads."""
    loops = [peers.Trainer(trainer, tuned) for trainer in peers.level_trainers(config)]
    return lambda: [loop.step() for loop in loops for _ in range(steps)]


def _serve_one_level(config: Config, index: int, tuned: bool, threads: int, connection: Connection) -> None:
    torch.set_num_threads(threads)
    loop = peers.Trainer(peers.level_trainers(config)[index], tuned)
    while steps := connection.recv():
        for _ in range(steps):
            loop.step()
        connection.send(None)


@contextmanager
def process_steps(config: Config, steps: int, tuned: bool) -> Iterator[Job]:
    """A process for each level, with its share of the threads."""
    context, count = multiprocessing.get_context("spawn"), len(config.levels)
    pipes, threads = [context.Pipe() for _ in range(count)], max(1, torch.get_num_threads() // count)
    for index, (_, theirs) in enumerate(pipes):
        context.Process(target=_serve_one_level, args=(config, index, tuned, threads, theirs)).start()

    def run() -> None:
        for ours, _ in pipes:
            ours.send(steps)
        for ours, _ in pipes:
            ours.recv()

    try:
        yield run
    finally:
        for ours, _ in pipes:
            ours.send(0)


def training_rivals(config: Config, steps: int, tuned: bool = True) -> dict[str, Job]:
    """Each job takes this many steps at every level."""
    jobs = {"ours": our_steps(config, steps), "plain": peer_steps(config, steps, tuned=False)}
    return jobs | ({"tuned": peer_steps(config, steps, tuned=True)} if tuned else {})


def untrained(config: Config) -> lf.Cascade:
    return lf.Cascade(config, [Level(config, level) for level in range(len(config.levels))])


def sampling_rivals(config: Config, count: int, tuned: bool = True) -> dict[str, Job]:
    cascade = untrained(config).to(runs.default_device())
    return {"ours": lambda: cascade.sample(count)} | peers.sampling_jobs(cascade, count, tuned=tuned)


def matrix_products(config: Config, count: int) -> Job:
    """As many operations as the nets take for `count` samples, in large products of the type that we sample in."""
    cascade = untrained(config)
    with FlopCounterMode(display=False) as counter:
        cascade([level_model.noise(1) for level_model in cascade.levels], torch.zeros(1, dtype=torch.int64))
    operations = counter.get_total_flops() * count
    products = round(operations / (2 * PRODUCT_SIDE**3))
    square = torch.rand(PRODUCT_SIDE, PRODUCT_SIDE)
    # OpenBLAS is the faster in float32, and has no bfloat16.
    factor = square.bfloat16() if uses_bfloat16(config.precision, square.device) else square.numpy()
    return lambda: [(factor @ factor)[0, 0].item() for _ in range(products)]


@pytest.mark.parametrize("case", TRAINING)
def test_training(compare: Any, benchmark: Any, case: str) -> None:
    preset, side, steps = TRAINING[case]
    config = peers.configured(preset, side)
    with ExitStack() as stack:
        jobs = training_rivals(config, steps)
        for name in ("plain", "tuned") if case == "default" else ():
            jobs[f"{name}, a process per level"] = stack.enter_context(process_steps(config, steps, name == "tuned"))
        compare(jobs, rounds=5)
    benchmark.extra_info["steps"] = steps


@pytest.mark.parametrize(("preset", "count"), [("default", 50_000), ("cifar10-paper", 1024)])
def test_sampling(compare: Any, preset: str, count: int) -> None:
    config = peers.configured(preset)
    floor = {"matrix products": matrix_products(config, count)} if preset == "default" else {}
    jobs = sampling_rivals(config, count)
    jobs["tuned"](count=WARM_UP_IMAGES + count % WARM_UP_IMAGES)  # One block of each size, so compiling is not timed.
    compare(jobs | floor, rounds=3, warm_up=False)
