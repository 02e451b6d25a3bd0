"""`lapgan-fast export`: write a run as an ONNX model or as a small run folder."""

from pathlib import Path

import lapgan_fast as lf
from lapgan_fast import runs, terminal


def export(run: Path | None, out: Path, weights: runs.Choice) -> None:
    lf.export(run, out, weights=weights)
    terminal.result(f"Wrote {out}")
