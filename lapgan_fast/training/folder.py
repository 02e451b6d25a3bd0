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
from lapgan_fast.runs import Run

# The levels are compared one by one. The other fields follow from the data, which the manifest checks.
_NOT_SETTINGS = {"levels", "fingerprint", "training_images", "class_counts"}
_RETRAINING_FORMAT = 1
_MOST_DIFFERENCES_LISTED = 3  # The error has to fit on one line.


def require_run_or_empty(run: Run) -> None:
    """Raise unless the folder is a readable run, is empty apart from hidden files and a lock, or does not exist."""
    if run.record.exists():
        run.read()
    elif run.folder.is_file() or any(not path.name.startswith((".", "run.lock")) for path in run.folder.glob("*")):
        raise FileExistsError(f"{run.folder} is neither a run nor an empty folder")


def _fixed_settings(config: Config, levels: list[int], generator_only: Collection[int]) -> dict[str, Any]:
    """Return the settings of the cascade and of these levels that resuming must not change, in one flat table."""
    values = config.model_dump(exclude=_NOT_SETTINGS)
    for level, settings in enumerate(config.levels):
        if level in levels:
            # If a level's checkpoint holds nothing but its generator, its other settings may change.
            included = GENERATOR_SETTINGS if level in generator_only else None
            fixed = settings.model_dump(include=included, exclude={"share"})
            values |= {f"level.{level}.{key}": value for key, value in fixed.items()}
    return values


def _differences(old: Config, new: Config, levels: list[int], generator_only: Collection[int] = ()) -> list[str]:
    """Describe each fixed setting of the cascade, or of these levels, that has changed."""
    before = _fixed_settings(old, levels, generator_only)
    after = _fixed_settings(new, levels, generator_only)
    changed = [key for key in before if key in after and after[key] != before[key]]
    return [f"{key} was {before[key]} and is now {after[key]}" for key in changed]


def _require_same_settings(run: Run, config: Config, afresh: list[int]) -> None:
    trained = run.trained_levels()
    if not trained:
        return
    kept = [level for level in trained if level not in afresh]
    generator_only = [level for level in kept if run.has_only_generator(level)]
    stored, _ = run.read()
    if changes := _differences(stored, config, kept, generator_only):
        listed = "; ".join(changes[:_MOST_DIFFERENCES_LISTED])
        raise ValueError(f"{run.folder} was trained with other settings ({listed}); {run.advice_to_use_init()}")


def _unfinished_retraining(run: Run) -> list[int]:
    """Return the levels whose retraining was interrupted."""
    return json.loads(run.retraining.read_bytes())["levels"] if run.retraining.exists() else []


def _name_to_set_aside(path: Path) -> Path:
    names = (path.with_suffix(f".replaced-{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _forget_best_of_untrained_levels(run: Run, config: Config) -> None:
    """Drop the best weights of levels that have no checkpoint, before a new checkpoint makes them count again."""
    if len(run.trained_levels()) < len(config.levels) and (best := run.read_best()) is not None:
        with files.replacing(_name_to_set_aside(run.best)) as partial:
            shutil.copy(run.best, partial)
        run.save_best(best)  # read_best has left those levels out.


def _start_afresh(run: Run, config: Config, levels: list[int]) -> None:
    """Set the levels' files aside, unless this is the same retraining as one that was interrupted."""
    unfinished = _unfinished_retraining(run)
    for level in levels:
        if level in unfinished and not _differences(run.read()[0], config, [level]):
            continue
        for path in (run.checkpoint(level), run.log(level)):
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
    """Lock the folder while `levels` are trained. On entry, check its stored settings and update its record."""
    with files.writing(run.folder):
        run.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(run.folder / "run.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(f"another trainer is working in {run.folder}") from None
    with lock:
        _require_same_settings(run, config, afresh=levels if retrain else [])
        for leftover in run.folder.glob(files.PARTIAL_PATTERN):
            leftover.unlink(missing_ok=True)
        if not run.record.exists():
            # This comes first, since after a crash any other file would make this a folder that is not a run.
            run.write(config, origin)
        if retrain:
            _start_afresh(run, config, levels)
        _forget_best_of_untrained_levels(run, config)
        manifest.save(run.manifest)
        run.write(config, origin)
        yield
        _note_retraining(run, [level for level in _unfinished_retraining(run) if level not in levels])
