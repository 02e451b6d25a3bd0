"""Given images as the seeds of a cascade: the level that each starts from, and its name and class."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import terminal
from lapgan_fast.cascade import Cascade, Labels
from lapgan_fast.config import Config
from lapgan_fast.data import loader
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import UNLABELLED, Images, Size
from lapgan_fast.data.sources import Wanted
from lapgan_fast.pyramid.ops import gaussian_pyramid

_NOTICEABLE_CROP = 0.01  # of an image's area


@dataclass
class Seeds:
    images: Images  # at the size that the run loads its data at, unless all have a coarser level's size
    starts: list[int]  # the level that each image stands for
    names: list[str] | None  # of their files
    classes: list[str | None]  # as the source names them

    def __len__(self) -> int:
        return len(self.images)


def starting_level(config: Config, size: Size) -> int:
    """The largest of the coarser levels that an image of this size covers, or else the coarsest."""
    if size in config.sizes:
        return 1 + config.sizes.index(size)
    scale = min(side / loaded for side, loaded in zip(size, config.size))
    covered = [all(round(scale * kept) >= side for kept, side in zip(config.crop, level)) for level in config.sizes]
    return 1 + covered.index(True) if any(covered) else len(config.sizes)


def read(config: Config, source: Path, hints: Hints, most: int | None, start: Size | None) -> Seeds:
    """The first `most` images. `start` is the size of a level to start all of them from."""
    if not config.sizes:
        raise ValueError("this model has one level, so there is nothing to refine")
    if start is not None and start not in config.sizes:
        raise ValueError(f"`start=` must be one of {', '.join(map(_text, config.sizes))}, not {_text(start)}")
    wanted = Wanted(config.size, config.channels, keep=config.sizes, described=True)
    images, classes = loader.load_with_classes(source, wanted, hints, prefer="test")
    images = images.subset(np.arange(len(images))[:most])
    sizes, names = images.sizes_in_source(), None if images.file_names is None else images.names()
    starts = [starting_level(config, size) if start is None else 1 + config.sizes.index(start) for size in sizes]
    numbers = images.label_tensor()
    labels = [UNLABELLED] * len(images) if numbers is None else numbers.tolist()
    named = [None if label == UNLABELLED else classes[label] for label in labels]
    if names is not None:
        named = [label or _class_folder(name, config) for label, name in zip(named, names)]
    seeds = Seeds(images, starts, names, named)
    _report(config, seeds, sizes)
    return seeds


def _class_folder(path: str, config: Config) -> str | None:
    return next((folder for folder in path.split("/")[:-1] if folder in config.classes), None)


def _text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def _share_cropped(config: Config, size: Size) -> float:
    if size in config.sizes:
        return 0.0
    scales = [side / loaded for side, loaded in zip(size, config.size)]
    return 1 - min(scales) / max(scales) * np.prod(config.crop) / np.prod(config.size)


def _report(config: Config, seeds: Seeds, sizes: list[Size]) -> None:
    counts = [
        f"{seeds.starts.count(level):,} from {_text(config.level_sizes[level])}" for level in sorted(set(seeds.starts))
    ]
    terminal.note(f"Growing {' and '.join(counts)} to {_text(config.crop)}")
    shares = [_share_cropped(config, size) for size in sizes]
    if cropped := [name for name, share in zip(seeds.images.names(), shares) if share >= _NOTICEABLE_CROP]:
        names = terminal.some_of(cropped, 3)
        terminal.note(f"Cropped {len(cropped):,} image(s) to the centre, losing up to {max(shares):.0%}: {names}")


def real_images(cascade: Cascade, images: Images) -> Iterator[Tensor]:
    """Blocks of the images as the cascade's results should look, or as they are if they have a coarser level's size."""
    for part in images.parts():
        block = images.tensor(part)
        yield block if block.shape[2:] in cascade.config.sizes else cascade.pyramid(block)[0]


def _at_level(cascade: Cascade, images: Images, level: int) -> Tensor:
    config, size = cascade.config, cascade.config.level_sizes[level]
    own = config.level_sizes.index(images.shape[1:]) if images.shape[1:] in config.sizes else 0
    if own > level:
        raise ValueError(f"images of {_text(images.shape[1:])} are too small to start from {_text(size)}")
    between = config.sizes[own:level]
    return torch.cat(
        [gaussian_pyramid(block, sizes=between, filter=config.filter)[-1] for block in real_images(cascade, images)]
    )


def own_labels(cascade: Cascade, seeds: Seeds) -> list[str | None]:
    """Each image's class if the model was trained on it, and else None."""
    trained = set(cascade.trained_classes)
    if trained and (unknown := sorted({name for name in seeds.classes if name is not None} - trained)):
        terminal.note(f"The model has no class {terminal.some_of(unknown)}, so those images get classes at random")
    return [name if name in trained else None for name in seeds.classes]


def grown(cascade: Cascade, seeds: Seeds, label: Labels, seed: int, draws: int) -> Iterator[list[Tensor]]:
    """For each draw of each image in turn, its levels [C, h, w] from the finest down to the given one.

    Without a `label` for all, an image keeps its own class.
    """
    own = own_labels(cascade, seeds) if label is None else [None] * len(seeds)
    kinds = [(start, name is not None) for start, name in zip(seeds.starts, own)]

    def of_kind(kind: tuple[int, bool], offset: int) -> Iterator[list[Tensor]]:
        members = np.flatnonzero([other == kind for other in kinds])
        coarse = _at_level(cascade, seeds.images.subset(members), kind[0])
        labels = [own[member] for member in members for _ in range(draws)] if kind[1] else label
        for stages in cascade.stages(len(members) * draws, labels, seed + offset, coarse, draws):  # type: ignore[arg-type]
            yield from map(list, zip(*stages))

    streams = {kind: of_kind(kind, offset) for offset, kind in enumerate(dict.fromkeys(kinds))}
    return (next(streams[kind]) for kind in kinds for _ in range(draws))


def file_names(seeds: Seeds, draws: int) -> Iterator[str]:
    """For the results: each image's own path or else its position, as a PNG, inside a folder of its class."""
    numbers = [f"{position:0{len(str(len(seeds) - 1))}}" for position in range(len(seeds))]
    stems = []
    for path, label in zip(seeds.names or numbers, seeds.classes):
        *folders, name = path.split("/")
        parts = [*([] if label is None or label in folders else [label]), *folders, name.rpartition(".")[0] or name]
        stems.append("/".join(map(_as_name, parts)))
    # The results of a.jpg and of A.png must not meet, on any file system.
    uses = Counter(stem.casefold() for stem in stems)
    stems = [stem if uses[stem.casefold()] == 1 else f"{stem} ({number})" for stem, number in zip(stems, numbers)]
    if draws == 1:
        return (f"{stem}.png" for stem in stems)
    return (f"{stem}-{draw:0{len(str(draws - 1))}}.png" for stem in stems for draw in range(draws))


def _as_name(text: str) -> str:
    """One part of a path, which cannot lead out of its folder."""
    text = text.replace("/", "_").replace("\\", "_").replace("\0", "_")
    return text if text.strip(".") else f"_{text}"
