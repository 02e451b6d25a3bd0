"""Training in rounds. In each, the levels train side by side and save, and then the whole cascade is scored."""

import math
import time
from collections.abc import Sequence

import torch

from lapgan_fast import terminal
from lapgan_fast.config import Config
from lapgan_fast.evaluation.validation_score import sample_count
from lapgan_fast.ranks import World
from lapgan_fast.training import plots
from lapgan_fast.training.loop import Budget, LevelLoop
from lapgan_fast.training.schedule import Allotment, Scheduler
from lapgan_fast.training.signals import deferred_signals
from lapgan_fast.training.validation import Validator

# Under a budget of minutes, a round lasts at least this long, and this many times as long as the last scoring took.
# That keeps scoring to about 2% of the time.
_SHORTEST_ROUND_SECONDS = 10
_ROUND_OVER_SCORING = 50
# Under a budget of steps, rounds end at fixed steps, so that the same seed always keeps the same weights. Each level
# then trains on this many images for each one that is scored, which makes scoring about as cheap.
_TRAINED_PER_SCORED_IMAGE = 32
_FEWEST_ROUND_STEPS = 1000
_LONGER_ON_A_GPU = 8  # A GPU takes its steps far faster than a CPU, but writes a checkpoint no faster.
_SECONDS_BETWEEN_PLOTS = 20  # Rounds can be short, and matplotlib is slow.


def steps_of_a_round(config: Config, validation_images: int, device: torch.device) -> int:
    """Return how many steps each level takes between scorings, under a budget of steps."""
    trained_images = _TRAINED_PER_SCORED_IMAGE * sample_count(config.crop, validation_images)
    smallest_batch = min(settings.batch_size for settings in config.levels)
    steps = max(_FEWEST_ROUND_STEPS, math.ceil(trained_images / smallest_batch))
    return steps * _LONGER_ON_A_GPU if device.type == "cuda" else steps


def _end_of_round(loop: LevelLoop, time_share: float, last_step: int, scoring_seconds: float) -> Budget:
    """Return where the next round ends for a level. Under a budget of steps, that is `last_step`."""
    if loop.budget.steps < math.inf:
        return Budget(steps=last_step)
    seconds = max(_SHORTEST_ROUND_SECONDS, _ROUND_OVER_SCORING * scoring_seconds, loop.options.checkpoint_seconds)
    return Budget(seconds=loop.progress.seconds + time_share * seconds)


def train_in_rounds(
    loops: Sequence[LevelLoop], allotment: Allotment, world: World, validator: Validator | None, round_steps: int
) -> None:
    """Score and train in turn, until every rank's levels have spent their budgets. Only rank 0 has a validator."""
    with deferred_signals() as stop, terminal.bars(world.rank == 0) as bars, Scheduler(loops, allotment) as scheduler:
        score_line = bars.add_task("", total=None, visible=False)
        plotted_at = time.monotonic()
        while True:
            start = time.monotonic()
            scoring_seconds = 0.0
            if validator is not None:
                validator.update()
                scoring_seconds = time.monotonic() - start
                bars.update(score_line, description=validator.summary(), visible=True)
                if stop.requested or start - plotted_at >= _SECONDS_BETWEEN_PLOTS:
                    plots.plot_progress(validator.run, validator.config.level_sizes)
                    plotted_at = start

            # The ranks agree on whether to go on, and on where the round ends.
            unfinished = [loop for loop in loops if not loop.is_done]
            our_steps = [loop.progress.step for loop in unfinished]
            reports = world.gathered((our_steps, stop.requested, scoring_seconds))
            steps_by_rank, stops_by_rank, scoring_seconds_by_rank = zip(*reports)
            if any(stops_by_rank):
                raise KeyboardInterrupt
            all_steps = [step for steps in steps_by_rank for step in steps]
            if not all_steps:
                return

            last_step = (min(all_steps) // round_steps + 1) * round_steps
            for loop in unfinished:
                time_share = allotment.time_shares[loop.level]
                loop.progress.seconds += time_share * (time.monotonic() - start)  # The budget covers scoring too.
                loop.round = _end_of_round(loop, time_share, last_step, max(scoring_seconds_by_rank))
            # A level that is ahead of the others waits for them.
            behind = [loop for loop in unfinished if loop.round.used(loop.progress) < 1]
            scheduler.train(behind, stop, bars)
            world.wait()
