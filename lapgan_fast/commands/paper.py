"""`lapgan-fast paper`: the four models of Denton et al.'s CIFAR-10 experiment, trained and compared."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lapgan_fast import files, image_output, outputs, runs, terminal
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.sources import Wanted
from lapgan_fast.evaluation import comparison, report
from lapgan_fast.evaluation.explanation import explain
from lapgan_fast.evaluation.report import Gallery, Part, Table
from lapgan_fast.training.trainer import train

DEFAULT_MINUTES = 60.0
_SIDE, _STRIPS = 32, 8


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
# On CIFAR-10: the mean and the deviation over test images, and the estimator.
PUBLISHED = {"GAN": "-3617 ± 353, flat", "LAPGAN": "-1799 ± 826, multi-scale"}


def _likelihoods(scores: dict[str, Any]) -> Table:
    def cell(row: dict[str, Any], key: str) -> str:
        if key not in row:
            return "-"
        return f"{row[key]['mean']:.0f}" + ("" if row[key]["deviation"] is None else f" ± {row[key]['deviation']:.0f}")

    rows = [
        [row["name"], cell(row, "flat"), cell(row, "multiscale"), PUBLISHED.get(row["name"], "-")]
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


def _training(folders: dict[str, Path]) -> Table:
    table = Table("Training", ["", "steps of each level, coarse to fine"])
    for name, folder in folders.items():
        run = runs.Run(folder)
        steps = [run.progress(index).step for index in reversed(range(len(run.read()[0].levels)))]
        table.rows.append([name, "; ".join(f"{count:,}" for count in steps)])
    return table


def _strips(folders: dict[str, Path], device: str | None) -> Gallery:
    gallery = Gallery("Coarse to fine", {}, ["Each column is one sample, with the coarsest level at the top."])
    for name, folder in folders.items():
        if runs.Run(folder).read()[0].sizes:
            blocks = runs.load(folder, device=device).stages(_STRIPS, seed=0)
            strips = torch.cat([image_output.side_by_side(stages[::-1]) for stages in blocks])
            gallery.figures[name] = image_output.grid(strips.transpose(0, 1))
    return gallery


def paper(
    data: str,
    out: Path,
    minutes: float | None,
    steps: int | None,
    config: Path | None,
    device: str | None,
    **scoring: Any,
) -> None:
    """`minutes` is for training all four models. `scoring` holds options of `lf.evaluate`."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(f"this command takes one process; under torchrun, train each of its runs in {out} by itself")
    page, folders = out / "report.html", {name: out / model.folder for name, model in MODELS.items()}
    outputs.check(out / "scores.json", [data, config])
    outputs.check(page, [data, config])
    if not loader.find_splits(data, Wanted((_SIDE, _SIDE)), Hints(), labelled=True).classes:
        raise ValueError(f"two of the four models need classes, and {data} has none")
    each = (
        None
        if minutes is None and steps is not None
        else (DEFAULT_MINUTES if minutes is None else minutes) / len(MODELS)
    )
    for name, model in MODELS.items():
        terminal.note(f"{name}, in {folders[name]}")
        options: dict[str, Any] = {"minutes": each, "steps": steps, "config": config, "device": device}
        options |= {} if model.conditional else {"conditional": False}
        train(data, folders[name], model.preset, size=_SIDE, **options)

    found = comparison.evaluate(folders, data, z_scored=True, device=device, **scoring)
    assert found is not None
    summary, *details = explain(found)
    table = _likelihoods(found.scores)
    parts: list[Part] = [summary, table, _training(folders), _strips(folders, device), *details]
    files.write_text(out / "scores.json", json.dumps(found.scores, indent=1) + "\n")
    files.write_text(page, report.page("LAPGAN and its baselines", parts))
    report.print_parts([table])
    terminal.result(f"Wrote {page}")
