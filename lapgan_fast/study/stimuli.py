"""The images of a study. Real and generated ones get the same crop, rounding and encoding, so none gives a clue."""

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
from lapgan_fast.data.images import Images, Size, centre_crop
from lapgan_fast.evaluation.lineup import LoadOptions, load_lineup, run_folder
from lapgan_fast.evaluation.subjects import ImageSubject, StoredImages, TrainedRun
from lapgan_fast.study.schedule import REAL
from lapgan_fast.study.store import Store

_MIN_IMAGES_PER_SOURCE = 10  # With fewer, hardly any would be left after the practice.
# With more, fewer participants would see the same images, and the study's file would be larger.
_MAX_IMAGES_PER_SOURCE = 500
_NO_HINTS = Hints()


def prepare(
    folder: Path,
    sources: Sequence[Any],
    data: Any,
    hints: Hints,
    sample_hints: Hints = _NO_HINTS,
    size: Size | None = None,
) -> Store:
    """Start a study of runs and sets of samples in `folder`, or open the one there if it is of the same ones."""
    options = LoadOptions(size, data_hints=hints, sample_hints=sample_hints, device=runs.default_device())
    lineup = load_lineup(sources, data, options)
    subjects = [subject for subject in lineup.subjects if isinstance(subject, ImageSubject)]
    if lineup.images is None or len(subjects) < len(lineup.subjects):
        raise ValueError("a study shows images, and cannot take features")
    test = lineup.images.test
    subject_digests = sorted(map(_digest, subjects))
    identity = json.dumps([test.fingerprint(), *subject_digests])

    store = Store(folder)
    stored_identity = store.identity()
    if stored_identity is None:
        pngs = _pngs_by_source(test, subjects, lineup.crop)
        folder.mkdir(parents=True, exist_ok=True)
        store.create(identity, pngs)
    elif stored_identity != identity:
        # A study keeps its own images. So it can go on with its runs' own data even if that data's fingerprint has
        # changed, as it may when another version of this library decodes it.
        _, *stored_digests = json.loads(stored_identity)
        if stored_digests != subject_digests or not _is_own_data(sources, data, hints):
            raise ValueError(f"{folder} holds a study of other weights or data; choose a new folder with `out=`")
    return store


def _digest(subject: ImageSubject) -> str:
    """Return a hash of a run's weights, or of a set of samples."""
    if isinstance(subject, StoredImages):
        return subject.images.fingerprint()
    assert isinstance(subject, TrainedRun)
    digest = hashlib.sha256()
    for tensor in subject.cascade.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def _is_own_data(sources: Sequence[Any], data: Any, hints: Hints) -> bool:
    """Return whether `data` is what the first run among the sources was trained on."""
    folders = [folder for folder in map(run_folder, sources) if folder]
    if not folders:
        return False
    data_record = runs.Run(folders[0]).read()[1]
    return data is None or run_data.origin(data, hints)["source"] == data_record.get("source")


def _pngs_by_source(test: Images, subjects: list[ImageSubject], crop: Size) -> dict[str, list[bytes]]:
    """Return equally many encoded images of the test set and of each subject."""
    stored_counts = [subject.count for subject in subjects if subject.count]
    count = min(_MAX_IMAGES_PER_SOURCE, len(test), *stored_counts)
    if count < _MIN_IMAGES_PER_SOURCE:
        raise ValueError(
            f"a study needs at least {_MIN_IMAGES_PER_SOURCE} test images and samples of each model, not {count}"
        )
    if crop != test.shape[1:] or any(subject.size != crop for subject in subjects):
        terminal.note(f"The sizes differ, so all images are centre-cropped to {crop[0]}x{crop[1]}")
    pngs = {REAL: _as_pngs(test.spread(count).tensor(), crop)}
    for subject in subjects:
        # The first word keeps a source that is called "real" apart from the real images.
        kind = "run" if isinstance(subject, TrainedRun) else "samples"
        samples = torch.cat(list(subject.samples(count)))
        pngs[f"{kind} {terminal.printable(subject.name)}"] = _as_pngs(samples, crop)
    return pngs


def _as_pngs(images: Tensor, crop: Size) -> list[bytes]:
    """The files are not compressed, because smooth generated images could be told by their smaller size."""
    pngs = []
    for pixels in image_output.to_bytes(centre_crop(images, crop)):
        file = io.BytesIO()
        image_output.to_picture(pixels).save(file, "png", compress_level=0)
        pngs.append(file.getvalue())
    return pngs
