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
from lapgan_fast.runs import Progress, Run
from lapgan_fast.training import monitor, optimizers
from lapgan_fast.training.level_trainer import STATISTICS, LevelTrainer
from lapgan_fast.training.randomness import DEFAULT_GENERATOR_LOCK
from lapgan_fast.training.signals import Stop

LOG_STEPS = 20
_SOON_SECONDS = 5


@dataclass(frozen=True)
class Budget:
    """In all, counting what earlier commands have done."""

    steps: float = math.inf
    seconds: float = math.inf

    def used(self, progress: Progress) -> float:
        return max(progress.step / self.steps, progress.seconds / self.seconds)


@dataclass(frozen=True)
class Options:
    checkpoint_seconds: float
    tensorboard: bool


class LevelLoop:
    def __init__(self, run: Run, trainer: LevelTrainer, validation: Images, budget: Budget, options: Options) -> None:
        self.budget = budget
        self.round = Budget()  # where the present round ends
        self.run, self.trainer, self.validation, self.options = run, trainer, validation, options
        self.index, self.leads = trainer.index, trainer.team.rank == 0
        self.progress, self.best = Progress(), dict[str, Tensor]()
        if run.checkpoint(self.index).exists():
            self._restore()
        self.saved_step = self.progress.step
        self.monitor: monitor.Monitor | None = None
        self.is_done = False  # Ranks that share the level agree on this, though their clocks differ.
        self._task: TaskID | None = None

    def _restore(self) -> None:
        path, modules = self.run.checkpoint(self.index), self.trainer.modules()
        groups, self.progress = self.run.restore(self.index)
        # A packed level, or one that starts from another run, has one copy of G and perhaps no D, which starts anew.
        if groups.keys() - {"discriminator"} == {self.progress.sampled}:
            groups |= {name: groups.get(self.progress.sampled, {}) for name in modules if name != "discriminator"}
            modules = {name: module for name, module in modules.items() if name in groups}
        for name, module in modules.items():
            runs.load_weights(module, groups.get(name, {}), path)
        for name, optimizer in self.trainer.optimizers.items():
            optimizers.restore(optimizer, groups.get(name, {}))
        self.best = groups.get("best", {})
        if self.best:  # An earlier version may have scored these weights on other validation images.
            best_level = copy.deepcopy(self.trainer.level).eval()
            runs.load_weights(best_level, self.best, path)
            self.progress.best_score = level_score(best_level, self.validation)

    @property
    def used(self) -> float:
        return self.budget.used(self.progress)

    @contextmanager
    def monitored(self) -> Iterator[None]:
        if self.leads:
            self.monitor = monitor.Monitor(self.run, self.index, self.progress, self.options.tensorboard)
        with closing(self.monitor) if self.monitor else nullcontext():
            yield

    def steps(self, stop: Stop, bars: Bars) -> Iterator[None]:
        """Yields after each step, until the round or the budget ends or a stop is requested, and then saves.

        Any thread may take the next step.
        """
        progress, settings, size = self.progress, self.trainer.settings, self.trainer.level.spec.size
        pending: list[Tensor] = []
        counted = saved = time.monotonic()
        title = f"Level {self.index} ({size[0]}x{size[1]})"
        self._task = task = bars.add_task(title, total=1) if self._task is None else self._task
        while True:
            pending.append(self.trainer.step(progress.step))
            progress.step += 1
            now = time.monotonic()
            progress.seconds, counted = progress.seconds + now - counted, now
            # A round that is about to end will save anyway.
            ends_soon = self.round.seconds - progress.seconds < min(_SOON_SECONDS, self.options.checkpoint_seconds)
            is_due = now - saved >= self.options.checkpoint_seconds and not ends_soon
            wishes = [self.used >= 1, self.round.used(progress) >= 1, stop.requested, is_due]
            done, round_ends, interrupted, due = self._agreed(wishes)
            saves = done or round_ends or interrupted or due
            validates = settings.validate_every and progress.step % settings.validate_every == 0
            if progress.step % LOG_STEPS == 0 or saves or validates:
                values = self._log(pending)
                losses = f"D {values['discriminator']:.2f}, G {values['generator']:.2f}"
                bars.update(task, description=f"{title} step {progress.step}: {losses}", completed=self.used)
            if validates and self.leads:
                self._keep_if_best()
            if saves:
                self._checkpoint()
                saved = time.monotonic()
            if done and self.leads:
                terminal.note(f"{title}: {progress.step} steps in {progress.seconds:.0f} s; {losses}")
            if interrupted:
                stop.requested = True  # The request may have come to another rank.
                terminal.note(f"Stopped level {self.index} at step {progress.step}. The same command resumes.")
            if done or round_ends or interrupted:
                progress.seconds += time.monotonic() - counted
                self.is_done = done
                return
            paused = time.monotonic()
            yield
            if self.trainer.device.type != "cuda":  # A GPU works on while we wait, but a core was another level's.
                counted += time.monotonic() - paused

    def _agreed(self, wishes: list[bool]) -> list[bool]:
        """Ranks that share a level must stop and save at the same step."""
        if self.trainer.team.size == 1:
            return wishes
        return (
            self.trainer.team.total(torch.tensor(wishes, dtype=torch.float32, device=self.trainer.device))
            .bool()
            .tolist()
        )

    def _diverged(self, what: str) -> FloatingPointError:
        kept = f"the checkpoint of step {self.saved_step} is kept" if self.saved_step else "it has no checkpoint yet"
        return FloatingPointError(
            f"level {self.index} stopped: {what} not finite by step {self.progress.step}; {kept}. "
            "Retrain it with a lower learning_rate"
        )

    def _log(self, pending: list[Tensor]) -> dict[str, float]:
        means = self.trainer.team.total(torch.stack(pending).mean(0)) / self.trainer.team.size
        pending.clear()
        if not means.isfinite().all():
            raise self._diverged("its loss was")
        values = dict(zip(STATISTICS, means.tolist()))
        if self.monitor:
            self.monitor.record(self.progress, values)
        return values

    @contextmanager
    def _sampling_level(self) -> Iterator[runs.Level]:
        level = self.trainer.level if self.trainer.average is None else self.trainer.average
        if not all(tensor.isfinite().all() for tensor in level.state_dict().values()):
            raise self._diverged("its weights were")
        with DEFAULT_GENERATOR_LOCK:  # A user's net may draw from it even now, while another level trains.
            yield level.eval()
        self.trainer.level.train()

    def _score(self) -> float:
        with self._sampling_level() as level:
            return level_score(level, self.validation)

    def _keep_if_best(self) -> None:
        score = self._score()
        if self.monitor:
            self.monitor.record(self.progress, {"parzen": score})
        if self.progress.best_score is None or score > self.progress.best_score:
            with self._sampling_level() as level:
                self.progress.best_score, self.best = score, {key: v.clone() for key, v in level.state_dict().items()}

    def _checkpoint(self) -> None:
        if not self.monitor:
            return
        tensors = self.trainer.state() | {f"best.{key}": value for key, value in self.best.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise self._diverged("its weights were")
        # The latest weights compete with the best, but do not replace it: when checkpoints fall must change nothing.
        best_wins = self.progress.best_score is not None and self.progress.best_score >= self._score()
        sampled = "best" if best_wins else "current" if self.trainer.average is None else "average"
        self.monitor.flush()
        self.run.save(self.index, tensors, replace(self.progress, sampled=sampled))
        self.saved_step = self.progress.step
        with self._sampling_level() as level:
            self.monitor.draw(level, self.validation, self.progress.step)
