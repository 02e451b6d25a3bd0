"""A training step as one CUDA graph. Small nets spend their time on launches, and a replay is a single launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Optimisers, cuDNN and the pyramid tables set themselves up in their first calls, which a graph must not repeat.
_EAGER_CALLS = 2


class GraphedStep:
    """Replays `function` as a CUDA graph. It must never wait for the device, and its inputs must keep their shapes."""

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._calls = 0
        # Graphs that shared the default generator would race for its seed when they run side by side.
        self._random = torch.Generator(device)
        self._spare_stream = torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._constants: Any = None

    def __call__(self, seed: int, constants: Any, *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`, with random numbers from `seed`.

        `constants` stands for the Python values that the function reads. When they change, it is captured again.
        """
        self._calls += 1
        if self._calls <= _EAGER_CALLS:
            return self._function(*inputs)
        if self._graph is None or constants != self._constants:
            self._drop_graph()
            self._graph = self._captured(inputs)
            self._constants = constants
        for kept, given in zip(self._inputs, inputs, strict=True):
            kept.copy_(given)
        self._random.manual_seed(seed)
        self._graph.replay()
        return self._output.clone()

    def _drop_graph(self) -> None:
        """Destroy the graph. This must come before the next capture, never after it.

        From torch 2.12, destroying a graph frees the cuBLAS workspace of the stream that it was captured on. A newer
        graph of that stream would go on writing there (pytorch/pytorch#193402).
        """
        if self._graph is not None:
            torch.cuda.current_stream(self._device).synchronize()
            self._graph.reset()
            self._graph = None

    def _captured(self, inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        self._inputs = [tensor.clone() for tensor in inputs]  # A graph always reads the same memory.
        graph = torch.cuda.CUDAGraph()
        # cuBLAS keeps a workspace for each stream, so graphs captured on one stream could not run side by side.
        stream = torch.cuda.current_stream(self._device)
        if stream == torch.cuda.default_stream(self._device):
            stream = self._spare_stream
        default = torch.cuda.default_generators[stream.device.index]
        before = default.graphsafe_get_state()
        default.graphsafe_set_state(self._random)
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._output = self._function(*self._inputs)
        finally:
            default.graphsafe_set_state(before)
        return graph
