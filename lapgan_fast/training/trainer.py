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
from lapgan_fast.config import Config, Inheritance, Layers, Settings
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.manifest import Manifest
from lapgan_fast.data.sources import ImageFormat
from lapgan_fast.data.splits import Data
from lapgan_fast.runs import Run
from lapgan_fast.training import folder, memory, monitor, plots, rounds, schedule, transfer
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
    """Train a cascade into the folder `out`, or resume the run that is there.

    The result is the `Cascade` with the run's best weights, or None if `levels` has left a level untrained. Ctrl-C
    saves the run and raises `KeyboardInterrupt`, and the same call then resumes it.

    The data and the folder:

    - `data` is a path, the name of a built-in set, an array, a pair `(images, labels)` or a torch `Dataset`. For a run
      that exists, None means the data that it was trained on.
    - `out` is the run folder. It must be new, empty or a run.
    - `layout` and `pixel_range` describe an array whose axes or range cannot be worked out, as in `lf.load_images`.
    - `accept_data` lets a run resume although its training images have changed. Otherwise that is an error.

    What to train, and for how long:

    - `minutes` is the budget of the whole run, and is 10 by default. `steps` is a budget for each level instead. Both
      count earlier training in the folder, so a larger budget extends a run.
    - `levels` restricts training to those levels, where 0 is the finest.
    - `retrain` starts those `levels` afresh, and keeps their old files under other names.

    The model:

    - `preset` names the nets and their settings. By default it is the run's own, or that of `init`, or `"default"`.
    - `init` is another run, or `"shipped"`. A new run then starts from its settings, and from its weights at each level
      that fits.
    - `config` is a TOML file of settings, which override the preset. Other keyword arguments, such as `size=64` or
      `batch_size=32`, are settings that override both. A run that exists starts from its own settings.
    - `generator` and `discriminator` are your own nets. Each is a class or a function that takes a `nets.Spec` and
      returns a module.

    The machine:

    - `device` is where to train. By default that is the GPU if there is one.
    - `checkpoint_seconds` is the time between checkpoints.
    - `tensorboard` also writes TensorBoard events, and needs the extra of that name.
    """
    _check_budget(minutes, steps)
    if retrain and levels is None:
        raise ValueError("retrain needs the levels to start afresh, as in `levels=[0]`")
    factories = nets.Factories(generator, discriminator)
    settings |= _net_settings(factories)

    run = Run(out)
    folder.require_run_or_empty(run)
    stored = run.read()[0] if run.trained_levels() else None
    parent = _parent(run, init, is_resumed=stored is not None)
    layers = Layers(preset or _default_preset(stored, parent), None if config is None else Path(config), settings)
    hints = Hints(layout, pixel_range)
    if run.record.exists():
        data, hints = run_data.source_of(run, data, hints)
    elif data is None:
        raise ValueError(f"give the data to train on: a folder, an archive, an array, or {', '.join(loader.NAMES)}")

    with ranks.process_group(runs.default_device(device)) as world, ExitStack() as stack:
        # Everything that can be refused is checked before the folder changes.
        afresh = levels if retrain and levels is not None else ()
        layers = _with_inherited_settings(layers, run, stored, parent, afresh)
        splits, manifest = _load_data(data, hints, layers.settings, run, stored, parent, accept_data)
        resolved = _resolve(layers, splits, stored)
        chosen = _levels_to_train(resolved, levels)
        # Training seeds torch's default generators, and the caller gets their states back afterwards.
        stack.enter_context(torch.random.fork_rng([world.device] if world.device.type == "cuda" else []))
        memory.require_room(resolved, chosen, factories, world.device, world.size)
        if parent is not None:
            parent.matching_levels(resolved)

        world.wait()  # Every rank has read the folder before it changes.
        if world.rank == 0:
            origin = run_data.origin(data, hints) | _ancestry(run, parent)
            stack.enter_context(folder.claimed(run, resolved, origin, manifest, chosen, retrain))
            if parent is not None:
                parent.write_first_checkpoints(run, resolved, factories, afresh)
        world.wait()

        whole_budget = Budget(steps=steps) if steps else Budget(seconds=60 * (minutes or DEFAULT_MINUTES))
        options = Options(checkpoint_seconds, tensorboard)
        validator = _train_levels(run, resolved, chosen, splits, factories, world, whole_budget, options)

        if validator is not None:
            plots.plot_progress(run, resolved.level_sizes)
        if not all(run.checkpoint(level).exists() for level in range(len(resolved.levels))):
            return None
        cascade = runs.load(run.folder, device=world.device, generator=generator)
        if validator is not None:
            terminal.note(validator.summary())
            image_output.save_picture(monitor.overview(cascade), run.folder / "samples.png")
        return cascade


def _train_levels(
    run: Run,
    config: Config,
    levels: list[int],
    splits: Data,
    factories: nets.Factories,
    world: ranks.World,
    whole_budget: Budget,
    options: Options,
) -> Validator | None:
    """Train this rank's part of the levels to the end of the budget. Rank 0 returns its validator."""
    our_levels, group = world.assign(levels)
    allotment = schedule.allot(config, our_levels, world.device, torch.get_num_threads())
    # A tiny data set has no images to spare for validation.
    validation = splits.validation if len(splits.validation) else splits.train
    store = Store(splits.train, world.device)
    loops = []
    for level in our_levels:
        budget = Budget(steps=whole_budget.steps, seconds=whole_budget.seconds * allotment.time_shares[level])
        if budget.used(run.progress(level)) < 1:
            trainer = LevelTrainer(config, level, store, group, factories)
            loops.append(LevelLoop(run, trainer, validation, budget, options))
    validator = None
    if world.rank == 0:
        validator = Validator(run, config, levels, splits.train, validation, world.device, factories.generator)
    round_steps = rounds.steps_of_a_round(config, len(validation), world.device)
    with torch.enable_grad():
        rounds.train_in_rounds(loops, allotment, world, validator, round_steps)
    return validator


def _check_budget(minutes: float | None, steps: int | None) -> None:
    if minutes is not None and steps is not None:
        raise ValueError("give minutes or steps, not both")
    budget = minutes if steps is None else steps
    if budget is not None and not 0 < budget < math.inf:
        raise ValueError(f"minutes and steps must be positive, not {budget}")


def _net_settings(factories: nets.Factories) -> dict[str, str]:
    """Return the settings that `generator=` and `discriminator=` stand for. Each may also name a built-in net."""
    settings = {}
    for kind, net in factories._asdict().items():
        if isinstance(net, torch.nn.Module):
            raise TypeError(f"{kind} must be a function from a Spec to a module, since each level needs its own")
        if net is not None:
            settings[kind] = net if isinstance(net, str) else "custom"
    return settings


def _default_preset(stored: Config | None, parent: Parent | None) -> str:
    if stored is not None:
        return stored.preset
    return "default" if parent is None else parent.child_preset()


def _levels_to_train(config: Config, levels: Sequence[int] | None) -> list[int]:
    """Return the given levels, or else all, from coarse to fine."""
    chosen = sorted(set(range(len(config.levels)) if levels is None else levels), reverse=True)
    if not chosen or min(chosen) < 0 or max(chosen) > config.coarsest_level:
        raise ValueError(f"levels must be among 0 to {config.coarsest_level}, not {levels}")
    return chosen


def _ancestry(run: Run, parent: Parent | None) -> dict[str, str]:
    """Return the entry of run.json that names the run's parent, if it has one."""
    if parent is not None:
        return {"init": parent.name}
    recorded = run.read()[1] if run.trained_levels() else {}
    return {"init": recorded["init"]} if "init" in recorded else {}


def _parent(run: Run, init: str | os.PathLike[str] | None, is_resumed: bool) -> Parent | None:
    """Return the run that `init` names. Once training has begun it is not needed, and may be gone, so this is None."""
    if init is None:
        return None
    if runs.folder_of(init).expanduser().resolve() == run.folder.resolve():
        raise ValueError("a run cannot start from itself; leave `init=` out to resume it, or choose a new folder")
    if not is_resumed:
        return Parent(init)
    config, recorded = run.read()
    if recorded.get("init") != transfer.name_of(init):
        raise ValueError(f"{run.folder} did not start from {init}; leave `init=` out, or choose a new folder")
    has_begun = any(run.progress(level).step for level in range(len(config.levels)))
    return None if has_begun else Parent(init)


def _with_inherited_settings(
    layers: Layers, run: Run, stored: Config | None, parent: Parent | None, afresh: Sequence[int]
) -> Layers:
    """Add the settings that a resumed run has stored, or those that a new run takes from its parent."""
    if stored is None:
        return layers if parent is None else parent.inherited(layers)
    if stored.preset != layers.preset:
        return layers
    # A level with no checkpoint may change, unless the run's parent is to give it one.
    kept = set(range(len(stored.levels)) if parent else run.trained_levels()) - set(afresh)
    by_role = {stored.role(level): stored.levels[level].model_dump() for level in kept}
    return layers.continuing(Inheritance(stored, by_role))


def _load_data(
    source: Any,
    hints: Hints,
    settings: Settings,
    run: Run,
    stored: Config | None,
    parent: Parent | None,
    accept_changes: bool,
) -> tuple[Data, Manifest]:
    """Return the data's splits, and the manifest that records them."""
    found = loader.find_splits(source, ImageFormat(settings.size, settings.channels), hints, settings.conditional)
    if stored is not None and (settings.size, settings.channels) == (stored.size, stored.channels):
        splits, manifest = run_data.for_resuming(run, stored, found, accept_changes)
    elif parent is not None:
        source_name = run_data.origin(source, hints)["source"]
        splits, manifest = run_data.for_child_of(parent.run, parent.config, found, source_name)
    else:
        splits, manifest = run_data.for_new_run(found)
    loader.report(source, splits)
    return splits, manifest


def _resolve(layers: Layers, splits: Data, stored: Config | None) -> Config:
    """Return the whole configuration, which follows from the settings and the data."""
    labels = splits.train.label_tensor()
    class_counts = [] if labels is None else np.bincount(labels.numpy(), minlength=len(splits.classes)).tolist()
    # Whether the backgrounds are plain shapes the nets, so a resumed run keeps the answer that it started with.
    plain_backgrounds = splits.train.has_plain_backgrounds() if stored is None else stored.plain_backgrounds
    return layers.resolve(
        splits.train.shape,
        classes=splits.classes,
        class_counts=class_counts,
        training_images=len(splits.train),
        fingerprint=splits.train.fingerprint(),
        plain_backgrounds=plain_backgrounds,
    )
