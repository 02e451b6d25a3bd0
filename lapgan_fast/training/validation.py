"""Scoring the whole cascade between rounds of training, and keeping its best weights."""

import json
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import torch

from lapgan_fast import files, nets, runs
from lapgan_fast.config import Config
from lapgan_fast.data.images import Images
from lapgan_fast.evaluation.validation_score import ValidationScore
from lapgan_fast.runs import Best, Run, Weights

FORMAT = 1
# The score is only a stand-in for quality, and longer training nearly always helps. So newer weights are kept unless
# their score is above the lowest so far by this share of it.
_CLEARLY_WORSE = 0.10


@dataclass(frozen=True)
class Entry:
    """One scoring."""

    steps: list[int]  # of each level
    seconds: float  # the most that any level had trained for
    score: float | None  # None if the samples were not finite
    floor: float
    kept: bool  # whether these weights became the best


def history(run: Run) -> list[Entry]:
    if not run.validation.exists():
        return []
    try:
        stored = json.loads(run.validation.read_bytes())
        if (version := stored["format"]) == FORMAT:
            return [Entry(**entry) for entry in stored["scores"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{run.validation} is damaged; delete it, and only the plot of scores is lost") from error
    raise ValueError(f"{run.validation} has format {version}, and this version of lapgan_fast reads format {FORMAT}")


class Validator:
    """For a run whose `levels` are being trained. The others keep the weights that they are sampled from."""

    def __init__(
        self,
        run: Run,
        config: Config,
        levels: Collection[int],
        train: Images,
        validation: Images,
        device: torch.device,
        generator: nets.Factory | None,
    ) -> None:
        self.run, self.config, self._levels = run, config, levels
        self._device, self._generator = device, generator
        self._score = ValidationScore(train, validation, config.crop, device)
        self._images = f"{train.fingerprint()} {validation.fingerprint()}"
        self.history = history(run)

    def summary(self) -> str:
        """Of the latest score, in words."""
        if not self.history:
            return "Validation score: none yet"
        last, kept = self.history[-1], [entry for entry in self.history if entry.kept]
        text = f"Validation score {_number(last.score)} (real images {last.floor:.1f}; lower is better)"
        if kept and not last.kept and not self.config.picks_by_parzen:
            text += f"; sampling keeps the weights that scored {_number(kept[-1].score)}"
        return text

    def _score_of(self, weights: dict[int, Weights]) -> float:
        # A user's own net may draw from the default generator, and must not make the score depend on it.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return self._score.of(runs.assemble(self.run, self.config, weights, self._generator).to(self._device))

    def _best(self) -> Best | None:
        """With its score on the present images. None if there is no whole cascade to beat."""
        best = self.run.read_best()
        if best is None or len(best.weights) < len(self.config.levels):
            return None
        if best.images != self._images:
            best = Best(best.weights, self._score_of(best.weights), self._images)
            self.run.save_best(best)
        return best

    def update(self) -> None:
        """Score the checkpoints, unless a level has none or they have been scored."""
        run, indices = self.run, range(len(self.config.levels))
        if not all(run.checkpoint(index).exists() for index in indices):
            return
        progress = [run.progress(index) for index in indices]
        steps, best = [level.step for level in progress], self._best()
        has_its_best = best is not None or self.config.picks_by_parzen
        if not any(steps) or (has_its_best and self.history and self.history[-1].steps == steps):
            return
        weights = run.sampled_weights(self.config) | {index: run.last_weights(index) for index in self._levels}
        score, lowest = self._score_of(weights), math.inf if best is None else best.lowest_score
        kept = math.isfinite(score) and score <= lowest * (1 + _CLEARLY_WORSE) and not self.config.picks_by_parzen
        if kept:
            run.save_best(Best(weights, min(score, lowest), self._images))
        seconds, rounded = max(level.seconds for level in progress), round(score, 4) if math.isfinite(score) else None
        self.history.append(Entry(steps, round(seconds, 2), rounded, round(self._score.floor, 4), kept))
        record: dict[str, Any] = {"format": FORMAT, "scores": [asdict(entry) for entry in self.history]}
        files.write_text(run.validation, json.dumps(record) + "\n")


def _number(score: float | None) -> str:
    return "not finite" if score is None else f"{score:.1f}"
