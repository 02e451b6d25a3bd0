"""Turning the classes that a user asks a cascade for, by name or by number, into positions in `config.classes`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import terminal
from lapgan_fast.config import Config

Labels = int | str | Sequence[int | str] | Tensor | np.ndarray | None

_MOST_CLASSES_LISTED = 100  # An error lists all of CIFAR-100's classes, but does not fill the screen with ImageNet's.


def class_positions(config: Config, labels: Labels, n: int) -> Tensor | None:
    """Return the int64 position [n] of each image's class, or None if no labels were given.

    `labels` is one class for all the images, or a class for each.
    """
    if labels is None:
        return None
    if not config.classes:
        raise ValueError("this model has no classes")
    given: Any = labels.tolist() if hasattr(labels, "tolist") else labels
    one_for_all = isinstance(given, (int, str, float))
    if one_for_all:
        given = [given]

    position_of = _positions_by_label(config.classes)
    try:
        positions = [position_of[label] for label in given]
    except KeyError as error:
        known = terminal.some_of(config.classes, _MOST_CLASSES_LISTED)
        raise ValueError(f"there is no class {error}; the classes are {known}") from None
    untrained = [config.classes[position] for position in set(positions) if not config.class_counts[position]]
    if untrained:
        raise ValueError(f"the model was trained on no image of {terminal.some_of(untrained)}")
    if not one_for_all and len(positions) != n:
        raise ValueError(f"labels must be one class or {n}, not {len(positions)}")
    return torch.tensor(positions, dtype=torch.int64).expand(n)


def _positions_by_label(classes: Sequence[str]) -> dict[int | str, int]:
    """Where classes are named by numbers, a number means the class of that name. Otherwise it is a position."""
    by_name: dict[int | str, int] = {name: position for position, name in enumerate(classes)}
    numeric_names = [name for name in classes if name.removeprefix("-").isdecimal()]
    if not numeric_names:
        return by_name | {position: position for position in range(len(classes))}
    # The shortest spelling comes last, so that 7 means "7" and not "007" if there are both.
    longest_first = sorted(numeric_names, key=len, reverse=True)
    return by_name | {int(name): by_name[name] for name in longest_first}
