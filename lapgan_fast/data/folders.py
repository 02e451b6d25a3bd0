"""Folders of pictures, with or without subfolders for splits and for classes."""

import fnmatch
import os
import unicodedata
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np

from lapgan_fast.data import arrays, pictures
from lapgan_fast.data.pictures import Picture
from lapgan_fast.data.sources import Source, Split

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def _composed(name: str) -> str:
    """macOS stores accents as separate characters, and a name may not be UTF-8 at all."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def listing(root: Path) -> list[Path]:
    """The visible files under root, sorted. Links are followed, but no folder is read twice, and no run is read."""

    def fail(error: OSError) -> None:
        raise error

    found, seen = [], set()
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        if Path(folder).resolve() in seen or ("run.json" in names and any(fnmatch.filter(names, "level-*"))):
            subfolders.clear()
            continue
        seen.add(Path(folder).resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in _SYSTEM_FOLDERS)
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found, key=lambda path: _composed(str(path)).split(os.sep))  # noqa: PTH206


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in pictures.SUFFIXES


def _by_subfolder(root: Path, paths: list[Path]) -> dict[Path, list[Path]]:
    """Pictures that lie directly in root are under root itself."""
    groups = defaultdict(list)
    for path in paths:
        parts = path.parts[len(root.parts) :]
        groups[root / parts[0] if len(parts) > 1 else root].append(path)
    return groups


def _leave_out(paths: list[Path], reason: str) -> None:
    if paths:
        warnings.warn(
            f"left out {len(paths)} picture(s) outside the {reason} folders, such as {paths[0]}", stacklevel=2
        )


def _by_class(root: Path, paths: list[Path]) -> tuple[list[Path], list[str] | None]:
    groups = _by_subfolder(root, paths)
    loose = groups.pop(root, [])
    if len(groups) == 1 and not loose and len(_by_subfolder(*next(iter(groups.items())))) > 1:
        return _by_class(*groups.popitem())
    if len(loose) * 10 > len(paths):
        return paths, None
    _leave_out(loose, "class")
    return [path for group in groups.values() for path in group], [_composed(f.name) for f in groups for _ in groups[f]]


def _split(paths: list[Path], labels: np.ndarray | None = None) -> Split:
    return Split(lambda: (Picture(str(path), path) for path in paths), len(paths), labels)


def read_flat(paths: list[Path]) -> Source:
    """Every picture, whatever folder it is in."""
    return Source({"train": _split(paths)})


def read(root: Path, paths: list[Path]) -> Source:
    groups = _by_subfolder(root, paths)
    if len(groups) == 1 and root not in groups and next(iter(groups)).name.lower() not in SPLIT_NAMES:
        return read(*groups.popitem())  # An unpacked archive has one folder around everything.
    folders = {SPLIT_NAMES[f.name.lower()]: f for f in groups if f != root and f.name.lower() in SPLIT_NAMES}
    if "train" in folders:
        _leave_out([path for folder in groups if folder not in folders.values() for path in groups[folder]], "split")
        splits = {name: _by_class(folder, groups[folder]) for name, folder in folders.items()}
    else:
        splits = {name: _by_class(folder, groups.pop(folder)) for name, folder in folders.items()}
        if groups:
            splits["train"] = _by_class(root, [path for group in groups.values() for path in group])
    known = set(splits.get("train", (None, None))[1] or ())
    # Held-out pictures in folders such as test/unknown have no labels.
    named = {name: names for name, (_, names) in splits.items() if names and len(known) > 1 and set(names) <= known}
    labels, classes = arrays.numbered(named)
    return Source({name: _split(members, labels.get(name)) for name, (members, _) in splits.items()}, classes)
