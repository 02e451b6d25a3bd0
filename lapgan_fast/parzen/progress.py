"""Lets a caller follow a long Parzen call, which is one walk over chunks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[int], None] | None] = ContextVar("parzen_progress", default=None)


@contextmanager
def reported_to(listener: Callable[[int], None]) -> Iterator[None]:
    """After each chunk, the listener gets the number of pairs in it."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def advance(pairs: int) -> None:
    if (listener := _listener.get()) is not None:
        listener(pairs)
