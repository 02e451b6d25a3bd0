"""Launches of the kernels in csrc/cuda: a stage of a pyramid program, and the sum that ends a loss."""

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import _core
from lapgan_fast.pyramid import stages
from lapgan_fast.pyramid.device_tables import DeviceTables
from lapgan_fast.pyramid.layout import NOWHERE, Layout, Place
from lapgan_fast.pyramid.programs import ABSENT, Step
from lapgan_fast.pyramid.stages import Tiles
from lapgan_fast.pyramid.tables import Table


def launch(stage: _core.PlaneStage, addresses: list[int], device: torch.device, stream: int) -> None:
    _core.cuda.launch(stage, addresses, device.index, stream)


def launch_sums(
    scores: int, losses: int, items: int, count: int, in_float64: bool, device: torch.device, stream: int
) -> None:
    """Sum the scores [items, count] into the losses [items]. Both are given by their addresses."""
    _core.cuda.launch_sums(scores, losses, items, count, in_float64, device.index, stream)


class CudaStage:
    """Several steps as one launch of the CUDA kernel. `gpu.Launcher` describes the methods."""

    def __init__(self, layout: Layout, steps: range, tiles: Tiles, uploads: DeviceTables) -> None:
        self._layout = layout
        self._tiles = tiles
        self._uploads = uploads
        self._steps = layout.program.steps[steps.start : steps.stop]
        self._slots = stages.slots_of(layout, steps)  # The kernel knows a slot by its position in this list.
        blocks_per_item = layout.inner * layout.channels * len(tiles.down) * len(tiles.across)
        self.scores_per_item = blocks_per_item if any(step.scored for step in self._steps) else 0

    def _axis(self, table: Table) -> _core.PlaneAxis:
        matrix = table.unrolled()
        spans, weights = self._uploads.upload(matrix)
        return _core.PlaneAxis(spans.data_ptr(), weights.data_ptr(), matrix.taps, matrix.inputs, matrix.outputs)

    def _step(self, step: Step) -> _core.PlaneStep:
        _, rows, columns = self._layout.tables(step)
        source, base, mask, target = (
            slot if slot == ABSENT else self._slots.index(slot) for slot in stages.operands(step)
        )
        factors = (step.base_scale, step.product_scale, step.weight)
        is_identity = step.operator == "identity"
        return _core.PlaneStep(
            self._axis(rows), self._axis(columns), source, base, mask, target, *factors, is_identity, step.finish
        )

    def _slot(self, slot: int, place: Place) -> _core.StageSlot:
        shared = self._tiles.shared.get(slot, ABSENT)
        writer = ABSENT if shared == ABSENT else [step.target for step in self._steps].index(slot)
        return _core.StageSlot(self._layout.slots[slot].native(), place, shared, writer)

    def _extents(self, extents: np.ndarray) -> tuple[int, int]:
        """Return the address of an axis's extents, and its number of tiles. A single tile needs no extents."""
        address = 0 if len(extents) == 1 else self._uploads.integers(extents).data_ptr()
        return address, len(extents)

    def bind(self, places: dict[int, Place], grad_loss: Place, scores: Place, scores_stride: int) -> None:
        self._native = _core.PlaneStage(
            layout=self._layout.native(),
            slots=[self._slot(slot, places.get(slot, NOWHERE)) for slot in self._slots],
            steps=[self._step(step) for step in self._steps],
            down=self._extents(self._tiles.down),
            across=self._extents(self._tiles.across),
            between=self._tiles.between,
            shared_bytes=self._tiles.shared_bytes,
            grad_loss=grad_loss,
            scores=scores,
            scores_stride=scores_stride,
        )

    def start(self, tensors: list[Tensor], addresses: list[int], stream: int) -> None:
        launch(self._native, addresses, self._layout.device, stream)
