"""What the subfolders of a folder or a zip of pictures mean: which are splits, and which are classes."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from lapgan_fast import terminal
from lapgan_fast.data import label_files, pictures, split_names
from lapgan_fast.data.label_files import Label
from lapgan_fast.data.trees import Name, Tree

# Up to this share of the pictures may lie beside the class folders, as a logo or a preview does, and are left out.
# With more, leaving them out would lose real data, so the set has no classes instead.
_MOST_STRAY_SHARE = 0.1
# A class of one of these names was probably meant as a split, so it gets a warning.
_UNLIKELY_CLASSES = ("test", "val", "validation")


class PictureFile(NamedTuple):
    name: Name
    name_in_split: Name  # the name without the folder that gives its split
    label: Label = None


def is_picture(name: Name) -> bool:
    return os.path.splitext(name[-1])[1].lower() in pictures.SUFFIXES  # noqa: PTH122 (a Path costs ten times more)


def warn_left_out(names: list[Name], reason: str) -> None:
    """Warn that these files are not used, if there are any."""
    if names:
        examples = terminal.some_of(["/".join(name) for name in names], terminal.FEW_NAMES)
        warnings.warn(f"left out {len(names):,} file(s) {reason}: {examples}", stacklevel=2)


def arrange(tree: Tree, names: list[Name], find_classes: bool, read_label_files: bool) -> dict[str, list[PictureFile]]:
    """Return the pictures of each split, in the order of their names.

    Labels come from a file of labels if there is one and we `read_label_files`, and otherwise from the subfolders if
    we `find_classes`.
    """
    splits: dict[str, list[PictureFile]] = {}
    outside = []
    for split, file in sorted(_assign_splits(tree, names, depth=0), key=lambda pair: pair[1].name):
        if split is None:
            outside.append(file.name)
        else:
            splits.setdefault(split, []).append(file)
    warn_left_out(outside, "outside the split folders")
    if "train" not in splits:
        return splits

    listed = label_files.read(tree) if read_label_files else None
    if listed is not None:
        return {split: [file._replace(label=listed.get(file.name)) for file in splits[split]] for split in splits}
    if not find_classes:
        return splits

    train = _labelled_by_folder(splits.pop("train"))
    classes = {file.label for file in train}
    for name in sorted(map(str, classes)):
        if name.lower() in _UNLIKELY_CLASSES:
            remedy = "to hold it out, put the other classes in a folder train"
            warnings.warn(f"{name} is taken for a class; {remedy}", stacklevel=2)
    held_out = {split: _labelled_by_known_folder(files, classes) for split, files in splits.items()}
    return {"train": train} | held_out


def _by_subfolder(names: list[Name], depth: int) -> tuple[dict[str, list[Name]], list[Name]]:
    """Group the files of a folder that lies `depth` below the root.

    Return the names within each of its subfolders, and the loose names, which lie in the folder itself.
    """
    subfolders = defaultdict(list)
    loose = []
    for name in names:
        if len(name) > depth + 1:
            subfolders[name[depth]].append(name)
        else:
            loose.append(name)
    return subfolders, loose


def _subfolder_names(names: list[Name], depth: int) -> set[str]:
    return {name[depth] for name in names if len(name) > depth + 1}


def _assign_splits(tree: Tree, names: list[Name], depth: int) -> Iterator[tuple[str | None, PictureFile]]:
    """Yield each picture of one folder with its split, or with None if it is to be left out.

    Splits may lie above the classes or inside each of them, so the search goes down until it meets a training folder.
    """
    subfolders, loose = _by_subfolder(names, depth)
    children = {folder: _subfolder_names(inside, depth + 1) for folder, inside in subfolders.items()}
    where = tree.root.joinpath(*names[0][:depth])
    split_of = split_names.split_folders(children, str(where))
    folders_per_split = Counter(split_of.values())
    has_train_folder = "train" in folders_per_split

    for name in loose:
        yield None if has_train_folder else "train", PictureFile(name, name)
    for folder, inside in subfolders.items():
        if folder in split_of:
            split = split_of[folder]
            # In trainA and trainB, the folder gives the class too, so it stays in the name.
            gives_class = not children[folder] and folders_per_split[split] > 1
            for name in inside:
                name_in_split = name if gives_class else (*name[:depth], *name[depth + 1 :])
                yield split, PictureFile(name, name_in_split)
        elif has_train_folder:
            yield from ((None, PictureFile(name, name)) for name in inside)
        else:
            yield from _assign_splits(tree, inside, depth + 1)


def _class_depth(names: list[Name]) -> int:
    """Return the depth of the class folders. Folders that wrap everything, as in an unpacked archive, are skipped."""
    depth = 0
    while True:
        subfolders, loose = _by_subfolder(names, depth)
        is_wrapper = not loose and len(subfolders) == 1 and _subfolder_names(names, depth + 1)
        if not is_wrapper:
            return depth
        depth += 1


def _labelled_by_folder(files: list[PictureFile]) -> list[PictureFile]:
    """Label the training pictures by their class folders, or leave all unlabelled if too many lie outside those."""
    depth = _class_depth([file.name_in_split for file in files])
    strays = [file.name for file in files if len(file.name_in_split) == depth + 1]
    if len(strays) > _MOST_STRAY_SHARE * len(files):
        return files
    warn_left_out(strays, "outside the class folders")
    return [file._replace(label=file.name_in_split[depth]) for file in files if len(file.name_in_split) > depth + 1]


def _labelled_by_known_folder(files: list[PictureFile], classes: set[Label]) -> list[PictureFile]:
    """Label held-out pictures by the first of their folders that is a class. Those in test/unknown get no label."""

    def label(file: PictureFile) -> Label:
        return next((folder for folder in file.name_in_split[:-1] if folder in classes), None)

    return [file._replace(label=label(file)) for file in files]
