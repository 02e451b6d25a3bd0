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

# A Triton program is one warp, which takes this many elements at a time, or half as many in float64. More would spread
# its fixed work further, but need more registers for the rows that it keeps.
_TILE = 128
_WARPS = 1
_NARROW_COLUMNS = 32  # one for each thread; the rest of a tile then goes to further strips
# A longer strip reads fewer source rows twice, at its top, but leaves fewer programs to run side by side.
_LONGEST_STRIP = 8
_ENOUGH_PROGRAMS = 4096  # to fill a large GPU; strips are shortened until there are this many
_MOST_KEPT_TAPS = 7  # Longer filters read their rows again for each output, since keeping them takes many registers.


def _moves(rows: Matrix, columns: Matrix, advance: int) -> int | None:
    """Return how many rows the kernel's window moves at most between two outputs, or None if it cannot keep one."""
    moves = np.diff(rows.first, prepend=rows.first[0])
    if max(rows.taps, columns.taps, moves.max()) > _MOST_KEPT_TAPS or moves.min() < 0:
        return None
    return max(int(moves.max()), advance)


class _Tiling(NamedTuple):
    """How a step's target is divided. A Triton program takes `columns` elements of `lanes` strips of rows."""

    columns: int
    lanes: int
    strip: int  # the rows of a strip
    programs: int
    scores_per_item: int


def _tiling(layout: Layout, step: Step) -> _Tiling:
    depth, height, width = (table.outputs for table in layout.tables(step))
    planes = layout.outer * layout.inner * depth
    width *= layout.channels
    tile = _TILE // 2 if layout.in_float64 else _TILE
    columns = _TILE if width > _TILE // 2 and not layout.in_float64 else _NARROW_COLUMNS
    lanes = tile // columns
    tiles_across = cdiv(width, columns)
    longest_that_fills_gpu = planes * height * tiles_across // (lanes * _ENOUGH_PROGRAMS)
    strip = max(1, min(_LONGEST_STRIP, height, longest_that_fills_gpu))
    strips = planes * cdiv(height, strip)
    scores = strips // layout.outer * tiles_across if step.scored else 0
    return _Tiling(columns, lanes, strip, cdiv(strips, lanes) * tiles_across, scores)


def _repeated_launch(
    layout: Layout, step: Step, tiling: _Tiling, scores: int, uploads: DeviceTables
) -> launch.Repeated:
    """Fix every argument of the kernel but its first six. `scores` is how many all steps write for each outer index."""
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
        int(layout.recipe.per_item),  # grad_loss_outer
        scores,  # scores_outer
        layout.outer * layout.inner * layers.outputs,  # planes
        layout.inner,  # inner_images
        layers.outputs,  # depth
        rows.inputs,  # source_height
        rows.outputs,  # height
        columns.outputs * layout.channels,  # width
        tiling.strip,
        step.base_scale,
        step.product_scale,
        step.weight,
        layout.recipe.epsilon,
        **constants,
        CHANNELS=layout.channels,
        CHANNELS_PER_MASK_VALUE=layout.channels if step.mask != ABSENT and layout.slots[step.mask].one_channel else 1,
        WINDOW_MOVES=_moves(rows.stored, columns.stored, rows.advance),
        FINISH=step.finish.name.lower(),
        LOWEST=lowest,
        HIGHEST=highest,
        LANES=tiling.lanes,
        COLUMNS=tiling.columns,
        num_warps=_WARPS,
    )


def _pointer(tensors: list[Tensor], place: Place, dtype: torch.dtype) -> Tensor | None:
    """Return a tensor of this type that starts at the place, from which Triton learns the pointer's type."""
    if place == NOWHERE:
        return None
    tensor = tensors[place.tensor]
    if not place.offset and tensor.dtype == dtype:
        return tensor
    return tensor.view(-1).view(torch.uint8)[place.offset :].view(dtype)


class TritonStep:
    """One step as a launch of the Triton kernel. `gpu.Launcher` describes the methods."""

    def __init__(self, layout: Layout, step: Step, uploads: DeviceTables) -> None:
        self._layout = layout
        self._step = step
        self._uploads = uploads
        self._tiling = _tiling(layout, step)
        self.scores_per_item = self._tiling.scores_per_item

    def bind(self, places: dict[int, Place], grad_loss: Place, scores: Place, scores_stride: int) -> None:
        layout = self._layout
        slots = stages.operands(self._step)
        self._places = [*(places.get(slot, NOWHERE) for slot in slots), grad_loss, scores]
        self._types = [*(layout.slots[slot].dtype for slot in slots), layout.compute_dtype, layout.compute_dtype]
        self._launch = _repeated_launch(layout, self._step, self._tiling, scores_stride, self._uploads)

    def start(self, tensors: list[Tensor], addresses: list[int], stream: int) -> None:
        if self._launch.is_compiled:
            leading = [None if tensor == ABSENT else addresses[tensor] + offset for tensor, offset in self._places]
            self._launch.with_addresses(leading, stream)
        else:
            self._launch.with_tensors(*(_pointer(tensors, *operand) for operand in zip(self._places, self._types)))
