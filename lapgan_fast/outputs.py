"""The one rule for where a command may write: never over an input, the training data, or a run's or study's files."""

import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path

from lapgan_fast import runs

# A file that marks a kind of folder, and the names that belong to that kind.
_OWNED = {
    "run.json": (
        *("run.json", "run.lock", "level-*", "best.*safetensors", "images.npz"),
        *("retraining.json", "validation.json", "losses.png", "samples.png"),
    ),
    "study.sqlite": ("study.sqlite*", "answers.csv", "report.html"),
}
_RUN_SUBFOLDERS = ("grids", "tensorboard")
# The loader never reads these from a folder, so they do not change its data.
_NEVER_DATA = (".npy", ".html", ".onnx")


def check(out: Path, inputs: Iterable[str | os.PathLike[str] | None] = (), run_folders: Iterable[Path] = ()) -> None:
    """Raise if writing `out` would harm one of the inputs, the data of one of the runs, or any run or study."""
    target = out.resolve()
    for marker, patterns in _OWNED.items():
        if (target.parent / marker).exists() and any(fnmatch.fnmatch(target.name.lower(), p) for p in patterns):
            raise ValueError(f"{out} would replace a file of the {Path(marker).stem} in {target.parent}")
    if any(folder.name in _RUN_SUBFOLDERS and _is_run(folder.parent) for folder in (target, *target.parents)):
        raise ValueError(f"{out} would go among a run's own files")
    for given in inputs:
        if given is not None:
            _check_against(out, Path(given).expanduser(), "an input")
    for folder in run_folders:
        source = runs.Run(folder).read()[1].get("source")
        if source and Path(source).is_absolute():  # Anything else is the name of a data set.
            _check_against(out, Path(source), f"the training data of {folder}")


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").exists()


def _check_against(out: Path, source: Path, role: str) -> None:
    if not source.exists():
        return
    if out.exists() and out.samefile(source):
        raise ValueError(f"{out} would replace {role}")
    # A link in the folder counts as its picture, and so does a file that is reached through a link to the folder.
    for target in (out.resolve(), out.parent.resolve() / out.name):
        folders = [folder for folder in target.parents if folder.is_relative_to(source.resolve())]
        skipped = any(_is_run(folder) or folder.name.startswith(".") for folder in folders[:-1])
        if folders and not skipped and out.suffix.lower() not in _NEVER_DATA:
            raise ValueError(f"{out} would change {role}, the folder {source}; write it somewhere else")
