"""A program bound to the shapes, strides and types of one call. All validation of tensors happens here."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lapgan_fast import _core, backends
from lapgan_fast.pyramid.programs import ABSENT, Program, Recipe

MAX_ROW = 2**30  # Tables hold 32-bit positions.

# A back end's form of a layout. It takes the inputs followed by the empty outputs, and a gain for the last step,
# and returns the loss if there is one.
Runner = Callable[[list[torch.Tensor], torch.Tensor | None], torch.Tensor | None]


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Slot(NamedTuple):
    """Planes [outer, inner, height, width * channels] with contiguous rows. Strides count elements."""

    dtype: torch.dtype
    height: int
    width: int
    outer_stride: int
    inner_stride: int
    row_stride: int


class Layout(NamedTuple):
    recipe: Recipe
    program: Program
    device: torch.device
    outer: int
    inner: int
    channels: int  # interleaved in each row; 1 unless the images are channels-last
    slots: tuple[Slot, ...]
    wide: bool  # whether the arithmetic is float64
    copies: tuple[tuple[int, tuple[int, ...]], ...]  # inputs that must first be copied, and to which strides
    outputs: tuple[Spec, ...]

    @property
    def rounds(self) -> bool:
        return not self.recipe.dtype.is_floating_point

    @property
    def arithmetic(self) -> torch.dtype:
        return torch.float64 if self.wide else torch.float32

    def native(self) -> _core.Layout:
        slots = [_core.Slot(backends.DTYPES.index(slot.dtype), *slot[1:]) for slot in self.slots]
        counts = (
            self.program.inputs,
            self.program.inputs + self.program.outputs,
            self.outer,
            self.inner,
            self.channels,
        )
        return _core.Layout(slots, *counts, self.wide, self.rounds)


def real_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which floats of `dtype` accumulate."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_channels_last(spec: Spec) -> bool:
    return len(spec.shape) >= 3 and spec.shape[-3] > 1 and spec.strides[-3] == 1 and spec.strides[-1] >= spec.shape[-3]


def dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    order = list(reversed(range(len(shape))))
    if channels_last:
        order[:3] = order[2], order[0], order[1]
    strides = [0] * len(shape)
    stride: Any = 1  # or a symbol
    for dimension in order:
        strides[dimension] = stride
        stride = stride * torch.sym_max(shape[dimension], 1)
    return tuple(strides)


def _finest(program: Program, specs: Sequence[Spec]) -> Spec:
    """The input whose leading dimensions and memory format the results take."""
    return specs[min(range(program.inputs), key=lambda slot: program.levels[slot])]


def output_specs(recipe: Recipe, specs: Sequence[Spec]) -> list[Spec]:
    program = recipe.program()
    model = _finest(program, specs)
    masks = {step.target: step.mask for step in program.steps if step.weight is not None}
    outputs = []
    for slot in range(program.inputs, program.inputs + program.outputs):
        dtype = recipe.dtype
        if slot in masks:
            dtype = torch.int8 if masks[slot] == ABSENT else real_type(dtype)
        shape = (*model.shape[:-2], *recipe.size(program.levels[slot]))
        outputs.append(Spec(shape, dense_strides(shape, is_channels_last(model)), dtype, model.device))
    return outputs


def _check(recipe: Recipe, program: Program, specs: Sequence[Spec]) -> None:
    if len(specs) != program.inputs:
        raise ValueError(f"expected {program.inputs} tensors, not {len(specs)}")
    model = _finest(program, specs)
    for level, spec in zip(program.levels, specs):
        expected = (*model.shape[:-2], *recipe.size(level))
        if tuple(spec.shape) != expected:
            raise ValueError(f"level {level} must have shape {list(expected)}, not {list(spec.shape)}")
        if spec.device != model.device:
            raise ValueError(f"all tensors must be on one device, not {model.device} and {spec.device}")
        if not recipe.dtype.is_floating_point and spec.dtype not in (torch.uint8, torch.int16):
            raise TypeError(f"integer results need uint8 or int16 inputs, not {spec.dtype}")
    if not all(0 < side <= MAX_ROW for side in recipe.sizes):
        raise ValueError(f"every side must be between 1 and {MAX_ROW}, not {recipe.sizes}")


def _merged_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that walks these dimensions in order, if there is one."""
    real = [(size, stride) for size, stride in zip(shape, strides) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in zip(real, real[1:])):  # noqa: RUF007
        return None
    return real[-1][1] if real else 0


def _as_slot(spec: Spec, split: int, channels: int) -> Slot | None:
    """The view whose outer index covers the first `split` dimensions, if the strides allow it."""
    leading = len(spec.shape) - (3 if channels > 1 else 2)
    if (spec.shape[-1] > 1 and spec.strides[-1] != channels) or (channels > 1 and spec.strides[-3] != 1):
        return None
    outer = _merged_stride(spec.shape[:split], spec.strides[:split])
    inner = _merged_stride(spec.shape[split:leading], spec.strides[split:leading])
    if outer is None or inner is None:
        return None
    return Slot(spec.dtype, spec.shape[-2], spec.shape[-1], outer, inner, spec.strides[-2])


def _per_element(recipe: Recipe, planes: int) -> Recipe:
    """Turn a loss's weights of means into weights of sums. Masks come already divided by their totals."""
    counts = [1 if masked else planes * math.prod(recipe.size(level)) for level, masked in enumerate(recipe.masked)]
    return recipe._replace(weights=tuple(weight / max(count, 1) for weight, count in zip(recipe.weights, counts)))


def bind(recipe: Recipe, specs: Sequence[Spec]) -> Layout:
    _check(recipe, recipe.program(), specs)
    model = _finest(recipe.program(), specs)
    recipe = _per_element(recipe, math.prod(model.shape[:-2]))
    program = recipe.program()
    channels = model.shape[-3] if is_channels_last(model) else 1
    leading = model.shape[: -3 if channels > 1 else -2]
    split = min(
        (0, max(len(leading) - 1, 0)), key=lambda split: sum(_as_slot(spec, split, channels) is None for spec in specs)
    )
    inner = math.prod(leading[split:])

    def dense(slot: int, dtype: torch.dtype) -> Slot:
        height, width = recipe.size(program.levels[slot])
        plane = height * width * channels
        return Slot(dtype, height, width, inner * plane, plane, width * channels)

    views = [_as_slot(spec, split, channels) for spec in specs]
    copies = tuple((i, dense_strides(specs[i].shape, channels > 1)) for i, view in enumerate(views) if view is None)
    outputs = output_specs(recipe, specs)
    slots = [view or dense(index, specs[index].dtype) for index, view in enumerate(views)]
    slots += [dense(program.inputs + index, spec.dtype) for index, spec in enumerate(outputs)]
    if recipe.dtype.is_floating_point:
        scratch, wide = real_type(recipe.dtype), recipe.dtype == torch.float64
    else:
        scratch = torch.uint8 if recipe.kind == "laplacian" else torch.int16
        wide = not all(table.exact_in_float32 for step in program.steps for table in recipe.tables(step))
    slots += [dense(index, scratch) for index in range(len(slots), len(program.levels))]
    outer = math.prod(leading[:split])
    return Layout(recipe, program, model.device, outer, inner, channels, tuple(slots), wide, copies, tuple(outputs))
