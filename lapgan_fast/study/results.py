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
from lapgan_fast.study.schedule import DURATIONS_MS
from lapgan_fast.study.shares import Answer, Share
from lapgan_fast.study.store import Store

# Users' scripts may read answers.csv by position, so new columns go at the end.
_CSV_COLUMNS = (
    "participant", "name", "number", "source", "planned_ms", "shown_ms", "response_ms", "judged_real", "image", "flag",
    "finished",
)  # fmt: skip

_PLOT_WIDTH_INCHES = 5.5
_PLOT_HEIGHT_INCHES = 3.6
_PLOT_DPI = 130
_LEGEND_LINE_CHARACTERS = 55  # as many as fit into the plot's width
_LEGEND_LINE_INCHES = 0.22


def write(folder: Path) -> int:
    """Write answers.csv and report.html beside the study, and return the number of answers."""
    store = Store(folder)
    if store.identity() is None:
        raise FileNotFoundError(f"{folder} holds no study")
    answers = store.answers()
    if not answers:
        return 0
    answer_counts = Counter(answer["participant"] for answer in answers)
    for answer in answers:
        answer["flag"] = shares.flag(answer)
        answer["finished"] = int(answer_counts[answer["participant"]] == answer["trials"])
    _write_csv(folder / "answers.csv", answers)

    unflagged = [answer for answer in answers if not answer["flag"]]
    parts = _share_parts(unflagged) if unflagged else []
    parts.append(_participants_table(answers))
    files.write_text(folder / "report.html", report.page("Real or generated?", parts))
    return len(answers)


def _write_csv(path: Path, answers: list[Answer]) -> None:
    # The byte order mark of utf-8-sig is how a spreadsheet learns the encoding.
    with files.replacing(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_CSV_COLUMNS)
        for answer in answers:
            writer.writerow([_without_formula(answer[column]) for column in _CSV_COLUMNS])


def _without_formula(cell: Any) -> Any:
    """Put a quote before text that starts like a formula, which a spreadsheet would otherwise run."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


def _share_parts(answers: list[Answer]) -> list[report.Part]:
    header = ["share", "95% interval", "people", "answers"]
    timed_shares = shares.by_source_and_duration(answers)
    overall_rows = [[source, *_share_cells(share)] for source, share in shares.by_source(answers).items()]
    timed_rows = [[source, str(duration), *_share_cells(share)] for (source, duration), share in timed_shares.items()]
    meaning = (
        "A share is the mean of the participants' own shares. A model is indistinguishable from the real images if it "
        "has their share. With one participant, the interval is for that person alone."
    )
    plot = _as_picture(plot_shares(timed_shares))
    return [
        report.Table("Share judged real, over all times", ["source", *header], overall_rows, paragraphs=[meaning]),
        report.Gallery("Against time", {"With 95% intervals": plot}, enlarged=False),
        report.Table("Share judged real, at each time", ["source", "ms", *header], timed_rows),
    ]


def _share_cells(share: Share) -> list[str]:
    return [f"{share.share:.0%}", f"{share.low:.0%} to {share.high:.0%}", str(share.participants), str(share.answers)]


def plot_shares(timed_shares: dict[tuple[str, int], Share]) -> Figure:
    """Plot each source's share against the duration, given the shares by source and duration.

    The legend lies below the plot, and the figure grows with it, so that no name covers a curve.
    """
    labels = {source: textwrap.fill(source, _LEGEND_LINE_CHARACTERS) for source, _ in timed_shares}
    legend_lines = sum(1 + label.count("\n") for label in labels.values())
    height = _PLOT_HEIGHT_INCHES + _LEGEND_LINE_INCHES * legend_lines
    figure = Figure(figsize=(_PLOT_WIDTH_INCHES, height), layout="constrained")
    axes = figure.subplots()
    for source, label in labels.items():
        durations = [duration for name, duration in timed_shares if name == source]
        points = [timed_shares[source, duration] for duration in durations]
        lows = [point.low for point in points]
        highs = [point.high for point in points]
        (line,) = axes.plot(durations, [point.share for point in points], marker="o", label=label)
        axes.fill_between(durations, lows, highs, color=line.get_color(), alpha=0.15)
    axes.set(xscale="log", xlabel="time shown (ms)", ylabel="share judged real", ylim=(-0.03, 1.03))
    axes.set_xticks(DURATIONS_MS, labels=map(str, DURATIONS_MS))
    axes.minorticks_off()
    legend = figure.legend(loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A file's name may hold dollar signs.
    return figure


def _as_picture(figure: Figure) -> Image.Image:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=_PLOT_DPI)
    return Image.open(file)


def _participants_table(answers: list[Answer]) -> report.Table:
    table = report.Table("Participants", ["name", "finished", "answers", "left out"])
    for own_answers in shares.grouped(answers, key=lambda answer: answer["participant"]).values():
        first = own_answers[0]
        finished = "yes" if first["finished"] else "NO"
        left_out = sum(1 for answer in own_answers if answer["flag"])
        table.rows.append([first["name"], finished, f"{len(own_answers)} of {first['trials']}", str(left_out)])
    table.paragraphs.append("The answers of those who have not finished count too.")
    flag_counts = Counter(answer["flag"] for answer in answers if answer["flag"])
    if flag_counts:
        reasons = "; ".join(f"{count} {flag}" for flag, count in flag_counts.items())
        table.paragraphs.append(f"Left out: {reasons}.")
    return table
