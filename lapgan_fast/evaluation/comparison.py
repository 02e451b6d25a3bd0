"""`lf.evaluate`: several runs and the controls, under the same estimators and on the same images."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lapgan_fast import export, limits, run_data, runs, terminal
from lapgan_fast.cascade import Cascade
from lapgan_fast.config import Config
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import Images, centre_crop, spread_indices
from lapgan_fast.data.splits import Data
from lapgan_fast.evaluation import features
from lapgan_fast.evaluation.likelihood import flat_on_any_scale, multiscale_on_any_scale
from lapgan_fast.evaluation.memorisation import Memorisation, memorisation
from lapgan_fast.evaluation.subjects import NoDetail, RealImages, Subject, Trained
from lapgan_fast.evaluation.wasserstein import sliced_wasserstein
from lapgan_fast.parzen.inputs import joined
from lapgan_fast.pyramid.ops import gaussian_pyramid

FORMAT = 1
# Counts for images of up to 3x32x32. Larger images get fewer, in proportion, unless a count is given.
COUNTS = {"samples": 50_000, "test": 10_000, "validation": 1000, "multiscale_test": 1000, "compared": 2000}
# Each draw is a pass through a generator. Two cores take about an hour for ten million small ones.
MOST_DRAWS, MOST_DRAWS_IN_ALL = 10_000, 10_000_000


@dataclass
class Comparison:
    scores: dict[str, Any]  # as --json prints them
    pictures: dict[str, dict[str, Any]] = field(default_factory=dict)  # by run, then by caption


def common_crop(configs: Sequence[Config]) -> tuple[int, int]:
    return min(config.crop[0] for config in configs), min(config.crop[1] for config in configs)


class _Scale:
    """Between pixels in [0, 1] and the units of the likelihood, at each level of a cascade."""

    def __init__(self, train: Images, cascade: Cascade, z_scored: bool) -> None:
        config = cascade.config
        moments = torch.tensor([0.0, 1.0])[:, None, None, None].expand(2, config.channels, *config.crop)
        if z_scored:
            moments = train.moments(config.crop, per_position=True)
        self.levels = gaussian_pyramid(moments.to(cascade.device), sizes=config.sizes, filter=config.filter)

    def apply(self, images: Tensor, index: int = 0) -> Tensor:
        mean, deviation = centre_crop(self.levels[index], images.shape[2:])
        return (images.contiguous() - mean) / deviation

    def undo(self, values: Tensor, index: int) -> Tensor:
        mean, deviation = self.levels[index]
        return values * deviation + mean


@dataclass
class _Bench:
    """What all subjects are measured against."""

    data: Data
    crop: tuple[int, int]
    counts: dict[str, int]
    z_scored: bool
    device: torch.device
    fid_network: features.FeatureNetwork | None
    fid28: bool
    neighbour_network: features.FeatureNetwork | None

    def real(self, images: Images, count: int, crop: Sequence[int] | None = None) -> Tensor:
        return centre_crop(images.spread(count).tensor(device=self.device), crop or self.crop).contiguous()

    def training_chunks(self) -> Iterable[Tensor]:
        train = self.data.train
        return (centre_crop(train.tensor(part, self.device), self.crop).contiguous() for part in train.parts(2**26))

    def score(self, subject: Subject, estimators: set[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        counts, scale = self.counts, _Scale(self.data.train, subject.cascade, self.z_scored)
        row: dict[str, Any] = {"name": subject.name, "control": not isinstance(subject, Trained)}
        pictures: dict[str, Any] = {}
        if "multiscale" in estimators and subject.cascade.config.sizes:
            row["multiscale"] = self.multiscale(subject, scale)
        if "flat" not in estimators:
            return row, pictures

        blocks = terminal.track_rows(subject.samples(counts["samples"]), f"Sampling {subject.name}", counts["samples"])
        samples = joined(scale.apply(centre_crop(block, self.crop)) for block in blocks)
        validation, test = (
            scale.apply(self.real(getattr(self.data, split), counts[split])) for split in ("validation", "test")
        )
        row["flat"] = flat_on_any_scale(samples, validation, test).summary() | {"samples": len(samples)}

        def pixels(count: int) -> Tensor:
            mean, deviation = centre_crop(scale.levels[0], self.crop)
            return (samples[spread_indices(len(samples), count)] * deviation + mean).clamp(0, 1)

        some = pixels(min(counts["compared"], len(self.data.test)))
        row["swd"] = sliced_wasserstein(some, self.real(self.data.test, len(some))) | {"images": len(some)}
        if isinstance(subject, Trained):
            pictures["Samples"] = export.grid(some[:80], 16)
            self.neighbours(some, row, pictures)
        if self.fid_network is not None:
            row["fid"] = self.fid(self.fid_network, pixels(counts["fid"]))
        return row, pictures

    def multiscale(self, subject: Subject, scale: _Scale) -> dict[str, Any]:
        config, counts = subject.cascade.config, self.counts

        def refine(index: int, coarse: Tensor) -> Tensor:
            return scale.apply(subject.refine(index, scale.undo(coarse, index + 1)), index)

        coarse = joined(scale.apply(block, -1) for block in subject.coarse_samples(counts["samples"]))
        validation = scale.apply(self.real(self.data.validation, max(counts["validation"] // 5, 1), config.crop))
        test = scale.apply(self.real(self.data.test, counts["multiscale_test"], config.crop))
        draws = 1 if isinstance(subject, NoDetail) else counts["draws"]
        result = multiscale_on_any_scale(
            coarse, refine, validation, test, config.sizes, filter=config.filter, draws=draws
        )
        return result.summary() | {"samples": len(coarse), "draws": draws, "pyramid": _pyramid_name(config)}

    def neighbours(self, samples: Tensor, row: dict[str, Any], pictures: dict[str, Any]) -> None:
        def note(key: str, space: str, found: Memorisation) -> None:
            row[key] = found.summary()
            nearest = found.distance[:, 0].argsort()[:4]
            shown = torch.cat([nearest, torch.arange(min(4, len(samples)), device=nearest.device)])
            index = found.index[shown].cpu()
            real = centre_crop(self.data.train.tensor(index.flatten().numpy()), self.crop).unflatten(0, index.shape)
            caption = (
                f"Samples (top row: the four closest, then any four) above their nearest training images in {space}"
            )
            pictures[caption] = export.grid(torch.cat([samples[shown].cpu()[None], real.transpose(0, 1)]))

        held_out = self.real(self.data.test, 2 * self.counts["compared"])
        if len(held_out) < 2:
            return
        note("memorisation", "pixels", memorisation(samples, self.training_chunks(), held_out))
        if (network := self.neighbour_network) is not None:
            train = (network(chunk, cached=True) for chunk in self.training_chunks())
            found = memorisation(network(samples), train, network(held_out, cached=True))
            note("feature_memorisation", f"the features of {network.weights}", found)

    def fid(self, network: features.FeatureNetwork, samples: Tensor) -> dict[str, Any]:
        real = self.real(self.data.test, self.counts["fid"])
        if self.fid28:
            samples, real = features.as_fid28(samples), features.as_fid28(real)
        sets = network(samples), network(real, cached=True)
        scores = {"fid": features.frechet_distance(*sets), "kid": features.kernel_distance(*sets)}
        about = {"variant": "FID-28" if self.fid28 else "FID", "weights": network.weights}
        return scores | about | {"samples": len(samples), "images": len(real)}


def _pyramid_name(config: Config) -> str:
    return f"{config.filter}, " + " > ".join(f"{height}x{width}" for height, width in config.level_sizes)


def evaluate(
    folders: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    data: Any = None,
    *,
    samples: int | None = None,
    test: int | None = None,
    draws: int = 16,
    z_scored: bool = False,
    fid: bool = False,
    fid28: bool = False,
    fid_samples: int = 5000,
    fid_weights: str = features.INCEPTION,
    neighbour_weights: str | None = None,
    seed: int = 0,
    layout: str | None = None,
    pixel_range: tuple[float, float] | None = None,
    device: torch.device | str | None = None,
    generator: Any = None,
) -> Comparison:
    """Score run folders on `data`, by default the first run's own. Runs that crop differently are cropped alike."""
    folders = [folders] if isinstance(folders, (str, os.PathLike)) else list(folders)
    given = {"samples": samples, "test": test, "multiscale_test": test, "draws": draws, "fid": fid_samples}
    if not folders or any(count is not None and count < 1 for count in given.values()):
        raise ValueError("evaluate needs at least one run, and counts of at least one")
    cascades = [runs.load(folder, device=device, generator=generator) for folder in folders]
    configs = [cascade.config for cascade in cascades]
    loaded, crop = run_data.for_evaluation(folders, configs, data, Hints(layout, pixel_range)), common_crop(configs)
    fewer = max(1, configs[0].channels * crop[0] * crop[1] // 3072)
    counts = {name: max(count // fewer, 100) for name, count in COUNTS.items()}
    counts |= {name: count for name, count in given.items() if count is not None}
    _check_counts(counts, loaded, configs[0].channels * crop[0] * crop[1])
    fid_network = features.FeatureNetwork(fid_weights, device=device) if fid or fid28 else None
    neighbour_network = features.FeatureNetwork(neighbour_weights, 64, device) if neighbour_weights else None
    bench = _Bench(loaded, crop, counts, z_scored, cascades[0].device, fid_network, fid28, neighbour_network)

    plan: list[tuple[Subject, set[str]]] = [
        (Trained(str(f), c, seed), {"flat", "multiscale"}) for f, c in zip(folders, cascades)
    ]
    # The multi-scale estimator is a different one for each pyramid, so each gets its own controls.
    pyramids = list({_pyramid_name(c.config): c for c in cascades if c.config.sizes}.values())
    for position, cascade in enumerate(pyramids or [_with_pyramid(cascades[0])]):
        estimators = ({"multiscale"} if pyramids else set()) | (set() if position else {"flat"})
        plan += [(control(loaded.train, cascade, seed), estimators) for control in (RealImages, NoDetail)]
    header = {"format": FORMAT, "pixel_scale": "z-scored per position" if z_scored else "[0, 1]"}
    comparison = Comparison(header | {"shape": [configs[0].channels, *crop], "rows": []})
    for subject, estimators in plan:
        row, pictures = bench.score(subject, estimators)
        comparison.scores["rows"].append(row)
        comparison.pictures |= {subject.name: pictures} if pictures else {}
    return comparison


def _check_counts(counts: dict[str, int], data: Data, values_per_image: int) -> None:
    scored = min(counts["multiscale_test"], len(data.test))
    if counts["draws"] > MOST_DRAWS or scored * counts["draws"] > MOST_DRAWS_IN_ALL:
        raise ValueError(
            f"{counts['draws']:,} draws for each of {scored:,} test images are over the limit of {MOST_DRAWS:,} for "
            f"each and {MOST_DRAWS_IN_ALL:,} in all; lower --draws or --test"
        )
    needed = 4 * counts["samples"] * values_per_image  # They are kept as float32, in a temporary file.
    limits.require_disk(needed, Path(tempfile.gettempdir()), f"{counts['samples']:,} samples")


def _with_pyramid(cascade: Cascade) -> Cascade:
    """For a model of one level, the no-detail control starts from a quarter of the size."""
    quarter = tuple(-(-side // 4) for side in cascade.config.crop)
    return Cascade(cascade.config.model_copy(update={"sizes": (quarter,), "filter": "linear"}), [cascade.level(0)])
