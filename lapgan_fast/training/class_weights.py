"""Adapting a trained net's weights to another list of classes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lapgan_fast import nets
from lapgan_fast.nets.spec import Spec
from lapgan_fast.runs import Weights


def with_classes(
    weights: Weights, build: nets.Factory, spec: Spec, old_classes: Sequence[str], new_classes: Sequence[str]
) -> Weights:
    """Return the weights of the net `build(spec)`, which has `new_classes`, from those that it had for `old_classes`.

    A class keeps its weights by name, and a new one starts as the mean of the old ones. To find the axis of a tensor
    that holds the classes, the net is built again with one class more. The classes must come last along that axis.
    """
    fresh = build(spec).state_dict()
    if tuple(old_classes) == tuple(new_classes):
        return {name: weights[name].to(tensor.dtype) for name, tensor in fresh.items()}
    with_one_more = build(replace(spec, classes=len(new_classes) + 1)).state_dict()
    adapted = {}
    for name, tensor in fresh.items():
        if name not in weights:  # The old net had no classes, and only nets with classes have this tensor.
            adapted[name] = tensor
            continue
        trained = weights[name].to(tensor.dtype)
        sides = zip(tensor.shape, with_one_more[name].shape)
        class_axes = [axis for axis, (side, larger_side) in enumerate(sides) if side != larger_side]
        if old_classes and new_classes and class_axes:
            trained = _reordered(trained, class_axes[0], old_classes, new_classes)
        adapted[name] = _cut_or_padded(trained, tensor.shape)
    return adapted


def _reordered(tensor: Tensor, axis: int, old_classes: Sequence[str], new_classes: Sequence[str]) -> Tensor:
    """Replace the old classes' slices, which end `axis`, with those of the new classes."""
    first_class = tensor.shape[axis] - len(old_classes)
    others, by_class = tensor.movedim(axis, 0).tensor_split([first_class])
    slices = [by_class[old_classes.index(name)] if name in old_classes else by_class.mean(0) for name in new_classes]
    return torch.cat([others, torch.stack(slices)]).movedim(0, axis)


def _cut_or_padded(tensor: Tensor, shape: torch.Size) -> Tensor:
    """A net that loses its classes drops the inputs that took them, and one that gains classes starts those at zero."""
    common = tuple(slice(min(sides)) for sides in zip(tensor.shape, shape))
    fitted = tensor.new_zeros(shape)
    fitted[common] = tensor[common]
    return fitted
