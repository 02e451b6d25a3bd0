"""The images of a study. Real and generated ones get one crop, one rounding and one encoding."""

import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lapgan_fast import export, run_data, runs, terminal
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import centre_crop
from lapgan_fast.evaluation.lineup import common_crop
from lapgan_fast.study.store import REAL, Store

IMAGES_PER_SOURCE = 500


def _encoded(images: Tensor, crop: tuple[int, int]) -> list[bytes]:
    """Uncompressed, because smooth generated images would be told by their smaller files."""
    pngs = []
    for pixels in export.to_bytes(centre_crop(images, crop)):
        export.to_picture(pixels).save(file := io.BytesIO(), "png", compress_level=0)
        pngs.append(file.getvalue())
    return pngs


def prepare(folder: Path, run_folders: Sequence[Path], data: Any, hints: Hints) -> Store:
    """Start a study in `folder`, or open the one there if it is of the same models and data."""
    cascades = {f"run {terminal.printable(name)}": runs.load(name) for name in run_folders}
    configs = [cascade.config for cascade in cascades.values()]
    test, crop = (
        run_data.for_evaluation(run_folders, configs, data, hints).test,
        common_crop([config.crop for config in configs]),
    )
    digests = [hashlib.sha256() for _ in cascades]
    for digest, cascade in zip(digests, cascades.values()):
        for tensor in cascade.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
    weights, store = sorted(digest.hexdigest() for digest in digests), Store(folder)
    identity = json.dumps([test.fingerprint(), *weights])
    if (stored := store.identity()) is None:
        real = test.spread(IMAGES_PER_SOURCE)
        if len(real) < 10:
            raise ValueError(f"a study needs at least 10 test images, not {len(real)}")
        generated = {name: _encoded(cascade.sample(len(real), seed=0), crop) for name, cascade in cascades.items()}
        folder.mkdir(parents=True, exist_ok=True)
        store.create(identity, {REAL: _encoded(real.tensor(), crop), **generated})
        return store
    # A study keeps its own images. So on its runs' own data it goes on, even if a later version reads that differently.
    own_data = data is None or run_data.origin(data, hints)["source"] == runs.Run(run_folders[0]).read()[1].get(
        "source"
    )
    if stored != identity and not (own_data and json.loads(stored)[1:] == weights):
        raise ValueError(f"{folder} holds a study of other weights or data; choose a new folder with --out")
    return store
