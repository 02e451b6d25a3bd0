"""Given images that a cascade grows to its full size: the level, class and file name that each one gets."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import terminal
from lapgan_fast.cascade import Cascade
from lapgan_fast.class_labels import Labels
from lapgan_fast.config import Config
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import UNLABELLED, Images, Size, size_text
from lapgan_fast.data.sources import ImageFormat
from lapgan_fast.image_output import padded_numbers
from lapgan_fast.pyramid.ops import gaussian_pyramid

# A crop is reported if it loses this share of an image's area. A smaller loss is a pixel or so at the edge.
_NOTICEABLE_CROP = 0.01


@dataclass
class StartingImages:
    images: Images  # at the size that the run loads its data at, unless all have a coarser level's size
    levels: list[int]  # the level that each image is reduced to, and grown from
    file_names: list[str] | None
    classes: list[str | None]  # as the source names them

    def __len__(self) -> int:
        return len(self.images)


class _Group(NamedTuple):
    """What images must have in common to go through the cascade in one batch."""

    level: int
    has_own_class: bool


def read(config: Config, source: Path, hints: Hints, most: int | None, start: Size | None) -> StartingImages:
    """Return the first `most` images of a source. `start` is the size of a level to start all of them from."""
    coarser_sizes = config.sizes
    if not coarser_sizes:
        raise ValueError("this model has one level, so there is nothing to refine")
    if start is not None and start not in coarser_sizes:
        raise ValueError(f"`start=` must be one of {', '.join(map(size_text, coarser_sizes))}, not {size_text(start)}")
    image_format = ImageFormat(config.size, config.channels, keep=coarser_sizes, with_details=True)
    images, source_classes = loader.load_with_classes(source, image_format, hints, prefer="test")
    images = images.subset(np.arange(len(images))[:most])

    given = StartingImages(
        images=images,
        levels=[starting_level(config, start or size) for size in images.sizes_in_source()],
        file_names=None if images.file_names is None else images.names(),
        classes=_class_of_each(config, images, source_classes),
    )
    _report(config, given)
    return given


def starting_level(config: Config, size: Size) -> int:
    """Return the largest of the coarser levels that an image of this size covers, or else the coarsest."""
    if size in config.sizes:
        return 1 + config.sizes.index(size)
    # Loading scales the image to cover `config.size`, and the run then crops it. Count its own pixels in that crop.
    scale = min(side / loaded_side for side, loaded_side in zip(size, config.size))
    height, width = (round(scale * side) for side in config.crop)
    for level, (level_height, level_width) in enumerate(config.sizes, start=1):
        if height >= level_height and width >= level_width:
            return level
    return len(config.sizes)


def _class_of_each(config: Config, images: Images, source_classes: list[str]) -> list[str | None]:
    """Return each image's class: its label's, or else the first of its folders that is a class of the model."""
    labels = images.label_tensor()
    positions = [UNLABELLED] * len(images) if labels is None else labels.tolist()
    classes = [None if position == UNLABELLED else source_classes[position] for position in positions]
    if images.file_names is None:
        return classes

    def class_folder(path: str) -> str | None:
        folders = path.split("/")[:-1]
        return next((folder for folder in folders if folder in config.classes), None)

    return [name or class_folder(path) for name, path in zip(classes, images.names())]


def _share_cropped(config: Config, size: Size) -> float:
    """Return the share of an image's area that is lost to the loader's crop and then to the run's."""
    if size in config.sizes:
        return 0.0
    scales = [side / loaded_side for side, loaded_side in zip(size, config.size)]
    kept_by_loader = min(scales) / max(scales)
    return 1 - kept_by_loader * np.prod(config.crop) / np.prod(config.size)


def _report(config: Config, given: StartingImages) -> None:
    """Print which levels the images start from, and which images were cropped."""
    starts = [
        f"{terminal.counted(count, 'image')} from {size_text(config.level_sizes[level])}"
        for level, count in sorted(Counter(given.levels).items())
    ]
    terminal.note(f"Growing {' and '.join(starts)} to {size_text(config.crop)}")
    shares = [_share_cropped(config, size) for size in given.images.sizes_in_source()]
    cropped = [name for name, share in zip(given.images.names(), shares) if share >= _NOTICEABLE_CROP]
    if cropped:
        count = terminal.counted(len(cropped), "image")
        examples = terminal.some_of(cropped, terminal.FEW_NAMES)
        terminal.note(f"Cropped {count} to the centre, losing up to {max(shares):.0%} of the area: {examples}")


def real_images(cascade: Cascade, images: Images) -> Iterator[Tensor]:
    """Yield blocks [n, C, H, W] of the images, cropped as the cascade's results are.

    Images that have a coarser level's size stay as they are.
    """
    for part in images.parts():
        block = images.tensor(part)
        yield block if block.shape[2:] in cascade.config.sizes else cascade.pyramid(block)[0]


def _reduced_to(cascade: Cascade, images: Images, level: int) -> Tensor:
    """Return the images [N, C, h, w] at a level's size, reduced one level at a time as in training."""
    config = cascade.config
    size = images.shape[1:]
    own_level = config.level_sizes.index(size) if size in config.sizes else 0
    if own_level > level:
        level_size = config.level_sizes[level]
        raise ValueError(f"images of {size_text(size)} are too small to start from {size_text(level_size)}")
    sizes = config.level_sizes[own_level + 1 : level + 1]
    pyramids = (gaussian_pyramid(block, sizes=sizes, filter=config.filter) for block in real_images(cascade, images))
    return torch.cat([pyramid[-1] for pyramid in pyramids])


def _known_classes(cascade: Cascade, given: StartingImages) -> list[str | None]:
    """Return each image's class if the model was trained on it, and otherwise None."""
    trained = set(cascade.trained_classes)
    unknown = sorted({name for name in given.classes if name is not None} - trained)
    if trained and unknown:
        terminal.note(f"The model has no class {terminal.some_of(unknown)}, so those images get classes at random")
    return [name if name in trained else None for name in given.classes]


def grow(cascade: Cascade, given: StartingImages, label: Labels, seed: int, draws: int) -> Iterator[list[Tensor]]:
    """Yield each draw of each image in turn, as its images [C, h, w] from level 0 down to its starting level.

    Unless there is a `label` for all, an image keeps its own class.
    """
    own_classes = _known_classes(cascade, given) if label is None else [None] * len(given)
    groups = [_Group(level, name is not None) for level, name in zip(given.levels, own_classes)]

    def grow_group(group: _Group, group_seed: int) -> Iterator[list[Tensor]]:
        members = np.flatnonzero([other == group for other in groups])
        coarse = _reduced_to(cascade, given.images.subset(members), group.level)
        labels: Any = label
        if group.has_own_class:
            labels = [own_classes[member] for member in members for _ in range(draws)]
        for blocks in cascade.stages(len(members) * draws, labels=labels, seed=group_seed, coarse=coarse, draws=draws):
            yield from map(list, zip(*blocks))

    # Each group is a stream of its own, with its own noise. Taking from them in turn restores the images' order.
    streams = {group: grow_group(group, seed + number) for number, group in enumerate(dict.fromkeys(groups))}
    return (next(streams[group]) for group in groups for _ in range(draws))


def result_names(given: StartingImages, draws: int) -> Iterator[str]:
    """Yield the path of a PNG for each result: its image's own path or else position, inside a folder of its class."""
    numbers = list(padded_numbers(len(given)))
    stems = [_stem(path, class_name) for path, class_name in zip(given.file_names or numbers, given.classes)]
    # The results of a.jpg and of A.png must be two files, also where the file system ignores case.
    uses = Counter(stem.casefold() for stem in stems)
    stems = [stem if uses[stem.casefold()] == 1 else f"{stem} ({number})" for stem, number in zip(stems, numbers)]
    if draws == 1:
        return (f"{stem}.png" for stem in stems)
    return (f"{stem}-{draw}.png" for stem in stems for draw in padded_numbers(draws))


def _stem(path: str, class_name: str | None) -> str:
    """Return the path without its suffix, and below a folder of its class unless it has one already."""
    *folders, file_name = path.split("/")
    if class_name is not None and class_name not in folders:
        folders.insert(0, class_name)
    without_suffix = file_name.rpartition(".")[0] or file_name
    return "/".join(map(_safe_name, [*folders, without_suffix]))


def _safe_name(text: str) -> str:
    """Return the text as one part of a path, which cannot lead out of its folder."""
    text = text.replace("/", "_").replace("\\", "_").replace("\0", "_")
    return text if text.strip(".") else f"_{text}"
