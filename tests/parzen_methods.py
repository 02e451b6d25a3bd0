"""Choosing the Parzen engine's method in tests, and seeing which it chose."""

import pytest

from lapgan_fast.parzen import index, planner, tuning
from lapgan_fast.parzen.bounds import QuantisationBound
from lapgan_fast.parzen.index import Index
from lapgan_fast.parzen.jobs import Method
from lapgan_fast.parzen.planner import Choice


def force(monkeypatch, method, width=64):
    def choose(samples, prepared, x, terms, window, ranges):
        if method == Method.STREAM or not len(x) or not samples.count:
            return Choice(Method.STREAM)
        if method == Method.DIRECT and x.shape[1] > tuning.DIRECT_DIMENSIONS:
            pytest.skip("direct tiles are for few dimensions")
        statistics = samples.measure()
        if not method.screens:
            return Choice(method, statistics)
        if not statistics.fits_float32:
            return Choice(Method.DENSE, statistics)
        if method == Method.QUANTISED:
            bound = QuantisationBound(samples.backend, statistics.centre)
        else:
            bound = index.fit_projection(samples, statistics.centre, width)
        return Choice(method, statistics, Index.for_one_call(bound, samples))

    monkeypatch.setattr(planner, "choose", choose)


def recorded(monkeypatch):
    """A list that gets each choice of the real planner."""
    choices, choose = [], planner.choose
    monkeypatch.setattr(planner, "choose", lambda *given: choices.append(choose(*given)) or choices[-1])
    return choices
