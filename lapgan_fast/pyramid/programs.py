"""Every pyramid op as a short program of one step, and the adjoint of any such program.

A step is `target = a * base + b * product`, where the product is the source times a table of one operator along each
filtered axis: `Rh @ source @ Rw.T` for an image. Programs know levels, but neither sizes nor axes, so they also serve
symbolic shapes.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from lapgan_fast.pyramid import tables

ABSENT = -1
_FIRST_MASK = 2  # among a loss's inputs, after the prediction and the target


class Finish(enum.IntEnum):
    """What a step does with its result. In the order of Finish in csrc/pyramid/layout.h.

    A step with no mask acts as if it had one of ones. Where a mask is zero, so is the target, whatever the result is.
    A norm adds `weight * sum(mask * penalty(result))` to the loss, and the target gets `mask * slope(result)`.
    """

    HOLES = 0  # The target gets the result.
    WEIGHTED = 1  # The target gets `mask * result`.
    L1 = 2
    L2 = 3
    CHARBONNIER = 4


NORMS = {"l1": Finish.L1, "l2": Finish.L2, "charbonnier": Finish.CHARBONNIER}


class Recipe(NamedTuple):
    """A call without its tensors, in values that a registered op can take."""

    kind: str  # see _program
    filter: str
    taps: tuple[float, ...]
    sizes: tuple[int, ...]  # along `dims`, of each level in turn, fine to coarse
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
    def takes_gains(self) -> bool:
        """Whether a last input, of the loss's shape, scales the result."""
        return self.kind == "loss_gradient"

    def size(self, level: int) -> tuple[int, ...]:
        return self.sizes[len(self.dims) * level : len(self.dims) * (level + 1)]

    def shape(self, like: Sequence[int], level: int) -> tuple[int, ...]:
        """`like`, with the size of this level along the filtered axes."""
        shape = list(like)
        for dim, side in zip(self.dims, self.size(level)):
            shape[dim] = side
        return tuple(shape)

    def linear(self, kind: str, dtype: torch.dtype, depth: int) -> "Recipe":
        """Another op with the same filter and axes, on the first `depth` reductions."""
        return Recipe(kind, self.filter, self.taps, self.sizes[: len(self.dims) * (depth + 1)], dtype, dims=self.dims)

    def changed(self, **fields: Any) -> "Recipe":
        """`_replace`, which torch.compile cannot trace."""
        return Recipe(*[fields.get(name, value) for name, value in zip(self._fields, self)])

    def tables(self, step: "Step") -> list[tables.Table]:
        """One for each filtered axis."""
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
    source: int
    target: int
    base: int = ABSENT
    a: float = 1.0
    b: float = 1.0
    transposed: bool = False
    finish: Finish = Finish.HOLES
    mask: int = ABSENT
    weight: float = 0.0  # of a norm's sum in the loss

    @property
    def scored(self) -> bool:
        return self.finish >= Finish.L1


class Program(NamedTuple):
    """Slots are numbered inputs first, then outputs, then scratch."""

    levels: tuple[int, ...]  # of each slot
    inputs: int
    outputs: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # the outputs, and for an adjoint also any inputs that pass straight through

    @property
    def scored(self) -> bool:
        return any(step.scored for step in self.steps)


class _Writer:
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

    def step(self, operator: str, level: int, source: int, base: int = ABSENT, b: float = 1.0) -> int:
        return self.add(Step(operator, level, source, ABSENT, base, b=b))

    def finish(self, results: list[int]) -> Program:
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
    writer, slots = _Writer([0]), [0]
    for level in range(depth):
        slots.append(writer.step("reduce", level, slots[-1]))
    return writer.finish(slots[1:])


def _write_bands(writer: _Writer, image: int, depth: int) -> list[int]:
    bands = []
    for level in range(depth):
        coarse = writer.step("reduce", level, image)
        bands.append(writer.step("expand", level, coarse, base=image, b=-1.0))
        image = coarse
    return [*bands, image]


def _laplacian(depth: int) -> Program:
    writer = _Writer([0])
    return writer.finish(_write_bands(writer, 0, depth))


def _reconstruct(depth: int) -> Program:
    writer, image = _Writer(list(range(depth + 1))), depth
    for level in reversed(range(depth)):
        image = writer.step("expand", level, image, base=level)
    return writer.finish([image])


def _expand(depth: int) -> Program:
    writer = _Writer([depth])
    return writer.finish([writer.step("expand", 0, 0)])


def _rounded(depth: int) -> Program:
    """From float32 to an integer type, as every step with such a target rounds and saturates."""
    writer = _Writer([0])
    return writer.finish([writer.step("identity", 0, 0)])


def _blend(depth: int, summed: bool = False, anchored: bool = False) -> Program:
    """An image, rebuilt from bands that its shares have weighted.

    Inputs: the image, its share of each level, then if `summed` a sum to add the result to, and if `anchored` another
    image to take from this one first.
    """
    image, first_share, total, anchor = 0, 1, depth + 2, depth + 3
    writer = _Writer([0, *range(depth + 1)] + [0] * (summed + anchored))

    def finest() -> int:
        return writer.step("identity", 0, anchor, base=image, b=-1.0) if anchored else image

    def weighted(step: Step) -> int:
        return writer.add(step._replace(finish=Finish.WEIGHTED, mask=first_share + step.level))

    levels = [finest()]
    for level in range(depth):
        levels.append(writer.step("reduce", level, levels[-1]))
    result = weighted(Step("identity", depth, levels[-1], ABSENT))
    for level in reversed(range(depth)):
        # Taking the largest difference a second time is cheaper than keeping it.
        finer = levels[level] if level else finest()
        band = weighted(Step("expand", level, levels[level + 1], ABSENT, base=finer, b=-1.0))
        result = writer.step("expand", level, result, base=band)
    return writer.finish([writer.step("identity", 0, result, base=total) if summed else result])


def _loss(
    depth: int, weights: tuple[float, ...], masked: tuple[bool, ...], holes: bool, norm: Finish, keep_slopes: bool
) -> Program:
    """Inputs: prediction, target, masks. There is one pyramid, of their difference, and only its slopes are kept."""
    masked_levels = [level for level, has_mask in enumerate(masked) if has_mask]
    writer = _Writer([0, 0, *masked_levels])
    difference = writer.add(Step("identity", 0, 1, ABSENT, base=0, b=-1.0, mask=_FIRST_MASK if holes else ABSENT))
    bands = _write_bands(writer, difference, depth)
    bands[-1:] = [writer.step("identity", depth, bands[-1])] if len(weights) > depth else []
    for index, step in enumerate(writer.steps):
        if step.target in bands:
            mask = _FIRST_MASK + masked_levels.index(step.level) if masked[step.level] else ABSENT
            writer.steps[index] = step._replace(finish=norm, mask=mask, weight=weights[step.level])
    return writer.finish(bands if keep_slopes else [])


def _adjoint(program: Program, scales: tuple[float, ...], holes: bool = False) -> Program:
    """From the gradients of the first len(scales) outputs, each times its scale, to those of the inputs.

    With `holes`, one more input is a mask for the last step.
    """
    seeds = range(program.inputs, program.inputs + len(scales))
    writer = _Writer([program.levels[slot] for slot in seeds] + [0] * holes)
    # A slot's gradient so far is a multiple of one of our slots, which spares a copy for each base.
    gradient = {slot: (index, scales[index]) for index, slot in enumerate(seeds)}

    def accumulate(slot: int, step: Step) -> None:
        base, a = gradient.get(slot, (ABSENT, 1.0))
        gradient[slot] = (writer.add(step._replace(base=base, a=a)), 1.0)

    for step in reversed(program.steps):
        seed, scale = gradient[step.target]
        if step.base in gradient:
            accumulate(step.base, Step("identity", program.levels[step.base], seed, ABSENT, b=scale * step.a))
        elif step.base != ABSENT:
            gradient[step.base] = (seed, scale * step.a)
        transposed = Step(step.operator, step.level, seed, ABSENT, b=scale * step.b, transposed=not step.transposed)
        accumulate(step.source, transposed)
    results: list[int] = []
    for slot in range(program.inputs):
        result, scale = gradient[slot]
        if scale != 1 or result in results:
            result = writer.step("identity", program.levels[slot], result, b=scale)
        results.append(result)
    if holes:
        writer.steps[-1] = writer.steps[-1]._replace(mask=len(scales))
    return writer.finish(results)


def _loss_gradient(depth: int, weights: tuple[float, ...], holes: bool) -> Program:
    """From the slopes, and with `holes` the finest mask, to the prediction's gradient.

    The last step writes it, so a gain there scales it all.
    """
    if depth:
        return _adjoint(_laplacian(depth), weights, holes)
    writer = _Writer([0] + [0] * holes)  # These slopes are already zero in the holes.
    return writer.finish([writer.step("identity", 0, 0, b=weights[0])])


_WRITERS: dict[str, Callable[[int], Program]] = {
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
    return _WRITERS[kind](depth)
