"""Scores as tables, in text and in one self-contained HTML page."""

import base64
import io
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import jinja2
import rich.box
import rich.table
from PIL import Image
from rich.console import Console

from lapgan_fast import terminal


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)


def likelihood_cells(score: dict[str, Any]) -> list[str]:
    spread = ["-" if score[key] is None else f"{score[key]:.1f}" for key in ("deviation", "standard_error")]
    return [f"{score['mean']:.3f}", *spread, ", ".join(f"{sigma:.4g}" for sigma in score["sigma"])]


def tables(scores: dict[str, Any]) -> list[Table]:
    """Scores that can be compared share a table; flat and multi-scale likelihoods never do."""
    grouped: dict[tuple[int, str, tuple[str, ...]], list[list[str]]] = defaultdict(list)
    units, shape = f"nats, pixels {scores['pixel_scale']}", "x".join(map(str, scores["shape"]))
    likelihood = ("mean", "deviation", "standard error", "sigma", "samples")
    for row in scores["rows"]:

        def add(order: int, title: str, header: tuple[str, ...], cells: list[Any], name: str = row["name"]) -> None:
            grouped[order, title, header].append([name, *map(str, cells)])

        if score := row.get("flat"):
            title = f"Flat Parzen log-likelihood of {score['images']:,} test images of {shape} ({units})"
            add(0, title, likelihood, [*likelihood_cells(score), f"{score['samples']:,}"])
        if score := row.get("multiscale"):
            title = f"Multi-scale log-likelihood of {score['images']:,} test images ({score['pyramid']}; {units})"
            add(1, title, (*likelihood, "draws"), [*likelihood_cells(score), f"{score['samples']:,}", score["draws"]])
        if score := row.get("swd"):
            levels = {size: f"{value:.1f}" for size, value in score.items() if size != "images"}
            add(
                2,
                "Sliced Wasserstein distance x 1000 (lower is better)",
                (*levels, "images"),
                [*levels.values(), score["images"]],
            )
        if score := row.get("fid"):
            title = f"{score['variant']} against {score['images']:,} test images, with {score['weights']}"
            add(
                3,
                title,
                (score["variant"], "KID x 1000", "samples"),
                [f"{score['fid']:.1f}", f"{1000 * score['kid']:.1f}", score["samples"]],
            )
        for key, space in (("memorisation", "pixels"), ("feature_memorisation", "features")):
            if score := row.get(key):
                shares = [f"{score[name]:.1%}" for name in ("closer", "copies", "held_out_copies")]
                header = ("closer than held-out", "copies", "held-out copies", "verdict", "samples")
                add(
                    4,
                    f"Memorisation, in {space}",
                    header,
                    [*shares, "COPIES ITS DATA" if score["flagged"] else "passes", score["samples"]],
                )
    return [
        Table(title, ["", *header], rows)
        for (_, title, header), rows in sorted(grouped.items(), key=lambda item: item[0][0])
    ]


def print_tables(shown: list[Table]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 1000  # A pipe has no edge to fold at.
    for table in shown:
        text = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
        for position, name in enumerate(table.header):
            text.add_column(name, justify="right" if position else "left", overflow="fold")
        for row in table.rows:
            text.add_row(*map(terminal.printable, row))
        console.print(terminal.printable(table.title))
        console.print(text)


def _data_url(picture: Image.Image) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, "png")
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()


def page(title: str, shown: list[Table], pictures: dict[str, dict[str, Image.Image]]) -> str:
    """`pictures` is by heading, then by caption."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("lapgan_fast"), autoescape=True)
    return environment.get_template("report.html").render(
        title=title, tables=shown, pictures=pictures, data_url=_data_url
    )
