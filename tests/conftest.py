import os
from contextlib import ExitStack

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import hypothesis

import lapgan_fast as lf
from lapgan_fast import _core, backends

hypothesis.settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", *INSTRUCTION_SETS, "triton", "cuda"])
def backend(request):
    """Runs a test on each back end and instruction set, with new tensors on the device that it needs."""
    name = "cpu" if request.param in INSTRUCTION_SETS else request.param
    if name == "cpu" and request.param not in _core.instruction_sets():
        pytest.skip(f"this CPU has no {request.param}")
    if reason := backends.why_missing(name):
        pytest.skip(reason)
    with ExitStack() as stack:
        stack.enter_context(lf.backend(name))
        if name == "cpu":
            stack.enter_context(backends.forced_instruction_set(request.param))
        elif name != "reference" and torch.cuda.is_available():
            stack.enter_context(torch.device("cuda"))
        yield name


@pytest.fixture
def slow_backend(backend):
    """Whether the back end is Triton's interpreter, which needs small inputs."""
    return backend == "triton" and backends.interpreting()


@pytest.fixture
def threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
