"""Every pyramid op as a short program of one step, and the adjoint of any such program.

A step is `target = base_scale * base + product_scale * product`. The product is the source times a banded matrix along
each filtered axis, which for an image is `Rh @ source @ Rw.T`. The matrices reduce, expand or do nothing. So a band of
a Laplacian pyramid is one step: `image - expand(coarse)`.

Steps refer to tensors by number, and each such number is called a slot. Programs know the level of each slot, but
neither sizes nor axes, so they also serve symbolic shapes.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lapgan_fast.pyramid import tables

ABSENT = -1  # in place of a slot, for an operand that a step does not have
_FIRST_MASK = 2  # among a loss's inputs, after the prediction and the target


class Finish(enum.IntEnum):
    """What a step does with its result. The order is that of Finish in csrc/pyramid/layout.h.

    A step with no mask acts as if it had one of ones. Where a mask is zero, so is the target, whatever the result is.

    The last three are the norms of the loss. The penalty is the norm's value for one element, such as its square, and
    the slope is the penalty's derivative. Such a step is called scored: it adds `weight * sum(mask * penalty(result))`
    to the loss, and its target gets `mask * slope(result)`, which is all that the backward pass needs.
    """

    HOLES = 0  # The target gets the result wherever the mask is not zero.
    WEIGHTED = 1  # The target gets `mask * result`.
    L1 = 2
    L2 = 3
    CHARBONNIER = 4


NORMS = {"l1": Finish.L1, "l2": Finish.L2, "charbonnier": Finish.CHARBONNIER}


class Recipe(NamedTuple):
    """Everything about a call but its tensors, in values that a registered op can take."""

    kind: str  # see _program
    filter: str  # with `taps`, as filters.describe returns them
    taps: tuple[float, ...]
    sizes: tuple[int, ...]  # the sides along `dims`, of each level in turn, from fine to coarse
    dtype: torch.dtype  # of the results
    weights: tuple[float, ...] = ()  # of each level in a loss
    masked: tuple[bool, ...] = ()  # whether each level of a loss has a mask
    adjoints: int = 0  # how often the program is transposed
    holes: bool = False  # whether a loss ignores the pixels at which its finest mask is zero
    dims: tuple[int, ...] = (-2, -1)  # rising, and counted from the end, so that vmap can add a dimension in front
    norm: str = "l1"
    epsilon: float = 0.0  # of Charbonnier's penalty
    per_item: bool = False  # whether there is a loss for each index of the first dimension

    @property
    def depth(self) -> int:
        """The number of reductions."""
        return len(self.sizes) // len(self.dims) - 1

    @property
    def takes_grad_loss(self) -> bool:
        """Whether a last input holds the gradient that arrives at the loss, which scales the result."""
        return self.kind == "loss_gradient"

    def size(self, level: int) -> tuple[int, ...]:
        """The sides of this level along the filtered axes."""
        return self.sizes[len(self.dims) * level : len(self.dims) * (level + 1)]

    def shape(self, like: Sequence[int], level: int) -> tuple[int, ...]:
        """Return the shape `like`, with the sides of this level along the filtered axes."""
        shape = list(like)
        for dim, side in zip(self.dims, self.size(level)):
            shape[dim] = side
        return tuple(shape)

    def linear(self, kind: str, dtype: torch.dtype, depth: int) -> "Recipe":
        """Return the recipe of another op with the same filter and axes, on the first `depth` reductions."""
        return Recipe(kind, self.filter, self.taps, self.sizes[: len(self.dims) * (depth + 1)], dtype, dims=self.dims)

    def changed(self, **fields: Any) -> "Recipe":
        """Do what `_replace` does, in a way that torch.compile can trace."""
        return Recipe(*[fields.get(name, value) for name, value in zip(self._fields, self)])

    def tables(self, step: "Step") -> list[tables.Table]:
        """Return the step's matrix for each filtered axis."""
        fine = self.size(step.level)
        if step.operator == "identity":
            return [tables.identity(side) for side in fine]
        key = (step.operator, step.transposed, self.filter, self.taps)
        return [tables.table(*key, *sides) for sides in zip(fine, self.size(step.level + 1))]

    def program(self) -> "Program":
        return _program(self.kind, self.depth, self.weights, self.masked, self.adjoints, self.holes, self.norm)


class Step(NamedTuple):
    operator: str  # "reduce", "expand" or "identity"
    level: int  # the finer of the levels that it joins
    source: int  # a slot, as are `target`, `base` and `mask`
    target: int
    base: int = ABSENT
    base_scale: float = 1.0
    product_scale: float = 1.0
    transposed: bool = False  # whether it applies the transposes of the operator's matrices
    finish: Finish = Finish.HOLES
    mask: int = ABSENT
    weight: float = 0.0  # of a norm's sum in the loss

    @property
    def scored(self) -> bool:
        return self.finish >= Finish.L1


class Program(NamedTuple):
    """A list of steps. Its slots are numbered inputs first, then outputs, then scratch for intermediate results."""

    levels: tuple[int, ...]  # of each slot
    inputs: int
    outputs: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # the outputs, and for an adjoint also any inputs that pass straight through

    @property
    def scored(self) -> bool:
        return any(step.scored for step in self.steps)


class _Builder:
    """Collects the steps of a program. Each step writes a new slot."""

    def __init__(self, input_levels: list[int]) -> None:
        self.levels = list(input_levels)
        self.inputs = len(input_levels)
        self.steps: list[Step] = []

    def add(self, step: Step) -> int:
        """Append a step with a new slot as its target, and return the slot."""
        coarser = step.operator != "identity" and (step.operator == "reduce") != step.transposed
        self.levels.append(step.level + coarser)
        self.steps.append(step._replace(target=len(self.levels) - 1))
        return len(self.levels) - 1

    def step(self, operator: str, level: int, source: int, base: int = ABSENT, product_scale: float = 1.0) -> int:
        return self.add(Step(operator, level, source, ABSENT, base, product_scale=product_scale))

    def build(self, results: list[int]) -> Program:
        """Renumber the slots in a Program's order. A target that nothing reads or returns is left out."""
        outputs = [slot for slot in results if slot >= self.inputs]
        used = {slot for step in self.steps for slot in (step.source, step.base)}
        scratch = [slot for slot in range(self.inputs, len(self.levels)) if slot in used and slot not in outputs]
        order = [*range(self.inputs), *outputs, *scratch]
        renamed = {old: new for new, old in enumerate(order)}
        steps = tuple(
            step._replace(
                source=renamed[step.source],
                target=renamed.get(step.target, ABSENT),
                base=renamed.get(step.base, ABSENT),
            )
            for step in self.steps
        )
        levels = tuple(self.levels[slot] for slot in order)
        return Program(levels, self.inputs, len(outputs), steps, tuple(renamed[slot] for slot in results))


def _gaussian(depth: int) -> Program:
    builder = _Builder(input_levels=[0])
    slots = [0]
    for level in range(depth):
        slots.append(builder.step("reduce", level, slots[-1]))
    return builder.build(slots[1:])


def _add_bands(builder: _Builder, image: int, depth: int) -> list[int]:
    """Add the steps of a Laplacian pyramid, and return the slots of its bands and its low-pass."""
    bands = []
    for level in range(depth):
        coarse = builder.step("reduce", level, image)
        bands.append(builder.step("expand", level, coarse, base=image, product_scale=-1.0))
        image = coarse
    return [*bands, image]


def _laplacian(depth: int) -> Program:
    builder = _Builder(input_levels=[0])
    return builder.build(_add_bands(builder, 0, depth))


def _reconstruct(depth: int) -> Program:
    builder = _Builder(input_levels=list(range(depth + 1)))
    image = depth  # the slot of the low-pass
    for level in reversed(range(depth)):
        image = builder.step("expand", level, image, base=level)
    return builder.build([image])


def _expand(depth: int) -> Program:
    builder = _Builder(input_levels=[depth])
    return builder.build([builder.step("expand", level=0, source=0)])


def _rounded(depth: int) -> Program:
    """Convert float32 to an integer type. A copy does that, since any step rounds and saturates such a target."""
    builder = _Builder(input_levels=[0])
    return builder.build([builder.step("identity", level=0, source=0)])


def _blend(depth: int, summed: bool = False, anchored: bool = False) -> Program:
    """Rebuild an image from its bands, each multiplied by the image's share at that level.

    The inputs are the image and its share at each level. If `summed`, a running total follows, to which the result is
    added. If `anchored`, another image follows that, which is first subtracted from this one.
    """
    image = 0
    first_share = 1
    total = first_share + depth + 1
    anchor = total + 1
    builder = _Builder([0, *range(depth + 1)] + [0] * (summed + anchored))

    def finest() -> int:
        return builder.step("identity", 0, anchor, base=image, product_scale=-1.0) if anchored else image

    def weighted(step: Step) -> int:
        return builder.add(step._replace(finish=Finish.WEIGHTED, mask=first_share + step.level))

    gaussian = [finest()]
    for level in range(depth):
        gaussian.append(builder.step("reduce", level, gaussian[-1]))
    result = weighted(Step("identity", depth, gaussian[-1], ABSENT))
    for level in reversed(range(depth)):
        # Subtracting the anchor a second time is cheaper than keeping a full-size difference in memory.
        finer = gaussian[level] if level else finest()
        band = weighted(Step("expand", level, gaussian[level + 1], ABSENT, base=finer, product_scale=-1.0))
        result = builder.step("expand", level, result, base=band)
    return builder.build([builder.step("identity", 0, result, base=total) if summed else result])


def _loss(
    depth: int, weights: tuple[float, ...], masked: tuple[bool, ...], holes: bool, norm: Finish, keep_slopes: bool
) -> Program:
    """Score the bands of `pred - target`, and with `keep_slopes` return their slopes. No band is stored.

    The inputs are the prediction, the target, and a mask for each level that has one.
    """
    masked_levels = [level for level, has_mask in enumerate(masked) if has_mask]
    builder = _Builder([0, 0, *masked_levels])
    pred, target = 0, 1
    holes_mask = _FIRST_MASK if holes else ABSENT
    difference = builder.add(Step("identity", 0, target, ABSENT, base=pred, product_scale=-1.0, mask=holes_mask))
    *bands, lowpass = _add_bands(builder, difference, depth)
    if len(weights) > depth:  # The last band reads the low-pass as it is, so a copy of it is what gets scored.
        bands.append(builder.step("identity", depth, lowpass))
    for index, step in enumerate(builder.steps):
        if step.target in bands:
            mask = _FIRST_MASK + masked_levels.index(step.level) if masked[step.level] else ABSENT
            builder.steps[index] = step._replace(finish=norm, mask=mask, weight=weights[step.level])
    return builder.build(bands if keep_slopes else [])


def _adjoint(program: Program, scales: tuple[float, ...], holes: bool = False) -> Program:
    """Return the program that computes the gradients of this one's inputs, by going through its steps backwards.

    The new inputs are the gradients of the first len(scales) outputs, and each counts times its scale. With `holes`,
    one more input is a mask for the last step.
    """
    outputs = range(program.inputs, program.inputs + len(scales))
    builder = _Builder([program.levels[slot] for slot in outputs] + [0] * holes)
    # For each old slot, its gradient so far, as a new slot and a factor. A base's gradient is just a multiple of its
    # target's, so keeping the factor apart spares a copy.
    gradient = {slot: (index, scales[index]) for index, slot in enumerate(outputs)}

    def accumulate(slot: int, step: Step) -> None:
        base, base_scale = gradient.get(slot, (ABSENT, 1.0))
        gradient[slot] = (builder.add(step._replace(base=base, base_scale=base_scale)), 1.0)

    for step in reversed(program.steps):
        grad_target, scale = gradient[step.target]
        if step.base in gradient:
            accumulate(
                step.base,
                Step("identity", program.levels[step.base], grad_target, ABSENT, product_scale=scale * step.base_scale),
            )
        elif step.base != ABSENT:
            gradient[step.base] = (grad_target, scale * step.base_scale)
        transposed = Step(
            step.operator,
            step.level,
            grad_target,
            ABSENT,
            product_scale=scale * step.product_scale,
            transposed=not step.transposed,
        )
        accumulate(step.source, transposed)
    results: list[int] = []
    for slot in range(program.inputs):
        result, scale = gradient[slot]
        if scale != 1 or result in results:  # Two inputs must not be given the same tensor.
            result = builder.step("identity", program.levels[slot], result, product_scale=scale)
        results.append(result)
    if holes:
        builder.steps[-1] = builder.steps[-1]._replace(mask=len(scales))
    return builder.build(results)


def _loss_gradient(depth: int, weights: tuple[float, ...], holes: bool) -> Program:
    """Compute the prediction's gradient from the slopes, and with `holes` from the finest mask.

    The last step writes that gradient, so a runner needs to multiply only that step by the loss's own gradient.
    """
    if depth:
        return _adjoint(_laplacian(depth), weights, holes)
    builder = _Builder([0] + [0] * holes)  # These slopes are already zero in the holes.
    return builder.build([builder.step("identity", level=0, source=0, product_scale=weights[0])])


_LINEAR_PROGRAMS: dict[str, Callable[[int], Program]] = {
    "gaussian": _gaussian,
    "laplacian": _laplacian,
    "reconstruct": _reconstruct,
    "expand": _expand,
    "blend": _blend,
    "blend_onto": functools.partial(_blend, summed=True),
    "blend_difference_onto": functools.partial(_blend, summed=True, anchored=True),
    "rounded": _rounded,
}


@functools.lru_cache(maxsize=1024)
def _program(
    kind: str, depth: int, weights: tuple[float, ...], masked: tuple[bool, ...], adjoints: int, holes: bool, norm: str
) -> Program:
    if adjoints:
        before = _program(kind, depth, weights, masked, adjoints - 1, holes, norm)
        return _adjoint(before, (1.0,) * before.outputs)
    if kind == "loss_gradient":
        return _loss_gradient(depth, weights, holes)
    if kind in ("loss", "loss_and_signs"):
        return _loss(depth, weights, masked, holes, NORMS[norm], keep_slopes=kind == "loss_and_signs")
    return _LINEAR_PROGRAMS[kind](depth)
