"""Training in rounds. In each, the levels train side by side and save, and then the whole cascade is scored."""

import itertools
import math
import time
from collections.abc import Sequence

import torch

from lapgan_fast import terminal
from lapgan_fast.config import Config
from lapgan_fast.evaluation.validation_score import sample_count
from lapgan_fast.ranks import World
from lapgan_fast.training import monitor
from lapgan_fast.training.loop import Budget, LevelLoop
from lapgan_fast.training.schedule import Allotment, Scheduler
from lapgan_fast.training.signals import deferred_signals
from lapgan_fast.training.validation import Validator

# Under a budget of minutes, a round lasts at least this long, and this many times as long as scoring took.
_SHORTEST_ROUND_SECONDS, _ROUND_OVER_SCORING = 10, 50
# Under a budget of steps, rounds end at fixed steps, so that the same seed always keeps the same weights. Each level
# then trains on this many images for each one that is scored, which costs about as little.
_TRAINED_PER_SCORED_IMAGE, _FEWEST_ROUND_STEPS = 32, 1000
# A GPU takes its steps far sooner, but saves no sooner.
_LONGER_ON_A_GPU = 8
_SECONDS_BETWEEN_PLOTS = 20


def steps_of_a_round(config: Config, validation_images: int, device: torch.device) -> int:
    images = _TRAINED_PER_SCORED_IMAGE * sample_count(config.crop, validation_images)
    steps = max(_FEWEST_ROUND_STEPS, math.ceil(images / min(level.batch_size for level in config.levels)))
    return steps * (_LONGER_ON_A_GPU if device.type == "cuda" else 1)


def _next_round(loop: LevelLoop, share: float, last_step: int, scoring_seconds: float) -> Budget:
    """Where it ends for a level that has this share of the time. `last_step` is for a budget of steps."""
    if loop.budget.steps < math.inf:
        return Budget(steps=last_step)
    shortest = max(_SHORTEST_ROUND_SECONDS, _ROUND_OVER_SCORING * scoring_seconds)
    return Budget(seconds=loop.progress.seconds + share * max(shortest, loop.options.checkpoint_seconds))


def train_in_rounds(
    loops: Sequence[LevelLoop], allotment: Allotment, world: World, validator: Validator | None, round_steps: int
) -> None:
    """Until every rank's levels have spent their budgets. Only one rank has a validator."""
    with deferred_signals() as stop, terminal.bars(world.rank == 0) as bars, Scheduler(loops, allotment) as scheduler:
        task, plotted = bars.add_task("", total=None, visible=False), time.monotonic()
        while True:
            start, scoring_seconds = time.monotonic(), 0.0
            if validator is not None:
                validator.update()
                scoring_seconds = time.monotonic() - start
                bars.update(task, description=validator.summary(), visible=True)
                if stop.requested or start - plotted >= _SECONDS_BETWEEN_PLOTS:
                    monitor.plot_progress(validator.run, validator.config.level_sizes)
                    plotted = start

            unfinished = [loop for loop in loops if not loop.is_done]
            ours = [loop.progress.step for loop in unfinished]
            steps_by_rank, stops, scorings = zip(*world.gathered((ours, stop.requested, scoring_seconds)))
            if any(stops):
                raise KeyboardInterrupt
            if not (steps := [*itertools.chain(*steps_by_rank)]):
                return

            last_step = (min(steps) // round_steps + 1) * round_steps
            for loop in unfinished:
                share = allotment.time[loop.index]
                loop.progress.seconds += share * (time.monotonic() - start)  # The budget covers scoring too.
                loop.round = _next_round(loop, share, last_step, max(scorings))
            scheduler.train([loop for loop in unfinished if loop.round.used(loop.progress) < 1], stop, bars)
            world.wait()
