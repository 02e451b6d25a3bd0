"""`lf.train`: from data and settings to a run folder, or on from where one stopped."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapgan_fast import image_output, nets, ranks, run_data, runs, terminal
from lapgan_fast.cascade import Cascade
from lapgan_fast.config import Config, Inheritance, Layers
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.manifest import Manifest
from lapgan_fast.data.sources import Wanted
from lapgan_fast.data.splits import Data
from lapgan_fast.runs import Run
from lapgan_fast.training import folder, memory, monitor, rounds, schedule, transfer
from lapgan_fast.training.batches import Store
from lapgan_fast.training.level_trainer import LevelTrainer
from lapgan_fast.training.loop import Budget, LevelLoop, Options
from lapgan_fast.training.transfer import Parent
from lapgan_fast.training.validation import Validator

DEFAULT_MINUTES = 10.0


def train(
    data: Any,
    out: str | os.PathLike[str],
    preset: str | None = None,
    *,
    init: str | os.PathLike[str] | None = None,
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
    overrides the preset. A run that exists starts from its own settings. A new one with `init`, which is another run
    or "shipped", starts from that run's settings, and from its weights at each level that fits. `generator` and
    `discriminator` are factories from a `nets.Spec` to a module.
    """
    if minutes is not None and steps is not None:
        raise ValueError("give minutes or steps, not both")
    if not all(budget is None or 0 < budget < math.inf for budget in (minutes, steps)):
        raise ValueError(f"minutes and steps must be positive, not {minutes if steps is None else steps}")
    if retrain and levels is None:
        raise ValueError("retrain needs the levels to start afresh, as in `levels=[0]`")
    for role, net in (("generator", generator), ("discriminator", discriminator)):
        if isinstance(net, torch.nn.Module):
            raise TypeError(f"{role} must be a function from a Spec to a module, since each level needs its own")
        if net is not None:
            settings[role] = net if isinstance(net, str) else "custom"
    run, hints = Run(out), Hints(layout, pixel_range)
    folder.require_run_or_empty(run)
    old = run.read()[0] if folder.trained_levels(run) else None
    parent = _parent(run, init, is_resumed=old is not None)
    preset = preset or (old.preset if old else parent.preset if parent else "default")
    layers = Layers(preset, None if config is None else Path(config), settings)
    if run.record.exists():
        data, hints = run_data.source_of(run, data, hints)
    elif data is None:
        raise ValueError(f"give the data to train on: a folder, an archive, an array, or {', '.join(loader.NAMES)}")

    with ranks.process_group(runs.default_device(device)) as world, ExitStack() as stack:
        loaded, resolved, manifest = _load(
            run, old, parent, layers, data, hints, accept_data, levels if retrain else ()
        )
        chosen = sorted(set(range(len(resolved.levels)) if levels is None else levels), reverse=True)
        if not chosen or chosen[-1] < 0 or chosen[0] >= len(resolved.levels):
            raise ValueError(f"levels must be among 0 to {len(resolved.levels) - 1}, not {levels}")
        stack.enter_context(torch.random.fork_rng([world.device] if world.device.type == "cuda" else []))
        memory.require_room(resolved, chosen, (generator, discriminator), world.device, world.size)
        if parent is not None:
            parent.matches(resolved)
        world.wait()  # Every rank has read the folder before it changes.
        if world.rank == 0:
            origin = run_data.origin(data, hints) | _ancestry(run, parent)
            stack.enter_context(folder.claimed(run, resolved, origin, manifest, chosen, retrain))
            if parent is not None:
                parent.seed_checkpoints(run, resolved, (generator, discriminator), afresh=chosen if retrain else ())
        world.wait()

        ours, team = world.assign(chosen)
        options = Options(checkpoint_seconds, tensorboard)
        allotment = schedule.allot(resolved, ours, world.device, torch.get_num_threads())
        validation = loaded.validation if len(loaded.validation) else loaded.train  # There may be too few to spare.
        store, loops = Store(loaded.train, world.device), []
        for index in ours:
            seconds = 60 * (minutes or DEFAULT_MINUTES) * allotment.time[index]
            budget = Budget(steps=steps) if steps else Budget(seconds=seconds)
            if budget.used(run.progress(index)) < 1:
                trainer = LevelTrainer(resolved, index, store, team, (generator, discriminator))
                loops.append(LevelLoop(run, trainer, validation, budget, options))
        validator = None
        if world.rank == 0:
            validator = Validator(run, resolved, chosen, loaded.train, validation, world.device, generator)
        round_steps = rounds.steps_of_a_round(resolved, len(validation), world.device)
        with torch.enable_grad():
            rounds.train_in_rounds(loops, allotment, world, validator, round_steps)

        if validator is not None:
            monitor.plot_progress(run, resolved.level_sizes)
        if not all(run.checkpoint(index).exists() for index in range(len(resolved.levels))):
            return None
        cascade = runs.load(run.folder, device=world.device, generator=generator)
        if validator is not None:
            terminal.note(validator.summary())
            image_output.save_picture(monitor.overview(cascade), run.folder / "samples.png")
        return cascade


def _ancestry(run: Run, parent: Parent | None) -> dict[str, str]:
    """For run.json."""
    if parent is not None:
        return {"init": parent.name}
    recorded = run.read()[1] if folder.trained_levels(run) else {}
    return {"init": recorded["init"]} if "init" in recorded else {}


def _parent(run: Run, init: str | os.PathLike[str] | None, is_resumed: bool) -> Parent | None:
    """None also for a run that has all it needs of its parent, which may be gone by now."""
    if init is None:
        return None
    if runs.folder_of(init).expanduser().resolve() == run.folder.resolve():
        raise ValueError("a run cannot start from itself; leave `init=` out to resume it, or choose a new folder")
    if not is_resumed:
        return Parent(init)
    config, recorded = run.read()
    if recorded.get("init") != transfer.name_of(init):
        raise ValueError(f"{run.folder} did not start from {init}; leave `init=` out, or choose a new folder")
    return Parent(init) if not any(run.progress(index).step for index in range(len(config.levels))) else None


def _load(
    run: Run,
    old: Config | None,
    parent: Parent | None,
    layers: Layers,
    source: Any,
    hints: Hints,
    accept_changes: bool,
    afresh: Sequence[int] | None,
) -> tuple[Data, Config, Manifest]:
    """The data, the whole configuration that follows from it, and the record of it to store."""
    if old is not None and old.preset == layers.preset:
        # A level with no checkpoint may change, unless the run's parent is to give it one.
        kept = set(range(len(old.levels)) if parent else folder.trained_levels(run)) - set(afresh or ())
        layers = layers.continuing(
            Inheritance(old, {old.role(index): old.levels[index].model_dump() for index in kept})
        )
    elif old is None and parent is not None:
        layers = parent.inherited(layers)
    settings = layers.settings
    found = loader.find_splits(source, Wanted(settings.size, settings.channels), hints, settings.conditional)
    if old is not None and (settings.size, settings.channels) == (old.size, old.channels):
        data, manifest = run_data.for_resuming(run, old, found, accept_changes)
    elif parent is not None:
        data, manifest = run_data.for_child_of(
            parent.run, parent.config, found, run_data.origin(source, hints)["source"]
        )
    else:
        data, manifest = run_data.for_new_run(found)
    loader.report(source, data)
    # This choice shapes the nets, so it stays as it was first made.
    plain = data.train.has_plain_backgrounds() if old is None else old.plain_backgrounds
    return data, _resolve(layers, data, plain), manifest


def _resolve(layers: Layers, data: Data, plain: bool) -> Config:
    labels = data.train.label_tensor()
    counts = [] if labels is None else np.bincount(labels.numpy(), minlength=len(data.classes)).tolist()
    facts = {"training_images": len(data.train), "fingerprint": data.train.fingerprint()}
    return layers.resolve(data.train.shape, classes=data.classes, class_counts=counts, plain_backgrounds=plain, **facts)
