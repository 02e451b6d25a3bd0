"""Random numbers for levels that train in different threads, each of which must get the same ones in every run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# torch has one default generator for all threads. Dropout, and anything in a user's own net, draws from it.
DEFAULT_GENERATOR_LOCK = threading.RLock()


def seed_default(device: torch.device, seed: int) -> None:
    """Seed the default generators of the CPU and of this device. `torch.manual_seed` would seed every GPU's."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class LevelRandom:
    """A level's random numbers.

    On the CPU it has its own `generator`. On a GPU that is None: the levels share one thread, so they can use the
    default generator and seed it before each step.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.generator = torch.Generator() if device.type == "cpu" else None

    def seed(self, seed: int) -> None:
        if self.generator is None:
            seed_default(self._device, seed)
        else:
            self.generator.manual_seed(seed)

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """Lend the level's state to the default generator, for code that cannot be handed one. Threads take turns."""
        if self.generator is None:
            yield
            return
        with DEFAULT_GENERATOR_LOCK:
            torch.default_generator.set_state(self.generator.get_state())
            yield
            self.generator.set_state(torch.default_generator.get_state())
