"""Every public function beside its best peer or its floor, at sizes that nothing was tuned on.

Each runs on a small input, a large one, and ten times the large one, with its peak memory.
"""

import functools
import runpy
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
import score_peers
import torch
from race import Job, peak_bytes
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast import image_output

SIZES = ("small", "large", "ten times")
Jobs = dict[str, Job]
SIGMA = 0.06


pytestmark = pytest.mark.usefixtures("recycled_memory")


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


def stored_parzen(op: str, size: str) -> Jobs:
    y, folder = images(counted(size, 900, 4000)).flatten(1), tempfile.TemporaryDirectory()
    estimator, count = lf.Parzen(y, copy=True), len(y) // 4

    def file(name: str) -> Path:
        return Path(folder.name, name)

    if op == "Parzen.sample":
        return {
            "ours": lambda: estimator.sample(count, SIGMA),
            "torch": lambda: torch.randn(count, y.shape[1]).mul_(SIGMA).add_(y[torch.randint(len(y), (count,))]),
        }
    if op == "Parzen.save":
        return {"ours": lambda: estimator.save(file("ours")), "floor: np.save": lambda: np.save(file("rows.npy"), y)}
    estimator.save(file("ours"))
    np.save(file("rows.npy"), y)
    return {"ours": lambda: lf.Parzen.load(file("ours")), "floor: np.load": lambda: np.load(file("rows.npy"))}


def feature_score(op: str, size: str) -> Jobs:
    samples, real, test = torch.rand(3, counted(size, 60, 400), 768)
    if op == "feature_likelihood":  # Its fit takes 50 steps over all pairs, so these sets are smaller.
        sets = [rows[: counted(size, 60, 200)] for rows in (samples, real, test)]
        plain = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "plain_fld.py"))[op]
        return {"ours": lambda: lf.feature_likelihood(*sets), "torch": lambda: plain(*sets)}
    from torchmetrics.image.kid import poly_mmd

    # At these sizes, one kernel distance over all pairs is faster than torchmetrics' default of 100 subsets.
    peer = poly_mmd if op == "kernel_distance" else getattr(score_peers, op)
    ours = getattr(lf, op)
    name = "prdc" if op == "precision_recall" else "torchmetrics"
    return {"ours": lambda: ours(samples, real), name: lambda: peer(samples, real)}


def image_score(op: str, size: str) -> Jobs:
    x, real = (images(counted(size, 10, 80), seed, 32) for seed in (0, 1))
    if op == "sliced_wasserstein":
        pyramids = [lf.laplacian_pyramid(some, 1) for some in (x, real)]
        return {
            "ours": lambda: lf.sliced_wasserstein(x, real),
            "torch and NumPy": lambda: score_peers.sliced_wasserstein(*pyramids),
        }
    if op == "as_fid28":
        return {"ours": lambda: lf.as_fid28(x), "floor: a copy": x.clone}
    if op == "FeatureNetwork":
        network, few = lf.FeatureNetwork(), images(counted(size, 1, 2), 0, 299)
        return {"ours": lambda: network(few), "floor: the network": lambda: network.model(few)}
    refiner, coarse = lf.load().level_model(0), lf.pyr_down(images(1000, 2, 32), filter="linear")
    test = x[: counted(size, 2, 4)]

    @torch.no_grad()
    def refine(_: int, low: Tensor) -> Tensor:
        return refiner(refiner.noise(len(low)), low, torch.zeros(len(low), dtype=torch.int64)).clamp_(0, 1)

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


def loading(op: str, size: str) -> Jobs:
    folder = tempfile.TemporaryDirectory()
    np.save(Path(folder.name, "images.npy"), image_output.to_bytes(images(counted(size, 100, 1500))))

    def with_numpy() -> Tensor:
        return torch.from_numpy(np.load(Path(folder.name, "images.npy"))).permute(0, 3, 1, 2) / 255

    return {"ours": lambda: lf.load_images(Path(folder.name, "images.npy")), "NumPy": with_numpy}


FUNCTIONS: dict[str, Callable[[str, str], Jobs]] = {
    **dict.fromkeys([*bench_pyramid.OPS, "gaussian_pyramid", "laplacian_loss", "blend"], pyramid),
    **dict.fromkeys(["parzen_log_prob", "parzen_sweep", "parzen_mean", "parzen_conditional", "nearest"], parzen),
    **dict.fromkeys(["Parzen.leave_one_out", "Parzen.select_sigma", "flat_likelihood", "memorisation"], parzen),
    **dict.fromkeys(["Parzen.sample", "Parzen.save", "Parzen.load"], stored_parzen),
    **dict.fromkeys(["frechet_distance", "kernel_distance", "precision_recall", "feature_likelihood"], feature_score),
    **dict.fromkeys(["sliced_wasserstein", "as_fid28", "FeatureNetwork", "multiscale_likelihood"], image_score),
    "load_images": loading,
    **dict.fromkeys(["Cascade.sample", "Cascade.refine", "Cascade.interpolate"], model),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("op", FUNCTIONS)
def test_breadth(compare: Any, benchmark: Any, op: str, size: str) -> None:
    jobs = FUNCTIONS[op](op, size)
    compare(jobs, rounds=3)
    benchmark.extra_info["peak_bytes"] = {"ours": peak_bytes(jobs["ours"])}
