"""`lf.evaluate`: runs, other models' samples and the controls, under the same scores and on the same real data."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image

from lapgan_fast import nets, ranks, runs
from lapgan_fast.data.arrays import Hints
from lapgan_fast.evaluation import counts, encoders, lineup
from lapgan_fast.evaluation.feature_scores import Encoding, FeatureJudge
from lapgan_fast.evaluation.image_scores import ImageJudge, Rows
from lapgan_fast.evaluation.lineup import Lineup, Reading
from lapgan_fast.evaluation.subjects import (
    REAL_CONTROL,
    ImageSubject,
    LayeredSubject,
    NoDetail,
    Pyramid,
    RealImages,
    StoredFeatures,
    Subject,
    Trained,
)

FORMAT = 1
_NEIGHBOUR_SIDE = 64  # Every training image is encoded for the search for copies, so it is done at a small size.


@dataclass
class Comparison:
    scores: dict[str, Any]  # as --json prints them
    grids: dict[str, Image.Image] = field(default_factory=dict)  # by subject
    neighbours: dict[str, dict[str, Rows]] = field(default_factory=dict)  # by subject, then by space


def evaluate(
    sources: Any,
    data: Any = None,
    *,
    encoder: str | None = None,
    encoder_size: int | None = None,
    samples: int | None = None,
    test: int | None = None,
    draws: int = 16,
    z_scored: bool = False,
    fid: bool = False,
    fid28: bool = False,
    fid_samples: int | None = None,
    fid_weights: str = encoders.INCEPTION,
    fld_train: int | None = None,
    neighbour_weights: str | None = None,
    seed: int = 0,
    size: int | tuple[int, int] | None = None,
    layout: str | None = None,
    pixel_range: tuple[float, float] | None = None,
    sample_range: tuple[float, float] | None = None,
    device: torch.device | str | None = None,
    generator: nets.Factory | None = None,
    all_ranks: bool = False,
) -> Comparison | None:
    """Score runs and sets of samples on `data`, which is by default the first run's own.

    `sources` is a run folder, "shipped", images in any form that `load_images` reads, or features [N, F]; or a list of
    those, or a mapping from their names. An `encoder` adds the scores on features; see `FeatureNetwork`. The other
    arguments are the options of `lapgan-fast evaluate`.

    With `all_ranks`, every process of torchrun must call this, and they share the encoding. Rank 0 then scores
    alone, and the others return None.
    """
    device = runs.default_device(device)
    with ranks.process_group(device) if all_ranks else nullcontext(ranks.World(0, 1, device)) as world:
        hints = Hints(layout, pixel_range), Hints(layout, sample_range, "sample_range")
        reading = Reading((size, size) if isinstance(size, int) else size, *hints, world.device, seed, generator)
        found = lineup.assemble(lineup.named_sources(sources), data, reading)
        chosen = counts.choose(found, samples, test, draws, fid_samples, fld_train)
        controls = _controls(found, seed, world.device)
        encoding = _encoding(found, encoder or (fid_weights if fid or fid28 else None), encoder_size, fid28, world)
        feature_judge = None
        if encoding is not None or found.images is None:
            feature_judge = FeatureJudge(found, [*found.subjects, *controls[:2]], chosen, encoding, world.device)
    if world.rank != 0:
        return None

    comparison = Comparison(_header(found, z_scored))
    rows = [{"name": subject.name, "control": subject.is_control} for subject in [*found.subjects, *controls]]
    if found.images is not None:
        network = (
            encoders.FeatureNetwork(neighbour_weights, _NEIGHBOUR_SIDE, world.device) if neighbour_weights else None
        )
        image_judge = ImageJudge(found.images, found.crop, chosen, z_scored, world.device, network)
        _score_images(image_judge, found.subjects, controls, rows, comparison)
    elif feature_judge is not None and feature_judge.has_real_control:
        rows.append({"name": REAL_CONTROL, "control": True})
    if feature_judge is not None:
        for row in rows[: len(found.subjects) + 2]:
            row |= feature_judge.score(str(row["name"]), bool(row["control"]), seed)
    comparison.scores["rows"] = rows
    return comparison


def _cascade_pyramids(subjects: list[Subject]) -> list[Pyramid]:
    """The different pyramids of the runs that have more than one level."""
    pyramids = [subject.pyramid for subject in subjects if isinstance(subject, Trained)]
    return [pyramid for pyramid in dict.fromkeys(pyramids) if len(pyramid.sizes) > 1]


def _controls(found: Lineup, seed: int, device: torch.device) -> list[LayeredSubject]:
    """A pair for each pyramid, since each has its own multi-scale likelihood. The first pair gets all other scores."""
    if found.images is None:
        return []
    pyramids = _cascade_pyramids(found.subjects) or [Pyramid.quartering(found.crop)]
    return [
        control(found.images.train, pyramid, seed, device) for pyramid in pyramids for control in (RealImages, NoDetail)
    ]


def _encoding(found: Lineup, weights: str | None, side: int | None, fid28: bool, world: ranks.World) -> Encoding | None:
    if found.images is None and weights is not None:
        raise ValueError(f"{found.data_name} already holds features, so it takes no encoder")
    if weights is None:
        stored = [subject.name for subject in found.subjects if isinstance(subject, StoredFeatures)]
        if stored and found.images is not None:
            raise ValueError(
                f"{stored[0]} holds features; give features as the data too, or the encoder that made them"
            )
        if side is not None:
            raise ValueError("`encoder_size=` needs an encoder")
        return None
    return Encoding(encoders.FeatureNetwork(weights, side, world.device), found.crop, fid28, world)


def _header(found: Lineup, z_scored: bool) -> dict[str, Any]:
    if found.images is None:
        scale, shape = "as stored", [found.features["test"].shape[1]]
        splits = {split: len(rows) for split, rows in found.features.items()}
    else:
        scale, shape = "z-scored per position" if z_scored else "[0, 1]", [found.images.train.shape[0], *found.crop]
        splits = {split: len(getattr(found.images, split)) for split in ("train", "validation", "test")}
    data = {"name": found.data_name, **splits}
    return {"format": FORMAT, "pixel_scale": scale, "shape": shape, "data": data, "notes": found.notes}


def _score_images(
    judge: ImageJudge,
    subjects: list[Subject],
    controls: list[LayeredSubject],
    rows: list[dict[str, Any]],
    comparison: Comparison,
) -> None:
    """Fills in the rows, of which there is one for each subject and control, and the comparison's pictures."""
    pyramids = _cascade_pyramids(subjects)
    for subject, row in zip([*subjects, *controls], rows):
        if isinstance(subject, LayeredSubject) and subject.pyramid in pyramids:
            row["multiscale"] = judge.multiscale(subject)
        if isinstance(subject, ImageSubject) and subject not in controls[2:]:
            scored = judge.score(subject)
            row |= scored.scores
            comparison.grids[subject.name] = scored.grid
            if scored.neighbours:
                comparison.neighbours[subject.name] = scored.neighbours
