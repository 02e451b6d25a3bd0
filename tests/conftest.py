import dataclasses
import itertools
import os
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import hypothesis

import lapgan_fast as lf
import lapgan_fast_cli
from lapgan_fast import _core, backends

hypothesis.settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """Triton's interpreter works out checks of overflow that it then ignores, which takes much of its time."""
    if not backends.why_missing("triton") and backends.interpreting():
        from triton.runtime.interpreter import interpreter_builder

        interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["LAPGAN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def _emulate_cuda(monkeypatch):
    """With no GPU, the CUDA kernel's body runs on host threads, and larger planes go to Triton's interpreter."""
    from lapgan_fast.pyramid import cuda_stage

    why_missing, resolve = backends.why_missing, backends.resolve
    monkeypatch.setattr(backends, "why_missing", lambda name, *_: why_missing("triton" if name == "cuda" else name))
    monkeypatch.setattr(backends, "resolve", lambda name, device: name if name == "cuda" else resolve(name, device))
    monkeypatch.setattr(
        cuda_stage, "launch", lambda stage, addresses, *_: _core.run_planes_on_host(stage, addresses, 4)
    )
    monkeypatch.setattr(cuda_stage, "launch_sums", lambda *arguments: _core.run_sums_on_host(*arguments[:5], 4))


@pytest.fixture
def few_programs(monkeypatch):
    """Larger tiles for Triton's interpreter, whose time goes by programs and not by their size."""
    if not backends.why_missing("triton") and backends.interpreting():
        monkeypatch.setattr("lapgan_fast.parzen.gpu_rows._ROW_TILE", 2**15)
        monkeypatch.setattr("lapgan_fast.parzen.gpu_scan._CODE_ROWS", 2**10)
        monkeypatch.setattr("lapgan_fast.pyramid.triton_step._TILE", 2**11)


@pytest.fixture(params=["reference", *INSTRUCTION_SETS, "triton", "cuda"])
def backend(request, monkeypatch):
    """Runs a test on each back end and instruction set, with new tensors on the device that it needs."""
    name = "cpu" if request.param in INSTRUCTION_SETS else request.param
    if name == "cpu" and request.param not in _core.instruction_sets():
        pytest.skip(f"this CPU has no {request.param}")
    if name == "cuda" and request.path.parent.name == "parzen":
        pytest.skip("Parzen runs on Triton under this back end too")
    if name == "cuda" and not torch.cuda.is_available() and not backends.why_missing("triton"):
        _emulate_cuda(monkeypatch)
    if reason := backends.why_missing(name):
        pytest.skip(reason)
    if name == "triton":  # Small planes then go in strips too, while the cuda back end takes them row by row.
        request.getfixturevalue("few_programs")
        monkeypatch.setattr("lapgan_fast.pyramid.triton_step._ENOUGH_PROGRAMS", 1)
        monkeypatch.setattr("lapgan_fast.parzen.gpu._LEAST_SCREENED_JOB", 0)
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
    return backend in ("triton", "cuda") and backends.interpreting()


@pytest.fixture
def example_wanted(slow_backend):
    """Whether a property test should run its next example. The interpreter takes every fifth."""
    turns = itertools.count(1)
    return lambda: not slow_backend or next(turns) % 5 == 0


@pytest.fixture
def threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def shapes():
    """120 colour images [N, 16, 16, 3] and their labels: noisy red or blue squares on black."""
    random = np.random.default_rng(0)
    labels, images = np.arange(120) % 2, random.integers(0, 40, (120, 16, 16, 3), dtype=np.uint8)
    for image, label in zip(images, labels):
        top, left = random.integers(1, 7, 2)
        image[top : top + 9, left : left + 9, 2 * label] += 200
    return images, np.array(["red", "wet blue"])[labels]


@pytest.fixture(scope="session")
def shapes_file(shapes, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "shapes.npz"
    np.savez(path, images=shapes[0], labels=shapes[1])
    return path


@pytest.fixture(scope="session")
def noise_file(tmp_path_factory):
    """Data of the shapes' size. Many of the shapes are near-duplicates, but no two of these images are alike."""
    path, images = (
        tmp_path_factory.mktemp("data") / "noise.npz",
        np.random.default_rng(1).integers(0, 256, (80, 16, 16, 3), np.uint8),
    )
    np.savez(path, x_train=images[:60], x_test=images[60:])
    return path


@pytest.fixture(scope="session")
def trained(shapes_file, tmp_path_factory):
    """A run folder. Tests must not change it."""
    run = tmp_path_factory.mktemp("runs") / "shapes"
    lf.train(shapes_file, run, steps=300, generator_width=8, discriminator_width=8, batch_size=16, learning_rate=2e-3)
    return run


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs lapgan-fast in this process. Returns its output, or with fails=True its one line of error."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["lapgan-fast", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            lapgan_fast_cli.main()
        assert bool(exit.value.code) == fails, exit.value.code
        if fails:
            assert "\n" not in exit.value.code
        return exit.value.code if fails else capsys.readouterr().out

    return run
