"""Starting a prepared call on a GPU before its plan is certain.

A plan depends on a few facts that lie on the device, and reading them first would leave the GPU idle while the host
queues its work. But each pass must wait once anyway, to learn how many pairs to refine. So the call starts with the
plan that the last call's facts give, and its own facts come back with that count. If they give another plan, the call
starts again. The result never depends on the guess.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from lapgan_fast.parzen import engine, facts
from lapgan_fast.parzen.engine import Call
from lapgan_fast.parzen.facts import Facts
from lapgan_fast.parzen.preparation import Preparation, Unchecked
from lapgan_fast.parzen.samples import SampleSet
from lapgan_fast.parzen.terms import Terms

Result = TypeVar("Result")


class _WrongGuess(Exception):
    pass


class _Guess:
    def __init__(
        self,
        samples: SampleSet,
        preparation: Preparation,
        unchecked: Unchecked,
        x: Tensor,
        terms: Terms,
        tol: float | None,
    ) -> None:
        self._preparation, self._prepared = preparation, unchecked.prepared
        self._pending = facts.measured(x, terms)
        if unchecked.changed is not None:
            self._pending["samples_changed"] = unchecked.changed
        self.call = engine.planned(samples, self._prepared, x, terms, tol, preparation.last_facts)

    def read(self, value: Tensor) -> float:
        """`value.item()`. The first call also checks the guess."""
        if not self._pending:
            return value.item()
        *numbers, result = facts.read_together([*self._pending.values(), value])
        found, self._pending = dict(zip(self._pending, numbers)), {}
        samples_changed, true_facts = found.pop("samples_changed", False), Facts(**found)
        if samples_changed or not true_facts.queries_are_finite:
            raise _WrongGuess
        self._preparation.last_facts, call = true_facts, self.call
        if engine.planned(call.samples, self._prepared, call.x, call.terms, call.tol, true_facts).plan != call.plan:
            raise _WrongGuess
        return result

    def check(self) -> None:
        """For a pass that read nothing."""
        if self._pending:
            self.read(next(iter(self._pending.values())))


def carried_out(
    run: Callable[[Call], Result],
    samples: SampleSet,
    preparation: Preparation | None,
    x: Tensor,
    terms: Terms,
    tol: float | None,
) -> Result:
    """`run` of the planned call, for queries x [M, D]. With no tol, the plan is for neighbours."""
    worth_a_guess = preparation is not None and len(x) and not samples.is_remote and samples.backend.traits().reads_wait
    if preparation is not None and worth_a_guess and (unchecked := preparation.unchecked(samples)):
        guess = _Guess(samples, preparation, unchecked, x.detach(), terms, tol)
        with suppress(_WrongGuess):
            result = run(replace(guess.call, read=guess.read))
            guess.check()
            return result
    prepared = None if preparation is None else preparation.of(samples)
    return run(engine.plan_call(samples, prepared, x, terms, tol))
