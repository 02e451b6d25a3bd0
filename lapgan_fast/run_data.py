"""A run and its data: resuming only on the same images, and evaluating only on images that it has never seen.

A run's manifest holds a hash of each image that it has learnt from. Those images stay in the training split for good,
even if the data changes and the shuffle would now hold them out.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lapgan_fast.config import Config
from lapgan_fast.data import loader, splits
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import Images
from lapgan_fast.data.manifest import Manifest
from lapgan_fast.data.sources import ImageFormat
from lapgan_fast.data.splits import NO_HASHES, Data, Splits
from lapgan_fast.runs import Run


def origin(source: Any, hints: Hints) -> dict[str, Any]:
    """Return the record of the data for run.json.

    Its source is an absolute path, or the name of a built-in set, or None for data in memory.
    """
    where = None
    if loader.is_name(source):
        where = str(source)
    elif isinstance(source, (str, os.PathLike)):
        where = str(Path(source).expanduser().absolute())
    return {"source": where, "layout": hints.layout, "pixel_range": hints.pixel_range}


def source_of(run: Run, given: Any, hints: Hints) -> tuple[Any, Hints]:
    """Return the data that was given, or else the run's own, with the hints for reading it."""
    recorded = run.read()[1]
    source = recorded.get("source")
    # A run on a built-in set keeps it, even if a folder of that name has appeared since.
    if source in loader.NAMES and (given is None or (isinstance(given, str) and given == source)):
        return loader.BuiltIn(source), hints
    if given is not None:
        return given, hints
    if not source:
        raise ValueError(
            f"{run.folder} does not record where its data is, as after training on an array; give the data"
        )
    if hints == Hints():
        pixel_range = recorded.get("pixel_range")
        hints = Hints(recorded.get("layout"), tuple(pixel_range) if pixel_range else None)
    return source, hints


def _training_images_without_manifest(source: Images, held_out_splits: int) -> Images:
    """Return what a run with no manifest trained on. Version 0.1 wrote those, and held out by the shuffle alone."""
    held_out = held_out_splits * splits.held_out_count(len(source))
    return source.subset(np.sort(splits.fixed_shuffle(len(source))[held_out:]))


def _missing_splits(found: Splits) -> int:
    """Return how many of the validation and test splits have to be held out from the training images."""
    return len(("train", "validation", "test")) - len(found.in_use())


def _learnt_hashes(old: Manifest, new: Manifest) -> np.ndarray:
    """Return the hashes of the images that a run learnt from, and of what those files hold now if they were edited."""
    return np.concatenate([old.trained_on, old.edited_since(new)])


def _split_around(found: Splits, trained_on: np.ndarray, complete: bool) -> tuple[Data, Manifest]:
    """Split the data without holding out any image of `trained_on`, and make the manifest that remembers them."""
    data = Data.split(found, trained_on)
    return data, Manifest.of(found, np.concatenate([trained_on, data.train.hashes]), complete)


def _has_fingerprint_of(config: Config, images: Images) -> bool:
    """Whether these are the run's training images, as far as run.json can tell."""
    if len(images) != config.training_images or images.fingerprint() != config.fingerprint:
        return False
    labels = images.label_tensor()
    if labels is None or not config.classes:
        return True
    return labels.bincount(minlength=len(config.classes)).tolist() == list(config.class_counts)


def _manifest(run: Run, config: Config, found: Splits) -> Manifest | None:
    """Return the run's manifest. If it has none, make one if the fingerprint in run.json shows this to be its data."""
    if run.manifest.exists():
        return Manifest.load(run.manifest)
    if "train" not in found.by_name:
        return None
    images = _training_images_without_manifest(found.by_name["train"], _missing_splits(found))
    if not _has_fingerprint_of(config, images):
        images = Data.split(found).train  # A newer run may have lost its manifest, as an exported one has.
        if not _has_fingerprint_of(config, images):
            return None
    return Manifest.of(found, images.hashes)


def for_new_run(found: Splits) -> tuple[Data, Manifest]:
    """Return the splits of a new run, and the manifest to store."""
    data = Data.split(found)
    return data, Manifest.of(found, data.train.hashes)


def for_child_of(parent: Run, config: Config, found: Splits, source: str | None) -> tuple[Data, Manifest]:
    """As `for_new_run`. The parent's weights have learnt from its images, so none of those is held out."""
    old = _manifest(parent, config, found) if "train" in found.by_name else None
    if old is None:
        return for_new_run(found)
    new = Manifest.of(found, NO_HASHES)
    # At another size the pixels differ, so the files go by name. Other data may have the same names by chance.
    is_same_data = old.recognises(new) or (source is not None and source == parent.read()[1].get("source"))
    trained_on = _learnt_hashes(old, new) if is_same_data else old.trained_on
    return _split_around(found, trained_on, old.complete)


def for_resuming(run: Run, config: Config, found: Splits, accept_changes: bool) -> tuple[Data, Manifest]:
    """Return the splits, with all that the run has learnt from kept in training, and the manifest to store."""
    if "train" not in found.by_name:
        return for_new_run(found)  # This raises the error that names the missing split.
    old = _manifest(run, config, found)
    new = Manifest.of(found, NO_HASHES)
    if old is None:
        changes = "it is not the same, or this version reads it differently, as the changelog lists"
        assumed = _training_images_without_manifest(found.by_name["train"], _missing_splits(found))
        trained_on = assumed.hashes
        complete = len(assumed) == config.training_images
    else:
        changes = old.changes(new)
        trained_on = _learnt_hashes(old, new)
        complete = old.recognises(new)
    if changes and not accept_changes:
        raise ValueError(
            f"the training images have changed since {run.folder} was trained ({changes}); "
            f"undo that, go on with the data as it now is with `accept_data=True`, or, {run.advice_to_use_init()}"
        )
    return _split_around(found, trained_on, complete)


def for_evaluation(folders: Sequence[Any], configs: Sequence[Config], given: Any, hints: Hints) -> Data:
    """Return the data that runs are scored on. None of them has learnt from its validation or test images."""
    first = configs[0]
    if any((config.size, config.channels) != (first.size, first.channels) for config in configs):
        shapes = ", ".join(f"{config.channels}x{config.size[0]}x{config.size[1]}" for config in configs)
        raise ValueError(f"runs can be compared only on images of one shape, not {shapes}")
    source, hints = source_of(Run(folders[0]), given, hints)
    found = loader.find_splits(source, ImageFormat(first.size, first.channels), hints, first.conditional)
    trained_on = [_learnt_by(Run(folder), config, found) for folder, config in zip(folders, configs)]
    data = Data.split(found, np.concatenate(trained_on))
    loader.report(source, data)
    if not len(data.test) or not len(data.validation):
        raise ValueError("no images are left that were not trained on; give data with a validation and a test split")
    return data


def _learnt_by(run: Run, config: Config, found: Splits) -> np.ndarray:
    """Return the hashes of the images that a run has learnt from, as far as they could be among the held-out ones."""
    own = found.in_use()
    if "train" not in own:
        return NO_HASHES
    old = _manifest(run, config, found)
    new = Manifest.of(found, NO_HASHES)
    if "test" not in own and (old is None or not old.recognises(new)):
        raise ValueError(
            f"the data has no test split of its own and differs from what {run.folder} was trained on, so the images "
            "held out now may have been training images. If only this version reads it differently, resume its "
            "training once with `accept_data=True`"
        )
    if old is not None:
        return _learnt_hashes(old, new)
    # With no manifest, the fingerprint can still show that another split was once the training split.
    for images in own.values():
        for held_out_splits in (0, 1, 2):
            if _has_fingerprint_of(config, _training_images_without_manifest(images, held_out_splits)):
                return images.hashes
    return NO_HASHES
