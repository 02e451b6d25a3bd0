"""What a user can watch while a run trains: statistics, curves of the score and the losses, and fixed-seed grids."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lapgan_fast import files, image_output
from lapgan_fast.cascade import Cascade, Level, LevelSampler, real_pyramid
from lapgan_fast.data.images import Images
from lapgan_fast.runs import Progress, Run
from lapgan_fast.training import validation as scores


def overview(cascade: Cascade) -> Any:
    """A grid of samples with a row for each of the first ten classes."""
    shown = cascade.trained_classes[:10]
    labels = [name for name in shown for _ in range(10)] or None
    return image_output.grid(cascade.sample(10 * (len(shown) or 8), labels, seed=0), 10)


class Monitor:
    def __init__(self, run: Run, index: int, progress: Progress, tensorboard: bool) -> None:
        self.run, self.index, self.board = run, index, None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(run.folder / "tensorboard" / f"level-{index}", purge_step=progress.step + 1)
        with files.writing(run.log(index)):
            self.file = run.log(index).open("ab", buffering=0)
            # Lines past the checkpoint describe steps that will now be taken again, and a power cut may tear a line.
            progress.log_bytes = run.log(index).read_bytes()[: progress.log_bytes].rfind(b"\n") + 1
            self.file.truncate(progress.log_bytes)

    def record(self, progress: Progress, values: dict[str, float]) -> None:
        line = {"step": progress.step, "seconds": round(progress.seconds, 2)} | {
            k: round(v, 5) for k, v in values.items()
        }
        with files.writing(self.run.log(self.index)):
            self.file.write(json.dumps(line).encode() + b"\n")
        progress.log_bytes = os.fstat(self.file.fileno()).st_size
        if self.board is not None:
            for name, value in values.items():
                self.board.add_scalar(name, value, progress.step)

    def flush(self) -> None:
        """Before a checkpoint, which counts the log's bytes."""
        with files.writing(self.run.log(self.index)):
            os.fsync(self.file.fileno())

    def draw(self, level: Level, validation: Images, step: int) -> None:
        """The level from fixed noise; for a refiner, as columns of real coarse, generated and real."""
        device, classes = level.mean.device, level.config.classes
        some = validation.spread(24 if max(level.spec.size) <= 64 else 8)
        real = real_pyramid(level.config, some.tensor(device=device))
        labels = some.label_tensor(device=device)
        if labels is None and classes:
            labels = torch.arange(len(some), device=device) % len(classes)
        coarse: Tensor | None = None if level.spec.coarsest else real[self.index + 1]
        made = LevelSampler(level)(level.noise(len(some), torch.Generator().manual_seed(0)), coarse, labels)
        shown = made if coarse is None else image_output.side_by_side([coarse, made, real[self.index]]).flatten(0, 1)
        (self.run.folder / "grids").mkdir(exist_ok=True)
        picture = image_output.grid(shown, 6 if coarse is None else 12)
        image_output.save_picture(picture, self.run.folder / "grids" / f"level-{self.index}-step-{step:07}.png")

    def close(self) -> None:
        self.file.close()
        if self.board is not None:
            self.board.close()


def _log_lines(run: Run, index: int) -> Iterator[dict[str, float]]:
    """The whole ones. Another rank may be in mid-line, and a power cut may have left anything."""
    for line in run.log(index).read_bytes().split(b"\n") if run.log(index).exists() else []:
        with suppress(ValueError, TypeError):
            yield dict(json.loads(line))


def _plot_scores(axes: Axes, history: list[scores.Entry]) -> None:
    scored = [(number, entry) for number, entry in enumerate(history, 1) if entry.score is not None]
    # Retraining a level can turn the clock back, and then the scores go by their number.
    by_time = all(one.seconds <= other.seconds for one, other in itertools.pairwise(history))
    places = [entry.seconds / 60 if by_time else number for number, entry in scored]
    axes.plot(places, [entry.score or 0 for _, entry in scored], marker=".", label="the cascade")
    axes.plot(places, [entry.floor for _, entry in scored], "k--", marker="_", label="real images")
    for place, (_, entry) in [pair for pair in zip(places, scored) if pair[1][1].kept][-1:]:
        axes.plot(place, entry.score or 0, "r*", markersize=11, label="sampled from")
    axes.set(title="validation score (lower is better)", xlabel="minutes" if by_time else "scoring")
    axes.legend()


def plot_progress(run: Run, sizes: tuple[tuple[int, int], ...]) -> None:
    figure = Figure(figsize=(4 * (1 + len(sizes)), 3), layout="constrained")
    first, *panels = figure.subplots(1, 1 + len(sizes))
    _plot_scores(first, scores.history(run))
    for index, (axes, size) in enumerate(zip(panels, sizes)):
        lines = [line for line in _log_lines(run, index) if "generator" in line]
        for name in ("discriminator", "generator"):
            axes.plot([line["step"] for line in lines], [line[name] for line in lines], label=name)
        axes.set(title=f"level {index}: {size[0]}x{size[1]}", xlabel="step", ylabel="loss")
        axes.legend()
    with files.replacing(run.folder / "losses.png") as partial:
        figure.savefig(partial)
