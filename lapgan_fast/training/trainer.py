"""`lf.train`: from data and settings to a run folder, or on from where one stopped."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapgan_fast import export, nets, ranks, run_data, runs
from lapgan_fast.cascade import Cascade
from lapgan_fast.config import Config, Layers
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.manifest import Manifest
from lapgan_fast.data.sources import Wanted
from lapgan_fast.data.splits import Data
from lapgan_fast.runs import Progress, Run
from lapgan_fast.training import folder, memory, monitor, schedule
from lapgan_fast.training.batches import Store
from lapgan_fast.training.level_trainer import LevelTrainer
from lapgan_fast.training.loop import Budget, LevelLoop, Options

DEFAULT_MINUTES = 10.0


def train(
    data: Any,
    out: str | os.PathLike[str],
    preset: str = "default",
    *,
    minutes: float | None = None,
    steps: int | None = None,
    levels: Sequence[int] | None = None,
    retrain: bool = False,
    accept_data: bool = False,
    config: str | os.PathLike[str] | None = None,
    generator: nets.Factory | None = None,
    discriminator: nets.Factory | None = None,
    layout: str | None = None,
    pixel_range: tuple[float, float] | None = None,
    device: torch.device | str | None = None,
    checkpoint_seconds: float = 30.0,
    tensorboard: bool = False,
    **settings: Any,
) -> Cascade | None:
    """Train a cascade into the folder `out`, or resume it, and return it once every level has weights.

    `data` is a path, a name, an array, (images, labels) or a Dataset; for a run that exists, None is its own data.
    Changed data is refused, unless `accept_data`. The budget is `minutes` for the whole run or `steps` for each
    level, and counts earlier training, so a larger one extends a run. `levels` restricts training to those (0 is the
    finest), and `retrain` starts them afresh. `settings` override the TOML file `config`, which
    overrides the preset. `generator` and `discriminator` are factories from a `nets.Spec` to a module.
    """
    if minutes is not None and steps is not None:
        raise ValueError("give minutes or steps, not both")
    if not all(budget is None or 0 < budget < math.inf for budget in (minutes, steps)):
        raise ValueError(f"minutes and steps must be positive, not {minutes if steps is None else steps}")
    if retrain and levels is None:
        raise ValueError("retrain needs the levels to start afresh, as in --level 0")
    for role, net in (("generator", generator), ("discriminator", discriminator)):
        if isinstance(net, torch.nn.Module):
            raise TypeError(f"{role} must be a function from a Spec to a module, since each level needs its own")
        if net is not None:
            settings[role] = net if isinstance(net, str) else "custom"
    layers, hints = Layers(preset, None if config is None else Path(config), settings), Hints(layout, pixel_range)
    run = Run(out)
    folder.require_run_or_empty(run)
    if run.record.exists():
        data, hints = run_data.source_of(run, data, hints)
    elif data is None:
        raise ValueError(f"give the data to train on: a folder, an archive, an array, or {', '.join(loader.NAMES)}")

    with ranks.joined(runs.default_device(device)) as world, ExitStack() as stack:
        loaded, resolved, manifest = _load(run, layers, data, hints, accept_data, levels if retrain else ())
        chosen = sorted(set(range(len(resolved.levels)) if levels is None else levels), reverse=True)
        if not chosen or chosen[-1] < 0 or chosen[0] >= len(resolved.levels):
            raise ValueError(f"levels must be among 0 to {len(resolved.levels) - 1}, not {levels}")
        stack.enter_context(torch.random.fork_rng([world.device] if world.device.type == "cuda" else []))
        memory.require_room(resolved, chosen, (generator, discriminator), world.device, world.size)
        world.wait()  # Every rank has read the folder before it changes.
        if world.rank == 0:
            origin = run_data.origin(data, hints)
            stack.enter_context(folder.claimed(run, resolved, origin, manifest, chosen, retrain))
        world.wait()

        ours, team = world.assign(chosen)
        options = Options(checkpoint_seconds, tensorboard, plots=world.rank == 0)
        allotment = schedule.allot(resolved, ours, world.device, torch.get_num_threads())
        validation = loaded.validation if len(loaded.validation) else loaded.train  # There may be too few to spare.
        store, loops = Store(loaded.train, world.device), []
        for index in ours:
            seconds = 60 * (minutes or DEFAULT_MINUTES) * allotment.time[index]
            budget = Budget(steps=steps) if steps else Budget(seconds=seconds)
            if budget.used(_progress(run, index)) < 1:
                trainer = LevelTrainer(resolved, index, store, team, (generator, discriminator))
                loops.append(LevelLoop(run, trainer, validation, budget, options))
        with torch.enable_grad():
            schedule.train_side_by_side(loops, allotment)
        world.wait()

        if not all(run.checkpoint(index).exists() for index in range(len(resolved.levels))):
            return None
        cascade = runs.load(out, device=world.device, generator=generator)
        if world.rank == 0:
            monitor.plot_losses(run, resolved.level_sizes)
            export.save_picture(monitor.overview(cascade), run.folder / "samples.png")
        return cascade


def _progress(run: Run, index: int) -> Progress:
    return run.restore(index, only_sampled=True)[1] if run.checkpoint(index).exists() else Progress()


def _load(
    run: Run, layers: Layers, source: Any, hints: Hints, accept_changes: bool, afresh: Sequence[int] | None
) -> tuple[Data, Config, Manifest]:
    """The data, the whole configuration that follows from it, and the record of it to store."""
    settings = layers.settings
    old = run.read()[0] if folder.trained_levels(run) else None
    wanted = Wanted(settings.size, settings.channels)
    if old is not None:  # One added picture must not change the size of all, and be taken for a changed setting.
        wanted = Wanted(settings.size or old.size, settings.channels or old.channels)
    found = loader.find_splits(source, wanted, hints, settings.conditional)
    if old is not None and wanted == Wanted(old.size, old.channels):
        data, manifest = run_data.for_resuming(run, old, found, accept_changes)
    else:
        data, manifest = run_data.for_new_run(found)
    loader.report(source, data)
    # This choice shapes the nets, so it stays as it was first made.
    plain = data.train.has_plain_backgrounds() if old is None else old.plain_backgrounds
    if old is not None and old.preset == layers.preset:
        kept = set(folder.trained_levels(run)) - set(afresh or ())
        layers = layers.resuming({index: level for index, level in enumerate(old.levels) if index in kept})
    return data, _resolve(layers, data, plain), manifest


def _resolve(layers: Layers, data: Data, plain: bool) -> Config:
    labels = data.train.label_tensor()
    counts = [] if labels is None else np.bincount(labels.numpy(), minlength=len(data.classes)).tolist()
    facts = {"training_images": len(data.train), "fingerprint": data.train.fingerprint()}
    return layers.resolve(data.train.shape, classes=data.classes, class_counts=counts, plain_backgrounds=plain, **facts)
