"""A run and its data: resuming only on the same images, and evaluating only on images that it has never seen."""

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
from lapgan_fast.data.sources import Wanted
from lapgan_fast.data.splits import NO_HASHES, Data, Found
from lapgan_fast.runs import Run


def origin(source: Any, hints: Hints) -> dict[str, Any]:
    """Where the data is, for run.json. Paths are absolute, so anything else is the name of a built-in set."""
    where = str(source) if loader.is_name(source) else None
    if where is None and isinstance(source, (str, os.PathLike)):
        where = str(Path(source).expanduser().absolute())
    return {"source": where, "layout": hints.layout, "pixel_range": hints.pixel_range}


def source_of(run: Run, given: Any, hints: Hints) -> tuple[Any, Hints]:
    """The data that was given, or else the run's own."""
    recorded = run.read()[1]
    source = recorded.get("source")
    if source in loader.NAMES and (given is None or (isinstance(given, str) and given == source)):
        return loader.BuiltIn(source), hints
    if given is not None:
        return given, hints
    if not source:
        raise ValueError(
            f"{run.folder} does not record where its data is, as after training on an array; give the data"
        )
    if hints == Hints():
        hints = Hints(recorded.get("layout"), recorded.get("pixel_range") and tuple(recorded["pixel_range"]))
    return source, hints


def _first_releases_training_images(source: Images, held_out_splits: int) -> Images:
    """Version 0.1 held images out by the shuffle alone, and kept no manifest."""
    held_out = held_out_splits * splits.held_out_count(len(source))
    return source.subset(np.sort(splits.fixed_shuffle(len(source))[held_out:]))


def _matches(config: Config, images: Images) -> bool:
    if len(images) != config.training_images or images.fingerprint() != config.fingerprint:
        return False
    labels = images.label_tensor()
    if labels is None or not config.classes:
        return True
    return labels.bincount(minlength=len(config.classes)).tolist() == list(config.class_counts)


def _manifest(run: Run, config: Config, found: Found) -> Manifest | None:
    """The run's own, or one made now if the fingerprint in run.json shows that this is its data."""
    if run.manifest.exists():
        return Manifest.load(run.manifest)
    if "train" not in found.splits:
        return None
    images = _first_releases_training_images(found.splits["train"], 3 - len(found.in_use()))
    if _matches(config, images) or _matches(config, images := Data.split(found).train):
        return Manifest.of(found, images.hashes)
    return None


def for_new_run(found: Found) -> tuple[Data, Manifest]:
    data = Data.split(found)
    return data, Manifest.of(found, data.train.hashes)


def for_child_of(parent: Run, config: Config, found: Found, source: str | None) -> tuple[Data, Manifest]:
    """As `for_new_run`. The parent's weights have learnt from its images, so none of those is held out."""
    old = _manifest(parent, config, found) if "train" in found.splits else None
    if old is None:
        return for_new_run(found)
    new, trained_on = Manifest.of(found, NO_HASHES), old.trained_on
    # At another size the pixels differ, so the files go by name. Other data may have the same names by chance.
    if old.recognises(new) or (source is not None and source == parent.read()[1].get("source")):
        trained_on = np.concatenate([trained_on, old.edited_since(new)])
    data = Data.split(found, trained_on)
    return data, Manifest.of(found, np.concatenate([trained_on, data.train.hashes]), old.complete)


def for_resuming(run: Run, config: Config, found: Found, accept_changes: bool) -> tuple[Data, Manifest]:
    """The splits, with all that the run has learnt from kept in training, and the manifest to store."""
    if "train" not in found.splits:
        return for_new_run(found)  # which says what is missing
    old, new = _manifest(run, config, found), Manifest.of(found, NO_HASHES)
    if old is None:
        changes = "it is not the same, or this version reads it differently, as the changelog lists"
        assumed = _first_releases_training_images(found.splits["train"], 3 - len(found.in_use()))
        trained_on, complete = assumed.hashes, len(assumed) == config.training_images
    else:
        changes = old.changes(new)
        trained_on = np.concatenate([old.trained_on, old.edited_since(new)])
        complete = old.recognises(new)
    if changes and not accept_changes:
        raise ValueError(
            f"the training images have changed since {run.folder} was trained ({changes}); "
            f"undo that, go on with the data as it now is with `accept_data=True`, or, {run.way_on()}"
        )
    data = Data.split(found, trained_on)
    return data, Manifest.of(found, np.concatenate([trained_on, data.train.hashes]), complete)


def for_evaluation(folders: Sequence[Any], configs: Sequence[Config], given: Any, hints: Hints) -> Data:
    """The data that runs are judged on. None of them has learnt from its validation or test images."""
    first = configs[0]
    if any((config.size, config.channels) != (first.size, first.channels) for config in configs):
        shapes = ", ".join(f"{config.channels}x{config.size[0]}x{config.size[1]}" for config in configs)
        raise ValueError(f"runs can be compared only on images of one shape, not {shapes}")
    source, hints = source_of(Run(folders[0]), given, hints)
    found = loader.find_splits(source, Wanted(first.size, first.channels), hints, first.conditional)
    trained_on = [_learnt_by(Run(folder), config, found) for folder, config in zip(folders, configs)]
    data = Data.split(found, np.concatenate(trained_on))
    loader.report(source, data)
    if not len(data.test) or not len(data.validation):
        raise ValueError("no images are left that were not trained on; give data with a validation and a test split")
    return data


def _learnt_by(run: Run, config: Config, found: Found) -> np.ndarray:
    """The hashes of the images that a run has learnt from, as far as they could be among the held-out ones."""
    own = found.in_use()
    if "train" not in own:
        return NO_HASHES
    old, new = _manifest(run, config, found), Manifest.of(found, NO_HASHES)
    if "test" not in own and (old is None or not old.recognises(new)):
        raise ValueError(
            f"the data has no test split of its own and differs from what {run.folder} was trained on, so the images "
            "held out now may have been training images. If only this version reads it differently, resume its "
            "training once with `accept_data=True`"
        )
    if old is not None:
        return np.concatenate([old.trained_on, old.edited_since(new)])
    # With no manifest, the fingerprint can still show that another split was once the training split.
    for images in own.values():
        if any(_matches(config, _first_releases_training_images(images, count)) for count in (0, 1, 2)):
            return images.hashes
    return NO_HASHES
