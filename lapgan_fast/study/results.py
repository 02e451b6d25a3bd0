"""A study's report, and its answers as a spreadsheet."""

import csv
import io
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from lapgan_fast import files
from lapgan_fast.evaluation import report
from lapgan_fast.study import shares
from lapgan_fast.study.shares import Answer, Share
from lapgan_fast.study.store import DURATIONS_MS, Store

_COLUMNS = ["participant", "name", "number", "source", "planned_ms", "shown_ms", "response_ms", "judged_real"]
_COLUMNS += ["image", "flag", "finished"]
_LEGEND_CHARACTERS = 55  # in a line
_PLOT_INCHES, _LEGEND_LINE_INCHES = (5.5, 3.6), 0.22


def figure_of(cells: dict[tuple[str, int], Share]) -> Figure:
    """The legend lies below the plot, and the figure grows with it, so that no name covers a curve."""
    labels = {source: textwrap.fill(source, _LEGEND_CHARACTERS) for source, _ in cells}
    lines = sum(1 + label.count("\n") for label in labels.values())
    figure = Figure(figsize=(_PLOT_INCHES[0], _PLOT_INCHES[1] + _LEGEND_LINE_INCHES * lines), layout="constrained")
    axes = figure.subplots()
    for source, label in labels.items():
        times = [time for name, time in cells if name == source]
        means, lows, highs, *_ = zip(*(cells[source, time] for time in times))
        (line,) = axes.plot(times, means, marker="o", label=label)
        axes.fill_between(times, lows, highs, color=line.get_color(), alpha=0.15)
    axes.set(xscale="log", xlabel="time shown (ms)", ylabel="share judged real", ylim=(-0.03, 1.03))
    axes.set_xticks(DURATIONS_MS, map(str, DURATIONS_MS))
    axes.minorticks_off()
    for text in figure.legend(loc="outside lower center", frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def _picture(figure: Figure) -> Image.Image:
    figure.savefig(file := io.BytesIO(), format="png", dpi=130)
    return Image.open(file)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _cells(share: Share) -> list[str]:
    return [f"{share.share:.0%}", f"{share.low:.0%} to {share.high:.0%}", str(share.participants), str(share.answers)]


def _participants(answers: list[Answer]) -> report.Table:
    answered = Counter(answer["participant"] for answer in answers)
    left_out = Counter(answer["participant"] for answer in answers if answer["flag"])
    table = report.Table("Participants", ["name", "finished", "answers", "left out"])
    for number, answer in {answer["participant"]: answer for answer in answers}.items():
        count = f"{answered[number]} of {answer['trials']}"
        table.rows.append([answer["name"], "yes" if answer["finished"] else "NO", count, str(left_out[number])])
    table.paragraphs.append("The answers of those who have not finished count too.")
    if reasons := Counter(answer["flag"] for answer in answers if answer["flag"]):
        table.paragraphs.append(f"Left out: {'; '.join(f'{count} {why}' for why, count in reasons.items())}.")
    return table


def _shares(answers: list[Answer]) -> list[report.Part]:
    if not answers:
        return []
    header, cells = ["share", "95% interval", "people", "answers"], shares.by_source_and_duration(answers)
    overall = [[source, *_cells(share)] for source, share in shares.by_source(answers).items()]
    timed = [[source, str(time), *_cells(share)] for (source, time), share in cells.items()]
    meaning = (
        "A share is the mean of the participants' own shares. A model is indistinguishable from the real images if it "
        "has their share. With one participant, the interval is for that person alone."
    )
    return [
        report.Table("Share judged real, over all times", ["source", *header], overall, [meaning]),
        report.Gallery("Against time", {"With 95% intervals": _picture(figure_of(cells))}, enlarged=False),
        report.Table("Share judged real, at each time", ["source", "ms", *header], timed),
    ]


def write(folder: Path) -> int:
    """Write answers.csv and report.html beside the study, and return the number of answers."""
    store = Store(folder)
    if store.identity() is None:
        raise FileNotFoundError(f"{folder} holds no study")
    if not (answers := store.answers()):
        return 0
    answered = Counter(answer["participant"] for answer in answers)
    for answer in answers:
        answer |= {"flag": shares.flag(answer), "finished": int(answered[answer["participant"]] == answer["trials"])}
    with (
        files.replacing(folder / "answers.csv") as partial,
        partial.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        rows = [[_as_text(answer[column]) for column in _COLUMNS] for answer in answers]
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([_COLUMNS, *rows])
    parts = [*_shares([answer for answer in answers if not answer["flag"]]), _participants(answers)]
    files.write_text(folder / "report.html", report.page("Real or generated?", parts))
    return len(answers)
