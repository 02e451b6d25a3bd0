"""From what a user names to the subjects and the real data, brought to one shape."""

import os
from collections.abc import Iterator, Mapping, Sequence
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
from lapgan_fast.data.sources import Wanted
from lapgan_fast.data.splits import Data
from lapgan_fast.evaluation.subjects import ImageSubject, StoredFeatures, StoredImages, Subject, Trained

# Sets whose sides are at least this share of the largest are crops of alike pictures. Any others are at another scale.
LEAST_CROP_SHARE = 3 / 4


@dataclass(frozen=True)
class Reading:
    """How to read the sources and the data."""

    size: Size | None
    data_hints: Hints
    sample_hints: Hints
    device: torch.device
    seed: int
    generator: nets.Factory | None


@dataclass
class Lineup:
    subjects: list[Subject]
    data_name: str
    images: Data | None = None  # The real data is images...
    features: dict[str, np.ndarray] = field(default_factory=dict)  # ...or else features, by split.
    crop: Size = (0, 0)  # that all images are cut to
    notes: list[str] = field(default_factory=list)  # what a reader of the scores must know


def common_crop(sizes: Sequence[Size]) -> Size:
    return min(height for height, _ in sizes), min(width for _, width in sizes)


def named_sources(sources: Any) -> dict[str, Any]:
    """One source, a list of them, or a mapping from their names."""
    if isinstance(sources, Mapping):
        return {str(name): source for name, source in sources.items()}
    listed = list(sources) if isinstance(sources, (list, tuple, Iterator)) else [sources]
    named: dict[str, Any] = {}
    for position, source in enumerate(listed, 1):
        name = str(source) if _is_path(source) else f"samples {position}"
        named[f"{name} ({position})" if name in named else name] = source
    return named


def _is_path(source: Any) -> bool:
    return isinstance(source, (str, os.PathLike))


def run_folder(source: Any) -> Path | None:
    """None for anything that is not a run."""
    if not _is_path(source):
        return None
    folder = runs.folder_of(source)
    return folder if runs.Run(folder).record.exists() else None


def assemble(sources: dict[str, Any], data: Any, reading: Reading) -> Lineup:
    if not sources:
        raise ValueError("give at least one run or set of samples")
    folders = {name: folder for name, source in sources.items() if (folder := run_folder(source))}
    subjects = [_subject(name, source, folders.get(name), reading) for name, source in sources.items()]
    if data is None and not folders:
        raise ValueError("give the real data that the samples are to be compared with, as in `data='cifar10'`")
    if real_features := find_features(data):
        return _with_features(subjects, real_features, _name_of(data))

    trained = [subject for subject in subjects if isinstance(subject, Trained)]
    if trained:
        configs = [subject.cascade.config for subject in trained]
        images = run_data.for_evaluation(list(folders.values()), configs, data, reading.data_hints)
        data = run_data.source_of(runs.Run(folders[trained[0].name]), data, reading.data_hints)[0]
    else:
        images = loader.load_data(data, _wanted_of_data(subjects, reading.size), reading.data_hints, labelled=False)
    channels = images.train.shape[0]
    for subject in subjects:
        if isinstance(subject, StoredImages) and subject.images.shape[0] != channels:
            wanted = Wanted(reading.size, channels, exact=True)
            subject.images = loader.load_images(sources[subject.name], wanted, reading.sample_hints)
    lineup = Lineup(subjects, _name_of(data), images)
    _crop_alike(lineup, images.train.shape[1:])
    if "test" in images.held_out_by_us and len(trained) < len(subjects):
        lineup.notes.append(
            "The data has no test split, so a part of it was held out. A model that learnt from all of it has seen "
            "those images, which can flatter its likelihoods and FLD."
        )
    return lineup


def _name_of(data: Any) -> str:
    return str(data) if _is_path(data) else "the given data"


def _subject(name: str, source: Any, folder: Path | None, reading: Reading) -> Subject:
    if folder is not None:
        return Trained(name, runs.load(folder, device=reading.device, generator=reading.generator), reading.seed)
    if features := find_features(source):
        return StoredFeatures(name, preferred_split(features, "train", name))
    images = loader.load_images(source, Wanted(reading.size, exact=True), reading.sample_hints)
    return StoredImages(name, images, reading.device)


def _with_features(subjects: list[Subject], real: dict[str, np.ndarray], name: str) -> Lineup:
    if others := [subject.name for subject in subjects if not isinstance(subject, StoredFeatures)]:
        raise ValueError(f"{name} holds features, but {others[0]} has images; give images as the data, and an encoder")
    if len(real) > 1 and "train" in real:
        test = real["test"] if "test" in real else real["validation"]
        return Lineup(subjects, name, features={"train": real["train"], "test": test})
    note = "FLD, memorisation and the scores of real data need two real sets: a .npz that holds `train` and `test`."
    return Lineup(subjects, name, features={"test": preferred_split(real, "test", name)}, notes=[note])


def _wanted_of_data(subjects: list[Subject], size: Size | None) -> Wanted:
    """The samples' size, unless the data's own is near enough to crop. Colour is never thrown away."""
    stored = [subject for subject in subjects if isinstance(subject, StoredImages)]
    channels = 3 if any(subject.images.shape[0] == 3 for subject in stored) else None
    if size or not stored:
        return Wanted(size, channels)
    height, width = max(subject.size for subject in stored)
    shorter = min(height, width)
    margins = range(int(shorter * LEAST_CROP_SHARE) - shorter + 1, int(shorter / LEAST_CROP_SHARE) - shorter + 1)
    return Wanted((height, width), channels, keep=tuple((height + margin, width + margin) for margin in margins))


def _crop_alike(lineup: Lineup, real_size: Size) -> None:
    subjects = [subject for subject in lineup.subjects if isinstance(subject, ImageSubject)]
    sizes = {"the data": real_size} | {subject.name: subject.size for subject in subjects}
    lineup.crop = common_crop(list(sizes.values()))
    found = ", ".join(f"{name} {height}x{width}" for name, (height, width) in sizes.items())
    for subject in subjects:
        # A run is known to make crops of the data, however small.
        shares = [min(ours, real) / max(ours, real) for ours, real in zip(subject.size, real_size)]
        if isinstance(subject, StoredImages) and min(shares) < LEAST_CROP_SHARE:
            raise ValueError(f"the sizes differ too much to crop alike ({found}); scale the samples with `size=`")
    if len(set(sizes.values())) > 1:
        lineup.notes.append(
            "The sizes differ ({}), so all images are centre-cropped to {}x{}.".format(found, *lineup.crop)
        )
