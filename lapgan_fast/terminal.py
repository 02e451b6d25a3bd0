"""Progress bars and notes. They go to standard error, so that standard output holds only results."""

from collections.abc import Iterable, Sized
from typing import TypeVar

import rich.progress
from rich.console import Console

Item = TypeVar("Item")
Block = TypeVar("Block", bound=Sized)

# Without markup, brackets in a user's file or class name stay text.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def bars(shown: bool = True) -> rich.progress.Progress:
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    hidden = not (shown and (console.is_terminal or console.is_jupyter))
    return rich.progress.Progress(*columns, console=console, transient=True, disable=hidden, redirect_stdout=False)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    with bars() as progress:
        yield from progress.track(items, total=total, description=description)


def track_rows(blocks: Iterable[Block], description: str, rows: int) -> Iterable[Block]:
    with bars() as progress:
        task = progress.add_task(description, total=rows)
        for block in blocks:
            progress.advance(task, len(block))
            yield block
