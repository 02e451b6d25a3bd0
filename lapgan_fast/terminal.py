"""Progress bars and notes. They go to standard error, so that standard output holds only results."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, TypeVar

import rich.progress
from rich.console import Console

Item = TypeVar("Item")
Block = TypeVar("Block", bound=Sized)


class _Stream:
    """A standard stream whose reader may go away, as a closed pipe or terminal does, without ending the work."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        stream = getattr(sys, self._name)
        # While it shows a bar, rich replaces sys.stderr with a proxy that prints through our console.
        return getattr(getattr(stream, "rich_proxied_file", stream), attribute)

    def write(self, text: str) -> None:
        self._attempt(lambda: self.__getattr__("write")(text))

    def flush(self) -> None:
        self._attempt(self.__getattr__("flush"))

    def _attempt(self, action: Callable[[], Any]) -> None:
        try:
            action()
        except OSError:
            # Python flushes the stream once more when it exits, and would fail the process for it.
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.fileno())


def _console(stream: str) -> Console:
    # Without markup, brackets in a user's file or class name stay text.
    file: Any = _Stream(stream)
    return Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


console = _console("stderr")


def printable(text: Any) -> str:
    """With control characters written out, so that a file's or a class's name cannot steer the terminal."""
    return "".join(c if c.isprintable() or (c.isspace() and c > "\x9f") else ascii(c)[1:-1] for c in str(text))


def note(text: str) -> None:
    console.print(printable(text))


def result(text: str) -> None:
    """A line on standard output that reports work already saved."""
    _console("stdout").print(printable(text))


def some_of(names: Sequence[Any], most: int = 5) -> str:
    """As "a, b, c and 7 more"."""
    shown = ", ".join(map(printable, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def bars(shown: bool = True) -> rich.progress.Progress:
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    shown = shown and os.environ.get("RANK", "0") == "0"  # Under torchrun, all ranks share one terminal.
    hidden = not (shown and (console.is_terminal or console.is_jupyter))
    return rich.progress.Progress(*columns, console=console, transient=True, disable=hidden, redirect_stdout=False)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    with bars() as progress:
        yield from progress.track(items, total=total, description=printable(description))


def track_rows(blocks: Iterable[Block], description: str, rows: int) -> Iterable[Block]:
    with bars() as progress:
        task = progress.add_task(printable(description), total=rows)
        for block in blocks:
            progress.advance(task, len(block))
            yield block
