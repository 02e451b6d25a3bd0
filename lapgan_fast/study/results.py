"""The share of images judged real against the time shown, with intervals over participants."""

import csv
import io
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from lapgan_fast import files
from lapgan_fast.evaluation import report
from lapgan_fast.study.store import DURATIONS_MS, Store


class Point(NamedTuple):
    source: str
    duration_ms: int
    share: float  # the mean over participants of each one's own share
    low: float  # a 95% bootstrap interval over participants; NaN for a single one
    high: float
    participants: int
    answers: int


def points(answers: list[dict[str, Any]]) -> list[Point]:
    """An answer counts at the duration nearest to the time for which its image was really shown."""
    cells: dict[tuple[str, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for answer in answers:
        duration = min(DURATIONS_MS, key=lambda planned: abs(np.log(planned / answer["shown_ms"])))
        cells[answer["source"], duration][answer["participant"]].append(answer["judged_real"])
    found = []
    for (source, duration), people in sorted(cells.items()):
        shares = np.array([np.mean(judged) for judged in people.values()])
        resampled = np.random.default_rng(0).choice(shares, (2000, len(shares))).mean(1)
        low, high = np.quantile(resampled, [0.025, 0.975]) if len(shares) > 1 else (np.nan, np.nan)
        found.append(Point(source, duration, shares.mean(), low, high, len(shares), sum(map(len, people.values()))))
    return found


def _plot(found: list[Point]) -> Image.Image:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for source in sorted({point.source for point in found}):
        _, times, shares, lows, highs, *_ = zip(*(point for point in found if point.source == source))
        (line,) = axes.plot(times, shares, marker="o", label=source)
        axes.fill_between(times, lows, highs, color=line.get_color(), alpha=0.2)
    axes.set(xscale="log", xlabel="time shown (ms)", ylabel="share judged real", ylim=(-0.03, 1.03))
    axes.set_xticks(DURATIONS_MS, map(str, DURATIONS_MS))
    axes.minorticks_off()
    for text in axes.legend().get_texts():
        text.set_parse_math(False)
    figure.savefig(file := io.BytesIO(), format="png")
    return Image.open(file)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in "=+-@" else cell


def write(folder: Path) -> int:
    """Write answers.csv and report.html beside the study, and return the number of answers."""
    store = Store(folder)
    if store.identity() is None:
        raise FileNotFoundError(f"{folder} holds no study")
    if not (answers := store.answers()):
        return 0
    with (
        files.replacing(folder / "answers.csv") as partial,
        partial.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        rows = [map(_as_text, answer.values()) for answer in answers]
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([answers[0].keys(), *rows])
    found = points(answers)
    shares = report.Table("Share judged real", ["source", "ms", "share", "95% interval", "participants", "answers"])
    for point in found:
        interval = "-" if np.isnan(point.low) else f"{point.low:.0%} to {point.high:.0%}"
        shares.rows.append(
            [point.source, str(point.duration_ms), f"{point.share:.0%}", interval, *map(str, point[-2:])]
        )
    counts = Counter((answer["participant"], answer["name"]) for answer in answers)
    people = report.Table(
        "Participants", ["name", "answers"], [[name, str(count)] for (_, name), count in counts.items()]
    )
    caption = "Means over participants, with 95% bootstrap intervals"
    plot = report.Gallery("Against time", {caption: _plot(found)}, enlarged=False)
    files.write_text(folder / "report.html", report.page("Real or generated?", [people, shares, plot]))
    return len(answers)
