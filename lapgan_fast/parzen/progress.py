"""Lets a caller follow a long Parzen call, by counting the pairs in the chunks that it has finished."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[int], None] | None] = ContextVar("parzen_progress", default=None)


@contextmanager
def reported_to(listener: Callable[[int], None]) -> Iterator[None]:
    """Within this context, call the listener after each chunk with the number of pairs in that chunk."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def advance(pairs: int) -> None:
    if (listener := _listener.get()) is not None:
        listener(pairs)
