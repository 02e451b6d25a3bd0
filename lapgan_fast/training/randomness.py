"""Random numbers for levels that train in different threads, each of which must get the same ones in every run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# torch has one default generator for all threads. Dropout, and anything in a user's own net, draws from it.
DEFAULT_GENERATOR_LOCK = threading.RLock()


def seed_default(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class LevelRandom:
    """On the CPU, a generator of the level's own. A GPU's levels share one thread, and use the default generator."""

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
        """For code that cannot be handed a generator. One thread at a time is in here."""
        if self.generator is None:
            yield
            return
        with DEFAULT_GENERATOR_LOCK:
            torch.default_generator.set_state(self.generator.get_state())
            yield
            self.generator.set_state(torch.default_generator.get_state())
