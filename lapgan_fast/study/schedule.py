"""Which source and which duration each of a participant's trials has."""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

REAL = "real"  # the source of the real images
DURATIONS_MS = (50, 100, 200, 400, 700, 1000, 2000)  # They span the paper's range of 50 to 2000 ms.
PRACTICE_TRIALS = 4  # Half of them are real.
_PRACTICE_MS = 1000  # This is long enough for a good look.


class PlannedTrial(NamedTuple):
    source: str
    planned_ms: int


def plan_trials(sources: Sequence[str], scored_trials: int) -> list[PlannedTrial]:
    """Return the practice trials and then the scored ones, each in a random order that nobody can predict."""
    rng = random.SystemRandom()
    models = [source for source in sources if source != REAL]
    practice = []
    for _ in range(PRACTICE_TRIALS // 2):
        practice.append(PlannedTrial(REAL, _PRACTICE_MS))
        practice.append(PlannedTrial(rng.choice(models), _PRACTICE_MS))

    # The sources take turns, and so do the durations within each source. Their counts then differ by at most one.
    source_turns = itertools.cycle(rng.sample(sources, len(sources)))
    duration_turns = {source: itertools.cycle(rng.sample(DURATIONS_MS, len(DURATIONS_MS))) for source in sources}
    scored = []
    for source in itertools.islice(source_turns, scored_trials):
        scored.append(PlannedTrial(source, next(duration_turns[source])))

    rng.shuffle(practice)
    rng.shuffle(scored)
    return practice + scored
