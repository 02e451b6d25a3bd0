"""Scoring the whole cascade between rounds of training, and keeping its best weights."""

import json
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass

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
    """One scoring, as validation.json stores it."""

    steps: list[int]  # of each level
    seconds: float  # the most that any level had trained for
    score: float | None  # None if the samples were not finite
    floor: float  # the score of the training images themselves
    kept: bool  # whether these weights became the best


def history(run: Run) -> list[Entry]:
    """Return the run's scorings so far, oldest first."""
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
    """Scores a run whose `levels` are being trained. Its other levels keep the weights that they are sampled from."""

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
        self.run = run
        self.config = config
        self._levels = levels
        self._device = device
        self._generator = generator
        self._score = ValidationScore(train, validation, config.crop, device)
        self._fingerprints = f"{train.fingerprint()} {validation.fingerprint()}"
        self.history = history(run)

    def summary(self) -> str:
        """Describe the latest score in one line."""
        if not self.history:
            return "Validation score: none yet"
        last = self.history[-1]
        kept = [entry for entry in self.history if entry.kept]
        text = f"Validation score {_score_text(last.score)} (real images {last.floor:.1f}; lower is better)"
        if kept and not last.kept and not self.config.picks_by_parzen:
            text += f"; sampling keeps the weights that scored {_score_text(kept[-1].score)}"
        return text

    def _score_of(self, weights: dict[int, Weights]) -> float:
        # A user's own net may draw from the default generator, and must not make the score depend on it.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            cascade = runs.assemble(self.run, self.config, weights, self._generator)
            return self._score.of(cascade.to(self._device))

    def _best(self) -> Best | None:
        """Return the best weights, scored again if the data has changed, or None if some level has none."""
        best = self.run.read_best()
        if best is None or len(best.weights) < len(self.config.levels):
            return None
        if best.images != self._fingerprints:
            best = Best(best.weights, self._score_of(best.weights), self._fingerprints)
            self.run.save_best(best)
        return best

    def update(self) -> None:
        """Score the checkpoints and keep their weights if they are good, unless a level has none or nothing is new."""
        run = self.run
        all_levels = range(len(self.config.levels))
        if not all(run.checkpoint(level).exists() for level in all_levels):
            return
        progresses = [run.progress(level) for level in all_levels]
        steps = [progress.step for progress in progresses]
        best = self._best()
        is_scored = bool(self.history) and self.history[-1].steps == steps
        needs_best = best is None and not self.config.picks_by_parzen
        if not any(steps) or (is_scored and not needs_best):
            return

        weights = run.sampled_weights(self.config)
        weights |= {level: run.last_weights(level) for level in self._levels}
        score = self._score_of(weights)
        lowest = math.inf if best is None else best.lowest_score
        is_good = math.isfinite(score) and score <= lowest * (1 + _CLEARLY_WORSE)
        kept = is_good and not self.config.picks_by_parzen
        if kept:
            run.save_best(Best(weights, lowest_score=min(score, lowest), images=self._fingerprints))

        entry = Entry(
            steps=steps,
            seconds=round(max(progress.seconds for progress in progresses), 2),
            score=round(score, 4) if math.isfinite(score) else None,
            floor=round(self._score.floor, 4),
            kept=kept,
        )
        self.history.append(entry)
        record = {"format": FORMAT, "scores": [asdict(entry) for entry in self.history]}
        files.write_text(run.validation, json.dumps(record) + "\n")


def _score_text(score: float | None) -> str:
    return "not finite" if score is None else f"{score:.1f}"
