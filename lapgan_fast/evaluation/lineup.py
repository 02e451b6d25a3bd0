"""Loading what a user names as the sources and the data, and bringing all of it to one shape."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapgan_fast import nets, run_data, runs
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.features import find_features, preferred_split
from lapgan_fast.data.images import Size
from lapgan_fast.data.sources import ImageFormat
from lapgan_fast.data.splits import Data
from lapgan_fast.evaluation.subjects import ImageSubject, StoredFeatures, StoredImages, Subject, TrainedRun

# If one set's sides are at least this share of another's, the two are taken as different crops of pictures at one
# scale, as 28x28 and 32x32 are. Otherwise they are at different scales, and cropping would not make them comparable.
_MIN_CROP_SHARE = 3 / 4


@dataclass(frozen=True)
class LoadOptions:
    """How to load the sources and the data."""

    size: Size | None
    data_hints: Hints
    sample_hints: Hints
    device: torch.device
    seed: int = 0
    generator: nets.Factory | None = None


@dataclass
class Lineup:
    """The subjects of an evaluation or a study, and the real data, which is either `images` or `features`."""

    subjects: list[Subject]
    data_name: str
    images: Data | None = None
    features: dict[str, np.ndarray] = field(default_factory=dict)  # by split
    crop: Size = (0, 0)  # All images are centre-cropped to this size.
    notes: list[str] = field(default_factory=list)  # what a reader of the scores must know


def run_folder(source: Any) -> Path | None:
    """Return the folder of the run that a source names, or None if it is not a run."""
    if not _is_path(source):
        return None
    folder = runs.folder_of(source)
    return folder if runs.Run(folder).record.exists() else None


def load_lineup(sources: Any, data: Any, options: LoadOptions) -> Lineup:
    """Load one source, a list of them, or a mapping from names to them, together with the real data."""
    sources = _named_sources(sources)
    if not sources:
        raise ValueError("give at least one run or set of samples")
    run_folders = {name: folder for name, source in sources.items() if (folder := run_folder(source))}
    subjects = [_load_subject(name, source, run_folders.get(name), options) for name, source in sources.items()]
    if data is None and not run_folders:
        raise ValueError("give the real data that the samples are to be compared with, as in `data='cifar10'`")
    if real_features := find_features(data):
        return _lineup_of_features(subjects, real_features, _data_name(data))

    trained_runs = [subject for subject in subjects if isinstance(subject, TrainedRun)]
    if trained_runs:
        folders = list(run_folders.values())
        configs = [run.cascade.config for run in trained_runs]
        images = run_data.for_evaluation(folders, configs, data, options.data_hints)
        data = run_data.source_of(runs.Run(folders[0]), data, options.data_hints)[0]
    else:
        images = loader.load_data(data, _data_format(subjects, options.size), options.data_hints, labelled=False)

    # Only now are the data's channels known. Samples that have another number are loaded again to match.
    channels = images.train.shape[0]
    for subject in subjects:
        if isinstance(subject, StoredImages) and subject.images.shape[0] != channels:
            image_format = ImageFormat(options.size, channels, exact=True)
            subject.images = loader.load_images(sources[subject.name], image_format, options.sample_hints)

    crop, notes = _common_crop(subjects, data_size=images.train.shape[1:])
    has_other_models = len(trained_runs) < len(subjects)
    if "test" in images.held_out_by_us and has_other_models:
        notes.append(
            "The data has no test split, so a part of it was held out. A model that learnt from all of it has seen "
            "those images, which can flatter its likelihoods and FLD."
        )
    return Lineup(subjects, _data_name(data), images=images, crop=crop, notes=notes)


def _is_path(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike))


def _named_sources(sources: Any) -> dict[str, Any]:
    """Give each source a name of its own: its key in a mapping, its path, or its position."""
    if isinstance(sources, Mapping):
        return {str(name): source for name, source in sources.items()}
    listed = list(sources) if isinstance(sources, (list, tuple, Iterator)) else [sources]
    named: dict[str, Any] = {}
    for position, source in enumerate(listed, 1):
        name = str(source) if _is_path(source) else f"samples {position}"
        if name in named:
            name = f"{name} ({position})"
        named[name] = source
    return named


def _data_name(data: Any) -> str:
    return str(data) if _is_path(data) else "the given data"


def _load_subject(name: str, source: Any, folder: Path | None, options: LoadOptions) -> Subject:
    if folder is not None:
        cascade = runs.load(folder, device=options.device, generator=options.generator)
        return TrainedRun(name, cascade, options.seed)
    if features := find_features(source):
        return StoredFeatures(name, preferred_split(features, "train", name))
    images = loader.load_images(source, ImageFormat(options.size, exact=True), options.sample_hints)
    return StoredImages(name, images, options.device)


def _lineup_of_features(subjects: list[Subject], real: dict[str, np.ndarray], data_name: str) -> Lineup:
    for subject in subjects:
        if not isinstance(subject, StoredFeatures):
            raise ValueError(
                f"{data_name} holds features, but {subject.name} has images; give images as the data, and an encoder"
            )
    if len(real) > 1 and "train" in real:
        test = real["test"] if "test" in real else real["validation"]
        return Lineup(subjects, data_name, features={"train": real["train"], "test": test})
    note = "FLD, memorisation and the scores of real data need two real sets: a .npz that holds `train` and `test`."
    return Lineup(subjects, data_name, features={"test": preferred_split(real, "test", data_name)}, notes=[note])


def _data_format(subjects: list[Subject], size: Size | None) -> ImageFormat:
    """Return how to load the data when no run decides that.

    The data is scaled to the largest samples, unless its own size is near enough to crop. It gets colour if any samples
    have it.
    """
    stored = [subject for subject in subjects if isinstance(subject, StoredImages)]
    channels = 3 if any(subject.images.shape[0] == 3 for subject in stored) else None
    if size or not stored:
        return ImageFormat(size, channels)
    height, width = max(subject.size for subject in stored)
    shorter_side = min(height, width)
    lowest_margin = int(shorter_side * _MIN_CROP_SHARE) + 1 - shorter_side
    highest_margin = int(shorter_side / _MIN_CROP_SHARE) - shorter_side
    near_sizes = tuple((height + margin, width + margin) for margin in range(lowest_margin, highest_margin + 1))
    return ImageFormat((height, width), channels, keep=near_sizes)


def _common_crop(subjects: list[Subject], data_size: Size) -> tuple[Size, list[str]]:
    """Return the largest size that fits into all images, with a note for the reader if their sizes differ."""
    sizes = [("the data", data_size)]
    sizes += [(subject.name, subject.size) for subject in subjects if isinstance(subject, ImageSubject)]
    described = ", ".join(f"{name} {height}x{width}" for name, (height, width) in sizes)
    for subject in subjects:
        # A run is exempt, because it is known to generate crops of the data, however small they are.
        if isinstance(subject, StoredImages):
            shares = [min(sides) / max(sides) for sides in zip(subject.size, data_size)]
            if min(shares) < _MIN_CROP_SHARE:
                raise ValueError(
                    f"the sizes differ too much to crop alike ({described}); scale the samples with `size=`"
                )
    height = min(size[0] for _, size in sizes)
    width = min(size[1] for _, size in sizes)
    notes = []
    if any(size != (height, width) for _, size in sizes):
        notes.append(f"The sizes differ ({described}), so all images are centre-cropped to {height}x{width}.")
    return (height, width), notes
