"""Pyramid programs on a GPU, as a launch for each stage.

After the first call with a shape, nothing here waits for the device, so calls can be captured in a CUDA graph.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from lapgan_fast import torch_private
from lapgan_fast.pyramid import cuda_stage, stages
from lapgan_fast.pyramid.cuda_stage import CudaStage
from lapgan_fast.pyramid.device_tables import DeviceTables
from lapgan_fast.pyramid.layout import NOWHERE, Layout, Place, Runner
from lapgan_fast.pyramid.stages import Stage
from lapgan_fast.pyramid.triton_step import TritonStep

# Each block or strip of a launch writes one part of the loss, called a score. Our kernel for adding them up starts in a
# fraction of the time of torch's sum, but has only one block for each loss, so torch takes longer sums than this.
_MOST_SCORES_OF_A_BLOCK = 2**15


class Launcher(Protocol):
    """The launch of one stage."""

    scores_per_item: int  # the parts of the loss that it writes for each outer index

    def bind(self, places: dict[int, Place], grad_loss: Place, scores: Place, scores_stride: int) -> None:
        """Say where its operands will lie at every call. A slot with no place lives only in shared memory."""

    def start(self, tensors: list[Tensor], addresses: list[int], stream: int) -> None:
        """Launch it on the current GPU. The places refer to these tensors."""


def _launcher(layout: Layout, stage: Stage, uploads: DeviceTables) -> Launcher:
    if stage.tiles is None:
        return TritonStep(layout, layout.program.steps[stage.steps.start], uploads)
    return CudaStage(layout, stage.steps, stage.tiles, uploads)


def _stored_scratch(layout: Layout, planned: list[Stage]) -> list[int]:
    """Return the slots, other than outputs, that one stage leaves for another."""
    written = [(layout.program.steps[index].target, stage.steps) for stage in planned for index in stage.steps]
    first_scratch = layout.program.inputs + layout.program.outputs
    return [slot for slot, steps in written if slot >= first_scratch and stages.leaves_its_stage(layout, slot, steps)]


def _summation(layout: Layout, backend: str, scores_per_item: int) -> Callable[[Tensor, int], Tensor]:
    """Return the function that takes the scores [outer, scores_per_item] and a stream, and returns the loss."""
    items = layout.outer if layout.recipe.per_item else 1
    count = layout.outer * scores_per_item // items
    device = layout.device
    in_float64 = layout.in_float64
    new_loss = layout.loss_allocator()
    if backend != "cuda" or count > _MOST_SCORES_OF_A_BLOCK:
        return lambda scores, _: scores.sum(1) if layout.recipe.per_item else scores.sum()

    def in_cuda(scores: Tensor, stream: int) -> Tensor:
        loss = new_loss()
        cuda_stage.launch_sums(scores.data_ptr(), loss.data_ptr(), items, count, in_float64, device, stream)
        return loss

    return in_cuda


def runner(layout: Layout, backend: str) -> Runner:
    device = layout.device
    uploads = DeviceTables(layout.compute_dtype, device)
    planned = stages.stages(layout, has_cuda_kernel=backend == "cuda")
    launchers = [_launcher(layout, stage, uploads) for stage in planned]

    # After the caller's tensors come one buffer for all scratch, and then any scores or `grad_loss`.
    allocators = []
    scratch, scratch_bytes = layout.packed(_stored_scratch(layout, planned), tensor=layout.tensor_count)
    if scratch:
        allocators.append(torch_private.allocator((scratch_bytes,), (1,), torch.uint8, device))
    last = layout.tensor_count + len(allocators)
    if scores_per_item := sum(launcher.scores_per_item for launcher in launchers):
        shape = (layout.outer, scores_per_item)
        allocators.append(torch_private.allocator(shape, (scores_per_item, 1), layout.compute_dtype, device))

    places = dict(enumerate(layout.places)) | scratch
    first_score = 0
    for launcher in launchers:
        is_scaled = launcher is launchers[-1] and layout.recipe.takes_grad_loss
        grad_loss_place = Place(last) if is_scaled else NOWHERE
        scores = Place(last, first_score * layout.compute_dtype.itemsize) if launcher.scores_per_item else NOWHERE
        launcher.bind(places, grad_loss_place, scores, scores_per_item)
        first_score += launcher.scores_per_item
    starts = [launcher.start for launcher in launchers]
    address = Tensor.data_ptr
    summed = _summation(layout, backend, scores_per_item)

    def run(tensors: list[Tensor], grad_loss: Tensor | None) -> Tensor | None:
        for allocate in allocators:
            tensors.append(allocate())
        if grad_loss is not None:
            tensors.append(grad_loss)
        addresses = [*map(address, tensors)]
        stream = uploads.used_on_current_stream()
        for start in starts:
            start(tensors, addresses, stream)
        return summed(tensors[last], stream) if scores_per_item else None

    return run
