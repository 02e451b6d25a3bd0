"""Taking hold of a run folder for training: the lock, the check of its settings, and starting levels afresh."""

import itertools
import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from lapgan_fast import files
from lapgan_fast.config import GENERATOR_SETTINGS, Config
from lapgan_fast.data.manifest import Manifest
from lapgan_fast.pyramid.ops import MAX_LEVELS
from lapgan_fast.runs import Run

# These follow from the data, which the manifest checks.
_NOT_SETTINGS = {"levels", "fingerprint", "training_images", "class_counts"}
_RETRAINING_FORMAT = 1


def require_run_or_empty(run: Run) -> None:
    if run.record.exists():
        run.read()
    elif run.folder.is_file() or any(not path.name.startswith((".", "run.lock")) for path in run.folder.glob("*")):
        raise FileExistsError(f"{run.folder} is neither a run nor an empty folder")


def trained_levels(run: Run) -> list[int]:
    return [index for index in range(MAX_LEVELS + 1) if run.checkpoint(index).exists()]


def _differences(old: Config, new: Config, levels: list[int], packed: Collection[int] = ()) -> list[str]:
    """In the settings of the cascade and of these levels."""

    def flat(config: Config) -> dict[str, Any]:
        values = config.model_dump(exclude=_NOT_SETTINGS)
        for index, level in enumerate(config.levels):
            if index in levels:
                # A packed level holds nothing but its generator, so its other settings may change.
                fixed = level.model_dump(include=GENERATOR_SETTINGS if index in packed else None, exclude={"share"})
                values |= {f"level.{index}.{key}": value for key, value in fixed.items()}
        return values

    before, after = flat(old), flat(new)
    return [
        f"{key} was {value} and is now {after[key]}" for key, value in before.items() if after.get(key, value) != value
    ]


def require_same_settings(run: Run, config: Config, afresh: list[int]) -> None:
    kept = [index for index in trained_levels(run) if index not in afresh]
    packed = [index for index in kept if run.is_packed(index)]
    if trained_levels(run) and (changes := _differences(run.read()[0], config, kept, packed)):
        raise ValueError(f"{run.folder} was trained with other settings ({'; '.join(changes[:3])}); {run.way_on()}")


def _unfinished_retraining(run: Run) -> list[int]:
    return json.loads(run.retraining.read_bytes())["levels"] if run.retraining.exists() else []


def _name_to_set_aside(path: Path) -> Path:
    names = (path.with_suffix(f".replaced-{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _forget_best_of_untrained_levels(run: Run, config: Config) -> None:
    """Before they get new checkpoints, which would make their old best weights count again."""
    if len(trained_levels(run)) < len(config.levels) and (best := run.read_best()) is not None:
        with files.replacing(_name_to_set_aside(run.best)) as partial:
            shutil.copy(run.best, partial)
        run.save_best(best)


def _start_afresh(run: Run, config: Config, levels: list[int]) -> None:
    """Sets the levels' files aside, unless this is the same retraining as one that was interrupted."""
    unfinished = _unfinished_retraining(run)
    for index in levels:
        if index in unfinished and not _differences(run.read()[0], config, [index]):
            continue
        for path in (run.checkpoint(index), run.log(index)):
            if path.exists():
                path.rename(_name_to_set_aside(path))
    _note_retraining(run, sorted({*unfinished, *levels}))


def _note_retraining(run: Run, levels: list[int]) -> None:
    if levels:
        files.write_text(run.retraining, json.dumps({"format": _RETRAINING_FORMAT, "levels": levels}))
    else:
        run.retraining.unlink(missing_ok=True)


@contextmanager
def claimed(
    run: Run, config: Config, origin: dict[str, Any], manifest: Manifest, levels: list[int], retrain: bool
) -> Iterator[None]:
    """Holds the folder against other trainers while `levels` are trained, once its record agrees with ours."""
    with files.writing(run.folder):
        run.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run.folder / "run.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(f"another trainer is working in {run.folder}") from None
    with lock:
        require_same_settings(run, config, levels if retrain else [])
        for leftover in run.folder.glob(files.PARTIAL_PATTERN):
            leftover.unlink(missing_ok=True)
        if not run.record.exists():
            run.write(config, origin)  # First, since any other file would make this a folder that is not a run.
        if retrain:
            _start_afresh(run, config, levels)
        _forget_best_of_untrained_levels(run, config)
        manifest.save(run.manifest)
        run.write(config, origin)
        yield
        _note_retraining(run, [index for index in _unfinished_retraining(run) if index not in levels])
