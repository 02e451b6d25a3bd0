"""`lapgan-fast sample`"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import image_output, outputs, runs, seeds, terminal
from lapgan_fast.cascade import Cascade, Labels
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import Size

_IMAGES, _ROWS, _PER_CLASS = 64, 8, 10  # by default


@dataclass(frozen=True)
class Request:
    """The options that say which images to draw, and how to lay them out."""

    n: int | None
    label: str | None
    source: Path | None
    start: Size | None
    draws: int
    strip: bool
    compare: bool
    by_class: bool
    interpolate: int | None
    hints: Hints

    def check(self) -> None:
        layouts = {"--strip": self.strip, "--compare": self.compare, "--by-class": self.by_class}
        chosen = [name for name, given in (layouts | {"--interpolate": self.interpolate}).items() if given]
        if len(chosen) > 1:
            raise ValueError(f"{chosen[0]} cannot be combined with {chosen[1]}")
        if self.source and (self.interpolate or self.by_class):
            raise ValueError(f"{chosen[0]} cannot be combined with --from")
        if self.by_class and self.label:
            raise ValueError("--by-class cannot be combined with --class")
        if not self.source and (self.compare or self.start):
            raise ValueError(f"{'--compare' if self.compare else '--start'} needs images to grow, as --from")


class Drawing(NamedTuple):
    blocks: Iterable[Tensor]
    images: int
    columns: int | None = None
    names: Iterator[str] | None = None  # of the files, in a folder


def _from_noise(cascade: Cascade, request: Request, label: Labels, seed: int) -> Drawing:
    if request.by_class:
        classes, each = cascade.trained_classes, request.n or _PER_CLASS
        if not classes:
            raise ValueError("this model has no classes")
        terminal.note(f"Rows, from the top: {terminal.some_of(classes, 100)}")
        labels = [name for name in classes for _ in range(each)]
        return Drawing(cascade.stream(len(labels), labels, seed), len(labels), each)
    rows = request.n or _ROWS
    if steps := request.interpolate:
        return Drawing((paths.flatten(0, 1) for paths in cascade.paths(rows, steps, label, seed)), rows * steps, steps)
    if request.strip:
        strips = (image_output.side_by_side(stages[::-1]).flatten(0, 1) for stages in cascade.stages(rows, label, seed))
        return Drawing(strips, rows * len(cascade.levels), len(cascade.levels))
    return Drawing(cascade.stream(request.n or _IMAGES, label, seed), request.n or _IMAGES)


def _row(images: list[Tensor], columns: int) -> Tensor:
    """[columns, C, H, W], from images [C, h, w] of any sizes, with white cells in front where they are too few."""
    cells = image_output.side_by_side([image[None].cpu() for image in images])[0]
    return torch.cat([cells.new_ones(columns - len(cells), *cells.shape[1:]), cells])


def _compared(cascade: Cascade, given: seeds.Seeds, grown: Iterator[list[Tensor]], draws: int) -> Iterator[Tensor]:
    for real in itertools.chain.from_iterable(seeds.real_images(cascade, given.images)):
        levels = list(itertools.islice(grown, draws))
        yield _row([real, levels[0][-1], *(stages[0] for stages in levels)], 2 + draws)


def _from_images(cascade: Cascade, request: Request, source: Path, label: Labels, seed: int) -> Drawing:
    given, draws = seeds.read(cascade.config, source, request.hints, request.n, request.start), request.draws
    grown, count = seeds.grown(cascade, given, label, seed, draws), len(given) * draws
    if request.compare:
        terminal.note("Columns: the given image, the seed that it was reduced to, and the draws")
        return Drawing(_compared(cascade, given, grown, draws), count + 2 * len(given), 2 + draws)
    if request.strip:
        columns = 1 + max(given.starts)
        return Drawing((_row(stages[::-1], columns) for stages in grown), count * columns, columns)
    return Drawing(
        (stages[0][None] for stages in grown), count, draws if draws > 1 else None, seeds.file_names(given, draws)
    )


def sample(
    run: Path | None, out: Path, request: Request, weights: runs.Choice, seed: int | None, device: str | None
) -> None:
    request.check()
    outputs.check(out, [request.source], [runs.folder_of(run)])
    cascade, label = runs.load(run, weights=weights, device=device), request.label
    chosen = int(label) if label and label.isdecimal() and label not in cascade.classes else label
    seed = int(torch.randint(2**31, ())) if seed is None else seed
    if request.source is None:
        drawing = _from_noise(cascade, request, chosen, seed)
    else:
        drawing = _from_images(cascade, request, request.source, chosen, seed)
    blocks = terminal.track_rows(drawing.blocks, "Sampling", drawing.images)
    shape = (drawing.images, cascade.config.channels, *cascade.config.crop)
    image_output.save(blocks, shape, out, drawing.columns, drawing.names)
    terminal.result(f"Wrote {drawing.images} images to {out} (seed {seed})")
