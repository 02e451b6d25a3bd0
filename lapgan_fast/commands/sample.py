"""`lapgan-fast sample`"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import export, outputs, runs, terminal
from lapgan_fast.cascade import Cascade
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.loader import load_images
from lapgan_fast.data.sources import Wanted


def _coarse_images(cascade: Cascade, source: Path, hints: Hints, most: int | None) -> Tensor:
    """Images of a coarser level's size are used as they are. Others are reduced to the coarsest, as in training."""
    config = cascade.config
    if not config.sizes:
        raise ValueError("this model has one level, so there is nothing to refine")
    images = load_images(source, Wanted(config.size, config.channels, keep=config.sizes), hints, prefer="test")
    images = images.subset(np.arange(len(images))[:most])
    parts = (images.tensor(part) for part in images.parts())
    coarse = [part if part.shape[2:] in config.sizes else cascade.pyramid(part)[-1] for part in parts]
    return torch.cat(coarse)


def sample(
    run: Path | None,
    n: int | None,
    out: Path,
    label: str | None,
    source: Path | None,
    draws: int,
    strip: bool,
    interpolate: int | None,
    seed: int | None,
    hints: Hints,
    device: str | None,
) -> None:
    if interpolate and (strip or source):
        raise ValueError("--interpolate cannot be combined with --strip or --from")
    outputs.check(out, [source], [run] if run else [])
    cascade = runs.load(run, device=device)
    config = cascade.config
    chosen = int(label) if label and label.isdecimal() and label not in cascade.classes else label
    seed = int(torch.randint(2**31, ())) if seed is None else seed
    coarse, columns = None, None
    if source is not None:
        coarse = _coarse_images(cascade, source, hints, n)
        n, columns = len(coarse) * draws, draws if draws > 1 else None
    n = n or (8 if strip or interpolate else 64)

    blocks: Iterator[Tensor] = cascade.stream(n, chosen, seed, coarse, draws)
    if interpolate:
        blocks, columns = (rows.flatten(0, 1) for rows in cascade.paths(n, interpolate, chosen, seed)), interpolate
        n *= columns
    elif strip:
        blocks = (
            export.side_by_side(stages[::-1]).flatten(0, 1) for stages in cascade.stages(n, chosen, seed, coarse, draws)
        )
        columns = len(cascade.levels) if coarse is None else 2 + config.sizes.index(tuple(coarse.shape[2:]))
        n *= columns
    export.save(terminal.track_rows(blocks, "Sampling", n), (n, config.channels, *config.crop), out, columns)
    terminal.result(f"Wrote {n} images to {out} (seed {seed})")
