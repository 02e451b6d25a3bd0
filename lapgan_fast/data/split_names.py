"""Which folders and files are splits. A name alone does not settle it, since `train` is also a class of vehicle."""

import re
from collections.abc import Mapping

from lapgan_fast import terminal

# The words of Hugging Face's convention, and the split that each stands for.
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
# A word is a run of small letters, perhaps after one capital, or a run of capitals. So each of "seg_train",
# "train2017" and "trainA" has the word "train", and "strain" does not.
_WORD = re.compile(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])")


def split_in(name: str) -> str | None:
    """Return the split that a word of the name stands for, or None. Of several such words, the last counts."""
    return next((SPLIT_WORDS[word] for word in reversed(_words(name)) if word in SPLIT_WORDS), None)


def split_folders(siblings: Mapping[str, set[str]], where: str) -> dict[str, str]:
    """Return the split of each folder that is one.

    `siblings` has the folders that stand side by side in the folder `where`, each with the names of its own subfolders.
    Folders are splits only when there is evidence besides a name. Otherwise they are classes like their siblings. If
    both readings are likely, this raises an error.
    """
    candidates = {name: split for name in siblings if (split := split_in(name))}

    # A training folder and a held-out one stand side by side, and most of the folders are named like splits.
    if _has_train_and_held_out(candidates) and len(candidates) > len(siblings) / 2:
        return candidates

    # Among many folders, "bullet train" and "test tube" are classes. There, such a pair counts only if the two names
    # differ by the split's word alone, and the training folder has classes of its own.
    other_words = {name: tuple(word for word in _words(name) if word not in SPLIT_WORDS) for name in candidates}
    for words in sorted(set(other_words.values())):
        alike = {name: split for name, split in candidates.items() if other_words[name] == words}
        if _has_train_and_held_out(alike):
            if all(len(siblings[name]) > 1 for name, split in alike.items() if split == "train"):
                return alike
            raise _ambiguity_error(alike, siblings, where)

    # With no pair, a name must be the word alone. The folder is then a split if no other stands beside it, or if its
    # subfolders repeat its siblings, as in cats/ dogs/ test/{cats,dogs}.
    bare = {name: split for name, split in candidates.items() if name.lower() in SPLIT_WORDS}
    others = siblings.keys() - bare.keys()
    inside_bare = {subfolder for name in bare for subfolder in siblings[name]}
    if not others or inside_bare & others:
        return bare

    # It may also be one if it seems to hold classes, and its siblings hold the same ones or none.
    inside_others = {subfolder for name in others for subfolder in siblings[name]}
    if len(inside_bare) > 1 and (not inside_others or inside_bare & inside_others):
        raise _ambiguity_error(bare, siblings, where)
    return {}


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _has_train_and_held_out(split_of: Mapping[str, str]) -> bool:
    splits = set(split_of.values())
    return "train" in splits and len(splits) > 1


def _ambiguity_error(ambiguous: Mapping[str, str], siblings: Mapping[str, set[str]], where: str) -> ValueError:
    others = terminal.some_of(sorted(siblings.keys() - ambiguous.keys()))
    return ValueError(
        f"in {where}, {' and '.join(ambiguous)} could be splits, or classes like {others}. Put the training pictures "
        "in one folder named train, and any held-out ones in a folder named test beside it"
    )
