"""The share of images judged real, with its interval, and which answers count towards it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lapgan_fast.study.schedule import DURATIONS_MS

Answer = dict[str, Any]  # one row of `Store.answers`
Key = TypeVar("Key")

# A screen can miss the planned time by a frame or two. If the longer of the planned and the real time exceeds this
# multiple of the shorter by more than two frames at 60 Hz, the page had stalled.
_MAX_TIME_RATIO = 1.25
_TWO_FRAMES_MS = 35

# The two-sided 95% quantile of the normal distribution.
_Z_95 = 1.96
# The same for Student's t, by its degrees of freedom. Between entries the lower one is used, which widens an interval.
_T_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04}


class Share(NamedTuple):
    """A share of images judged real, and its 95% interval from `low` to `high`."""

    share: float  # the mean over participants of each one's own share
    low: float
    high: float
    participants: int
    answers: int


def flag(answer: Answer) -> str:
    """Return why an answer is left out of the shares, or an empty string if it counts."""
    if (answer["showings"] or 0) > 1:  # Answers from format 1 have no count.
        return "shown more than once"
    if answer["hidden"]:
        return "tab hidden"
    shorter, longer = sorted([answer["shown_ms"], answer["planned_ms"]])
    return "mistimed" if longer > _MAX_TIME_RATIO * shorter + _TWO_FRAMES_MS else ""


def grouped(answers: Iterable[Answer], key: Callable[[Answer], Key]) -> dict[Key, list[Answer]]:
    groups = defaultdict(list)
    for answer in answers:
        groups[key(answer)].append(answer)
    return groups


def by_source(answers: Iterable[Answer]) -> dict[str, Share]:
    groups = grouped(answers, key=lambda answer: answer["source"])
    return {source: share_of(groups[source]) for source in sorted(groups)}


def by_source_and_duration(answers: Iterable[Answer]) -> dict[tuple[str, int], Share]:
    """An answer counts at the planned duration that is nearest, by ratio, to the time that its image really showed."""
    groups = grouped(answers, key=lambda answer: (answer["source"], _nearest_duration(answer["shown_ms"])))
    return {key: share_of(groups[key]) for key in sorted(groups)}


def _nearest_duration(shown_ms: float) -> int:
    return min(DURATIONS_MS, key=lambda planned_ms: abs(math.log(planned_ms / shown_ms)))


def share_of(answers: Iterable[Answer]) -> Share:
    """Return the share of these answers that say real. Every participant has the same weight."""
    by_participant = grouped(answers, key=lambda answer: answer["participant"]).values()
    own_shares = np.array([np.mean([answer["judged_real"] for answer in own]) for own in by_participant])
    answer_counts = np.array([len(own) for own in by_participant])
    share = own_shares.mean()
    low, high = _wilson_interval(share, _effective_answers(own_shares, answer_counts))
    return Share(share, low, high, participants=len(own_shares), answers=answer_counts.sum())


def _wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval, which unlike the normal one stays wide when a few answers all agree."""
    z_squared_per_answer = _Z_95**2 / count
    denominator = 1 + z_squared_per_answer
    centre = (share + z_squared_per_answer / 2) / denominator
    half_width = math.sqrt(z_squared_per_answer * share * (1 - share) + z_squared_per_answer**2 / 4) / denominator
    return max(centre - half_width, 0), min(centre + half_width, 1)


def _effective_answers(own_shares: np.ndarray, answer_counts: np.ndarray) -> float:
    """Return how many independent answers would fix the mean share as well as these participants' answers do."""
    participants = len(own_shares)
    # If all participants had the same true share, only their numbers of answers would matter.
    from_counts = participants**2 / (1 / answer_counts).sum()
    if participants == 1:
        return from_counts

    # The more they differ, the less further answers from the same people tell.
    mean = own_shares.mean()
    variance_of_mean = own_shares.var(ddof=1) / participants
    from_spread = mean * (1 - mean) / variance_of_mean if variance_of_mean else math.inf
    # With few participants that variance is itself uncertain, which Student's t accounts for.
    t_quantile = _T_95[max(degrees for degrees in _T_95 if degrees <= participants - 1)]
    effective = min(from_counts, from_spread) * (_Z_95 / t_quantile) ** 2
    # At worst, each participant amounts to a single yes or no.
    return max(participants, effective)
