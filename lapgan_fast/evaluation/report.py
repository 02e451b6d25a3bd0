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
from rich.console import Console

from lapgan_fast import terminal

_PIPE_WIDTH = 1000  # A pipe has no edge to fold at.


@dataclass
class Text:
    kind: ClassVar[str] = "text"
    title: str
    paragraphs: list[str]


@dataclass
class Table:
    kind: ClassVar[str] = "table"
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    paragraphs: list[str] = field(default_factory=list)  # before the table
    meanings: dict[str, str] = field(default_factory=dict)  # of rows, by their first cells


class Bar(NamedTuple):
    name: str
    text: str
    length: float  # from 0 to 1
    is_control: bool


@dataclass
class Charts:
    """Only a page shows these."""

    kind: ClassVar[str] = "charts"
    title: str
    charts: dict[str, list[Bar]]  # by caption


@dataclass
class Gallery:
    """Only a page shows these. A figure is one picture, or rows of pictures by their labels."""

    kind: ClassVar[str] = "gallery"
    title: str
    figures: dict[str, Image.Image | dict[str, Image.Image]]  # by caption
    paragraphs: list[str] = field(default_factory=list)
    enlarged: bool = True  # The pictures are grids of small images, whose pixels should stay sharp.


Part = Text | Table | Charts | Gallery


def print_parts(parts: Sequence[Part]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else _PIPE_WIDTH
    for part in parts:
        if isinstance(part, (Text, Table)):
            console.print(terminal.printable(part.title), style="bold")
            for paragraph in part.paragraphs:
                console.print(terminal.printable(paragraph))
            if isinstance(part, Table):
                console.print(_text_table(part))
                for name, meaning in part.meanings.items():
                    console.print(terminal.printable(f"{name}: {meaning}"))
            console.print()


def _text_table(table: Table) -> rich.table.Table:
    text = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for position, name in enumerate(table.header):
        text.add_column(terminal.printable(name), justify="right" if position else "left", overflow="fold")
    for row in table.rows:
        text.add_row(*map(terminal.printable, row))
    return text


def _data_url(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, "png")
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()


def page(title: str, parts: Sequence[Part]) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("lapgan_fast"), autoescape=True)
    return environment.get_template("report.html").render(title=title, parts=parts, data_url=_data_url)
