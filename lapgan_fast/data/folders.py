"""What the subfolders of a folder or a zip of pictures mean: which are splits, and which are classes."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from lapgan_fast import terminal
from lapgan_fast.data import label_files, pictures, split_names
from lapgan_fast.data.trees import Name, Tree

# Up to this share of the pictures may lie beside the class folders as strays. With more, there are no classes.
_MOST_STRAYS = 0.1
_SELDOM_CLASSES = ("test", "val", "validation")


class Member(NamedTuple):
    name: Name
    rest: Name  # the name without any folder that only gives the split
    label: int | str | None = None


def is_picture(name: Name) -> bool:
    return os.path.splitext(name[-1])[1].lower() in pictures.SUFFIXES  # noqa: PTH122 (a Path costs ten times more)


def leave_out(names: list[Name], reason: str) -> None:
    if names:
        shown = terminal.some_of(["/".join(name) for name in names], 3)
        warnings.warn(f"left out {len(names):,} file(s) {reason}: {shown}", stacklevel=2)


def _by_subfolder(names: list[Name], depth: int) -> tuple[dict[str, list[Name]], list[Name]]:
    """The names in each subfolder of the folder at this depth, and those that lie in that folder itself."""
    groups, loose = defaultdict[str, list[Name]](list), list[Name]()
    for name in names:
        (groups[name[depth]] if len(name) > depth + 1 else loose).append(name)
    return groups, loose


def _assign_splits(tree: Tree, names: list[Name], depth: int) -> Iterator[tuple[str | None, Member]]:
    """Each picture's split, or None to leave it out. Splits may lie above the classes or inside each of them."""
    groups, loose = _by_subfolder(names, depth)
    siblings = {folder: set(_by_subfolder(inside, depth + 1)[0]) for folder, inside in groups.items()}
    splits = split_names.split_folders(siblings, str(tree.root.joinpath(*names[0][:depth])))
    has_train = "train" in splits.values()
    yield from ((None if has_train else "train", Member(name, name)) for name in loose)
    for folder, inside in groups.items():
        if folder in splits:
            # In trainA and trainB, the folder gives the class too.
            gives_class = not siblings[folder] and list(splits.values()).count(splits[folder]) > 1
            for name in inside:
                yield splits[folder], Member(name, name if gives_class else (*name[:depth], *name[depth + 1 :]))
        elif has_train:
            yield from ((None, Member(name, name)) for name in inside)
        else:
            yield from _assign_splits(tree, inside, depth + 1)


def _class_depth(rests: list[Name]) -> int:
    """Folders that wrap everything, as an unpacked archive has, are not classes."""
    depth = 0
    while True:
        groups, loose = _by_subfolder(rests, depth)
        if loose or len(groups) != 1 or not _by_subfolder(rests, depth + 1)[0]:
            return depth
        depth += 1


def _labelled_by_folder(members: list[Member]) -> list[Member]:
    depth = _class_depth([member.rest for member in members])
    strays = [member.name for member in members if len(member.rest) == depth + 1]
    if len(strays) > _MOST_STRAYS * len(members):
        return members
    leave_out(strays, "outside the class folders")
    return [member._replace(label=member.rest[depth]) for member in members if len(member.rest) > depth + 1]


def _labelled_by_known_folder(members: list[Member], classes: set[int | str | None]) -> list[Member]:
    """For held-out pictures. Those in folders such as test/unknown have no labels."""
    known = [next((folder for folder in member.rest[:-1] if folder in classes), None) for member in members]
    return [member._replace(label=label) for member, label in zip(members, known)]


def arrange(tree: Tree, names: list[Name], find_classes: bool, read_label_files: bool) -> dict[str, list[Member]]:
    """The pictures of each split, in the order of their names."""
    assigned: dict[str | None, list[Member]] = defaultdict(list)
    for split, member in sorted(_assign_splits(tree, names, 0), key=lambda pair: pair[1].name):
        assigned[split].append(member)
    leave_out([member.name for member in assigned.pop(None, [])], "outside the split folders")
    splits = {split: members for split, members in assigned.items() if split is not None}
    if read_label_files and "train" in splits and (labels := label_files.read(tree)) is not None:
        return {split: [m._replace(label=labels.get(m.name)) for m in members] for split, members in splits.items()}
    if not find_classes or "train" not in splits:
        return splits
    train = _labelled_by_folder(splits.pop("train"))
    classes = {member.label for member in train}
    for name in sorted(str(name) for name in classes if str(name).lower() in _SELDOM_CLASSES):
        warnings.warn(
            f"{name} is taken for a class; to hold it out, put the other classes in a folder train", stacklevel=2
        )
    return {"train": train} | {split: _labelled_by_known_folder(members, classes) for split, members in splits.items()}
