"""`lapgan-fast sample`: draw images from a run, from noise or from given images, and lay them out."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import image_output, outputs, runs, starting_images, terminal
from lapgan_fast.cascade import Cascade
from lapgan_fast.class_labels import Labels
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import Images, PixelRange, Size

# What -n is by default in each layout. Each gives a grid that fits on a screen.
_DEFAULT_IMAGES = 64
_DEFAULT_ROWS = 8
_DEFAULT_PER_CLASS = 10
# The note above a grid by class names this many of its rows, which covers CIFAR-100.
_MOST_NAMED_CLASSES = 100
# A fresh seed is printed for the user to type again, so it is kept to ten digits.
_SEED_LIMIT = 2**31


@dataclass(frozen=True)
class Request:
    """The options that say which images to draw, and how to lay them out."""

    n: int | None
    label: str | None  # --class
    source: Path | None  # --from
    start: Size | None
    draws: int
    strip: bool
    compare: bool
    by_class: bool
    interpolate: int | None
    layout: str | None
    pixel_range: PixelRange | None

    def check(self) -> None:
        """Refuse options that contradict each other, or that would have no effect."""
        modes = _given(
            {
                "--strip": self.strip,
                "--compare": self.compare,
                "--by-class": self.by_class,
                "--interpolate": self.interpolate,
            }
        )
        if len(modes) > 1:
            raise ValueError(f"{modes[0]} cannot be combined with {modes[1]}")
        if self.source and (self.interpolate or self.by_class):
            raise ValueError(f"{modes[0]} cannot be combined with --from")
        if self.by_class and self.label:
            raise ValueError("--by-class cannot be combined with --class")
        needing_source = _given({"--compare": self.compare, "--start": self.start, "--draws": self.draws > 1})
        if needing_source and not self.source:
            raise ValueError(f"{needing_source[0]} needs images to grow; give them with --from")


class _Output(NamedTuple):
    """The images to write. They are drawn only as `blocks` is read."""

    blocks: Iterable[Tensor]  # each [n, C, H, W]
    image_count: int
    columns: int | None = None  # of a grid
    file_names: Iterator[str] | None = None  # in a folder


def sample(
    run: Path | None, out: Path, request: Request, weights: runs.Choice, seed: int | None, device: str | None
) -> None:
    """Draw the requested images from a run, or from the shipped model if `run` is None, and write them to `out`."""
    request.check()
    hints = Hints(request.layout, request.pixel_range)
    outputs.check(out, inputs=[request.source], run_folders=[runs.folder_of(run)])
    cascade = runs.load(run, weights=weights, device=device)
    label = _parse_label(request.label, cascade)
    if seed is None:
        seed = int(torch.randint(_SEED_LIMIT, ()))

    if request.source is None:
        output = _from_noise(cascade, request, label, seed)
    else:
        given = starting_images.read(cascade.config, request.source, hints, most=request.n, start=request.start)
        output = _from_images(cascade, request, given, label, seed)
    blocks = terminal.track_rows(output.blocks, "Sampling", output.image_count)
    shape = (output.image_count, cascade.config.channels, *cascade.config.crop)
    image_output.save(blocks, shape, out, columns=output.columns, names=output.file_names)

    written = terminal.counted(output.image_count, "image")
    if image_output.is_grid(out) and output.image_count > 1:
        written = f"a grid of {written}"
    terminal.result(f"Wrote {written} to {out} (seed {seed})")


def _given(options: dict[str, object]) -> list[str]:
    return [name for name, value in options.items() if value]


def _parse_label(text: str | None, cascade: Cascade) -> Labels:
    """Return the text of --class as a number if it is one and is not also the name of a class."""
    if text and text.isdecimal() and text not in cascade.classes:
        return int(text)
    return text


def _from_noise(cascade: Cascade, request: Request, label: Labels, seed: int) -> _Output:
    if request.by_class:
        classes = cascade.trained_classes
        if not classes:
            raise ValueError("this model has no classes")
        terminal.note(f"Rows, from the top: {terminal.some_of(classes, _MOST_NAMED_CLASSES)}")
        per_class = request.n or _DEFAULT_PER_CLASS
        labels = [name for name in classes for _ in range(per_class)]
        return _Output(cascade.stream(len(labels), labels, seed), len(labels), columns=per_class)

    rows = request.n or _DEFAULT_ROWS
    if steps := request.interpolate:
        terminal.note("Each row goes from one sample to another")
        blocks = (paths.flatten(0, 1) for paths in cascade.paths(rows, steps, label, seed))
        return _Output(blocks, rows * steps, columns=steps)
    if request.strip:
        terminal.note("Each row is one sample, from its coarsest level to its finest")
        columns = len(cascade.levels)
        strips = (image_output.side_by_side(stages[::-1]) for stages in cascade.stages(rows, label, seed))
        return _Output((strip.flatten(0, 1) for strip in strips), rows * columns, columns)

    count = request.n or _DEFAULT_IMAGES
    return _Output(cascade.stream(count, label, seed), count)


def _from_images(
    cascade: Cascade, request: Request, given: starting_images.StartingImages, label: Labels, seed: int
) -> _Output:
    draws = request.draws
    grown = starting_images.grow(cascade, given, label, seed, draws)
    count = len(given) * draws
    if request.compare:
        terminal.note("Columns: the given image, the coarse image that it was reduced to, and the draws")
        columns = 2 + draws
        return _Output(_comparison_rows(cascade, given.images, grown, draws), len(given) * columns, columns)
    if request.strip:
        terminal.note("Each row is one draw, from the level that it starts at to the finest")
        columns = 1 + max(given.levels)
        return _Output((_row(fine_to_coarse[::-1], columns) for fine_to_coarse in grown), count * columns, columns)
    return _Output(
        blocks=(fine_to_coarse[0][None] for fine_to_coarse in grown),
        image_count=count,
        columns=draws if draws > 1 else None,
        file_names=starting_images.result_names(given, draws),
    )


def _comparison_rows(cascade: Cascade, images: Images, grown: Iterator[list[Tensor]], draws: int) -> Iterator[Tensor]:
    """Yield a row for each given image: itself, the coarse image that it was reduced to, and its draws."""
    for real in itertools.chain.from_iterable(starting_images.real_images(cascade, images)):
        pyramids = list(itertools.islice(grown, draws))
        coarse = pyramids[0][-1]
        results = [pyramid[0] for pyramid in pyramids]
        yield _row([real, coarse, *results], columns=2 + draws)


def _row(images: list[Tensor], columns: int) -> Tensor:
    """Return images [C, h, w] of any sizes as [columns, C, H, W], with white cells in front if they are too few."""
    cells = image_output.side_by_side([image[None].cpu() for image in images])[0]
    white_cells = cells.new_ones(columns - len(cells), *cells.shape[1:])
    return torch.cat([white_cells, cells])
