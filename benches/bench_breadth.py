"""Every public function and command beside its best peer or its floor, at sizes that nothing was tuned on.

Each runs on a small input, a large one, and ten times the large one, with its peak memory.
"""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bench_pyramid
import model_peers
import numpy as np
import parzen_peers
import pyramid_peers
import pytest
import torch
from race import Job, peak_bytes
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast import image_output

SIZES = ("small", "large", "ten times")
Jobs = dict[str, Job]
SIGMA = 0.06


def counted(size: str, small: int, large: int) -> int:
    return {"small": small, "large": large, "ten times": 10 * large}[size]


@functools.cache
def images(count: int, seed: int = 0, side: int = 24) -> Tensor:
    """Random images whose spectrum falls as a photo's does."""
    source = torch.Generator().manual_seed(seed)
    sides = [-(-side // 2**level) for level in range(5)]
    bands = [torch.randn(count, 3, n, n, generator=source) * 0.02 * 1.9**level for level, n in enumerate(sides)]
    return (0.5 + lf.reconstruct(bands)).clamp(0, 1)


def pyramid(op: str, size: str) -> Jobs:
    x = torch.rand((5, 3, 45, 37) if size == "small" else (counted(size, 0, 2), 3, 350, 610))
    depth = bench_pyramid.depth(x)
    if op == "blend":
        other, mask = torch.rand_like(x), torch.rand_like(x)
        ours = {"ours": lambda: lf.blend([x, other], [mask, 1 - mask], depth)}
        return ours | pyramid_peers.torch_jobs(op, [x, other, mask], x, depth)
    if op == "laplacian_loss":
        return bench_pyramid.loss_rivals(x)
    jobs = bench_pyramid.rivals(op, x, compiled=size == "small")  # On large planes OpenCV is far ahead of the compiler.
    return {name: job for name, job in jobs.items() if name != "copy"}


def parzen(op: str, size: str) -> Jobs:
    x, y = images(30 if size == "small" else 700, 1).flatten(1), images(counted(size, 900, 4000)).flatten(1)
    own, grid = y[: counted(size, 300, 700)], np.geomspace(0.04, 0.16, 5).tolist()

    def dense(x: Tensor, y: Tensor, sigmas: list[float]) -> Jobs:
        return {name: parzen_peers.dense_job(name, x, y, sigmas) for name in ("NumPy", "torch")}

    grouped, means = y.unflatten(0, (20, -1)), functools.partial(parzen_peers.dense_mean, x, y, SIGMA)
    ours, peers = {
        "parzen_log_prob": (lambda: lf.parzen_log_prob(x, y, SIGMA), dense(x, y, [SIGMA])),
        "parzen_sweep": (lambda: lf.parzen_sweep(x, y, grid), dense(x, y, grid)),
        "parzen_mean": (lambda: lf.parzen_mean(x, y, SIGMA), {"NumPy": lambda: means(True)}),
        "parzen_conditional": (
            lambda: lf.parzen_conditional(x[:20], grouped, SIGMA),
            {"torch": lambda: (torch.cdist(x[:20, None], grouped).square() / (-2 * SIGMA**2)).logsumexp(2)},
        ),
        "nearest": (lambda: lf.nearest(x, y, 3), parzen_peers.nearest_jobs(x, y, 3)),
        "Parzen.leave_one_out": (lambda: lf.Parzen(own).leave_one_out(SIGMA), dense(own, own, [SIGMA])),
        "Parzen.select_sigma": (lambda: lf.Parzen(y).select_sigma(x), dense(x, y, np.geomspace(0.01, 1, 20).tolist())),
        "flat_likelihood": (
            lambda: lf.flat_likelihood(y, x, x),
            {"NumPy": lambda: [parzen_peers.dense_numpy(x, y, s) for s in (np.geomspace(0.01, 1, 20), [SIGMA])]},
        ),
        "memorisation": (
            lambda: lf.memorisation(x, y, x),
            parzen_peers.nearest_jobs(torch.cat([x, x[::2]]), y, 3),
        ),
    }[op]
    return {"ours": ours, **peers}


def score(op: str, size: str) -> Jobs:
    if op in ("frechet_distance", "kernel_distance"):
        from torchmetrics.image import fid, kid

        a, b = torch.rand(2, counted(size, 60, 400), 768).double()
        if op == "kernel_distance":
            return {"ours": lambda: lf.kernel_distance(a, b), "torchmetrics": lambda: kid.poly_mmd(a, b)}
        return {
            "ours": lambda: lf.frechet_distance(a, b),
            "torchmetrics": lambda: fid._compute_fid(a.mean(0), a.T.cov(), b.mean(0), b.T.cov()),
        }
    x, real = (images(counted(size, 10, 80), seed, 32) for seed in (0, 1))
    if op == "sliced_wasserstein":
        projections = np.random.default_rng(0).random((4 * 512, 128 * len(x)), np.float32)
        return {"ours": lambda: lf.sliced_wasserstein(x, real), "sorting the projections": lambda: np.sort(projections)}
    if op == "as_fid28":
        return {"ours": lambda: lf.as_fid28(x), "floor: a copy": x.clone}
    if op == "FeatureNetwork":
        network, few = lf.FeatureNetwork(), images(counted(size, 1, 2), 0, 299)
        return {"ours": lambda: network(few), "floor: the network": lambda: network.model(few)}
    level, coarse = lf.load().level(0), lf.pyr_down(images(1000, 2, 32), filter="linear")
    test = x[: counted(size, 2, 4)]

    @torch.no_grad()
    def refine(_: int, low: Tensor) -> Tensor:
        return level(level.noise(len(low)), low, torch.zeros(len(low), dtype=torch.int64)).clamp_(0, 1)

    return {
        "ours": lambda: lf.multiscale_likelihood(coarse, refine, test, test, [16], filter="linear", draws=4),
        "floor: the generator": lambda: [refine(0, low) for low in coarse[: 8 * len(test)].split(128)],
    }


def model(op: str, size: str) -> Jobs:
    cascade, count = lf.load(), counted(size, 3, 40)
    coarse, rows = torch.rand(count, 3, 16, 16), -(-count // 4)
    ours, arguments = {
        "Cascade.sample": (lambda: cascade.sample(count), [count]),
        "Cascade.refine": (lambda: cascade.refine(coarse), [count, coarse]),
        "Cascade.interpolate": (lambda: cascade.interpolate(rows, 4), [4 * rows]),
    }[op]
    return {"ours": ours} | model_peers.sampling_jobs(cascade, *arguments)


FUNCTIONS: dict[str, Callable[[str, str], Jobs]] = {
    **dict.fromkeys([*bench_pyramid.OPS, "gaussian_pyramid", "laplacian_loss", "blend"], pyramid),
    **dict.fromkeys(["parzen_log_prob", "parzen_sweep", "parzen_mean", "parzen_conditional", "nearest"], parzen),
    **dict.fromkeys(["Parzen.leave_one_out", "Parzen.select_sigma", "flat_likelihood", "memorisation"], parzen),
    **dict.fromkeys(["frechet_distance", "kernel_distance", "sliced_wasserstein", "as_fid28"], score),
    **dict.fromkeys(["FeatureNetwork", "multiscale_likelihood"], score),
    **dict.fromkeys(["Cascade.sample", "Cascade.refine", "Cascade.interpolate"], model),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("op", FUNCTIONS)
def test_breadth(compare: Any, benchmark: Any, op: str, size: str) -> None:
    jobs = FUNCTIONS[op](op, size)
    compare(jobs, rounds=3)
    benchmark.extra_info["peak_bytes"] = {"ours": peak_bytes(jobs["ours"])}


def process(peaks: list[int], *arguments: Any) -> None:
    """Runs Python, and notes its peak memory. The report goes through a file: a child's rusage starts at ours."""
    with tempfile.NamedTemporaryFile("r") as report:
        note = f"open({report.name!r}, 'w').write(open('/proc/self/status').read())"
        code = f"import atexit; atexit.register(lambda: {note}); {arguments[0]}"
        command = [sys.executable, "-c", code, *map(str, arguments[1:])]
        subprocess.run(command, check=True, capture_output=True, cwd=Path(report.name).parent)
        peaks.append(1024 * int(report.read().split("VmHWM:")[1].split()[0]))


COMMAND_LINE = "import lapgan_fast_cli; lapgan_fast_cli.main()"


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("command", ["train", "sample", "evaluate", "parzen"])
def test_command(compare: Any, benchmark: Any, command: str, size: str, tmp_path: Path) -> None:
    """Whole processes, which also time `lf.train`, `lf.load` and `lf.evaluate`. Their floor is importing torch."""
    count, peaks = counted(size, 100, 1500), list[int]()
    data, run = tmp_path / "images.npy", tmp_path / "run"
    np.save(data, image_output.to_bytes(images(count)))
    np.save(queries := tmp_path / "queries.npy", image_output.to_bytes(images(count // 5, 1)))
    lf.train(data, run, steps=1)
    arguments = {
        "train": [data, "--out", tmp_path / "new", "--steps", count // 100, "--retrain", "--level=0", "--level=1"],
        "sample": [run, "-n", count, "--out", tmp_path / "samples.npy"],
        "evaluate": [run, "--samples", count, "--test", count // 100],
        "parzen": [data, queries],
    }[command]
    compare({"ours": lambda: process(peaks, COMMAND_LINE, command, *arguments)}, rounds=1, warm_up=False)
    benchmark.extra_info["peak_bytes"] = {"ours": max(peaks)}


@pytest.fixture(autouse=True)
def _as_users_run_commands(monkeypatch: pytest.MonkeyPatch) -> None:
    """With bytecode, or each process would time Python's compiler, and without the huge pages of our races."""
    torch.empty(1)  # This process reads the setting before it goes.
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def test_start(compare: Any, benchmark: Any) -> None:
    """Our import is timed inside its process, since torch's own varies by more than ours takes."""
    code = "import time, torch; t = time.perf_counter(); import lapgan_fast; print(time.perf_counter() - t)"
    added = [float(subprocess.check_output([sys.executable, "-P", "-c", code])) for _ in range(5)]
    jobs = {
        "ours": functools.partial(process, [], COMMAND_LINE, "--help"),
        "info": functools.partial(process, [], COMMAND_LINE, "info"),
        "import torch": functools.partial(process, [], "import torch"),
    }
    compare(jobs, rounds=3, warm_up=False)
    benchmark.extra_info["import_seconds"] = float(np.median(added))
