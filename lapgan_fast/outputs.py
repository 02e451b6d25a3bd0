"""The one rule for where a command may write: never over an input, the training data, or a run's or study's files."""

import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path

from lapgan_fast import runs

# For the file that marks a run or a study, the patterns of the names that belong to it in the same folder.
_RESERVED_NAMES = {
    "run.json": (
        *("run.json", "run.lock", "level-*", "best.*safetensors", "images.npz"),
        *("retraining.json", "validation.json", "losses.png", "samples.png"),
    ),
    "study.sqlite": ("study.sqlite*", "answers.csv", "report.html"),
}
_RUN_SUBFOLDERS = ("grids", "tensorboard")
# The loader never reads such files from a folder, so adding one does not change the folder's data.
_HARMLESS_SUFFIXES = (".npy", ".html", ".onnx")


def check(out: Path, inputs: Iterable[str | os.PathLike[str] | None] = (), run_folders: Iterable[Path] = ()) -> None:
    """Raise if writing `out` would harm an input, the training data of one of the runs, or any run or study."""
    _check_not_reserved(out)
    for given in inputs:
        if given is not None:
            _check_against(out, Path(given).expanduser(), "an input")
    for folder in run_folders:
        _, origin = runs.Run(folder).read()
        source = origin.get("source")
        if source and Path(source).is_absolute():  # Anything else is the name of a built-in data set.
            _check_against(out, Path(source), f"the training data of {folder}")


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").exists()


def _check_not_reserved(out: Path) -> None:
    """Raise if `out` is a name that a run or a study keeps for itself."""
    target = out.resolve()
    for marker, patterns in _RESERVED_NAMES.items():
        is_reserved = any(fnmatch.fnmatch(target.name.lower(), pattern) for pattern in patterns)
        if is_reserved and (target.parent / marker).exists():
            raise ValueError(f"{out} would replace a file of the {Path(marker).stem} in {target.parent}")
    if any(folder.name in _RUN_SUBFOLDERS and _is_run(folder.parent) for folder in (target, *target.parents)):
        raise ValueError(f"{out} would go among a run's own files")


def _check_against(out: Path, source: Path, role: str) -> None:
    """Raise if `out` is `source`, or would be read as a part of it. `role` says in the message what `source` is."""
    if not source.exists():
        return
    if out.exists() and out.samefile(source):
        raise ValueError(f"{out} would replace {role}")
    if out.suffix.lower() in _HARMLESS_SUFFIXES:
        return
    # If `out` is a link, neither the file that it leads to nor the link itself may lie in the data.
    for target in (out.resolve(), out.parent.resolve() / out.name):
        if _is_read_from(target, source.resolve()):
            raise ValueError(f"{out} would change {role}, the folder {source}; write it somewhere else")


def _is_read_from(path: Path, root: Path) -> bool:
    """Return whether the loader would reach `path` from the folder `root`. It skips runs and hidden folders."""
    if root not in path.parents:
        return False
    folders_between = path.parents[: path.parents.index(root)]
    return not any(_is_run(folder) or folder.name.startswith(".") for folder in folders_between)
