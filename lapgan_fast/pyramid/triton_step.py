"""One step of a pyramid program as a launch of the Triton kernel."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lapgan_fast.kernels import launch, pyramid
from lapgan_fast.kernels.launch import cdiv
from lapgan_fast.pyramid import dtypes, stages
from lapgan_fast.pyramid.device_tables import DeviceTables
from lapgan_fast.pyramid.layout import NOWHERE, Layout, Place
from lapgan_fast.pyramid.programs import ABSENT, Step
from lapgan_fast.pyramid.tables import Matrix, identity

_TILE, _WARPS = 128, 1
_LONGEST_STRIP = 8
_ENOUGH_PROGRAMS = 4096  # to fill a large GPU; strips are shortened until there are this many
_MOST_KEPT_TAPS = 7


def _moves(rows: Matrix, columns: Matrix, advance: int) -> int | None:
    """How far the kernel's window of rows moves at most from one output to the next, if it can keep one."""
    moves = np.diff(rows.first, prepend=rows.first[0])
    if max(rows.taps, columns.taps, moves.max()) > _MOST_KEPT_TAPS or moves.min() < 0:
        return None
    return max(int(moves.max()), advance)


class _Tiling(NamedTuple):
    """Of one step's target. A program takes `columns` elements of `lanes` strips."""

    columns: int
    lanes: int
    strip: int  # its rows
    programs: int
    scores_per_item: int


def _tiling(layout: Layout, step: Step) -> _Tiling:
    depth, height, width = (table.outputs for table in layout.tables(step))
    planes, width = layout.outer * layout.inner * depth, width * layout.channels
    columns = _TILE if width > _TILE // 2 and not layout.wide else 32
    lanes, tiles_across = (_TILE // 2 if layout.wide else _TILE) // columns, cdiv(width, columns)
    strip = max(1, min(_LONGEST_STRIP, height, planes * height * tiles_across // (lanes * _ENOUGH_PROGRAMS)))
    strips = planes * cdiv(height, strip)
    scores = strips // layout.outer * tiles_across if step.scored else 0
    return _Tiling(columns, lanes, strip, cdiv(strips, lanes) * tiles_across, scores)


def _repeated_launch(
    layout: Layout, step: Step, tiling: _Tiling, scores: int, uploads: DeviceTables
) -> launch.Repeated:
    """`scores` is how many all steps have for each outer index."""
    layers, rows, columns = tables = layout.tables(step)
    arguments: list[Any] = []
    constants: dict[str, Any] = {}
    for name, table in zip(("LAYER", "ROW", "COLUMN"), tables):
        arguments += [*uploads.upload(table.stored), table.seam, table.repeats]
        constants |= {
            f"{name}_TAPS": table.stored.taps,
            f"{name}_PERIOD": table.period,
            f"{name}_ADVANCE": table.advance,
        }
    if layers == identity(1):
        constants["LAYER_TAPS"] = None
    for slot in stages.operands(step):
        arguments += (0, 0, 0, 0) if slot == ABSENT else layout.slots[slot].strides
    lowest, highest = dtypes.limits(layout.slots[step.target].dtype) if layout.rounds else (None, None)
    return launch.Repeated(
        pyramid.step,
        tiling.programs,
        layout.device,
        *arguments,
        *(int(layout.recipe.per_item), scores, layout.outer * layout.inner * layers.outputs, layout.inner),
        *(layers.outputs, rows.inputs, rows.outputs, columns.outputs * layout.channels, tiling.strip),
        *(step.a, step.b, step.weight, layout.recipe.epsilon),
        **constants,
        CHANNELS=layout.channels,
        MASK_SERVES=layout.channels if step.mask != ABSENT and layout.slots[step.mask].one_channel else 1,
        MOVES=_moves(rows.stored, columns.stored, rows.advance),
        FINISH=step.finish.name.lower(),
        LOWEST=lowest,
        HIGHEST=highest,
        LANES=tiling.lanes,
        COLUMNS=tiling.columns,
        num_warps=_WARPS,
    )


def _pointer(tensors: list[Tensor], place: Place, dtype: torch.dtype) -> Tensor | None:
    """A tensor of this type that starts at the place."""
    if place == NOWHERE:
        return None
    tensor = tensors[place.tensor]
    if not place.offset and tensor.dtype == dtype:
        return tensor
    return tensor.view(-1).view(torch.uint8)[place.offset :].view(dtype)


class TritonStep:
    """`gpu.Launcher` describes the methods."""

    def __init__(self, layout: Layout, step: Step, uploads: DeviceTables) -> None:
        self._layout, self._step, self._uploads, self._tiling = layout, step, uploads, _tiling(layout, step)
        self.scores_per_item = self._tiling.scores_per_item

    def bind(self, places: dict[int, Place], gains: Place, scores: Place, scores_stride: int) -> None:
        layout, slots = self._layout, stages.operands(self._step)
        self._places = [*(places.get(slot, NOWHERE) for slot in slots), gains, scores]
        self._types = [*(layout.slots[slot].dtype for slot in slots), layout.arithmetic, layout.arithmetic]
        self._launch = _repeated_launch(layout, self._step, self._tiling, scores_stride, self._uploads)

    def start(self, tensors: list[Tensor], addresses: list[int], stream: int) -> None:
        if self._launch.is_compiled:
            leading = [None if tensor == ABSENT else addresses[tensor] + offset for tensor, offset in self._places]
            self._launch.with_addresses(leading, stream)
        else:
            self._launch.with_tensors(*(_pointer(tensors, *operand) for operand in zip(self._places, self._types)))
