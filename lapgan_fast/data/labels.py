"""Turning a source's labels, which may be names or any integers, into positions in one list of classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lapgan_fast.data.images import UNLABELLED


def _one_per_image(values: np.ndarray) -> np.ndarray:
    """Return the labels as integers or strings [N]."""
    has_fractions = values.dtype.kind == "f" and (values % 1 != 0).any()
    if values.size != len(values) or has_fractions:
        raise ValueError(f"labels must be one integer or name per image, not {values.dtype} {list(values.shape)}")
    return values.ravel().astype(int) if values.dtype.kind in "bf" else values.ravel()


def number_labels(labels: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return each split's labels as positions in the sorted list of all splits' classes, and that list."""
    if not labels:
        return {}, []
    labels = {split: _one_per_image(values) for split, values in labels.items()}
    classes = np.unique(np.concatenate(list(labels.values())))
    positions = {split: np.searchsorted(classes, values) for split, values in labels.items()}
    return positions, classes.astype(str).tolist()


def number_optional_labels(labels: dict[str, list[Any]]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Do as `number_labels`, where a label may be None. Such a label becomes UNLABELLED."""
    present = {split: [label for label in values if label is not None] for split, values in labels.items()}
    positions, classes = number_labels({split: np.asarray(values) for split, values in present.items() if values})
    result = {split: np.full(len(values), UNLABELLED) for split, values in labels.items()}
    for split in positions:
        is_present = [label is not None for label in labels[split]]
        result[split][is_present] = positions[split]
    return result, classes


def name_classes(classes: list[str], names: Sequence[Any]) -> list[str]:
    """Return the name of each class if all are positions in `names`, and otherwise the classes as they are."""
    if all(number.isdigit() and int(number) < len(names) for number in classes):
        return [str(names[int(number)]) for number in classes]
    return classes
