"""The scores of a subject's features: the Fréchet and kernel distances, precision and recall, and FLD."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import terminal
from lapgan_fast.data.images import Images, Size, centre_crop, spread_indices
from lapgan_fast.evaluation import encoders, feature_likelihood
from lapgan_fast.evaluation.counts import Counts
from lapgan_fast.evaluation.distances import checked_features, frechet_distance, kernel_distance
from lapgan_fast.evaluation.lineup import Lineup
from lapgan_fast.evaluation.memorisation import memorisation
from lapgan_fast.evaluation.precision_recall import NEIGHBOURS, precision_recall
from lapgan_fast.evaluation.subjects import REAL_CONTROL, ImageSubject, StoredFeatures, StoredImages, Subject
from lapgan_fast.parzen import inputs
from lapgan_fast.ranks import World

# Images are encoded, cached and dealt to ranks in chunks of this many. So an interrupted command loses little.
_CHUNK = 250
GIVEN_FEATURES = "the given features"


@dataclass(frozen=True)
class Encoding:
    """How images become features."""

    network: encoders.FeatureNetwork
    crop: Size
    fid28: bool
    world: World

    def of(self, subject: ImageSubject, count: int) -> Tensor:
        """[n, F]. Every rank must call it."""
        blocks = (centre_crop(block, self.crop).clamp(0, 1) for block in subject.samples(count))
        chunks = terminal.track_rows(_in_chunks(blocks), f"Encoding {subject.name}", min(count, subject.count or count))
        ours = {
            number: self.network(encoders.as_fid28(chunk) if self.fid28 else chunk, cached=True, progress=False)
            for number, chunk in enumerate(chunks)
            if number % self.world.size == self.world.rank
        }
        everyone = {number: rows for theirs in self.world.gathered(ours) for number, rows in theirs.items()}
        return torch.cat([everyone[number] for number in sorted(everyone)])


def _in_chunks(blocks: Iterable[Tensor]) -> Iterator[Tensor]:
    waiting: list[Tensor] = []
    for block in blocks:
        *whole, rest = torch.cat([*waiting, block]).split(_CHUNK)
        waiting = [rest]
        yield from whole
    yield from waiting


def _spread(features: np.ndarray, count: int, name: str) -> Tensor:
    some = features if count >= len(features) else features[spread_indices(len(features), count)]
    return inputs.tensor(some, name)


class FeatureJudge:
    """Makes all features once, on all ranks, and then scores them."""

    def __init__(
        self, lineup: Lineup, subjects: list[Subject], counts: Counts, encoding: Encoding | None, device: torch.device
    ) -> None:
        self._encoding = encoding

        def real(split: str, count: int) -> Tensor:
            if lineup.images is None or encoding is None:
                return _spread(lineup.features[split], count, lineup.data_name)
            images: Images = getattr(lineup.images, split)
            return encoding.of(StoredImages(f"the {split} images", images, device), count)

        sets = {"the test set": real("test", counts.encoded_test)}
        if lineup.images is not None or "train" in lineup.features:
            sets["the training set"] = real("train", max(counts.encoded_train, counts.encoded_samples))
        for subject in subjects:
            if isinstance(subject, StoredFeatures):
                sets[subject.name] = _spread(subject.features, counts.encoded_samples, subject.name)
            elif isinstance(subject, ImageSubject) and encoding is not None and subject.name != REAL_CONTROL:
                sets[subject.name] = encoding.of(subject, counts.encoded_samples)
        self._sets = {name: rows.to(device) for name, rows in zip(sets, checked_features(sets))}
        self._test, self._train = self._sets.pop("the test set"), self._sets.pop("the training set", None)
        if self._train is not None:
            self._sets[REAL_CONTROL] = self._train[spread_indices(len(self._train), counts.encoded_samples)]
            self._train = self._train[spread_indices(len(self._train), counts.encoded_train)]
        self._likelihood_judge: feature_likelihood.FeatureLikelihoodJudge | None = None

    @property
    def has_real_control(self) -> bool:
        return self._train is not None

    def _about(self) -> dict[str, Any]:
        if self._encoding is None:
            return {"weights": GIVEN_FEATURES, "encoder": GIVEN_FEATURES}
        network = self._encoding.network
        return {
            "weights": network.weights,
            "encoder": network.name + ", on stretched 28x28 crops" * self._encoding.fid28,
        }

    def _distance_name(self) -> str:
        """Only two pairs of network and preprocessing have a name of their own."""
        if self._encoding is not None:
            network, fid28 = self._encoding.network, self._encoding.fid28
            if network.is_standard and not fid28:
                return "FID"
            if fid28 and (network.weights, network.side) == (encoders.INCEPTION, encoders.INCEPTION_SIDE):
                return "FID-28"
        return "Fréchet distance"

    def score(self, name: str, is_control: bool, seed: int) -> dict[str, Any]:
        samples, test, train = self._sets[name], self._test, self._train
        about = self._about() | {"samples": len(samples), "images": len(test)}
        distances = {"fid": frechet_distance(samples, test), "kid": kernel_distance(samples, test)}
        scores = {"fid": distances | {"variant": self._distance_name()} | about}
        if min(len(samples), len(test)) > NEIGHBOURS:
            scores["precision_recall"] = precision_recall(samples, test)._asdict() | {"k": NEIGHBOURS} | about
        # The controls are made of the training set, so FLD would rightly call them copies.
        if train is not None and not is_control:
            self._likelihood_judge = self._likelihood_judge or feature_likelihood.FeatureLikelihoodJudge(
                train, test, seed
            )
            # The real points that set FLD's zero are at most half of the training set, and the samples must be as many.
            some = samples[spread_indices(len(samples), min(len(train) // 2, feature_likelihood.MOST_SAMPLES))]
            used = {"samples": len(some), "training_images": len(train)}
            scores["fld"] = self._likelihood_judge.score(some)._asdict() | about | used
            if self._encoding is None:  # Otherwise only a part of the training set has features.
                scores["feature_memorisation"] = memorisation(samples, train, test).summary() | self._about()
        return scores
