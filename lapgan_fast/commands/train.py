"""`lapgan-fast train`: train or resume a run, and say where its results are."""

from pathlib import Path
from typing import Any

import lapgan_fast as lf
from lapgan_fast import terminal


def train(data: str | None, out: Path, preset: str | None, **options: Any) -> None:
    """Train a run. The `options` are those of `lf.train`."""
    cascade = lf.train(data, out, preset, **options)
    if not terminal.is_first_rank():
        return
    if cascade is None:
        terminal.result(f"{out} has levels still to train")
    else:
        terminal.result(f"Trained {out}; see its samples in {out / 'samples.png'}")
