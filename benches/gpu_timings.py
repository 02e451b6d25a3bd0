"""The timings of gpu_check.py. Each case is recorded as it ends, and one that fails does not stop the others."""

import functools
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from typing import Any

import bench_models
import bench_parzen
import bench_pyramid
import parzen_peers
import real_data
import torch
from race import Job, race, record
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast import export, runs

DEVICE = runs.default_device()
REHEARSAL = DEVICE.type != "cuda"
Cases = Iterator[tuple[str, Callable[[], dict[str, Any]]]]


def timed(jobs: dict[str, Job], rounds: int = 5) -> dict[str, Any]:
    return {"seconds": race(jobs, rounds=1 if REHEARSAL else rounds)[0]}


def graphed(job: Job) -> Job:
    graph = torch.cuda.CUDAGraph()
    job()
    with torch.cuda.graph(graph):
        job()
    return graph.replay


SHAPES = bench_pyramid.SHAPES | {"odd": (7, 3, 333, 411), "32x3x1024x1024": (32, 3, 1024, 1024)}
*_PYRAMID_SHAPES, _BEYOND_CACHE = SHAPES
PYRAMID_CASES = [(op, _BEYOND_CACHE) for op in ("pyr_down", "pyr_up")]
PYRAMID_CASES += [(op, shape) for op in ("laplacian_pyramid", "laplacian_loss") for shape in _PYRAMID_SHAPES]


def pyramid_rivals(op: str, shape: str) -> dict[str, Job]:
    x = torch.rand((1, 3, 16, 16) if REHEARSAL else SHAPES[shape], device=DEVICE)
    return bench_pyramid.loss_rivals(x) if op == "laplacian_loss" else bench_pyramid.rivals(op, x, libraries=False)


def pyramids() -> Cases:
    def case(op: str, shape: str) -> dict[str, Any]:
        jobs = pyramid_rivals(op, shape)
        if not REHEARSAL and op.startswith("laplacian"):
            jobs |= {f"{name}, in a graph": graphed(jobs[name]) for name in list(jobs) if name != "copy"}
        return timed(jobs)

    return ((f"{op}[{shape}]", functools.partial(case, op, shape)) for op, shape in PYRAMID_CASES)


def smooth_images(count: int) -> Tensor:
    bands = [torch.randn(count, 3, side, side, device=DEVICE) * 0.05 for side in (32, 16, 8, 4)]
    return (lf.reconstruct([*bands, 0.5 + 0.2 * torch.randn(count, 3, 2, 2, device=DEVICE)])).clamp(0, 1)


def parzen() -> Cases:
    real, counts = bool(os.environ.get("LAPGAN_CIFAR10")), (200, 2000) if REHEARSAL else (10_000, 50_000)
    sets = real_data.cifar10() if real else [smooth_images(count).flatten(1) for count in counts]
    x, y = (rows[:count].to(DEVICE) for rows, count in zip(sets, counts))
    about = {"data": "CIFAR-10" if real else "smooth random images", "shape": [len(x), *y.shape]}

    def dense(sigmas: list[float], tf32: bool) -> Tensor:
        torch.backends.cuda.matmul.allow_tf32 = tf32
        result = parzen_peers.dense_torch(x, y, sigmas)
        torch.backends.cuda.matmul.allow_tf32 = False
        return result

    def sweep(sigmas: list[float]) -> dict[str, Any]:
        rivals = {name: functools.partial(dense, sigmas, name == "TF32") for name in ("TF32", "float32")}
        seconds, results = race({"ours": lambda: lf.parzen_sweep(x, y, sigmas), **rivals}, rounds=3)
        return about | {"seconds": seconds, "error": bench_parzen.errors(results, x, y, sigmas)}

    def others() -> dict[str, Any]:
        leaf, grouped, prepared = x.clone().requires_grad_(), y.unflatten(0, (100, -1)), lf.Parzen(y)
        jobs = {
            "prepared": lambda: prepared.log_prob(x, 0.17),
            "prepared, 8 queries": lambda: prepared.log_prob(x[:8], 0.17),
            "backward": lambda: torch.autograd.grad(lf.parzen_log_prob(leaf, y, 0.17).sum(), leaf),
            "mean": lambda: lf.parzen_mean(x, y, 0.17),
            "dense mean": lambda: parzen_peers.dense_mean(x, y, 0.17, use_numpy=False),
            "nearest": lambda: lf.nearest(x, y, 10),
            "conditional": lambda: lf.parzen_conditional(x[:100], grouped, 0.17),
            "read": y.sum,
        }
        return about | timed(jobs)

    for sigmas in ([0.17], [2.0], [5.0], [0.1, 0.2, 0.4, 1.0]):
        yield f"parzen{sigmas}", functools.partial(sweep, sigmas)
    yield "parzen, other calls", others


def models() -> Cases:
    settings = {"batch_size": 4} if REHEARSAL else {}
    steps = 1 if REHEARSAL else 50

    def training(preset: str) -> dict[str, Any]:
        # Eager is the rival here, since compiling every net would not fit in the time.
        return timed(bench_models.training_rivals(bench_models.configured(preset, **settings), steps, tuned=False)) | {
            "steps": steps
        }

    def sampling(preset: str) -> dict[str, Any]:
        return timed(
            bench_models.sampling_rivals(bench_models.configured(preset), 1 if REHEARSAL else 50_000, tuned=False), 3
        )

    for preset in bench_models.PRESETS:
        yield f"training[{preset}]", functools.partial(training, preset)
        yield f"sampling[{preset}]", functools.partial(sampling, preset)


def run(group: str) -> bool:
    """Whether all cases ran."""
    passed = True
    for name, case in GROUPS[group]():
        try:
            with torch.compiler.set_stance("force_eager") if REHEARSAL else nullcontext():
                record(name, figures := case())
            print(name, {rival: f"{1e3 * time:.3f} ms" for rival, time in figures["seconds"].items()}, flush=True)
        except Exception:
            traceback.print_exc()
            passed = False
        torch.compiler.reset()
    return passed


def compile_rival(op: str, shape: str) -> None:
    for job in pyramid_rivals(op, shape).values():
        job()
    torch.compiler.reset()
    torch.cuda.empty_cache()


def compile_all() -> bool:
    """Fills the compiler's cache. Compiling the rivals takes far longer than timing them, and several can at once."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_rival, *zip(*PYRAMID_CASES[: 1 if REHEARSAL else None])))
    return True


GROUPS = {"pyramids": pyramids, "parzen": parzen, "models": models}

if __name__ == "__main__":
    if sys.argv[1] == "train":
        lf.train(os.environ.get("LAPGAN_CIFAR10") or export.to_bytes(smooth_images(2000)), sys.argv[2], minutes=0.05)
    else:
        sys.exit(not (compile_all() if sys.argv[1] == "compile" else run(sys.argv[1])))
