"""Training one level until its budget is spent, with checkpoints that a resumed run continues bit for bit."""

import copy
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from rich.progress import Progress as Bars
from torch import Tensor

from lapgan_fast import runs, terminal
from lapgan_fast.data.images import Images
from lapgan_fast.evaluation.likelihood import level_score
from lapgan_fast.runs import Progress, Run
from lapgan_fast.training import monitor
from lapgan_fast.training.duel import STATISTICS, Duel
from lapgan_fast.training.graphs import Lane

LOG_STEPS = 20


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
    plots: bool  # whether this rank draws the loss curves


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C, SIGTERM and a hang-up, so that the step can end and be saved. A second Ctrl-C acts at once."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, training goes on.
        numbers.append(signal.SIGHUP)
    numbers = numbers if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.getsignal(number) for number in numbers}

    def defer(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT:  # The others may come twice with no one asking, from a shell and from the kernel.
            signal.signal(number, before[signal.SIGINT])

    for number in numbers:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class LevelLoop:
    def __init__(self, run: Run, duel: Duel, validation: Images, options: Options) -> None:
        self.run, self.duel, self.validation, self.options = run, duel, validation, options
        self.index, self.leads = duel.index, duel.team.rank == 0
        self.progress, self.best = Progress(), dict[str, Tensor]()
        if run.checkpoint(self.index).exists():
            groups, self.progress = run.restore(self.index)
            for name, module in duel.modules().items():
                runs.load_weights(module, groups.get(name, {}), run.checkpoint(self.index))
            duel.restore_optimizers(groups)
            self.best = groups.get("best", {})
        if self.best:  # An earlier version may have scored these weights on other validation images.
            best_level = copy.deepcopy(duel.level).eval()
            runs.load_weights(best_level, self.best, run.checkpoint(self.index))
            self.progress.best_score = level_score(best_level, validation)
        self.saved_step = self.progress.step

    def steps(self, budget: Budget, signals: list[int], bars: Bars) -> Iterator[None]:
        """Yields after each step, until the budget is spent or a signal has come."""
        self.monitor = (
            monitor.Monitor(self.run, self.index, self.progress, self.options.tensorboard) if self.leads else None
        )
        with closing(self.monitor) if self.monitor else nullcontext():
            yield from self._steps(budget, signals, bars)

    def _steps(self, budget: Budget, signals: list[int], bars: Bars) -> Iterator[None]:
        progress, settings, size = self.progress, self.duel.settings, self.duel.level.spec.size
        pending: list[Tensor] = []
        began = saved = time.monotonic()
        seconds_before, title = progress.seconds, f"Level {self.index} ({size[0]}x{size[1]})"
        task = bars.add_task(title, total=1)
        while True:
            pending.append(self.duel.step(progress.step))
            progress.step += 1
            now = time.monotonic()
            progress.seconds = seconds_before + now - began
            wishes = [budget.used(progress) >= 1, bool(signals), now - saved >= self.options.checkpoint_seconds]
            done, interrupted, due = self._agreed(wishes)
            validates = settings.validate_every and progress.step % settings.validate_every == 0
            if progress.step % LOG_STEPS == 0 or done or interrupted or due or validates:
                values = self._log(pending)
                losses = f"D {values['discriminator']:.2f}, G {values['generator']:.2f}"
                bars.update(task, description=f"{title} step {progress.step}: {losses}")
            bars.update(task, completed=budget.used(progress))
            if validates and self.leads:
                self._keep_if_best()
            if done or interrupted or due:
                self._checkpoint()
                saved = time.monotonic()
            if done and self.leads:
                terminal.console.print(f"{title}: {progress.step} steps in {progress.seconds:.0f} s; {losses}")
            if interrupted:
                signals.append(signal.SIGINT)  # It may have come to another rank.
                terminal.console.print(f"Stopped level {self.index} at step {progress.step}. The same command resumes.")
            if done or interrupted:
                return
            yield

    def _agreed(self, wishes: list[bool]) -> list[bool]:
        """Ranks that share a level must stop and save at the same step."""
        if self.duel.team.size == 1:
            return wishes
        return self.duel.team.total(torch.tensor(wishes, dtype=torch.float32, device=self.duel.device)).bool().tolist()

    def _diverged(self, what: str) -> FloatingPointError:
        kept = f"the checkpoint of step {self.saved_step} is kept" if self.saved_step else "it has no checkpoint yet"
        return FloatingPointError(
            f"level {self.index} stopped: {what} not finite by step {self.progress.step}; {kept}. "
            "Retrain it with a lower learning_rate"
        )

    def _log(self, pending: list[Tensor]) -> dict[str, float]:
        means = self.duel.team.total(torch.stack(pending).mean(0)) / self.duel.team.size
        pending.clear()
        if not means.isfinite().all():
            raise self._diverged("its loss was")
        values = dict(zip(STATISTICS, means.tolist()))
        if self.monitor:
            self.monitor.record(self.progress, values)
        return values

    @contextmanager
    def _sampling_level(self) -> Iterator[runs.Level]:
        level = self.duel.level if self.duel.average is None else self.duel.average
        if not all(tensor.isfinite().all() for tensor in level.state_dict().values()):
            raise self._diverged("its weights were")
        yield level.eval()
        self.duel.level.train()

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
        tensors = self.duel.state() | {f"best.{key}": value for key, value in self.best.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise self._diverged("its weights were")
        # The latest weights compete with the best, but do not replace it: when checkpoints fall must change nothing.
        best_wins = self.progress.best_score is not None and self.progress.best_score >= self._score()
        sampled = "best" if best_wins else "current" if self.duel.average is None else "average"
        self.monitor.flush()
        self.run.save(self.index, tensors, replace(self.progress, sampled=sampled))
        self.saved_step = self.progress.step
        with self._sampling_level() as level:
            self.monitor.draw(level, self.validation, self.progress.step)
        if self.options.plots:
            monitor.plot_losses(self.run, self.duel.config.level_sizes)


def train_together(loops: Sequence[LevelLoop], budget: Budget) -> None:
    """Train levels in turns of one step. On a GPU the turns overlap."""
    shown = any(loop.options.plots for loop in loops)
    with _deferred_signals() as signals, terminal.bars(shown) as bars, ExitStack() as stack:
        running = {
            Lane(loop.duel.device, len(loops) == 1): stack.enter_context(closing(loop.steps(budget, signals, bars)))  # type: ignore[type-var]
            for loop in loops
        }
        while running:
            for lane in [lane for lane in running if lane.has_room()]:
                with lane.entered():
                    if next(running[lane], lane) is lane:
                        del running[lane]
                lane.mark_step()
    if signals:
        raise KeyboardInterrupt
