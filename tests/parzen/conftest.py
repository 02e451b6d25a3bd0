import pytest
from parzen_methods import force

from lapgan_fast.parzen import tuning
from lapgan_fast.parzen.jobs import Method

FLOAT_METHODS = [method for method in Method if method != Method.BYTES]


@pytest.fixture(params=FLOAT_METHODS, ids=lambda method: method.name)
def method(request, backend, monkeypatch):
    """Forces a method, in the arithmetic that large inputs would get, so that small inputs reach every branch."""
    if backend == "reference" and request.param != Method.STREAM:
        pytest.skip("the reference has one method")
    force(monkeypatch, request.param)
    monkeypatch.setattr(tuning, "SMALL_JOB", 0)
    return request.param
