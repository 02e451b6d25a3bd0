"""Turning the signals that would end a process into a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Stop:
    """A plain flag. An Event would take a lock, which a signal handler must not."""

    requested: bool = False


@contextmanager
def deferred_signals() -> Iterator[Stop]:
    """Ctrl-C, SIGTERM and a hang-up wait until the step has ended and is saved. A second Ctrl-C acts at once."""
    stop = Stop()
    numbers = []
    if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, training goes on.
            numbers.append(signal.SIGHUP)
    before = {number: signal.getsignal(number) for number in numbers}

    def defer(number: int, _: object) -> None:
        stop.requested = True
        # Only a second Ctrl-C means "stop now". The others can come twice for one event, from the shell and the kernel.
        if number == signal.SIGINT:
            signal.signal(number, before[signal.SIGINT])

    for number in numbers:
        signal.signal(number, defer)
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
