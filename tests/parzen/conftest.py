import pytest

from lapgan_fast.parzen import plan
from lapgan_fast.parzen.engine import Engine
from lapgan_fast.parzen.plan import Method


@pytest.fixture(params=[Method.STREAM, Method.DIRECT, Method.DENSE, Method.SCREEN], ids=lambda method: method.name)
def method(request, backend, monkeypatch):
    """Forces a method, in the arithmetic that large inputs would get, so that small inputs reach every branch."""
    if backend == "reference" and request.param != Method.STREAM:
        pytest.skip("the reference has one method")

    def choose(engine, x, terms, window):
        if request.param == Method.DIRECT and x.shape[1] > plan.DIRECT_DIMENSIONS:
            pytest.skip("direct tiles are for few dimensions")
        if request.param == Method.SCREEN:
            if not engine._float32_has_range():
                return Method.DENSE
            engine._fit(64)
        return request.param

    monkeypatch.setattr(Engine, "_choose", choose)
    monkeypatch.setattr(plan, "SMALL_JOB", 0)
    return request.param
