"""`lapgan-fast paper`: the four models of Denton et al.'s CIFAR-10 experiment, trained and compared."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lapgan_fast import files, image_output, outputs, runs, terminal
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.sources import ImageFormat
from lapgan_fast.evaluation import comparison, report
from lapgan_fast.evaluation.explanation import explain
from lapgan_fast.evaluation.report import Gallery, Part, Table
from lapgan_fast.training.trainer import train

DEFAULT_MINUTES = 60.0  # for training all four models
_SIDE = 32  # CIFAR-10's, which the paper's nets are made for
_STRIPS = 8  # samples of each model that the report shows at every level


class Model(NamedTuple):
    folder: str
    preset: str
    conditional: bool


MODELS = {
    "GAN": Model("gan", "gan", conditional=False),
    "LAPGAN": Model("lapgan", "cifar10-paper", conditional=False),
    "Class-conditional LAPGAN": Model("cc-lapgan", "cifar10-paper", conditional=True),
    "Conditional DCGAN": Model("dcgan", "dcgan", conditional=True),
}
# The paper's log-likelihoods on CIFAR-10: the mean and the deviation over test images, and the estimator.
PUBLISHED = {"GAN": "-3617 ± 353, flat", "LAPGAN": "-1799 ± 826, multi-scale"}


def paper(
    data: str,
    out: Path,
    minutes: float | None,
    steps: int | None,
    config: Path | None,
    device: str | None,
    **scoring: Any,
) -> None:
    """Train or resume the four models in the folder `out`, and write their scores and a report there.

    `minutes` is the time for training all four, and `scoring` holds options of `lf.evaluate`.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(f"this command takes one process; under torchrun, train each of its runs in {out} by itself")
    scores_file = out / "scores.json"
    report_file = out / "report.html"
    for file in (scores_file, report_file):
        outputs.check(file, inputs=[data, config])
    if not loader.find_splits(data, ImageFormat((_SIDE, _SIDE)), Hints(), labelled=True).classes:
        raise ValueError(f"two of the four models need classes, and {data} has none")

    if minutes is None and steps is None:
        minutes = DEFAULT_MINUTES
    minutes_each = None if minutes is None else minutes / len(MODELS)
    folders = {name: out / model.folder for name, model in MODELS.items()}
    for name, model in MODELS.items():
        terminal.note(f"Training the {name} in {folders[name]}")
        options: dict[str, Any] = {"minutes": minutes_each, "steps": steps, "config": config, "device": device}
        if not model.conditional:
            options["conditional"] = False
        train(data, folders[name], model.preset, size=_SIDE, **options)

    result = comparison.evaluate(folders, data, z_scored=True, device=device, **scoring)
    assert result is not None  # Only other ranks get None, and there is one process.
    summary, *details = explain(result)
    likelihoods = _likelihood_table(result.scores)
    parts: list[Part] = [summary, likelihoods, _steps_table(folders), _strips(folders, device), *details]
    files.write_text(scores_file, json.dumps(result.scores, indent=1) + "\n")
    files.write_text(report_file, report.page("LAPGAN and its baselines", parts))
    report.print_parts([likelihoods])
    terminal.result(f"Wrote {report_file}")


def _likelihood_table(scores: dict[str, Any]) -> Table:
    """Return our likelihoods beside the paper's."""

    def cell(likelihood: dict[str, Any] | None) -> str:
        if likelihood is None:
            return "-"
        if likelihood["deviation"] is None:
            return f"{likelihood['mean']:.0f}"
        return f"{likelihood['mean']:.0f} ± {likelihood['deviation']:.0f}"

    rows = [
        [row["name"], cell(row.get("flat")), cell(row.get("multiscale")), PUBLISHED.get(row["name"], "-")]
        for row in scores["rows"]
    ]
    paragraphs = [
        "Parzen log-likelihoods of test images, in nats, with their deviation over the images. Higher is better. "
        "Pixels are z-scored at each position, which is the scale that the paper's figures appear to have.",
        "The paper gives its two models different estimators, and the multi-scale one is handed the true coarser "
        "images. So compare down a column, and beside the controls.",
        "All images here are cropped to 28x28. A likelihood grows with the number of pixels, and the paper's figures "
        "may be of 32x32, so they are only a guide.",
    ]
    return Table("The paper's table", ["", "flat", "multi-scale", "the paper, on CIFAR-10"], rows, paragraphs)


def _steps_table(folders: dict[str, Path]) -> Table:
    """Return how many steps each level of each model was trained for."""
    table = Table("Training", ["", "steps of each level, coarse to fine"])
    for name, folder in folders.items():
        run = runs.Run(folder)
        config, _ = run.read()
        steps = [run.progress(level).step for level in reversed(range(len(config.levels)))]
        table.rows.append([name, "; ".join(f"{count:,}" for count in steps)])
    return table


def _strips(folders: dict[str, Path], device: str | None) -> Gallery:
    """Return some samples of each model that has several levels, shown at every level."""
    gallery = Gallery("Coarse to fine", {}, ["Each column is one sample, with the coarsest level at the top."])
    for name, folder in folders.items():
        config, _ = runs.Run(folder).read()
        if len(config.levels) == 1:
            continue
        blocks = runs.load(folder, device=device).stages(_STRIPS, seed=0)
        strips = torch.cat([image_output.side_by_side(fine_to_coarse[::-1]) for fine_to_coarse in blocks])
        gallery.figures[name] = image_output.grid(strips.transpose(0, 1))
    return gallery
