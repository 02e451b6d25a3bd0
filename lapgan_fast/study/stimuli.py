"""The images of a study. Real and generated ones get one crop, one rounding and one encoding."""

import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import image_output, run_data, runs, terminal
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import Size, centre_crop
from lapgan_fast.evaluation import lineup
from lapgan_fast.evaluation.subjects import ImageSubject, StoredImages, Trained
from lapgan_fast.study.store import REAL, Store

_FEWEST_IMAGES = 10
_USUAL_HINTS = Hints()
IMAGES_PER_SOURCE = 500


def _encoded(images: Tensor, crop: tuple[int, int]) -> list[bytes]:
    """Uncompressed, because smooth generated images would be told by their smaller files."""
    pngs = []
    for pixels in image_output.to_bytes(centre_crop(images, crop)):
        image_output.to_picture(pixels).save(file := io.BytesIO(), "png", compress_level=0)
        pngs.append(file.getvalue())
    return pngs


def _digest(subject: ImageSubject) -> str:
    """Of a run's weights, or of a set of samples."""
    if isinstance(subject, StoredImages):
        return subject.images.fingerprint()
    assert isinstance(subject, Trained)
    digest = hashlib.sha256()
    for tensor in subject.cascade.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def _name(subject: ImageSubject) -> str:
    """The first word keeps it apart from the real images' name."""
    return f"{'run' if isinstance(subject, Trained) else 'samples'} {terminal.printable(subject.name)}"


def _is_own_data(sources: Sequence[Any], data: Any, hints: Hints) -> bool:
    folders = [folder for folder in map(lineup.run_folder, sources) if folder]
    recorded = runs.Run(folders[0]).read()[1].get("source") if folders else None
    return bool(folders) and (data is None or run_data.origin(data, hints)["source"] == recorded)


def prepare(
    folder: Path,
    sources: Sequence[Any],
    data: Any,
    hints: Hints,
    sample_hints: Hints = _USUAL_HINTS,
    size: Size | None = None,
) -> Store:
    """Start a study of runs and sets of samples in `folder`, or open the one there if it is of the same ones."""
    reading = lineup.Reading(size, hints, sample_hints, runs.default_device(), seed=0, generator=None)
    found = lineup.assemble(lineup.named_sources(sources), data, reading)
    subjects = [subject for subject in found.subjects if isinstance(subject, ImageSubject)]
    if found.images is None or len(subjects) < len(found.subjects):
        raise ValueError("a study shows images, and cannot take features")
    test, digests, store = found.images.test, sorted(map(_digest, subjects)), Store(folder)
    identity = json.dumps([test.fingerprint(), *digests])
    if (stored := store.identity()) is not None:
        # A study keeps its own images. So on its runs' own data it goes on, even if we now read that differently.
        if stored != identity and not (_is_own_data(sources, data, hints) and json.loads(stored)[1:] == digests):
            raise ValueError(f"{folder} holds a study of other weights or data; choose a new folder with `out=`")
        return store

    count = min(IMAGES_PER_SOURCE, len(test), *(subject.count or len(test) for subject in subjects))
    if count < _FEWEST_IMAGES:
        raise ValueError(f"a study needs at least {_FEWEST_IMAGES} test images and samples of each model, not {count}")
    images = {REAL: test.spread(count).tensor()} | {
        _name(subject): torch.cat([*subject.samples(count)]) for subject in subjects
    }
    if found.crop != found.images.test.shape[1:] or any(subject.size != found.crop for subject in subjects):
        terminal.note("The sizes differ, so all images are centre-cropped to {}x{}".format(*found.crop))
    folder.mkdir(parents=True, exist_ok=True)
    store.create(identity, {name: _encoded(some, found.crop) for name, some in images.items()})
    return store
