"""A program bound to the shapes, strides and types of one call. All validation of tensors happens here."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lapgan_fast import _core, backends, torch_private
from lapgan_fast.pyramid import dtypes, tables
from lapgan_fast.pyramid.memory_order import Order, Roles, possible_roles, result_order
from lapgan_fast.pyramid.programs import ABSENT, Finish, Program, Recipe, Step

MAX_ROW = 2**30  # GPU kernels count along a row in 32 bits.
_ALIGNMENT = 128  # of each slot in a shared buffer: a GPU's cache line

# A back end's form of a layout. It takes the inputs followed by the empty outputs, in a list that it may add to, and
# the gains for the last step. It returns the loss if there is one.
Runner = Callable[[list[torch.Tensor], torch.Tensor | None], torch.Tensor | None]


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Slot(NamedTuple):
    """Images [outer, inner, depth, height, width * channels] with contiguous rows."""

    dtype: torch.dtype
    size: tuple[int, ...]  # depth, height and width
    strides: tuple[int, ...]  # of the first four indices, in elements
    one_channel: bool = False  # Only a mask can be so. Each of its values then serves all the channels of a pixel.

    def native(self) -> _core.Slot:
        return _core.Slot(backends.DTYPES.index(self.dtype), self.size, self.strides, self.one_channel)


class Place(NamedTuple):
    """Where a slot lies among the tensors that a runner takes."""

    tensor: int
    offset: int = 0  # in bytes, where several slots share a buffer


NOWHERE = Place(ABSENT)


class Layout(NamedTuple):
    recipe: Recipe
    program: Program
    device: torch.device
    roles: Roles
    outer: int
    inner: int
    channels: int  # interleaved in each row
    slots: tuple[Slot, ...]
    arithmetic: torch.dtype
    copies: tuple[tuple[int, tuple[int, ...]], ...]  # inputs that must first be copied, and to which strides
    outputs: tuple[Spec, ...]  # the tensors to allocate
    places: tuple[Place, ...]  # of each input and output slot

    @property
    def tensor_count(self) -> int:
        return len({place.tensor for place in self.places})

    @property
    def rounds(self) -> bool:
        return not self.recipe.dtype.is_floating_point

    @property
    def wide(self) -> bool:
        return self.arithmetic == torch.float64

    @property
    def loss_shape(self) -> tuple[int, ...]:
        return (self.outer,) if self.recipe.per_item else ()

    def loss_allocator(self) -> Callable[[], torch.Tensor]:
        return torch_private.allocator(self.loss_shape, (1,) * len(self.loss_shape), self.arithmetic, self.device)

    def tables(self, step: Step) -> list[tables.Table]:
        """For the layers, the rows and the columns."""
        filtered = self.recipe.tables(step)
        if len(filtered) == 1 and self.roles.rows:
            filtered.append(tables.identity(self.slots[step.source].size[2]))
        return [tables.identity(1)] * (3 - len(filtered)) + filtered

    def packed(self, slots: Sequence[int], tensor: int) -> tuple[dict[int, Place], int]:
        """The places of these slots, which must have no gaps, in one buffer; and its bytes."""
        places, offset = {}, 0
        for index in slots:
            places[index], slot = Place(tensor, offset), self.slots[index]
            size = self.outer * self.inner * math.prod(slot.size) * self.channels * slot.dtype.itemsize
            offset += size + -size % _ALIGNMENT
        return places, offset

    def native(self) -> _core.Layout:
        slots = [slot.native() for slot in self.slots]
        inputs, external = self.program.inputs, self.program.inputs + self.program.outputs
        options = (self.wide, self.rounds, self.recipe.per_item, self.recipe.epsilon)
        return _core.Layout(slots, inputs, external, self.outer, self.inner, self.channels, *options)


def specs_of(tensors: Sequence[torch.Tensor]) -> list[Spec]:
    return [Spec(tuple(x.shape), x.stride(), x.dtype, x.device) for x in tensors]


def _finest(program: Program, specs: Sequence[Spec]) -> Spec:
    """The input whose other dimensions and order in memory the results take."""
    return specs[min(range(program.inputs), key=lambda slot: program.levels[slot])]


def slot_types(recipe: Recipe, first_input: torch.dtype) -> list[torch.dtype]:
    """Of the outputs, and then of the scratch."""
    program = recipe.program()
    if recipe.dtype.is_floating_point:
        scratch = dtypes.real_type(recipe.dtype)
    else:  # A pyramid's levels saturate as its image would. Rebuilt ones may leave that range until the last.
        scratch = first_input if recipe.kind == "laplacian" else dtypes.BANDS_OF[recipe.dtype]
    types = [recipe.dtype] * program.outputs + [scratch] * (len(program.levels) - program.inputs - program.outputs)
    for step in program.steps:
        if step.scored and step.target != ABSENT:
            only_signs = step.finish == Finish.L1 and step.mask == ABSENT
            types[step.target - program.inputs] = torch.int8 if only_signs else dtypes.real_type(recipe.dtype)
    return types


def output_specs(recipe: Recipe, specs: Sequence[Spec]) -> list[Spec]:
    program = recipe.program()
    model = _finest(program, specs)
    order, outputs = result_order(recipe, model.shape, model.strides), []
    for level, dtype in zip(program.levels[program.inputs :], slot_types(recipe, specs[0].dtype)[: program.outputs]):
        shape = recipe.shape(model.shape, level)
        outputs.append(Spec(shape, order.dense_strides(shape), dtype, model.device))
    return outputs


def check(recipe: Recipe, specs: Sequence[Spec]) -> None:
    program = recipe.program()
    if len(specs) != program.inputs:
        raise ValueError(f"expected {program.inputs} tensors, not {len(specs)}")
    model = _finest(program, specs)
    if not 1 <= len(recipe.dims) <= 3 or list(recipe.dims) != sorted({dim for dim in recipe.dims if dim < 0}):
        raise ValueError(f"dims must be one to three rising negative positions, not {recipe.dims}")
    for level, spec in zip(program.levels, specs):
        expected = recipe.shape(model.shape, level)
        if tuple(spec.shape) != expected:
            raise ValueError(f"level {level} must have shape {list(expected)}, not {list(spec.shape)}")
        if spec.device != model.device:
            raise ValueError(f"all tensors must be on one device, not {model.device} and {spec.device}")
        if not recipe.dtype.is_floating_point and spec.dtype not in dtypes.BANDS_OF and recipe.kind != "rounded":
            raise TypeError(f"integer results need integer inputs, not {spec.dtype}")
    if not all(0 < side <= MAX_ROW for side in recipe.sizes):
        raise ValueError(f"every side must be between 1 and {MAX_ROW}, not {recipe.sizes}")


def with_weights_of_sums(recipe: Recipe, shape: Sequence[int]) -> Recipe:
    """Turn a loss's weights of means into weights of sums. Masks come already divided by their totals."""
    weights = []
    for level, (weight, masked) in enumerate(zip(recipe.weights, recipe.masked)):
        count = math.prod(recipe.shape(shape, level)[recipe.per_item :])
        weights.append(weight if masked else weight / max(count, 1))
    return recipe._replace(weights=tuple(weights)) if weights else recipe


def arithmetic_type(recipe: Recipe, inputs: Sequence[torch.dtype]) -> torch.dtype:
    """Integers are exact in float32 if 24 bits hold their own and four more for each axis."""
    if recipe.dtype.is_floating_point or recipe.kind == "rounded":
        return dtypes.real_type(recipe.dtype)
    # Between the levels of an 8-bit image, a step meets only 9-bit values, though they are stored in 16.
    bits = 9 if recipe.dtype == torch.uint8 else 8 * max(dtype.itemsize for dtype in inputs)
    exact = all(table.stored.exact_in_float32 for step in recipe.program().steps for table in recipe.tables(step))
    return torch.float32 if exact and bits + 4 * len(recipe.dims) <= 24 else torch.float64


def _in_place(roles: Roles, spec: Spec, is_mask: bool) -> tuple[tuple[int, ...], bool] | None:
    """A slot's strides and whether it has one channel, if a step can read the tensor as it is."""
    if strides := roles.strides(spec.shape, spec.strides):
        return strides, False
    if is_mask and all(spec.strides[dimension] == 0 for dimension in roles.channels if spec.shape[dimension] > 1):
        strides = roles._replace(channels=()).strides(spec.shape, spec.strides)
    return (strides, True) if strides else None


def _fewest_copies(recipe: Recipe, order: Order, specs: Sequence[Spec]) -> tuple[Roles, list[Any]]:
    """The roles, and under them each input as `_in_place` gives it."""
    program, choices = recipe.program(), []
    masks, real = {step.mask for step in program.steps}, dtypes.real_type(recipe.dtype)
    is_mask = [slot in masks and spec.dtype == real for slot, spec in enumerate(specs)]
    for roles in possible_roles(recipe, order, recipe.shape(_finest(program, specs).shape, 0)):
        choices.append((roles, [_in_place(roles, *pair) for pair in zip(specs, is_mask)]))
        if all(choices[-1][1]):
            break
    return min(choices, key=lambda choice: choice[1].count(None))


def bind(recipe: Recipe, specs: Sequence[Spec]) -> Layout:
    check(recipe, specs)
    model = _finest(recipe.program(), specs)
    recipe = with_weights_of_sums(recipe, model.shape)
    program, order = recipe.program(), result_order(recipe, model.shape, model.strides)
    roles, views = _fewest_copies(recipe, order, specs)
    outer, inner, _, _, width, channels = roles.counts(model.shape)
    if width * channels > MAX_ROW:
        raise ValueError(f"the last filtered axis and those after it hold {width * channels} values, over {MAX_ROW}")

    shapes = [recipe.shape(model.shape, level) for level in range(recipe.depth + 1)]
    dense = [order.dense_strides(shape) for shape in shapes]
    sizes = [tuple(roles.counts(shape)[2:5]) for shape in shapes]
    dense_views = [roles.strides(shape, strides) or () for shape, strides in zip(shapes, dense)]
    slots, copies = [], []
    for index, (level, spec, view) in enumerate(zip(program.levels, specs, views)):
        slots.append(Slot(spec.dtype, sizes[level], *(view or (dense_views[level], False))))
        if view is None:
            copies.append((index, dense[level]))
    made = list(zip(program.levels[program.inputs :], slot_types(recipe, specs[0].dtype)))
    slots += [Slot(dtype, sizes[level], dense_views[level]) for level, dtype in made]
    outputs = [Spec(shapes[level], dense[level], dtype, model.device) for level, dtype in made[: program.outputs]]
    return Layout(
        recipe=recipe,
        program=program,
        device=model.device,
        roles=roles,
        outer=outer,
        inner=inner,
        channels=channels,
        slots=tuple(slots),
        arithmetic=arithmetic_type(recipe, [spec.dtype for spec in specs]),
        copies=tuple(copies),
        outputs=tuple(outputs),
        places=tuple(map(Place, range(program.inputs + program.outputs))),
    )
