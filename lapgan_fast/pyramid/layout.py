"""A layout is a program bound to the shapes, strides and types of one call. Tensors are checked here."""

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
# in the loss's backward pass `grad_loss`, which scales the last step. It returns the loss if there is one.
Runner = Callable[[list[torch.Tensor], torch.Tensor | None], torch.Tensor | None]


class Spec(NamedTuple):
    """What a layout needs to know of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Slot(NamedTuple):
    """A step's view of an operand: images [outer, inner, depth, height, width * channels] with contiguous rows."""

    dtype: torch.dtype
    size: tuple[int, ...]  # depth, height and width
    strides: tuple[int, ...]  # of the first four indices, in elements
    one_channel: bool = False  # True for a mask with one value for all the channels of a pixel.

    def native(self) -> _core.Slot:
        return _core.Slot(backends.DTYPES.index(self.dtype), self.size, self.strides, self.one_channel)


class Place(NamedTuple):
    """Where a slot lies among the tensors that a runner takes."""

    tensor: int  # an index into the runner's list
    offset: int = 0  # in bytes, where several slots share a buffer


NOWHERE = Place(ABSENT)


class Layout(NamedTuple):
    recipe: Recipe
    program: Program
    device: torch.device
    roles: Roles
    outer: int  # the lengths of the two batch indices
    inner: int
    channels: int  # interleaved in each row
    slots: tuple[Slot, ...]
    compute_dtype: torch.dtype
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
    def in_float64(self) -> bool:
        return self.compute_dtype == torch.float64

    @property
    def loss_shape(self) -> tuple[int, ...]:
        return (self.outer,) if self.recipe.per_item else ()

    def loss_allocator(self) -> Callable[[], torch.Tensor]:
        return torch_private.allocator(self.loss_shape, (1,) * len(self.loss_shape), self.compute_dtype, self.device)

    def tables(self, step: Step) -> list[tables.Table]:
        """Return the step's tables for the layers, the rows and the columns. An unfiltered axis gets the identity."""
        filtered = self.recipe.tables(step)
        if len(filtered) == 1 and self.roles.rows:
            filtered.append(tables.identity(self.slots[step.source].size[2]))
        return [tables.identity(1)] * (3 - len(filtered)) + filtered

    def packed(self, slots: Sequence[int], tensor: int) -> tuple[dict[int, Place], int]:
        """Lay these slots, which must have no gaps, end to end in one tensor. Return their places and its bytes."""
        places = {}
        offset = 0
        for index in slots:
            places[index] = Place(tensor, offset)
            slot = self.slots[index]
            size = self.outer * self.inner * math.prod(slot.size) * self.channels * slot.dtype.itemsize
            offset += size + -size % _ALIGNMENT
        return places, offset

    def native(self) -> _core.Layout:
        slots = [slot.native() for slot in self.slots]
        inputs = self.program.inputs
        external = inputs + self.program.outputs
        options = (self.in_float64, self.rounds, self.recipe.per_item, self.recipe.epsilon)
        return _core.Layout(slots, inputs, external, self.outer, self.inner, self.channels, *options)


def specs_of(tensors: Sequence[torch.Tensor]) -> list[Spec]:
    return [Spec(tuple(x.shape), x.stride(), x.dtype, x.device) for x in tensors]


def _finest(program: Program, specs: Sequence[Spec]) -> Spec:
    """Return the spec of the finest input. The results take its other dimensions and its order in memory."""
    return specs[min(range(program.inputs), key=lambda slot: program.levels[slot])]


def slot_types(recipe: Recipe, first_input: torch.dtype) -> list[torch.dtype]:
    """Return the types of the output slots, and then of the scratch slots."""
    program = recipe.program()
    if recipe.dtype.is_floating_point:
        scratch = dtypes.compute_dtype_for(recipe.dtype)
    else:  # A pyramid's levels saturate as its image would. Rebuilt ones may leave that range until the last.
        scratch = first_input if recipe.kind == "laplacian" else dtypes.BAND_DTYPES[recipe.dtype]
    scratch_count = len(program.levels) - program.inputs - program.outputs
    types = [recipe.dtype] * program.outputs + [scratch] * scratch_count
    for step in program.steps:
        if step.scored and step.target != ABSENT:
            only_signs = step.finish == Finish.L1 and step.mask == ABSENT
            types[step.target - program.inputs] = torch.int8 if only_signs else dtypes.compute_dtype_for(recipe.dtype)
    return types


def output_specs(recipe: Recipe, specs: Sequence[Spec]) -> list[Spec]:
    program = recipe.program()
    finest = _finest(program, specs)
    order = result_order(recipe, finest.shape, finest.strides)
    outputs = []
    for level, dtype in zip(program.levels[program.inputs :], slot_types(recipe, specs[0].dtype)[: program.outputs]):
        shape = recipe.shape(finest.shape, level)
        outputs.append(Spec(shape, order.dense_strides(shape), dtype, finest.device))
    return outputs


def check(recipe: Recipe, specs: Sequence[Spec]) -> None:
    program = recipe.program()
    if len(specs) != program.inputs:
        raise ValueError(f"expected {program.inputs} tensors, not {len(specs)}")
    finest = _finest(program, specs)
    if not 1 <= len(recipe.dims) <= 3 or list(recipe.dims) != sorted({dim for dim in recipe.dims if dim < 0}):
        raise ValueError(f"dims must be one to three rising negative positions, not {recipe.dims}")
    for level, spec in zip(program.levels, specs):
        expected = recipe.shape(finest.shape, level)
        if tuple(spec.shape) != expected:
            raise ValueError(f"level {level} must have shape {list(expected)}, not {list(spec.shape)}")
        if spec.device != finest.device:
            raise ValueError(f"all tensors must be on one device, not {finest.device} and {spec.device}")
        if not recipe.dtype.is_floating_point and spec.dtype not in dtypes.BAND_DTYPES and recipe.kind != "rounded":
            raise TypeError(f"integer results need integer inputs, not {spec.dtype}")
    if not all(0 < side <= MAX_ROW for side in recipe.sizes):
        raise ValueError(f"every side must be between 1 and {MAX_ROW}, not {recipe.sizes}")


def with_weights_of_sums(recipe: Recipe, shape: Sequence[int]) -> Recipe:
    """Divide each weight of a loss by its band's size, since steps compute sums. Masks come already divided."""
    weights = []
    for level, (weight, masked) in enumerate(zip(recipe.weights, recipe.masked)):
        count = math.prod(recipe.shape(shape, level)[recipe.per_item :])
        weights.append(weight if masked else weight / max(count, 1))
    return recipe._replace(weights=tuple(weights)) if weights else recipe


def program_compute_dtype(recipe: Recipe, inputs: Sequence[torch.dtype]) -> torch.dtype:
    """Return the type of a program's arithmetic, given the types of its inputs.

    Integer results must be exact. They are in float32 if its 24 bits hold the integers' own and four for each axis.
    """
    if recipe.dtype.is_floating_point or recipe.kind == "rounded":
        return dtypes.compute_dtype_for(recipe.dtype)
    # Between the levels of an 8-bit image, a step meets only 9-bit values, though they are stored in 16.
    bits = 9 if recipe.dtype == torch.uint8 else 8 * max(dtype.itemsize for dtype in inputs)
    exact = all(table.stored.exact_in_float32 for step in recipe.program().steps for table in recipe.tables(step))
    return torch.float32 if exact and bits + 4 * len(recipe.dims) <= 24 else torch.float64


def _in_place(roles: Roles, spec: Spec, is_mask: bool) -> tuple[tuple[int, ...], bool] | None:
    """Return a slot's strides and whether it has one channel, or None if a step cannot read the tensor as it is."""
    if strides := roles.strides(spec.shape, spec.strides):
        return strides, False
    if is_mask and all(spec.strides[dimension] == 0 for dimension in roles.channels if spec.shape[dimension] > 1):
        strides = roles._replace(channels=()).strides(spec.shape, spec.strides)
    return (strides, True) if strides else None


def _fewest_copies(recipe: Recipe, order: Order, specs: Sequence[Spec]) -> tuple[Roles, list[Any]]:
    """Return the roles under which the fewest inputs must be copied, and what `_in_place` says of each input."""
    program = recipe.program()
    masks = {step.mask for step in program.steps}
    compute_dtype = dtypes.compute_dtype_for(recipe.dtype)
    # The kernels spread a mask over the channels only if it needs no conversion.
    is_mask = [slot in masks and spec.dtype == compute_dtype for slot, spec in enumerate(specs)]
    shape = recipe.shape(_finest(program, specs).shape, level=0)
    choices = []
    for roles in possible_roles(recipe, order, shape):
        views = [_in_place(roles, *pair) for pair in zip(specs, is_mask)]
        if all(views):
            return roles, views
        choices.append((roles, views))
    return min(choices, key=lambda choice: choice[1].count(None))


def bind(recipe: Recipe, specs: Sequence[Spec]) -> Layout:
    """Check the inputs against the recipe, and work out how every slot lies in memory."""
    check(recipe, specs)
    finest = _finest(recipe.program(), specs)
    recipe = with_weights_of_sums(recipe, finest.shape)
    program = recipe.program()
    order = result_order(recipe, finest.shape, finest.strides)
    roles, views = _fewest_copies(recipe, order, specs)
    outer, inner, _, _, width, channels = roles.counts(finest.shape)
    if width * channels > MAX_ROW:
        raise ValueError(f"the last filtered axis and those after it hold {width * channels} values, over {MAX_ROW}")

    # Outputs, scratch and copied inputs have no gaps, so their layouts depend only on their levels.
    shapes = [recipe.shape(finest.shape, level) for level in range(recipe.depth + 1)]
    tensor_strides = [order.dense_strides(shape) for shape in shapes]
    sizes = [tuple(roles.counts(shape)[2:5]) for shape in shapes]
    step_strides = [roles.strides(shape, strides) or () for shape, strides in zip(shapes, tensor_strides)]
    slots = []
    copies = []
    for index, (level, spec, view) in enumerate(zip(program.levels, specs, views)):
        strides, one_channel = view or (step_strides[level], False)
        slots.append(Slot(spec.dtype, sizes[level], strides, one_channel))
        if view is None:
            copies.append((index, tensor_strides[level]))
    written = list(zip(program.levels[program.inputs :], slot_types(recipe, specs[0].dtype)))
    slots += [Slot(dtype, sizes[level], step_strides[level]) for level, dtype in written]
    outputs = [
        Spec(shapes[level], tensor_strides[level], dtype, finest.device) for level, dtype in written[: program.outputs]
    ]
    return Layout(
        recipe=recipe,
        program=program,
        device=finest.device,
        roles=roles,
        outer=outer,
        inner=inner,
        channels=channels,
        slots=tuple(slots),
        compute_dtype=program_compute_dtype(recipe, [spec.dtype for spec in specs]),
        copies=tuple(copies),
        outputs=tuple(outputs),
        places=tuple(map(Place, range(program.inputs + program.outputs))),
    )
