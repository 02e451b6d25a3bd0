"""A comparison in words, tables and pictures, for a reader who asks whether a model is good."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from lapgan_fast.evaluation.comparison import Comparison
from lapgan_fast.evaluation.report import Bar, Charts, Gallery, Part, Table, Text
from lapgan_fast.evaluation.subjects import REAL_CONTROL

Row = dict[str, Any]

LOWER, HIGHER = "lower", "higher"
_REAL, _BLURRED = "real data", "blurred data"


class Score(NamedTuple):
    name: str
    better: str
    meaning: str
    values: dict[str, float]  # by column: the models, then the controls
    format: str = ".1f"
    is_plotted: bool = False

    def text(self, column: str) -> str:
        return format(self.values[column], self.format) if column in self.values else "-"


def _column(row: Row) -> str:
    return row["name"] if not row["control"] else _REAL if row["name"] == REAL_CONTROL else _BLURRED


def _values(rows: list[Row], key: str, field: str, factor: float = 1) -> dict[str, float]:
    return {_column(row): factor * row[key][field] for row in rows if key in row}


def _first(rows: list[Row], key: str) -> Row | None:
    return next((row[key] for row in rows if key in row), None)


def _feature_scores(rows: list[Row]) -> Iterator[Score]:
    if about := _first(rows, "fid"):
        meaning = "How far the mean and covariance of the features are from those of real data. The usual headline."
        yield Score(about["variant"], LOWER, meaning, _values(rows, "fid", "fid"), is_plotted=True)
        name = "KID x 1000" if about["variant"] == "FID" else "Kernel distance x 1000"
        meaning = "A similar distance that is not inflated by having few samples."
        yield Score(name, LOWER, meaning, _values(rows, "fid", "kid", 1000))
    if _first(rows, "precision_recall"):
        meanings = {
            "precision": "The share of samples that lie among real data. Bland ones do well, so read recall too.",
            "recall": "The share of real data that lies among the samples: are they varied enough?",
            "density": "Like precision, but less swayed by odd real points. Above one, samples crowd the typical.",
            "coverage": "The share of real points with a sample close by. Like recall, but less swayed by odd samples.",
        }
        for field, meaning in meanings.items():
            values = _values(rows, "precision_recall", field)
            yield Score(field.title(), HIGHER, meaning, values, ".3f", is_plotted=field != "density")
    if about := _first(rows, "fld"):
        meaning = (
            f"How poorly {about['samples']:,} samples predict unseen data, once fitted to "
            f"{about['training_images']:,} training points. It also punishes copying. Real data is zero by definition."
        )
        yield Score("FLD", LOWER, meaning, _values(rows, "fld", "fld") | {_REAL: 0}, is_plotted=True)
        meaning = "Training loss less test loss. Fitting alone makes it a little negative, and copying far more so."
        yield Score("FLD gap", HIGHER, meaning, _values(rows, "fld", "gap"))


def _wasserstein(rows: list[Row]) -> Iterator[Score]:
    if about := _first(rows, "swd"):
        levels = [level for level in about if level != "images"]
        means = {_column(row): statistics.mean(row["swd"][level] for level in levels) for row in rows if "swd" in row}
        meaning = (
            f"How far small patches are from real ones, over {about['images']:,} images. It sees texture, not objects."
        )
        yield Score("Sliced Wasserstein distance", LOWER, meaning, means, is_plotted=True)
        for level in levels if len(levels) > 1 else []:
            yield Score(f"... at {level}", LOWER, "", _values(rows, "swd", level))


def _verdicts(rows: list[Row], lead: Score | None) -> Iterator[str]:
    models = [row for row in rows if not row["control"]]
    if lead is not None:
        encoder = f" with {about['encoder']}" if (about := _first(rows, "fid")) else ""
        controls = [f"{name} scores {lead.text(name)}" for name in (_REAL, _BLURRED) if name in lead.values]
        scale = f" For scale, {' and '.join(controls)}." if controls else ""
        yield f"The leading score is the {lead.name}{encoder}, and lower is better.{scale}"
        models.sort(key=lambda row: lead.values.get(row["name"], float("inf")))
    for row in models:
        checks = [row[key] for key in ("memorisation", "feature_memorisation") if key in row]
        sentences = [f"{row['name']}:"]
        if lead is not None and row["name"] in lead.values:
            sentences.append(f"{lead.text(row['name'])}{_standing(lead, row['name'])}.")
        if checks:
            copies = any(check["flagged"] for check in checks)
            sentences.append(
                "It COPIES ITS DATA, so its good scores are not its own."
                if copies
                else "It passes the check for copying."
            )
        yield " ".join(sentences)


def _standing(score: Score, name: str) -> str:
    value, real, blurred = score.values[name], score.values.get(_REAL), score.values.get(_BLURRED)
    if real is not None and value <= real:
        return ", as good as real data"
    if blurred is None:
        return ""
    return ", better than blurred data" if value < blurred else ", no better than blurred data"


def _summary(scores: dict[str, Any], lead: Score | None) -> Text:
    data, rows, are_images = scores["data"], scores["rows"], len(scores["shape"]) > 1
    splits = ", ".join(f"{count:,} {split}" for split, count in data.items() if split != "name")
    kind = (
        f"images, scored at {'x'.join(map(str, scores['shape']))}"
        if are_images
        else f"rows of {scores['shape'][0]:,} features"
    )
    paragraphs = [f"The real data is {data['name']} ({splits} {kind}).", *scores["notes"], *_verdicts(rows, lead)]
    if not _first(rows, "fid"):
        paragraphs.append(
            "These scores see only pixels. To judge what the images show, add an encoder such as dinov2, which "
            "gives the Fréchet distance, precision, recall and FLD."
        )
    return Text("Summary", paragraphs)


def _ranking(rows: list[Row], scores: list[Score]) -> Table:
    columns = [name for name in dict.fromkeys(map(_column, rows)) if any(name in score.values for score in scores)]
    table = Table("Scores that rank models", ["score", "better", *columns])
    if about := _first(rows, "fid"):
        table.paragraphs.append(
            f"Features: {about['encoder']}, {about['samples']:,} samples against {about['images']:,} real ones. "
            "Compare these scores only with others of the same encoder and counts."
        )
    if _REAL in columns:
        table.paragraphs.append(
            "Real data is the training set scored as if it were samples: what a perfect model would get."
        )
    if about and (fewest := min(row["fid"]["samples"] for row in rows if "fid" in row)) < about["samples"]:
        table.paragraphs[-1] += f" It has only {fewest:,} rows, which raises its Fréchet distance."
    if blurred := next((row["name"] for row in rows if _column(row) == _BLURRED), None):
        table.paragraphs[-1] += f" Blurred data is the same with {blurred.removeprefix('control: ')}."
    table.rows = [[score.name, score.better, *map(score.text, columns)] for score in scores]
    table.meanings = {score.name: score.meaning for score in scores if score.meaning}
    return table


def _charts(rows: list[Row], scores: list[Score]) -> Charts:
    about, charts = _first(rows, "fid"), dict[str, list[Bar]]()
    for score in scores:
        longest = max(score.values.values())
        bars = [
            Bar(name, score.text(name), max(value, 0) / longest if longest > 0 else 0, name in (_REAL, _BLURRED))
            for name, value in score.values.items()
        ]
        charts |= {f"{score.name} ({score.better} is better)": bars} if score.is_plotted else {}
    return Charts("Across models" + (f", with {about['encoder']}" if about else ""), charts)


def _memorisation(rows: list[Row]) -> Iterator[Table]:
    explanation = (
        "A copy is under half as far from a training point as from any held-out one{}. A model is flagged when it has "
        "clearly more copies than held-out data has. Being closer than held-out data proves nothing: blur does that."
    )
    header = ["", "verdict", "copies", "held-out copies", "closer than held-out", "samples"]
    spaces = {
        "memorisation": ("pixels", ", also if mirrored or moved by a few pixels"),
        "feature_memorisation": ("features", ""),
    }
    for key, (space, allowing) in spaces.items():
        if about := _first(rows, key):
            space += f" ({about['encoder']})" if "encoder" in about else ""
            table = Table(f"Memorisation, in {space}", header, paragraphs=[explanation.format(allowing)])
            for name, found in ((row["name"], row[key]) for row in rows if key in row):
                shares = [f"{found[field]:.1%}" for field in ("copies", "held_out_copies", "closer")]
                table.rows.append(
                    [name, "COPIES ITS DATA" if found["flagged"] else "passes", *shares, f"{found['samples']:,}"]
                )
            yield table


def _likelihood_cells(score: Row) -> list[str]:
    spread = ["-" if score[key] is None else f"{score[key]:.1f}" for key in ("deviation", "standard_error")]
    return [
        f"{score['mean']:.3f}",
        *spread,
        ", ".join(f"{sigma:.4g}" for sigma in score["sigma"]),
        f"{score['samples']:,}",
    ]


def _likelihoods(scores: dict[str, Any]) -> Iterator[Part]:
    """Scores that can be compared share a table. Flat and multi-scale likelihoods never do."""
    units, header = (
        f"nats, pixels {scores['pixel_scale']}",
        ["", "mean", "deviation", "standard error", "sigma", "samples"],
    )
    flat, multiscale = [], defaultdict(list)
    for row in scores["rows"]:
        if "flat" in row:
            flat.append([row["name"], *_likelihood_cells(row["flat"])])
        if score := row.get("multiscale"):
            title = f"Multi-scale log-likelihood of {score['images']:,} test images ({score['pyramid']}; {units})"
            multiscale[title].append([row["name"], *_likelihood_cells(score), str(score["draws"])])
    if not (about := _first(scores["rows"], "flat")):
        return
    paragraphs = [
        "These are the LAPGAN paper's scores, and higher is better. They favour blur, so do not rank models by them.",
        "The controls show that. One is real training images. The other is the same images with their "
        "detail removed, and it usually wins. A model that beats the training images is blurred, not better than real.",
    ]
    yield Text("The paper's likelihoods", paragraphs)
    yield Table(f"Flat Parzen log-likelihood of {about['images']:,} test images ({units})", header, flat)
    explanation = "Each level is given the true coarser image, so these compare only within this table."
    for title, table_rows in multiscale.items():
        yield Table(title, [*header, "draws"], table_rows, [explanation])


def _pictures(comparison: Comparison) -> tuple[list[Part], list[Part]]:
    """The samples, and their neighbours."""
    grids = {
        _column(row): comparison.grids[row["name"]]
        for row in comparison.scores["rows"]
        if row["name"] in comparison.grids
    }
    samples = Gallery(
        "Real images and samples", {name: grids[name] for name in sorted(grids, key=lambda name: name != _REAL)}
    )
    figures: dict[str, Any] = {
        f"{name}, in {space}": rows for name, spaces in comparison.neighbours.items() for space, rows in spaces.items()
    }
    explanation = "On the left are the four samples most like a training image, and on the right any four."
    return [samples] * bool(grids), [Gallery("Nearest training images", figures, [explanation])] * bool(figures)


def explain(comparison: Comparison) -> list[Part]:
    rows = comparison.scores["rows"]
    scores = [*_feature_scores(rows), *_wasserstein(rows)]
    samples, neighbours = _pictures(comparison)
    ranking: list[Part] = [_ranking(rows, scores), *samples, _charts(rows, scores)] if scores else samples
    summary = _summary(comparison.scores, scores[0] if scores else None)
    return [summary, *ranking, *_memorisation(rows), *neighbours, *_likelihoods(comparison.scores)]
