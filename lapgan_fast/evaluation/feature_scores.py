"""The scores of a subject's features: the Fréchet and kernel distances, precision and recall, and FLD."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapgan_fast.data.images import spread_indices
from lapgan_fast.evaluation.counts import Counts
from lapgan_fast.evaluation.distances import frechet_distance, kernel_distance
from lapgan_fast.evaluation.encoding import Encoding
from lapgan_fast.evaluation.feature_checks import checked_features
from lapgan_fast.evaluation.feature_likelihood import FeatureLikelihoodScorer
from lapgan_fast.evaluation.lineup import Lineup
from lapgan_fast.evaluation.memorisation import memorisation
from lapgan_fast.evaluation.precision_recall import DEFAULT_K, precision_recall
from lapgan_fast.evaluation.subjects import ImageSubject, RealControl, StoredFeatures, StoredImages, Subject
from lapgan_fast.parzen import inputs

_NO_ENCODER = "the given features"


class FeatureScorer:
    """Makes the features of the real data and of the subjects once, and then scores them.

    Every rank must construct it, since they share the encoding. `encoding` is None if the data is features already.
    """

    def __init__(
        self,
        lineup: Lineup,
        subjects: list[Subject],
        counts: Counts,
        encoding: Encoding | None,
        device: torch.device,
        seed: int,
    ) -> None:
        self._lineup = lineup
        self._encoding = encoding
        self._device = device
        self._seed = seed
        self._fld_scorer: FeatureLikelihoodScorer | None = None

        # The keys name the sets in error messages. Those of subjects get a prefix, since a subject may have any name.
        sets = {"the test set": self._real_features("test", counts.encoded_test)}
        if lineup.images is not None or "train" in lineup.features:
            # These serve both as FLD's training points and as the samples of the real control.
            sets["the training set"] = self._real_features("train", max(counts.encoded_train, counts.encoded_samples))
        labels = {subject: f"the source {subject.name}" for subject in subjects if not isinstance(subject, RealControl)}
        for subject, label in labels.items():
            sets[label] = self._subject_features(subject, counts.encoded_samples)
        sets = {label: features.to(device) for label, features in zip(sets, checked_features(sets))}

        self._samples = {subject: sets[label] for subject, label in labels.items()}
        self._test = sets["the test set"]
        self._train = self._real_control = None
        if (train := sets.get("the training set")) is not None:
            self._real_control = train[spread_indices(len(train), counts.encoded_samples)]
            self._train = train[spread_indices(len(train), counts.encoded_train)]

    def score(self, subject: Subject) -> dict[str, Any]:
        """Return the subject's scores under their keys in the JSON report."""
        if isinstance(subject, RealControl):
            return self.score_real_control()
        samples = self._samples[subject]
        scores = self._scores_against_test_set(samples)
        # The controls are made of the training set, so FLD would rightly call them copies.
        if self._train is not None and not subject.is_control:
            scores["fld"] = self._fld(samples, self._train)
            # With an encoder, only a part of the training set has features, and the check would miss most copies.
            if self._encoding is None:
                check = memorisation(samples, self._train, self._test)
                scores["feature_memorisation"] = check.summary() | self._encoder_fields()
        return scores

    def score_real_control(self) -> dict[str, Any]:
        """Return the scores of the training set in the samples' place, or none if the data has no training set."""
        return {} if self._real_control is None else self._scores_against_test_set(self._real_control)

    def _real_features(self, split: str, count: int) -> Tensor:
        if self._encoding is None:
            return _subset(self._lineup.features[split], count, self._lineup.data_name)
        images = StoredImages(f"the {split} images", getattr(self._lineup.images, split), self._device)
        return self._encoding.encode(images, count)

    def _subject_features(self, subject: Subject, count: int) -> Tensor:
        if isinstance(subject, StoredFeatures):
            return _subset(subject.features, count, subject.name)
        assert isinstance(subject, ImageSubject) and self._encoding is not None
        return self._encoding.encode(subject, count)

    def _encoder_fields(self) -> dict[str, Any]:
        if self._encoding is None:
            return {"weights": _NO_ENCODER, "encoder": _NO_ENCODER}
        return {"weights": self._encoding.network.weights, "encoder": self._encoding.name}

    def _context_fields(self, samples: Tensor) -> dict[str, Any]:
        """Return what must be equal for two scores to be comparable."""
        return self._encoder_fields() | {"samples": len(samples), "images": len(self._test)}

    def _scores_against_test_set(self, samples: Tensor) -> dict[str, Any]:
        context = self._context_fields(samples)
        fid_name = self._encoding.fid_name if self._encoding is not None else None
        distances = {
            "fid": frechet_distance(samples, self._test),
            "kid": kernel_distance(samples, self._test),
            "variant": fid_name or "Fréchet distance",
        }
        scores = {"fid": distances | context}
        if min(len(samples), len(self._test)) > DEFAULT_K:
            scores["precision_recall"] = precision_recall(samples, self._test)._asdict() | {"k": DEFAULT_K} | context
        return scores

    def _fld(self, samples: Tensor, train: Tensor) -> dict[str, Any]:
        if self._fld_scorer is None:
            self._fld_scorer = FeatureLikelihoodScorer(train, self._test, self._seed)
        samples = samples[spread_indices(len(samples), self._fld_scorer.max_samples)]
        result = self._fld_scorer.score(samples)
        return result._asdict() | self._context_fields(samples) | {"training_images": len(train)}


def _subset(features: np.ndarray, count: int, name: str) -> Tensor:
    """Return at most `count` rows from all over the set, without a copy if that is all of them."""
    if count < len(features):
        features = features[spread_indices(len(features), count)]
    return inputs.tensor(features, name)
