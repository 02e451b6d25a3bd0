"""Training one level a round at a time, with checkpoints that a resumed run continues bit for bit."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from rich.progress import Progress as Bars
from rich.progress import TaskID
from torch import Tensor

from lapgan_fast import runs, terminal
from lapgan_fast.data.images import Images
from lapgan_fast.evaluation.likelihood import level_score
from lapgan_fast.level_model import Level
from lapgan_fast.runs import Progress, Run, Weights
from lapgan_fast.training import monitor, optimizers
from lapgan_fast.training.level_trainer import STATISTICS, LevelTrainer
from lapgan_fast.training.randomness import DEFAULT_GENERATOR_LOCK
from lapgan_fast.training.signals import Stop

# The steps between lines of the log. Each line waits for the GPU, and only then is a loss that is not finite noticed.
LOG_STEPS = 20
# A checkpoint is skipped if the round, which ends with one anyway, has less than this left.
_NEARLY_OVER_SECONDS = 5


@dataclass(frozen=True)
class Budget:
    """The point at which a level stops. It counts the steps and seconds of earlier commands too."""

    steps: float = math.inf
    seconds: float = math.inf

    def used(self, progress: Progress) -> float:
        """Return the fraction that is spent, which is 1 or more when the level should stop."""
        return max(progress.step / self.steps, progress.seconds / self.seconds)


@dataclass(frozen=True)
class Options:
    checkpoint_seconds: float
    tensorboard: bool


class LevelLoop:
    """Takes a level's steps, and keeps its log and its checkpoint."""

    def __init__(self, run: Run, trainer: LevelTrainer, validation: Images, budget: Budget, options: Options) -> None:
        self.run = run
        self.trainer = trainer
        self.validation = validation
        self.budget = budget
        self.options = options
        self.level = trainer.level
        self.round = Budget()  # where the present round ends
        self.progress = Progress()
        self.is_done = False  # Ranks that share the level agree on this, though their clocks differ.
        self._writes_files = trainer.group.rank == 0
        self._parzen_best: Weights = {}  # the weights that the paper's rule has picked, if it is in use
        self._monitor: monitor.Monitor | None = None
        self._bar: TaskID | None = None
        if run.checkpoint(self.level).exists():
            self._restore()
        self._saved_step = self.progress.step

    def _restore(self) -> None:
        path = self.run.checkpoint(self.level)
        groups, self.progress = self.run.restore(self.level)
        modules = self.trainer.modules()
        # An exported level, or one that starts from another run, has a single copy of G, which becomes both the current
        # and the averaged one. If it has no D, a new one is used.
        if groups.keys() - {"discriminator"} == {self.progress.sampled}:
            groups["current"] = groups["average"] = groups[self.progress.sampled]
            if "discriminator" not in groups:
                del modules["discriminator"]
        for name, module in modules.items():
            runs.load_weights(module, groups.get(name, {}), path)
        for name, optimizer in self.trainer.optimizers.items():
            optimizers.restore(optimizer, groups.get(name, {}))
        self._parzen_best = groups.get("best", {})
        if self._parzen_best:  # The stored score may be of other validation images, so it is taken again.
            best_model = copy.deepcopy(self.trainer.level_model).eval()
            runs.load_weights(best_model, self._parzen_best, path)
            self.progress.best_score = level_score(best_model, self.validation)

    @property
    def used(self) -> float:
        """The fraction of the level's budget that is spent."""
        return self.budget.used(self.progress)

    @contextmanager
    def monitored(self) -> Iterator[None]:
        """Keep the level's log open, on the rank that writes it."""
        if self._writes_files:
            self._monitor = monitor.Monitor(self.run, self.level, self.progress, self.options.tensorboard)
        with closing(self._monitor) if self._monitor else nullcontext():
            yield

    def steps(self, stop: Stop, bars: Bars) -> Iterator[None]:
        """Yield after each step, until the round or the budget ends or a stop is requested, and then save.

        Any thread may take the next step.
        """
        progress = self.progress
        validate_every = self.trainer.settings.validate_every
        height, width = self.trainer.level_model.spec.size
        title = f"Level {self.level} ({height}x{width})"
        if self._bar is None:
            self._bar = bars.add_task(title, total=1)
        unlogged: list[Tensor] = []
        counted_until = saved_at = time.monotonic()
        while True:
            unlogged.append(self.trainer.step(progress.step))
            progress.step += 1
            now = time.monotonic()
            progress.seconds += now - counted_until
            counted_until = now

            done, round_ends, interrupted, checkpoint_due = self._on_any_rank(
                self.used >= 1, self.round.used(progress) >= 1, stop.requested, self._checkpoint_is_due(now - saved_at)
            )
            stops = done or round_ends or interrupted
            saves = stops or checkpoint_due
            validates = validate_every > 0 and progress.step % validate_every == 0
            if progress.step % LOG_STEPS == 0 or saves or validates:
                means = self._log(unlogged)
                unlogged.clear()
                losses = f"discriminator loss {means['discriminator']:.2f}, generator {means['generator']:.2f}"
                bars.update(self._bar, description=f"{title} step {progress.step}: {losses}", completed=self.used)
            if validates and self._writes_files:
                self._keep_if_parzen_best()
            if saves:
                self._checkpoint()
                saved_at = time.monotonic()

            if done and self._writes_files:
                terminal.note(f"{title}: {progress.step} steps in {progress.seconds:.0f} s; {losses}")
            if interrupted:
                stop.requested = True  # The request may have come to another rank.
                terminal.note(f"Stopped level {self.level} at step {progress.step}. The same command resumes.")
            if stops:
                progress.seconds += time.monotonic() - counted_until
                self.is_done = done
                return
            paused_at = time.monotonic()
            yield
            # A GPU goes on with this level's steps during the pause. On a CPU, that time went to another level.
            if self.trainer.device.type != "cuda":
                counted_until += time.monotonic() - paused_at

    def _checkpoint_is_due(self, seconds_since_last: float) -> bool:
        interval = self.options.checkpoint_seconds
        left_in_round = self.round.seconds - self.progress.seconds
        return seconds_since_last >= interval and left_in_round >= min(_NEARLY_OVER_SECONDS, interval)

    def _on_any_rank(self, *conditions: bool) -> list[bool]:
        """Return whether each condition holds on any rank of the level, since they must stop and save together."""
        if self.trainer.group.size == 1:
            return list(conditions)
        votes = torch.tensor(conditions, dtype=torch.float32, device=self.trainer.device)
        return self.trainer.group.total(votes).bool().tolist()

    def _diverged(self, what: str) -> FloatingPointError:
        kept = f"the checkpoint of step {self._saved_step} is kept" if self._saved_step else "it has no checkpoint yet"
        return FloatingPointError(
            f"level {self.level} stopped: {what} not finite by step {self.progress.step}; {kept}. "
            "Retrain it with a lower `learning_rate=`"
        )

    def _log(self, statistics: list[Tensor]) -> dict[str, float]:
        """Record and return the means of some steps' statistics, over those steps and over the level's ranks."""
        group = self.trainer.group
        means = group.total(torch.stack(statistics).mean(0)) / group.size
        if not means.isfinite().all():
            raise self._diverged("its loss was")
        by_name = dict(zip(STATISTICS, means.tolist()))
        if self._monitor:
            self._monitor.record(self.progress, by_name)
        return by_name

    @contextmanager
    def _model_for_sampling(self) -> Iterator[Level]:
        """Give the averaged model, or without one the current model, in eval mode."""
        level_model = self.trainer.level_model if self.trainer.average is None else self.trainer.average
        self._require_finite(level_model.state_dict())
        with DEFAULT_GENERATOR_LOCK:  # A user's net may draw from it even now, while another level trains.
            yield level_model.eval()
        self.trainer.level_model.train()

    def _require_finite(self, weights: Weights) -> None:
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise self._diverged("its weights were")

    def _parzen_score(self) -> float:
        with self._model_for_sampling() as level_model:
            return level_score(level_model, self.validation)

    def _keep_if_parzen_best(self) -> None:
        """Apply the paper's rule, which samples from the weights with the highest Parzen score."""
        score = self._parzen_score()
        if self._monitor:
            self._monitor.record(self.progress, {"parzen": score})
        if self.progress.best_score is None or score > self.progress.best_score:
            self.progress.best_score = score
            with self._model_for_sampling() as level_model:
                self._parzen_best = {name: tensor.clone() for name, tensor in level_model.state_dict().items()}

    def _group_to_sample(self) -> str:
        """Return the name of the checkpoint's group that sampling should use.

        Under the paper's rule the latest weights compete with the best. But they never replace them, since the times
        at which checkpoints fall must not change the run.
        """
        if self.progress.best_score is not None and self.progress.best_score >= self._parzen_score():
            return "best"
        return "current" if self.trainer.average is None else "average"

    def _checkpoint(self) -> None:
        if not self._monitor:
            return
        tensors = self.trainer.state()
        tensors |= {f"best.{name}": tensor for name, tensor in self._parzen_best.items()}
        self._require_finite(tensors)
        progress = replace(self.progress, sampled=self._group_to_sample())
        self._monitor.flush()
        self.run.save(self.level, tensors, progress)
        self._saved_step = self.progress.step
        with self._model_for_sampling() as level_model:
            self._monitor.save_grid(level_model, self.validation, self.progress.step)
