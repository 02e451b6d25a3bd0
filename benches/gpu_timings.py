"""The timings of gpu_check.py. Each case is recorded as it ends, and one that fails does not stop the others."""

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import bench_parzen
import bench_pyramid
import numpy as np
import parzen_peers
import real_data
import torch
from race import Job, race, record
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast import export, runs
from lapgan_fast.config import Layers
from lapgan_fast.data.images import Images
from lapgan_fast.training.duel import Duel
from lapgan_fast.training.ranks import Team

DEVICE = runs.default_device()
REHEARSAL = DEVICE.type != "cuda"
Cases = Iterator[tuple[str, Callable[[], dict[str, Any]]]]


def timed(jobs: dict[str, Job]) -> dict[str, Any]:
    return {"seconds": race(jobs, rounds=1 if REHEARSAL else 5)[0]}


def pyramids() -> Cases:
    def case(op: str, shape: str) -> dict[str, Any]:
        torch.compiler.reset()
        x = torch.rand((1, 3, 16, 16) if REHEARSAL else bench_pyramid.SHAPES[shape], device=DEVICE)
        with torch.compiler.set_stance("force_eager") if REHEARSAL else nullcontext():
            if op == "laplacian_loss":
                return timed(bench_pyramid.loss_rivals(x))
            return timed(bench_pyramid.rivals(op, x, libraries=False))

    # The targets' own cases come first, in case compiling the rivals uses up the time.
    shapes = ["128x3x32x32", "8x3x1024x1024", "16x3x256x256", "1080p", "128x3x64x64"]
    cases = [(op, shapes[1]) for op in ("pyr_down", "pyr_up", "reconstruct")]
    for op, shape in cases + [(op, shape) for shape in shapes for op in ("laplacian_pyramid", "laplacian_loss")]:
        yield f"{op}[{shape}]", functools.partial(case, op, shape)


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
        return parzen_peers.dense_torch(x, y, sigmas)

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

    for sigmas in ([0.17], [5.0], [0.1, 0.2, 0.4, 1.0]):
        yield f"parzen{sigmas}", functools.partial(sweep, sigmas)
    yield "parzen, other calls", others


def training(path: str) -> Cases:
    """The rival is the same nets in float32, on pyramids in plain torch."""
    np.save(path, pixels := export.to_bytes(smooth_images(2000)))
    facts = {"classes": [], "class_counts": [], "training_images": len(pixels), "fingerprint": ""}

    def case(preset: str) -> dict[str, Any]:
        jobs = {}
        for name, precision in (("ours", "auto"), ("plain", "float32")):
            settings = {"precision": precision} | ({"batch_size": 4} if REHEARSAL else {})
            config = Layers(preset, None, settings).resolve((3, 32, 32), **facts)
            duel = Duel(config, 0, Images(pixels), DEVICE, Team())
            cascade = lf.Cascade(config, [runs.Level(config, index) for index in range(len(config.levels))]).to(DEVICE)
            pair = {
                "step": functools.partial(duel.step, 0),
                "sample": functools.partial(cascade.sample, 1 if REHEARSAL else 2048),
            }
            jobs |= {
                f"{what}, {name}": job if name == "ours" else lf.backend("reference")(job) for what, job in pair.items()
            }
        return timed(jobs)

    for preset in ("default", "cifar10-paper"):
        yield f"training[{preset}]", functools.partial(case, preset)


if __name__ == "__main__":
    failed = False
    for name, case in {"pyramids": pyramids, "parzen": parzen, "training": training}[sys.argv[1]](*sys.argv[2:]):
        try:
            record(name, figures := case())
            print(name, {rival: f"{1000 * time:.3f} ms" for rival, time in figures["seconds"].items()}, flush=True)
        except Exception:
            traceback.print_exc()
            failed = True
    sys.exit(failed)
