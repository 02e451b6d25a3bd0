"""The timings of gpu_check.py. Each case is recorded as it ends, and one that fails does not stop the others."""

import functools
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple

import bench_models
import bench_parzen
import bench_pyramid
import model_peers
import parzen_peers
import real_data
import torch
from race import Job, race, record
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast import runs

DEVICE = runs.default_device()
REHEARSAL = DEVICE.type != "cuda"
QUERIES, SAMPLES = (200, 2000) if REHEARSAL else (10_000, 50_000)
MOST_COMPILERS = 8  # Each holds its case's data on the GPU.


class Case(NamedTuple):
    jobs: dict[str, Job]
    figures: Callable[[dict[str, Any]], dict[str, Any]] = lambda results: {}  # from each job's last result
    in_graphs: bool = False  # whether all jobs are also replayed from CUDA graphs
    rounds: int = 5


def graphed(job: Job) -> Job:
    graph = torch.cuda.CUDAGraph()
    job()
    with torch.cuda.graph(graph):
        job()
    return graph.replay


SHAPES = bench_pyramid.SHAPES | {"odd": (7, 3, 333, 411), "32x3x1024x1024": (32, 3, 1024, 1024)}
# Nothing was sized for these.
SHAPES |= {"40x3x112x176": (40, 3, 112, 176), "256x3x224x224": (256, 3, 224, 224)}


def pyramid(op: str, shape: str) -> Case:
    x = torch.rand((1, 3, 16, 16) if REHEARSAL else SHAPES[shape], device=DEVICE)
    jobs = bench_pyramid.loss_rivals(x) if op == "laplacian_loss" else bench_pyramid.rivals(op, x, libraries=False)
    if not REHEARSAL:  # This shows whether the CUDA kernel's tiles pay.
        jobs["ours, in Triton alone"] = lf.backend("triton")(jobs["ours"])
    return Case(jobs, in_graphs=op.startswith("laplacian"))


@functools.cache
def images() -> tuple[Tensor, Tensor, str]:
    """Queries and samples [count, 3072] in uint8, and what they are."""
    if os.environ.get("LAPGAN_CIFAR10"):
        x, y = real_data.cifar10_bytes()
        return x[:QUERIES].to(DEVICE), y[:SAMPLES].to(DEVICE), "CIFAR-10"
    drawn = lf.load(device=DEVICE).sample(QUERIES + SAMPLES, seed=0).mul(255).round().byte().flatten(1)
    return drawn[:QUERIES], drawn[QUERIES:], "the shipped model's images"


def floats() -> tuple[Tensor, Tensor]:
    return images()[0] / 255, images()[1] / 255


@functools.cache
def best_sigma() -> float:
    x, y = floats()
    return round(lf.Parzen(y).select_sigma(x[:1000]), 3)


def allowing_tf32(job: Job) -> Job:
    def call() -> Any:
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            return job()
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    return call


def about(sigmas: list[float]) -> dict[str, Any]:
    return {"data": images()[2], "shape": [QUERIES, *images()[1].shape], "sigmas": sigmas}


def density(sigmas: list[float] | None = None, in_bytes: bool = False) -> Case:
    """By default at the best sigma. The rivals get floats that are converted beforehand."""
    x, y = (rows.float() for rows in images()[:2]) if in_bytes else floats()
    sigmas = [sigma * (255 if in_bytes else 1) for sigma in sigmas or [best_sigma()]]

    def dense(tile: Callable[..., Tensor]) -> Job:
        return lambda: parzen_peers.dense_torch(x, y, sigmas, tile=tile)

    jobs = {
        "ours": functools.partial(lf.parzen_sweep, *(images()[:2] if in_bytes else (x, y)), sigmas),
        "float32": dense(parzen_peers.torch_tile),
        "TF32, compiled": allowing_tf32(dense(torch.compile(parzen_peers.torch_tile, dynamic=False))),
    }
    if not in_bytes:  # Products of values up to 255 would overflow float16.
        jobs["float16, compiled"] = dense(torch.compile(parzen_peers.float16_tile, dynamic=False))
    return Case(jobs, lambda results: about(sigmas) | {"error": bench_parzen.errors(results, x, y, sigmas)}, rounds=3)


def second_pass(backward: bool) -> Case:
    """The rival of both is the mean in two products, which is also the cheapest way to the queries' gradient."""
    (x, y), sigma = floats(), best_sigma()
    leaf, mean = x.clone().requires_grad_(), functools.partial(parzen_peers.dense_mean, x, y, sigma, use_numpy=False)

    def ours() -> Any:
        return (
            torch.autograd.grad(lf.parzen_log_prob(leaf, y, sigma).sum(), leaf)
            if backward
            else lf.parzen_mean(x, y, sigma)
        )

    jobs = {
        "ours": ours,
        "TF32": allowing_tf32(mean),
        "TF32, compiled": allowing_tf32(torch.compile(mean, dynamic=False)),
    }
    return Case(jobs, lambda _: about([sigma]), rounds=3)


def other_parzen_calls() -> Case:
    (x, y), sigma = floats(), best_sigma()
    grouped, prepared = y.unflatten(0, (100, -1)), lf.Parzen(y)
    jobs = {
        "prepared": lambda: prepared.log_prob(x, sigma),
        "prepared, 8 queries": lambda: prepared.log_prob(x[:8], sigma),
        "nearest": lambda: lf.nearest(x, y, 10),
        "conditional": lambda: lf.parzen_conditional(x[:100], grouped, sigma),
        "read": y.sum,
    }
    return Case(jobs, lambda _: about([sigma]))


def training(preset: str) -> Case:
    settings, steps = ({"batch_size": 4}, 1) if REHEARSAL else ({}, 50)
    return Case(
        bench_models.training_rivals(model_peers.configured(preset, **settings), steps), lambda _: {"steps": steps}
    )


def sampling(preset: str) -> Case:
    return Case(bench_models.sampling_rivals(model_peers.configured(preset), 1 if REHEARSAL else 50_000), rounds=3)


def _pyramids(*cases: tuple[str, str]) -> dict[str, Callable[[], Case]]:
    return {f"{op}[{shape}]": functools.partial(pyramid, op, shape) for op, shape in cases}


_HEADLINE = _pyramids(
    ("laplacian_pyramid", "128x3x32x32"), ("laplacian_pyramid", "8x3x1024x1024"), ("laplacian_loss", "16x3x256x256")
)
_BEYOND_CACHE = "32x3x1024x1024"
_ALL_PYRAMIDS = _pyramids(
    *((op, _BEYOND_CACHE) for op in ("pyr_down", "pyr_up")),
    *((op, shape) for shape in SHAPES if shape != _BEYOND_CACHE for op in ("laplacian_pyramid", "laplacian_loss")),
)
GROUPS: dict[str, dict[str, Callable[[], Case]]] = {
    "headline": {"parzen[best sigma]": density} | _HEADLINE,
    "pyramids": {name: case for name, case in _ALL_PYRAMIDS.items() if name not in _HEADLINE},
    "parzen": {
        "parzen[uint8, sigma 2]": functools.partial(density, [2.0], in_bytes=True),
        "parzen[uint8, sigma 5]": functools.partial(density, [5.0], in_bytes=True),
        "parzen[mean]": functools.partial(second_pass, backward=False),
        "parzen[backward]": functools.partial(second_pass, backward=True),
        "parzen[sigma 2]": functools.partial(density, [2.0]),
        "parzen[four sigmas]": functools.partial(density, [0.1, 0.2, 0.4, 1.0]),
        "other Parzen calls": other_parzen_calls,
    },
    "models": {
        f"{job.__name__}[{preset}]": functools.partial(job, preset)
        for preset in bench_models.PRESETS
        for job in (training, sampling)
    },
}


def measure(case: Case) -> dict[str, Any]:
    jobs = case.jobs
    if case.in_graphs and not REHEARSAL:
        jobs = jobs | {f"{name}, in a graph": graphed(job) for name, job in jobs.items() if name != "copy"}
    seconds, results = race(jobs, rounds=1 if REHEARSAL else case.rounds)
    return {"seconds": seconds} | case.figures(results)


def time_group(group: str) -> bool:
    """Whether all cases ran."""
    passed = True
    for name, make_case in GROUPS[group].items():
        try:
            # Compiling every rival for a CPU would take most of a rehearsal.
            with torch.compiler.set_stance("force_eager") if REHEARSAL and group != "headline" else nullcontext():
                record(name, figures := measure(make_case()))
            print(name, {rival: f"{1e3 * time:.3f} ms" for rival, time in figures["seconds"].items()}, flush=True)
        except Exception:
            traceback.print_exc()
            passed = False
        torch.compiler.reset()
    return passed


def compile_case(group: str, name: str) -> None:
    for job in GROUPS[group][name]().jobs.values():
        job()
    torch.compiler.reset()
    torch.cuda.empty_cache()


def compile_groups(*groups: str) -> None:
    """Fills the compiler's cache. Compiling the rivals takes far longer than timing them, and several can at once."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    cases = [(group, name) for group in groups for name in GROUPS[group]][: 1 if REHEARSAL else None]
    with ProcessPoolExecutor(min(os.cpu_count() or 1, MOST_COMPILERS), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_case, *zip(*cases)))


if __name__ == "__main__":
    action, *arguments = sys.argv[1:]
    if action == "train":
        drawn = lf.load(device=DEVICE).sample(2000, seed=0).cpu()
        lf.train(os.environ.get("LAPGAN_CIFAR10") or drawn, *arguments, minutes=0.05)
    elif action == "compile":
        compile_groups(*arguments)
    else:
        sys.exit(not time_group(*arguments))
