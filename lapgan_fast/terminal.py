"""Progress bars and notes. They go to standard error, so that standard output holds only results."""

import os
import sys
from collections.abc import Iterable, Sequence, Sized
from typing import Any, TypeVar

import rich.progress
from rich.console import Console

Item = TypeVar("Item")
Block = TypeVar("Block", bound=Sized)

# A warning names this many examples, which is enough to recognise the cause and keeps it to a line or two.
FEW_NAMES = 3
_LAST_CONTROL_CHARACTER = "\x9f"


class _ForgivingStream:
    """A standard stream whose reader may go away, as a closed pipe or terminal does, without ending the work."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def _stream(self) -> Any:
        stream = getattr(sys, self._name)
        # While it shows a bar, rich replaces sys.stderr with a proxy that prints through our console, and so would
        # come back here.
        return getattr(stream, "rich_proxied_file", stream)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._stream, attribute)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
        except OSError:
            self._discard_output()

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._discard_output()

    def _discard_output(self) -> None:
        """Send the stream to the null device. Python flushes it once more at exit, and would fail the process."""
        with open(os.devnull, "wb") as null_device:  # noqa: PTH123
            os.dup2(null_device.fileno(), self._stream.fileno())


def _console(stream: str) -> Console:
    file: Any = _ForgivingStream(stream)
    # Without markup, brackets in a user's file or class name stay text.
    return Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


console = _console("stderr")


def is_first_rank() -> bool:
    """Return whether this process is alone or is rank 0. Under torchrun, all ranks share one terminal."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: Any) -> str:
    """Return the text with control characters escaped, so that a file's or a class's name cannot steer the terminal."""
    return "".join(map(_printable_character, str(text)))


def _printable_character(character: str) -> str:
    is_unusual_space = character.isspace() and character > _LAST_CONTROL_CHARACTER  # such as a no-break space
    if character.isprintable() or is_unusual_space:
        return character
    return ascii(character).strip("'")


def note(text: str) -> None:
    """Print a line on standard error."""
    console.print(printable(text))


def result(text: str) -> None:
    """Print a line on standard output. It is dropped if the reader has gone, so use it for work that is saved."""
    _console("stdout").print(printable(text))


def some_of(names: Sequence[Any], most: int = 5) -> str:
    """Return the first `most` names and a count of the rest, as in "a, b, c and 7 more"."""
    shown = ", ".join(map(printable, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    """Return words such as "1 image" or "2,000 images"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def bars(shown: bool = True) -> rich.progress.Progress:
    """Return a display for progress bars. It shows them only in a terminal or a notebook, and then clears them."""
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    shown = shown and is_first_rank() and (console.is_terminal or console.is_jupyter)
    return rich.progress.Progress(*columns, console=console, transient=True, disable=not shown, redirect_stdout=False)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Yield the items, with a bar that counts them."""
    with bars() as progress:
        yield from progress.track(items, total=total, description=printable(description))


def track_rows(blocks: Iterable[Block], description: str, rows: int | None) -> Iterable[Block]:
    """Yield the blocks, with a bar that adds up their lengths towards a total of `rows`."""
    with bars() as progress:
        task = progress.add_task(printable(description), total=rows)
        for block in blocks:
            progress.advance(task, len(block))
            yield block
