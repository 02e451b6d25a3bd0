"""`lf.train`: from data and settings to a run folder, or on from where one stopped."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from lapgan_fast import export, nets, runs
from lapgan_fast.cascade import Cascade, net_spec
from lapgan_fast.config import Config, Layers
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import Data
from lapgan_fast.data.sources import Wanted
from lapgan_fast.pyramid.ops import MAX_LEVELS
from lapgan_fast.runs import Progress, Run
from lapgan_fast.training import monitor, ranks
from lapgan_fast.training.batches import Store
from lapgan_fast.training.duel import Duel
from lapgan_fast.training.loop import Budget, LevelLoop, Options, train_together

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

    `data` is a path, a name, an array, (images, labels) or a Dataset. The budget is `minutes` for the whole run or
    `steps` for each level, and counts earlier training, so a larger one extends a run. `levels` restricts training
    to those (0 is the finest), and `retrain` starts them afresh. `settings` override the TOML file `config`, which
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
    _require_run_or_empty(run)

    with ranks.joined(runs.default_device(device)) as world, ExitStack() as stack:
        loaded = loader.load_data(
            data, Wanted(layers.settings.size, layers.settings.channels), hints, layers.settings.conditional
        )
        resolved = _resolve(layers, loaded)
        chosen = sorted(set(range(len(resolved.levels)) if levels is None else levels), reverse=True)
        if not chosen or chosen[-1] < 0 or chosen[0] >= len(resolved.levels):
            raise ValueError(f"levels must be among 0 to {len(resolved.levels) - 1}, not {levels}")
        stack.enter_context(torch.random.fork_rng([world.device] if world.device.type == "cuda" else []))
        _try_nets(resolved, chosen, generator, discriminator)
        if world.rank == 0:
            stack.enter_context(_claimed(run, resolved, _origin(data, hints), chosen if retrain else []))
        world.wait()

        ours, team = world.assign(chosen)
        options = Options(checkpoint_seconds, tensorboard, plots=world.rank == 0)
        # A GPU has room for all levels at once. Cores that one level fills gain nothing by sharing.
        groups = [ours] if world.device.type == "cuda" else [[index] for index in ours]
        shares = [sum(resolved.levels[index].share for index in group) for group in groups]
        store, factories = Store(loaded.train, world.device), (generator, discriminator)
        stack.enter_context(torch.enable_grad())
        for group, share in zip(groups, shares):
            seconds = 60 * (minutes or DEFAULT_MINUTES) * share / sum(shares)
            budget = Budget(steps=steps) if steps else Budget(seconds=seconds)
            duels = [Duel(resolved, i, store, team, factories) for i in group if budget.used(_progress(run, i)) < 1]
            train_together([LevelLoop(run, duel, loaded.validation, options) for duel in duels], budget)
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


def _resolve(layers: Layers, data: Data) -> Config:
    labels = data.train.label_tensor()
    counts = [] if labels is None else np.bincount(labels.numpy(), minlength=len(data.classes)).tolist()
    facts = {"training_images": len(data.train), "fingerprint": data.train.fingerprint()}
    plain = data.train.has_plain_backgrounds()
    return layers.resolve(data.train.shape, classes=data.classes, class_counts=counts, plain_backgrounds=plain, **facts)


def _try_nets(config: Config, levels: list[int], *factories: nets.Factory | None) -> None:
    """A wrong name should be refused before the folder exists, not when its level's turn comes."""
    for index in levels:
        names = (config.levels[index].generator, config.levels[index].discriminator)
        for table, name, factory in zip((nets.GENERATORS, nets.DISCRIMINATORS), names, factories):
            nets.find(table, name, net_spec(config, index, 1), factory)


def _origin(data: Any, hints: Hints) -> dict[str, Any]:
    source = data if loader.is_name(data) else None
    if source is None and isinstance(data, (str, os.PathLike)):
        source = str(Path(data).expanduser().absolute())
    return {"source": source, "layout": hints.layout, "pixel_range": hints.pixel_range}


def _require_run_or_empty(run: Run) -> None:
    if run.record.exists():
        run.read()
    elif run.folder.is_file() or any(not path.name.startswith((".", "run.lock")) for path in run.folder.glob("*")):
        raise FileExistsError(f"{run.folder} is neither a run nor an empty folder")


def _differences(old: Config, new: Config, free_levels: list[int]) -> list[str]:
    def flat(config: Config) -> dict[str, Any]:
        values = config.model_dump(exclude={"levels"})
        for index, level in enumerate(config.levels):
            if index not in free_levels:
                values |= {f"level.{index}.{key}": value for key, value in level.model_dump(exclude={"share"}).items()}
        return values

    before, after = flat(old), flat(new)
    return [
        "the training images have changed" if key == "fingerprint" else f"{key} was {value} and is now {after[key]}"
        for key, value in before.items()
        if after.get(key, value) != value
    ]


@contextmanager
def _claimed(run: Run, config: Config, origin: dict[str, Any], afresh: list[int]) -> Iterator[None]:
    """Holds the folder against other trainers, once its record agrees with ours."""
    run.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run.folder / "run.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(f"another trainer is working in {run.folder}") from None
    with lock:
        trained = [index for index in range(MAX_LEVELS + 1) if run.checkpoint(index).exists()]
        free = [index for index in range(MAX_LEVELS + 1) if index in afresh or index not in trained]
        if trained and (changes := _differences(run.read()[0], config, free)):
            raise ValueError(
                f"{run.folder} was trained with other settings ({'; '.join(changes[:3])}); choose a new folder"
            )
        for index in afresh:
            for path in (run.checkpoint(index), run.log(index)):
                if path.exists():
                    names = (path.with_suffix(f".replaced-{number}{path.suffix}") for number in itertools.count(1))
                    path.rename(next(name for name in names if not name.exists()))
        run.write(config, origin)
        yield
