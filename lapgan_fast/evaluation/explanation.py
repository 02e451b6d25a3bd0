"""Turning a comparison into the words, tables and pictures of a report, for a reader who asks if a model is good."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from lapgan_fast.evaluation.comparison import Comparison
from lapgan_fast.evaluation.report import Bar, Charts, Gallery, Part, Table, Text
from lapgan_fast.evaluation.subjects import REAL_CONTROL

# One subject's scores, as `--json` prints them. A key such as "fid" holds an entry of values and counts.
Row = dict[str, Any]
Entry = dict[str, Any]

_LOWER = "lower"
_HIGHER = "higher"
# The names of the controls' columns.
_REAL = "real data"
_BLURRED = "blurred data"

_PRECISION_RECALL_MEANINGS = {
    "precision": "The share of samples that lie among real data. Bland ones do well, so read recall too.",
    "recall": "The share of real data that lies among the samples: are they varied enough?",
    "density": "Like precision, but less swayed by odd real points. Above one, samples crowd the typical.",
    "coverage": "The share of real points with a sample close by. Like recall, but less swayed by odd samples.",
}


class _Score(NamedTuple):
    """One line of the table that ranks the models."""

    name: str
    better: str  # _LOWER or _HIGHER
    meaning: str
    values: dict[str, float]  # by column: the models, then the controls
    format: str = ".1f"
    is_plotted: bool = False

    def text(self, column: str) -> str:
        return format(self.values[column], self.format) if column in self.values else "-"


def explain(comparison: Comparison) -> list[Part]:
    """Return the parts of the report, in the order in which they are shown."""
    rows = comparison.scores["rows"]
    scores = [*_feature_scores(rows), *_wasserstein_scores(rows)]
    parts: list[Part] = [_summary(comparison.scores, leading_score=scores[0] if scores else None)]
    if scores:
        parts.append(_ranking_table(rows, scores))
    if comparison.grids:
        parts.append(_sample_gallery(comparison))
    if scores:
        parts.append(_charts(rows, scores))
    parts += _memorisation_tables(rows)
    if comparison.neighbours:
        parts.append(_neighbour_gallery(comparison))
    parts += _likelihood_parts(rows, comparison.scores["pixel_scale"])
    return parts


def _column(row: Row) -> str:
    if not row["control"]:
        return row["name"]
    return _REAL if row["name"] == REAL_CONTROL else _BLURRED


def _values(rows: list[Row], key: str, field: str, factor: float = 1) -> dict[str, float]:
    """Return `row[key][field]` by column, for the rows that have the key."""
    return {_column(row): factor * row[key][field] for row in rows if key in row}


def _first_entry(rows: list[Row], key: str) -> Entry | None:
    """Return the first entry under `key`, which tells the encoder and the counts, or None if no row has that score."""
    return next((row[key] for row in rows if key in row), None)


def _with_encoder(rows: list[Row], template: str) -> str:
    """Return the template with the encoder's name filled in, or nothing if there are no scores on features."""
    entry = _first_entry(rows, "fid")
    return template.format(entry["encoder"]) if entry else ""


def _feature_scores(rows: list[Row]) -> Iterator[_Score]:
    if entry := _first_entry(rows, "fid"):
        meaning = "How far the mean and covariance of the features are from those of real data. The usual headline."
        yield _Score(entry["variant"], _LOWER, meaning, _values(rows, "fid", "fid"), is_plotted=True)
        name = "KID x 1000" if entry["variant"] == "FID" else "Kernel distance x 1000"
        meaning = "A similar distance that is not inflated by having few samples."
        yield _Score(name, _LOWER, meaning, _values(rows, "fid", "kid", factor=1000))
    if _first_entry(rows, "precision_recall"):
        for field, meaning in _PRECISION_RECALL_MEANINGS.items():
            values = _values(rows, "precision_recall", field)
            yield _Score(field.title(), _HIGHER, meaning, values, format=".3f", is_plotted=field != "density")
    if entry := _first_entry(rows, "fld"):
        meaning = (
            f"How poorly {entry['samples']:,} samples predict unseen data, once fitted to "
            f"{entry['training_images']:,} training points. It also punishes copying. Real data is zero by definition."
        )
        yield _Score("FLD", _LOWER, meaning, _values(rows, "fld", "fld") | {_REAL: 0}, is_plotted=True)
        meaning = "Training loss less test loss. Fitting alone makes it a little negative, and copying far more so."
        yield _Score("FLD gap", _HIGHER, meaning, _values(rows, "fld", "gap"))


def _wasserstein_scores(rows: list[Row]) -> Iterator[_Score]:
    """Yield the mean over the pyramid's levels, and then each level's own distance if there are several."""
    entry = _first_entry(rows, "swd")
    if not entry:
        return
    sizes = [key for key in entry if key != "images"]
    means = {_column(row): statistics.mean(row["swd"][size] for size in sizes) for row in rows if "swd" in row}
    meaning = (
        f"How far small patches are from real ones, over {entry['images']:,} images. It sees texture, not objects."
    )
    yield _Score("Sliced Wasserstein distance", _LOWER, meaning, means, is_plotted=True)
    if len(sizes) > 1:
        for size in sizes:
            yield _Score(f"... at {size}", _LOWER, meaning="", values=_values(rows, "swd", size))


def _summary(scores: dict[str, Any], leading_score: _Score | None) -> Text:
    data = scores["data"]
    rows = scores["rows"]
    shape = scores["shape"]
    splits = ", ".join(f"{count:,} {split}" for split, count in data.items() if split != "name")
    are_images = len(shape) > 1
    kind = f"images, scored at {'x'.join(map(str, shape))}" if are_images else f"rows of {shape[0]:,} features"
    paragraphs = [f"The real data is {data['name']} ({splits} {kind}).", *scores["notes"]]

    models = [row for row in rows if not row["control"]]
    if leading_score is not None:
        paragraphs.append(_introduction(leading_score, rows))
        models.sort(key=lambda row: leading_score.values.get(row["name"], math.inf))
    paragraphs += [_verdict(row, leading_score) for row in models]
    if not _first_entry(rows, "fid"):
        paragraphs.append(
            "These scores see only pixels. To judge what the images show, add an encoder such as dinov2, which "
            "gives the Fréchet distance, precision, recall and FLD."
        )
    return Text("Summary", paragraphs)


def _introduction(leading_score: _Score, rows: list[Row]) -> str:
    text = f"The leading score is the {leading_score.name}{_with_encoder(rows, ' with {}')}, and lower is better."
    controls = [name for name in (_REAL, _BLURRED) if name in leading_score.values]
    if controls:
        control_scores = " and ".join(f"{name} scores {leading_score.text(name)}" for name in controls)
        text += f" For scale, {control_scores}."
    return text


def _verdict(row: Row, leading_score: _Score | None) -> str:
    """Return a model's line of the summary."""
    name = row["name"]
    text = f"{name}:"
    if leading_score is not None and name in leading_score.values:
        text += f" {leading_score.text(name)}{_standing(leading_score, name)}."
    checks = [row[key] for key in ("memorisation", "feature_memorisation") if key in row]
    if any(check["flagged"] for check in checks):
        text += " It COPIES ITS DATA, so its good scores are not its own."
    elif checks:
        text += " It passes the check for copying."
    return text


def _standing(score: _Score, name: str) -> str:
    """Return a clause that places a model among the controls, for a score where lower is better."""
    value = score.values[name]
    if _REAL in score.values and value <= score.values[_REAL]:
        return ", as good as real data"
    if _BLURRED not in score.values:
        return ""
    return ", better than blurred data" if value < score.values[_BLURRED] else ", no better than blurred data"


def _ranking_table(rows: list[Row], scores: list[_Score]) -> Table:
    all_columns = dict.fromkeys(map(_column, rows))
    columns = [column for column in all_columns if any(column in score.values for score in scores)]
    paragraphs = []
    if entry := _first_entry(rows, "fid"):
        paragraphs.append(
            f"Features: {entry['encoder']}, {entry['samples']:,} samples against {entry['images']:,} real ones. "
            "Compare these scores only with others of the same encoder and counts."
        )
    if _REAL in columns:
        paragraphs.append(_about_the_controls(rows))
    return Table(
        "Scores that rank models",
        header=["score", "better", *columns],
        rows=[[score.name, score.better, *map(score.text, columns)] for score in scores],
        paragraphs=paragraphs,
        meanings={score.name: score.meaning for score in scores if score.meaning},
    )


def _about_the_controls(rows: list[Row]) -> str:
    text = "Real data is the training set scored as if it were samples: what a perfect model would get."
    # All models have equally many samples, so only a small training set can have fewer.
    sample_counts = [row["fid"]["samples"] for row in rows if "fid" in row]
    if sample_counts and min(sample_counts) < sample_counts[0]:
        text += f" It has only {min(sample_counts):,} rows, which raises its Fréchet distance."
    blurred_names = [row["name"] for row in rows if _column(row) == _BLURRED]
    if blurred_names:
        text += f" Blurred data is the same with {blurred_names[0].removeprefix('control: ')}."
    return text


def _charts(rows: list[Row], scores: list[_Score]) -> Charts:
    charts = {f"{score.name} ({score.better} is better)": _bars(score) for score in scores if score.is_plotted}
    return Charts("Across models" + _with_encoder(rows, ", with {}"), charts)


def _bars(score: _Score) -> list[Bar]:
    largest = max(score.values.values())
    bars = []
    for column, value in score.values.items():
        length = max(value, 0) / largest if largest > 0 else 0
        bars.append(Bar(column, score.text(column), length, is_control=column in (_REAL, _BLURRED)))
    return bars


def _sample_gallery(comparison: Comparison) -> Gallery:
    rows = [row for row in comparison.scores["rows"] if row["name"] in comparison.grids]
    rows.sort(key=lambda row: _column(row) != _REAL)  # The real images come first.
    return Gallery("Real images and samples", {_column(row): comparison.grids[row["name"]] for row in rows})


def _neighbour_gallery(comparison: Comparison) -> Gallery:
    explanation = "On the left are the four samples most like a training image, and on the right any four."
    gallery = Gallery("Nearest training images", figures={}, paragraphs=[explanation])
    for name, spaces in comparison.neighbours.items():
        for space, picture_rows in spaces.items():
            gallery.figures[f"{name}, in {space}"] = picture_rows
    return gallery


def _memorisation_tables(rows: list[Row]) -> Iterator[Table]:
    if _first_entry(rows, "memorisation"):
        yield _memorisation_table(rows, "memorisation", "pixels", ", also if mirrored or moved by a few pixels")
    if entry := _first_entry(rows, "feature_memorisation"):
        yield _memorisation_table(rows, "feature_memorisation", f"features ({entry['encoder']})")


def _memorisation_table(rows: list[Row], key: str, space: str, alignment_clause: str = "") -> Table:
    explanation = (
        f"A copy is under half as far from a training point as from any held-out one{alignment_clause}. A model is "
        "flagged when it has clearly more copies than held-out data has. Being closer than held-out data proves "
        "nothing: blur does that."
    )
    header = ["", "verdict", "copies", "held-out copies", "closer than held-out", "samples"]
    table = Table(f"Memorisation, in {space}", header, paragraphs=[explanation])
    for row in rows:
        if check := row.get(key):
            verdict = "COPIES ITS DATA" if check["flagged"] else "passes"
            shares = [f"{check[field]:.1%}" for field in ("copies", "held_out_copies", "closer")]
            table.rows.append([row["name"], verdict, *shares, f"{check['samples']:,}"])
    return table


def _likelihood_parts(rows: list[Row], pixel_scale: str) -> Iterator[Part]:
    """Yield a table of flat likelihoods and one for each pyramid, so that only comparable scores share a table."""
    flat_entry = _first_entry(rows, "flat")
    if not flat_entry:
        return
    paragraphs = [
        "These are the LAPGAN paper's scores, and higher is better. They favour blur, so do not rank models by them.",
        "The controls show that. One is real training images. The other is the same images with their "
        "detail removed, and it usually wins. A model that beats the training images is blurred, not better than real.",
    ]
    yield Text("The paper's likelihoods", paragraphs)

    units = f"nats, pixels {pixel_scale}"
    header = ["", "mean", "deviation", "standard error", "sigma", "samples"]
    flat_rows = [[row["name"], *_likelihood_cells(row["flat"])] for row in rows if "flat" in row]
    yield Table(f"Flat Parzen log-likelihood of {flat_entry['images']:,} test images ({units})", header, flat_rows)

    rows_by_title = defaultdict(list)
    for row in rows:
        if entry := row.get("multiscale"):
            title = f"Multi-scale log-likelihood of {entry['images']:,} test images ({entry['pyramid']}; {units})"
            rows_by_title[title].append([row["name"], *_likelihood_cells(entry), str(entry["draws"])])
    explanation = "Each level is given the true coarser image, so these compare only within this table."
    for title, table_rows in rows_by_title.items():
        yield Table(title, [*header, "draws"], table_rows, paragraphs=[explanation])


def _likelihood_cells(entry: Entry) -> list[str]:
    spreads = ["-" if entry[key] is None else f"{entry[key]:.1f}" for key in ("deviation", "standard_error")]
    sigmas = ", ".join(f"{sigma:.4g}" for sigma in entry["sigma"])
    return [f"{entry['mean']:.3f}", *spreads, sigmas, f"{entry['samples']:,}"]
