"""Starting a prepared call on a GPU before its plan is certain.

A plan depends on the ranges of the inputs, which lie on the device. Reading them first would leave the GPU idle while
the host queues its work. But each pass must wait once anyway, to learn how many pairs to refine. So the call starts
with the plan that the last call's ranges give, and its own ranges come back with that count. If they give another plan,
the call starts again. The result never depends on the guess.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from torch import Tensor

from lapgan_fast.parzen import engine, ranges
from lapgan_fast.parzen.engine import Call
from lapgan_fast.parzen.preparation import Preparation, Unchecked
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.parzen.terms import Terms

Result = TypeVar("Result")


class _WrongGuess(Exception):
    pass


class _Guess:
    """A call that is planned from the last call's ranges, and the scalars on the device that will confirm it."""

    def __init__(
        self,
        samples: SampleSet,
        preparation: Preparation,
        unchecked: Unchecked,
        x: Tensor,
        terms: Terms,
        tol: float | None,
    ) -> None:
        self._preparation = preparation
        self._prepared = unchecked.prepared
        self._unread = ranges.on_device(x, terms)
        if unchecked.changed is not None:
            self._unread["samples_changed"] = unchecked.changed
        self.call = engine.plan_with_ranges(samples, self._prepared, x, terms, tol, preparation.last_ranges)

    def read_scalar(self, scalar: Tensor) -> float:
        """Return `scalar.item()`. The first call also reads the true ranges, and raises if the guess was wrong."""
        if not self._unread:
            return scalar.item()
        *values, result = ranges.read_together([*self._unread.values(), scalar])
        by_name = dict(zip(self._unread, values))
        self._unread = {}
        samples_changed = by_name.pop("samples_changed", False)
        true_ranges = ranges.Ranges(**by_name)
        if samples_changed or not true_ranges.queries_are_finite:
            raise _WrongGuess
        self._preparation.last_ranges = true_ranges
        guessed = self.call
        right = engine.plan_with_ranges(
            guessed.samples, self._prepared, guessed.x, guessed.terms, guessed.tol, true_ranges
        )
        if right.plan != guessed.plan:
            raise _WrongGuess
        return result

    def check(self) -> None:
        """Check the guess now, if the pass read no scalar and so has not checked it."""
        if self._unread:
            self.read_scalar(next(iter(self._unread.values())))


def plan_and_run(
    run: Callable[[Call], Result],
    samples: SampleSet,
    preparation: Preparation | None,
    x: Tensor,
    terms: Terms,
    tol: float | None,
) -> Result:
    """Plan a call for queries x [M, D], and return `run(call)`. With no tol, the plan is for finding neighbours."""
    if preparation is None:
        return run(engine.plan_call(samples, None, x, terms, tol))
    worth_a_guess = samples.traits.reads_synchronise and len(x) > 0 and not samples.is_remote
    if worth_a_guess and (unchecked := preparation.unchecked(samples)):
        guess = _Guess(samples, preparation, unchecked, x.detach(), terms, tol)
        with suppress(_WrongGuess):
            result = run(guess.call._replace(read_scalar=guess.read_scalar))
            guess.check()
            return result
    return run(engine.plan_call(samples, preparation.current(samples), x, terms, tol))
