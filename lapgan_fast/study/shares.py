"""The share of images judged real, with its interval, and which answers count towards it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lapgan_fast.study.store import DURATIONS_MS

Answer = dict[str, Any]

# A screen can miss the planned time by a frame or two. Beyond this factor and these frames, the page had stalled.
_MOST_MISTIMING, _FRAMES_MS = 1.25, 35
# The two-sided 95% quantile of the normal distribution, and of Student's t by its degrees of freedom.
_Z, _T = 1.96, {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04}


class Share(NamedTuple):
    share: float  # the mean over participants of each one's own share
    low: float  # of a 95% interval
    high: float
    participants: int
    answers: int


def flag(answer: Answer) -> str:
    """Why an answer is left out, or nothing if it counts."""
    if (answer["showings"] or 0) > 1:
        return "shown more than once"
    if answer["hidden"]:
        return "tab hidden"
    shorter, longer = sorted([answer["shown_ms"], answer["planned_ms"]])
    return "mistimed" if longer > _MOST_MISTIMING * shorter + _FRAMES_MS else ""


def duration(answer: Answer) -> int:
    """An answer counts at the duration nearest to the time for which its image was really shown."""
    return min(DURATIONS_MS, key=lambda planned: abs(math.log(planned / answer["shown_ms"])))


def _independent_answers(shares: np.ndarray, counts: np.ndarray) -> float:
    """How many independent answers would fix the mean share as well as these do.

    It is at most what their number allows, and less the more the participants differ or the fewer they are. It is never
    less than the number of participants, each of whom is at worst a single yes or no.
    """
    people, mean = len(shares), shares.mean()
    by_number = people**2 / (1 / counts).sum()
    if people == 1:
        return by_number
    variance = shares.var(ddof=1) / people
    by_differences = mean * (1 - mean) / variance if variance else math.inf
    t = _T[max(freedom for freedom in _T if freedom < people)]
    return max(people, min(by_number, by_differences) * (_Z / t) ** 2)


def share_of(answers: Iterable[Answer]) -> Share:
    """With Wilson's interval, which stays wide when a few answers all agree."""
    by_person = defaultdict(list)
    for answer in answers:
        by_person[answer["participant"]].append(answer["judged_real"])
    shares, counts = (np.array([measure(judged) for judged in by_person.values()]) for measure in (np.mean, len))
    share, spread = shares.mean(), _Z**2 / _independent_answers(shares, counts)
    centre = (share + spread / 2) / (1 + spread)
    reach = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return Share(share, max(centre - reach, 0), min(centre + reach, 1), len(shares), counts.sum())


def by_source(answers: Iterable[Answer]) -> dict[str, Share]:
    groups = defaultdict(list)
    for answer in answers:
        groups[answer["source"]].append(answer)
    return {source: share_of(groups[source]) for source in sorted(groups)}


def by_source_and_duration(answers: Iterable[Answer]) -> dict[tuple[str, int], Share]:
    groups = defaultdict(list)
    for answer in answers:
        groups[answer["source"], duration(answer)].append(answer)
    return {cell: share_of(groups[cell]) for cell in sorted(groups)}
