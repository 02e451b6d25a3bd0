"""losses.png: the curves of a run's validation score and of each level's losses."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lapgan_fast import files
from lapgan_fast.runs import Run
from lapgan_fast.training import validation

_PANEL_WIDTH, _PANEL_HEIGHT = 4, 3  # inches
# The shares of a panel that are left for its labels. An automatic layout would draw everything twice.
_LEFT_MARGIN, _RIGHT_MARGIN, _BOTTOM_MARGIN, _TOP_MARGIN = 0.19, 0.04, 0.16, 0.1


def plot_progress(run: Run, level_sizes: tuple[tuple[int, int], ...]) -> None:
    """Draw the run's losses.png again, from its logs."""
    panels = 1 + len(level_sizes)
    figure = Figure(figsize=(_PANEL_WIDTH * panels, _PANEL_HEIGHT))
    size = (1 - _LEFT_MARGIN - _RIGHT_MARGIN) / panels, 1 - _BOTTOM_MARGIN - _TOP_MARGIN
    score_axes, *loss_axes = (
        figure.add_axes(((panel + _LEFT_MARGIN) / panels, _BOTTOM_MARGIN, *size)) for panel in range(panels)
    )
    _plot_scores(score_axes, validation.history(run))
    for level, (axes, (height, width)) in enumerate(zip(loss_axes, level_sizes)):
        lines = [line for line in _log_lines(run, level) if "generator" in line]
        steps = [line["step"] for line in lines]
        for name in ("discriminator", "generator"):
            axes.plot(steps, [line[name] for line in lines], label=name)
        axes.set(title=f"level {level}: {height}x{width}", xlabel="step", ylabel="loss")
        axes.legend()
    with files.replacing(run.folder / "losses.png") as partial:
        figure.savefig(partial)


def _plot_scores(axes: Axes, history: list[validation.Entry]) -> None:
    # Retraining a level can turn the clock back, and then the scores are plotted by their number.
    by_time = all(earlier.seconds <= later.seconds for earlier, later in itertools.pairwise(history))
    positions, scores, floors = [], [], []
    last_kept = None
    for number, entry in enumerate(history, start=1):
        if entry.score is None:
            continue
        positions.append(entry.seconds / 60 if by_time else number)
        scores.append(entry.score)
        floors.append(entry.floor)
        if entry.kept:
            last_kept = (positions[-1], entry.score)
    axes.plot(positions, scores, marker=".", label="the cascade")
    axes.plot(positions, floors, "k--", marker="_", label="real images")
    if last_kept is not None:
        axes.plot(*last_kept, "r*", markersize=11, label="sampled from")
    axes.set(title="validation score (lower is better)", xlabel="minutes" if by_time else "scoring")
    axes.legend()


def _log_lines(run: Run, level: int) -> Iterator[dict[str, float]]:
    """Yield the lines that can be read. Another rank may be in mid-line, and a power cut may have left anything."""
    if not run.log(level).exists():
        return
    for line in run.log(level).read_bytes().split(b"\n"):
        with suppress(ValueError, TypeError):
            yield dict(json.loads(line))
