"""`lf.evaluate`: runs, other models' samples and the controls, under the same scores and on the same real data."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image

from lapgan_fast import nets, ranks, runs
from lapgan_fast.data.arrays import Hints
from lapgan_fast.evaluation import counts, encoders
from lapgan_fast.evaluation.encoding import Encoding
from lapgan_fast.evaluation.feature_scores import FeatureScorer
from lapgan_fast.evaluation.image_scores import ImageScorer, PictureRows
from lapgan_fast.evaluation.lineup import Lineup, LoadOptions, load_lineup
from lapgan_fast.evaluation.subjects import (
    REAL_CONTROL,
    BlurredControl,
    ImageSubject,
    MultiscaleSubject,
    Pyramid,
    RealControl,
    StoredFeatures,
    Subject,
    TrainedRun,
)

FORMAT = 1  # the version of `Comparison.scores`
# The search for copies in features encodes every training image, so its network sees them at this small side.
_NEIGHBOUR_SIDE = 64


@dataclass
class Comparison:
    """The result of `evaluate`."""

    scores: dict[str, Any]  # as `--json` prints them
    grids: dict[str, Image.Image] = field(default_factory=dict)  # a picture of each subject's samples, by its name
    neighbours: dict[str, dict[str, PictureRows]] = field(default_factory=dict)  # by subject, then by space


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
    """Score runs and any model's samples against real data, beside two controls, as `lapgan-fast evaluate` does.

    What to score:

    - `sources`: a run folder, `"shipped"`, images in any form that `load_images` reads, or features `[N, F]`. It may
      also be a list of those, or a mapping from names to them.
    - `data`: the real images or features. By default, it is the data that the first run was trained on.
    - `size`: a side or `(height, width)` to scale and centre-crop the given samples to.
    - `layout`: the order of the axes in arrays of images, such as `"NCHW"`, where their shape leaves it open.
    - `pixel_range` and `sample_range`: the values of black and white in the data and in the samples.
    - `generator`: for a run that was trained with your own generator, the factory that built it.

    The scores on features, which images get only with an encoder:

    - `encoder`: the weights of a `FeatureNetwork`, such as `"dinov2"`.
    - `encoder_size`: the side in pixels at which the encoder sees images. By default, it is the encoder's own.
    - `fid`: use `fid_weights` as the encoder, unless `encoder` is given.
    - `fid28`: like `fid`, and the images first go through `as_fid28`.
    - `fid_samples`: how many samples and test images to use. The default is 5,000 images, or all given features.
    - `fld_train`: how many training images FLD gets. The default is `fid_samples` images, or all given features.
    - `neighbour_weights`: the weights of a `FeatureNetwork` in whose features copies are sought too.

    The likelihoods, whose default counts shrink for images larger than 3x32x32:

    - `samples`: how many samples of each source to use. The default is 50,000.
    - `test`: how many test images to score. The default is 10,000, and 1,000 for the multi-scale likelihood.
    - `draws`: how many images the multi-scale likelihood generates for each test image and level.
    - `z_scored`: standardise the pixels at each position, instead of scoring them in `[0, 1]`.

    How to run:

    - `seed`: sets the runs' noise and FLD's random choices.
    - `device`: where to work. By default, it is a GPU if there is one.
    - `all_ranks`: share the encoding among the processes of torchrun, which must all make this call. Rank 0 then scores
      alone, and the others return `None`.

    The result's `scores` is the dictionary that `lapgan-fast evaluate --json` prints. Its `"rows"` is a list with one
    dictionary of scores for each source, followed by those of the controls.
    """
    device = runs.default_device(device)
    alone = nullcontext(ranks.World(0, 1, device))
    with ranks.process_group(device) if all_ranks else alone as world:
        options = LoadOptions(
            size=(size, size) if isinstance(size, int) else size,
            data_hints=Hints(layout, pixel_range),
            sample_hints=Hints(layout, sample_range, "sample_range"),
            device=world.device,
            seed=seed,
            generator=generator,
        )
        lineup = load_lineup(sources, data, options)
        image_counts = counts.choose(
            lineup, samples=samples, test=test, draws=draws, fid_samples=fid_samples, fld_train=fld_train
        )
        controls, further_controls = _controls(lineup, seed, world.device)
        subjects = [*lineup.subjects, *controls]

        weights = encoder or (fid_weights if fid or fid28 else None)
        encoding = _encoding(lineup, weights, encoder_size, fid28, world)
        feature_scorer = None
        if encoding is not None or lineup.images is None:
            feature_scorer = FeatureScorer(lineup, subjects, image_counts, encoding, world.device, seed)
    if world.rank != 0:
        return None

    comparison = Comparison(scores=_header(lineup, z_scored))
    rows = {subject: {"name": subject.name, "control": subject.is_control} for subject in subjects + further_controls}
    if lineup.images is not None:
        neighbour_network = None
        if neighbour_weights:
            neighbour_network = encoders.FeatureNetwork(neighbour_weights, _NEIGHBOUR_SIDE, world.device)
        image_scorer = ImageScorer(lineup.images, lineup.crop, image_counts, z_scored, world.device, neighbour_network)
        pyramids = _cascade_pyramids(lineup.subjects)
        for subject, row in rows.items():
            if isinstance(subject, MultiscaleSubject) and subject.pyramid in pyramids:
                row["multiscale"] = image_scorer.multiscale_likelihood(subject)
            if isinstance(subject, ImageSubject) and subject in subjects:
                result = image_scorer.score(subject)
                row |= result.scores
                comparison.grids[subject.name] = result.grid
                if result.neighbours:
                    comparison.neighbours[subject.name] = result.neighbours

    comparison.scores["rows"] = list(rows.values())
    if feature_scorer is not None:
        for subject in subjects:
            rows[subject] |= feature_scorer.score(subject)
        # Data that is features has no control among the subjects, but its training set can still be scored.
        if lineup.images is None and (control_scores := feature_scorer.score_real_control()):
            comparison.scores["rows"].append({"name": REAL_CONTROL, "control": True, **control_scores})
    return comparison


def _cascade_pyramids(subjects: list[Subject]) -> list[Pyramid]:
    """Return the distinct pyramids of the runs that have more than one level."""
    pyramids = [subject.pyramid for subject in subjects if isinstance(subject, TrainedRun)]
    return [pyramid for pyramid in dict.fromkeys(pyramids) if len(pyramid.sizes) > 1]


def _controls(lineup: Lineup, seed: int, device: torch.device) -> tuple[list[Subject], list[Subject]]:
    """Return the two controls that get every score, and those that get only a multi-scale likelihood.

    That likelihood depends on the pyramid, so each further pyramid needs a pair of controls of its own.
    """
    if lineup.images is None:
        return [], []
    controls: list[Subject] = []
    for pyramid in _cascade_pyramids(lineup.subjects) or [Pyramid.default_for(lineup.crop)]:
        controls.append(RealControl(lineup.images.train, pyramid, device, seed))
        controls.append(BlurredControl(lineup.images.train, pyramid, device))
    return controls[:2], controls[2:]


def _encoding(
    lineup: Lineup, weights: str | None, side: int | None, fid28: bool, world: ranks.World
) -> Encoding | None:
    """Load the encoder, if one is named. Raise if that does not fit the sources and the data."""
    if weights is not None:
        if lineup.images is None:
            raise ValueError(f"{lineup.data_name} already holds features, so it takes no encoder")
        return Encoding(encoders.FeatureNetwork(weights, side, world.device), lineup.crop, fid28, world)
    for subject in lineup.subjects:
        if isinstance(subject, StoredFeatures) and lineup.images is not None:
            raise ValueError(
                f"{subject.name} holds features; give features as the data too, or the encoder that made them"
            )
    if side is not None:
        raise ValueError("`encoder_size=` needs an encoder")
    return None


def _header(lineup: Lineup, z_scored: bool) -> dict[str, Any]:
    """Return all of `Comparison.scores` but its rows."""
    if lineup.images is None:
        pixel_scale = "as stored"
        shape = [lineup.features["test"].shape[1]]
        split_sizes = {split: len(rows) for split, rows in lineup.features.items()}
    else:
        pixel_scale = "z-scored per position" if z_scored else "[0, 1]"
        shape = [lineup.images.train.shape[0], *lineup.crop]
        split_sizes = {split: len(getattr(lineup.images, split)) for split in ("train", "validation", "test")}
    return {
        "format": FORMAT,
        "pixel_scale": pixel_scale,
        "shape": shape,
        "data": {"name": lineup.data_name, **split_sizes},
        "notes": lineup.notes,
    }
