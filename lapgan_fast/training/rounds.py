"""Training in rounds. In each, the levels train side by side and save, and then the whole cascade is scored."""

import math
import time
from collections.abc import Sequence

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
_TRAINED_PER_SCORED_IMAGE, _FEWEST_ROUND_STEPS = 16, 500


def steps_of_a_round(config: Config, validation_images: int) -> int:
    images = _TRAINED_PER_SCORED_IMAGE * sample_count(config.crop, validation_images)
    return max(_FEWEST_ROUND_STEPS, math.ceil(images / min(level.batch_size for level in config.levels)))


def train_in_rounds(
    loops: Sequence[LevelLoop], allotment: Allotment, world: World, validator: Validator | None, round_steps: int
) -> None:
    """Until every rank's levels have spent their budgets. Only one rank has a validator."""
    with deferred_signals() as stop, terminal.bars(world.rank == 0) as bars, Scheduler(loops, allotment) as scheduler:
        task, is_first = bars.add_task("", total=None, visible=False), True
        while True:
            start = time.monotonic()
            if validator is not None:
                validator.update()
                bars.update(task, description=validator.summary(), visible=True)
            scoring_seconds = time.monotonic() - start
            if validator is not None and loops and not is_first:
                monitor.plot_progress(loops[0].run, loops[0].trainer.config.level_sizes)

            unfinished = [loop for loop in loops if not loop.is_done]
            least_step = min((loop.progress.step for loop in unfinished), default=math.inf)
            least_steps, stops, scorings = zip(*world.gathered((least_step, stop.requested, scoring_seconds)))
            if any(stops):
                raise KeyboardInterrupt
            if min(least_steps) == math.inf:
                return
            for loop in unfinished:
                share = allotment.time[loop.index]
                loop.progress.seconds += share * (time.monotonic() - start)
                if loop.budget.steps < math.inf:
                    loop.round = Budget(steps=(min(least_steps) // round_steps + 1) * round_steps)
                else:
                    least = max(_SHORTEST_ROUND_SECONDS, _ROUND_OVER_SCORING * max(scorings))
                    seconds = max(least, min(loop.options.checkpoint_seconds, loop.budget.seconds / share))
                    loop.round = Budget(seconds=loop.progress.seconds + share * seconds)
            scheduler.train([loop for loop in unfinished if loop.round.used(loop.progress) < 1], stop, bars)
            world.wait()
            is_first = False
