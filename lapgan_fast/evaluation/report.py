"""The parts of a report, and how they are printed as text or written as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import jinja2
import rich.box
import rich.table
from PIL import Image
from rich.console import Console, JustifyMethod

from lapgan_fast import terminal

_PIPE_WIDTH = 1000  # Output to a pipe or a file gets this many columns, so that its tables are not wrapped.


@dataclass
class Text:
    """Paragraphs under a title. The `kind` of each part tells the page's template how to show it."""

    kind: ClassVar[str] = "text"
    title: str
    paragraphs: list[str]


@dataclass
class Table:
    """A table of cells that are already formatted."""

    kind: ClassVar[str] = "table"
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    paragraphs: list[str] = field(default_factory=list)  # These stand before the table.
    meanings: dict[str, str] = field(default_factory=dict)  # explanations of rows, by their first cells


class Bar(NamedTuple):
    """One bar of a chart, with its name above it and its value as `text` beside it."""

    name: str
    text: str
    length: float  # from 0 to 1
    is_control: bool


@dataclass
class Charts:
    """Bar charts, which only the HTML page shows."""

    kind: ClassVar[str] = "charts"
    title: str
    charts: dict[str, list[Bar]]  # by caption


@dataclass
class Gallery:
    """Figures, which only the HTML page shows. A figure is one picture, or several under their labels."""

    kind: ClassVar[str] = "gallery"
    title: str
    figures: dict[str, Image.Image | dict[str, Image.Image]]  # by caption
    paragraphs: list[str] = field(default_factory=list)
    enlarged: bool = True  # whether to enlarge the pictures with sharp pixels, as grids of small images need


Part = Text | Table | Charts | Gallery


def print_parts(parts: Sequence[Part]) -> None:
    """Print the text and the tables, and skip the pictures."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    for part in parts:
        if not isinstance(part, (Text, Table)):
            continue
        console.print(terminal.printable(part.title), style="bold")
        for paragraph in part.paragraphs:
            console.print(terminal.printable(paragraph))
        if isinstance(part, Table):
            console.print(_rich_table(part))
            for name, meaning in part.meanings.items():
                console.print(terminal.printable(f"{name}: {meaning}"))
        console.print()


def _rich_table(table: Table) -> rich.table.Table:
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for position, name in enumerate(table.header):
        justify: JustifyMethod = "left" if position == 0 else "right"
        rich_table.add_column(terminal.printable(name), justify=justify, overflow="fold")
    for row in table.rows:
        rich_table.add_row(*map(terminal.printable, row))
    return rich_table


def _data_url(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, "png")
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()


def page(title: str, parts: Sequence[Part]) -> str:
    """Return the HTML of a page that holds all parts, with its pictures embedded."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("lapgan_fast"), autoescape=True)
    return environment.get_template("report.html").render(title=title, parts=parts, data_url=_data_url)
