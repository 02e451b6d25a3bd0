"""A CUDA stream for each level, so that the levels' steps overlap on a GPU and each level goes at its own pace."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

# One step runs while the next waits. With more, the host would run ahead and misjudge each level's progress.
_MOST_QUEUED_STEPS = 2


class LevelStream:
    """It does nothing on other devices, or if the level trains `alone`."""

    def __init__(self, device: torch.device, alone: bool = False) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" and not alone else None
        self._step_ends: deque[torch.cuda.Event] = deque(maxlen=_MOST_QUEUED_STEPS)
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream(device))

    def entered(self) -> AbstractContextManager[Any]:
        """Return a context in which torch queues its work on this stream."""
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def has_room(self) -> bool:
        """Whether another step may be queued. This never waits."""
        return len(self._step_ends) < _MOST_QUEUED_STEPS or self._step_ends[0].query()

    def mark_step(self) -> None:
        """Note that a step has just been queued."""
        if self.stream is not None:
            self._step_ends.append(self.stream.record_event())
