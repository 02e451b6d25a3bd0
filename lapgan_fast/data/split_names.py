"""Which folders and files are splits. A name alone does not settle it, since `train` is also a class of vehicle."""

import re
from collections.abc import Mapping

from lapgan_fast import terminal

# The words of Hugging Face's convention. One counts where it stands between characters that are not letters.
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def _words(name: str) -> list[str]:
    """Of "seg_train", "train2017" and "trainA" alike."""
    return [word.lower() for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])", name)]


def split_in(name: str) -> str | None:
    """The split that the last such word in a name stands for."""
    return next((SPLIT_WORDS[word] for word in reversed(_words(name)) if word in SPLIT_WORDS), None)


def _are_a_pair(names: Mapping[str, str]) -> bool:
    return "train" in names.values() and len(set(names.values())) > 1


def split_folders(siblings: Mapping[str, set[str]], where: str) -> dict[str, str]:
    """The split of each sibling folder that is one, given the names of each sibling's own subfolders.

    Folders are splits when there is evidence besides a name: a training folder and a held-out one side by side, no
    other folder beside them, or subfolders that repeat the classes. Otherwise they are classes like their siblings.
    """
    named = {name: split for name in siblings if (split := split_in(name))}
    if _are_a_pair(named) and len(siblings) < 2 * len(named):
        return named
    # Among many folders, "bullet train" and "test tube" are classes. Names count only if they differ by the word alone.
    rests = {name: tuple(word for word in _words(name) if word not in SPLIT_WORDS) for name in named}
    for rest in sorted(set(rests.values())):
        alike = {name: split for name, split in named.items() if rests[name] == rest}
        if _are_a_pair(alike):
            if all(len(siblings[name]) > 1 for name, split in alike.items() if split == "train"):
                return alike
            raise _doubt(alike, siblings, where)
    bare = {name: split for name, split in named.items() if name.lower() in SPLIT_WORDS}
    others = siblings.keys() - bare.keys()
    inside = {subfolder for name in bare for subfolder in siblings[name]}
    if not others or inside & others:
        return bare
    inside_others = {subfolder for name in others for subfolder in siblings[name]}
    if len(inside) > 1 and (not inside_others or inside & inside_others):
        raise _doubt(bare, siblings, where)
    return {}


def _doubt(doubtful: Mapping[str, str], siblings: Mapping[str, set[str]], where: str) -> ValueError:
    others = terminal.some_of(sorted(siblings.keys() - doubtful.keys()))
    return ValueError(
        f"in {where}, {' and '.join(doubtful)} could be splits, or classes like {others}. Put the training pictures "
        "in one folder named train, and any held-out ones in a folder named test beside it"
    )
