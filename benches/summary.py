"""The README's table and the chart: each family of calls against the fastest peer of each of its cases."""

import re
import statistics
from pathlib import Path
from typing import NamedTuple

import cells
from matplotlib.figure import Figure
from results import Cases


class Family(NamedTuple):
    title: str
    peers: str
    cases: str  # a pattern for the start of their names


FAMILIES = [
    Family(
        "Image pyramids",
        "OpenCV, kornia, compiled torch",
        r"pyramid|then_read|variant|breadth\[(\w+_pyramid|pyr_|reconstruct)",
    ),
    Family("Pyramids of signals and volumes", "compiled torch, SciPy", "axes"),
    Family("Laplacian loss with backward", "compiled torch", r"loss|breadth\[laplacian_loss"),
    Family("Blending", "OpenCV, compiled torch", r"blend|breadth\[blend"),
    Family(
        "Parzen windows",
        "NumPy, compiled torch, KeOps",
        r"parzen|mean_and|fitted_|few_|small|breadth\[(parzen_|Parzen\.)",
    ),
    Family("Nearest neighbours", "NumPy, FAISS, SciPy", r"nearest|tree|breadth\[nearest"),
    Family(
        "Scores",
        "torchmetrics, prdc, torch",
        r"(breadth\[)?(\w+_distance|\w+_likelihood|precision_recall|memorisation|sliced_)",
    ),
    Family("Training", "compiled torch", "training"),
    Family("Sampling", "compiled torch", r"sampling|breadth\[Cascade"),
    Family("Reading images", "torchvision, NumPy", r"folder|breadth\[load_images"),
    Family("Whole commands", "short scripts", "command"),
]
ALL_CASES = "|".join(family.cases for family in FAMILIES)

# A pattern for a case's name, and how a reader is told of that case. The first that matches counts.
_DESCRIPTIONS = {
    r"pyramid\[(\w+)-(.*)\]": r"`\1`, \2",
    r"then_read\[(\w+)-(.*)\]": r"`\1` and a sum, \2",
    r"variant\[(.*)-(\w+)-(.*)\]": r"`\2`, \3, \1",
    r"axes\[(.*)-forward\]": r"\1",
    r"axes\[(.*)-both\]": r"\1, with backward",
    r"breadth\[(.*)-ten times\]": r"`\1`, ten times the large input",
    r"breadth\[(.*)-(.*)\]": r"`\1`, \2 input",
    r"command\[(\w+).*-ten times\]": r"`lapgan-fast \1`, ten times the large input",
    r"command\[(\w+).*-(.*)\]": r"`lapgan-fast \1`, \2 input",
    r"small\[(\d+)-(\d+)-(\w+)\]": r"`\3`, \2 samples in \1 dimensions",
    r"few_queries\[1-(.*)\]": r"one query, \1",
    r"few_queries\[(\d+)-(.*)\]": r"\1 queries, \2",
    r"few_dimensions\[(\d+)\]": r"\1 dimensions",
    r"tree\[(\d+)\]": r"200,000 points in \1-D, against a k-d tree",
    r"fitted_sigmas": "fitting a sigma for each sample",
    r"sampling\[(.*)-(\d+)\]": r"\2 samples of `\1`",
    r"(\w+)\[(\d+)-(\w+)\]": r"`\1`, \2 rows of \3",
    r"\w+\[(.*)\]": r"\1",
}


def described(name: str) -> str:
    for pattern, description in _DESCRIPTIONS.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(description)
    return name.replace("_", " ")


def speed_ups(family: Family, cases: Cases) -> dict[str, float]:
    """By case, for all of the family's cases that have a peer."""
    found = {}
    for name, case in cases.items():
        rival = cells.fastest_rival(case)
        if re.match(family.cases, name) and rival is not None and not rival.startswith(cells.FLOOR):
            found[name] = cells.speed_up(case)
    return found


def families(cases: Cases) -> str:
    rows = []
    for family in FAMILIES:
        ratios = speed_ups(family, cases)
        worst = min(ratios, key=ratios.__getitem__)
        typical = f"**{cells.times(statistics.median(ratios.values()))}**"
        best = cells.times(max(ratios.values()))
        rows.append([family.title, family.peers, typical, best, f"{cells.times(ratios[worst])}: {described(worst)}"])
    return cells.table(["family", "peers", "typical", "best", "worst"], rows)


def losses(cases: Cases) -> str:
    rows = []
    for family in FAMILIES:
        ratios = speed_ups(family, cases)
        lost = sorted((name for name in ratios if ratios[name] < 1), key=ratios.__getitem__)
        rows += [[family.title, described(name), *cells.race(cases[name])] for name in lost]
    total = sum(len(speed_ups(family, cases)) for family in FAMILIES)
    listing = cells.table(["family", "case", *cells.RACE_HEADER], rows)
    return f"We lose {len(rows)} of the {total} cases that have a peer.\n\n{listing}"


def draw_chart(cases: Cases, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    for row, family in enumerate(FAMILIES):
        ratios = list(speed_ups(family, cases).values())
        axes.plot(ratios, [row] * len(ratios), "o", color="tab:blue", alpha=0.35, markeredgewidth=0)
        axes.plot(statistics.median(ratios), row, "k|", markersize=15, markeredgewidth=2)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("speed against the fastest peer: a dot for each case, and a bar at the median")
    axes.set_yticks(range(len(FAMILIES)), [family.title for family in FAMILIES])
    axes.invert_yaxis()
    figure.savefig(path, metadata={"Software": None})
