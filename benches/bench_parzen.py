"""Parzen calls, preparation included, beside dense products, KeOps, scikit-learn and FAISS.

Errors are the largest over some of the queries, against float64.
"""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import parzen_peers as peers
import pytest
import real_data
import torch
from race import Job, peak_bytes, peak_private_bytes, race
from torch import Tensor

import lapgan_fast as lf

CHECKED = 200
# name: data, queries, and bandwidths or else the best one
JOBS = {
    "cifar10": (real_data.cifar10, 10_000, [0.17]),
    "generated": (real_data.generated, 10_000, [0.17]),
    "z-scored": (real_data.z_scored, 10_000, [0.7]),
    "photos": (real_data.photos, 10_000, [0.2]),
    "ten sigmas": (real_data.cifar10, 10_000, np.geomspace(0.1, 1, 10).tolist()),
    "sigma 5": (real_data.cifar10, 4096, [5.0]),
    "white noise": (real_data.white_noise, 4096, [0.4]),
    "uint8, sigma 2": (real_data.cifar10_bytes, 4096, [2.0 * 255]),
    "uint8, sigma 5": (real_data.cifar10_bytes, 4096, [5.0 * 255]),
    "DINOv2": (lambda: real_data.embeddings("dinov2"), 10_000, None),
    "Inception": (lambda: real_data.embeddings("inception"), 10_000, None),
}
SMALL_SETS = ["2-200", "2-1000", "384-256", "384-1000", "384-2000", "3072-500", "3072-2000"]  # dimensions and samples


def exact_distances(x: Tensor, y: Tensor) -> Tensor:
    """A centred float64 product, which is within 1e-10 on this data."""
    rows, centre = x[:CHECKED].double(), y[0].double()
    return torch.cat([torch.cdist(rows - centre, chunk.double() - centre).square() for chunk in y.split(4096)], 1)


def errors(results: dict[str, Tensor], x: Tensor, y: Tensor, sigmas: Sequence[float]) -> dict[str, float]:
    distance = exact_distances(x, y)
    truth = torch.stack([(distance / (-2 * s * s)).logsumexp(1) for s in sigmas]) - peers.log_normaliser(y, sigmas)
    return {name: (values[..., :CHECKED] - truth).abs().max().item() for name, values in results.items()}


def fastest(heat: dict[str, Job]) -> str:
    """The winner of a heat on part of the job. Only it runs the whole, which takes minutes."""
    seconds = race(heat, rounds=3, warm_up=False)[0]
    return min(seconds, key=seconds.__getitem__)


@pytest.mark.parametrize("name", JOBS)
def test_parzen(compare: Any, benchmark: Any, name: str) -> None:
    load, queries, sigmas = JOBS[name]
    x, y = load()
    x, sigmas = x[:queries], sigmas or [lf.Parzen(y).select_sigma(x[:1000])]
    x_floats, y_floats = x.float(), y.float()  # The peers of uint8 get these for nothing.
    winner = fastest(peers.dense_jobs(x_floats[: peers.QUERIES], y_floats[: peers.SAMPLES], sigmas))
    rival = peers.dense_job(winner, x_floats, y_floats, sigmas)
    results = compare({"ours": lambda: lf.parzen_sweep(x, y, sigmas), winner: rival}, rounds=3, warm_up=False)
    benchmark.extra_info.update(shape=[len(x), *y.shape], error=errors(results, x, y, sigmas))


def test_mean_and_gradient(compare: Any, benchmark: Any) -> None:
    x, y = real_data.cifar10()
    leaf = x.clone().requires_grad_()

    def backward() -> Tensor:
        return x + 0.17**2 * torch.autograd.grad(lf.parzen_log_prob(leaf, y, 0.17).sum(), leaf)[0]

    def rivals(x: Tensor, y: Tensor) -> dict[str, Job]:
        return {name: lambda name=name: peers.dense_mean(x, y, 0.17, name == "NumPy") for name in ("NumPy", "torch")}

    winner = fastest(rivals(x[:2048], y[:2048]))
    jobs = {"ours": lambda: lf.parzen_mean(x, y, 0.17), "ours, backward": backward, winner: rivals(x, y)[winner]}
    results = compare(jobs, rounds=3, warm_up=False)
    truth = (exact_distances(x, y) / (-2 * 0.17**2)).softmax(1) @ y.double()
    benchmark.extra_info["error"] = {
        name: (mean[:CHECKED] - truth).abs().max().item() for name, mean in results.items()
    }


def test_fitted_sigmas(compare: Any, benchmark: Any) -> None:
    """One step of fitting a bandwidth for each sample. The peers' matrix of distances is not timed."""
    x, y = real_data.embeddings("dinov2")
    y, dimensions = y[:10_000], y.shape[1]
    parzen, distance = lf.Parzen(y), torch.cdist(x, y).square_()
    log_sigma = (distance.amin(0, keepdim=True) / dimensions).log().div(2).requires_grad_()
    optimizer = torch.optim.Adam([log_sigma], 0.05)
    for _ in range(20):
        optimizer.zero_grad()
        parzen.log_prob(x, log_sigma.exp()).sum().neg().backward()
        optimizer.step()
    compiled = torch.compile(peers.cached_log_likelihood)
    losses = {
        "ours": lambda sigma: parzen.log_prob(x, sigma).sum(),
        "torch": lambda sigma: peers.cached_log_likelihood(distance, sigma, dimensions),
        "torch.compile": lambda sigma: compiled(distance, sigma, dimensions),
    }
    jobs = {name: lambda f=f: torch.autograd.grad(f(log_sigma.exp()), log_sigma)[0] for name, f in losses.items()}
    results = compare(jobs, rounds=3)
    exact = peers.cached_log_likelihood(
        torch.cdist(x.double(), y.double()).square_(), log_sigma.double().exp(), dimensions
    )
    (truth,) = torch.autograd.grad(exact, log_sigma)
    benchmark.extra_info["error"] = {name: (found - truth).abs().max().item() for name, found in results.items()}


@pytest.mark.parametrize("call", ["log_prob", "leave_one_out", "select_sigma"])
@pytest.mark.parametrize("shape", SMALL_SETS)
def test_small(compare: Any, shape: str, call: str) -> None:
    dimensions, count = map(int, shape.split("-"))
    rows = {2: lambda: torch.randn(2 * count, 2), 384: lambda: real_data.embeddings("dinov2")[0]}
    rows = rows.get(dimensions, lambda: real_data.cifar10()[0])()
    y, x = rows[:count], rows[count : count + count // 4]
    sigma = lf.Parzen(y).select_sigma()
    jobs = {
        "log_prob": {
            "ours": lambda: lf.parzen_log_prob(x, y, sigma),
            "torch": lambda: peers.whole_matrix(x, y, sigma),
            "NumPy": lambda: peers.dense_numpy(x, y, [sigma]),
        },
        "leave_one_out": {
            "ours": lambda: lf.Parzen(y).leave_one_out(sigma),
            "torch": lambda: peers.whole_matrix(y, y, sigma, leave_out=True),
        },
        "select_sigma": {"ours": lambda: lf.Parzen(y).select_sigma(), "torch": lambda: peers.select_on_matrix(y)},
    }
    if call == "log_prob":  # OpenBLAS's threads spin for a tenth of a second after a call, longer than a turn.
        jobs[call] = {"NumPy": jobs[call].pop("NumPy"), "pause": lambda: time.sleep(0.15), **jobs[call]}
    compare(jobs[call], rounds=5)


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_tree(compare: Any, dimensions: int) -> None:
    from scipy.spatial import KDTree

    x, y = torch.randn(200_000, dimensions), torch.randn(200_000, dimensions)
    jobs = {
        "ours": lambda: lf.nearest(x, y),
        "SciPy's k-d tree": lambda: KDTree(y).query(x, workers=torch.get_num_threads()),
    }
    compare(jobs, rounds=1, warm_up=False)


@pytest.mark.parametrize("data", ["cifar10", "dinov2", "inception"])
def test_nearest(compare: Any, benchmark: Any, data: str) -> None:
    x, y = real_data.cifar10() if data == "cifar10" else real_data.embeddings(data)
    jobs = {"ours": lambda: lf.nearest(x, y, 10)[1], **peers.nearest_jobs(x, y, 10)}
    results = compare(jobs, rounds=3, warm_up=False)
    distance = exact_distances(x, y)
    truth = distance.topk(10, largest=False).values
    found = {name: distance.gather(1, index[:CHECKED]) for name, index in results.items()}
    benchmark.extra_info["error"] = {name: (values - truth).abs().max().item() for name, values in found.items()}


@pytest.mark.parametrize("prepared", ["prepared with a copy", "prepared", "unprepared"])
@pytest.mark.parametrize("queries", [1, 8, 128])
def test_few_queries(compare: Any, benchmark: Any, queries: int, prepared: str) -> None:
    x, y = real_data.cifar10()
    x, parzen = x[:queries], None if prepared == "unprepared" else lf.Parzen(y, copy=prepared != "prepared")
    rivals = peers.dense_jobs(x, y, [0.17], parzen and peers.centred(y))
    ours = (lambda: parzen.log_prob(x, 0.17)) if parzen else (lambda: lf.parzen_log_prob(x, y, 0.17))
    benchmark.extra_info["error"] = errors(compare({"ours": ours, **rivals}, rounds=3), x, y, [0.17])


@pytest.mark.parametrize("dimensions", [2, 8, 16, 32, 64])
def test_few_dimensions(compare: Any, benchmark: Any, dimensions: int) -> None:
    x, y = torch.randn(4096, dimensions), torch.randn(20_480, dimensions)
    sigma = lf.Parzen(y).select_sigma(x[:256])

    def libraries(x: Tensor) -> dict[str, Job]:
        return {"KeOps": lambda: peers.keops(x, y, sigma), "scikit-learn": lambda: peers.scikit_learn(x, y, sigma)}

    libraries(x[:8])["KeOps"]()
    winner = fastest(libraries(x[:128]))
    jobs = {
        "ours": lambda: lf.parzen_log_prob(x, y, sigma),
        winner: libraries(x)[winner],
        **peers.dense_jobs(x, y, [sigma]),
    }
    benchmark.extra_info.update(sigma=sigma, error=errors(compare(jobs, rounds=3, warm_up=False), x, y, [sigma]))


@pytest.mark.parametrize("shape", [(100, 500, 3072), (1000, 200, 768)], ids=str)
def test_conditional(compare: Any, shape: tuple[int, int, int]) -> None:
    samples = torch.rand(shape)
    x = samples[:, 0] + 0.1
    compare({"ours": lambda: lf.parzen_conditional(x, samples, 0.3), "read": samples.sum})


@pytest.mark.parametrize("samples", [50_000, 500_000])
def test_memory(compare: Any, benchmark: Any, samples: int) -> None:
    """Beyond CIFAR-10's own images come copies of them, shifted by whole pixels."""
    x, y = real_data.cifar10()
    shifts = [(3 * (copy % 4), 96 * (copy // 4)) for copy in range(samples // len(y))]
    many = torch.empty(len(shifts), *y.shape)
    for target, shift in zip(many, shifts):
        target.copy_(y.roll(sum(shift), 1))
    jobs = {"ours": lambda: lf.parzen_log_prob(x, many.flatten(0, 1), 0.17)}
    benchmark.extra_info["peak_bytes"] = {"ours": peak_bytes(jobs["ours"])}
    compare(jobs, rounds=1, warm_up=False)


@pytest.mark.parametrize("samples", [200_000, 2_000_000])
def test_mapped(compare: Any, benchmark: Any, samples: int, tmp_path: Path) -> None:
    """A file of uint8 images: CIFAR-10's, moved by whole pixels."""
    x, y = real_data.cifar10_bytes()
    with contextlib.ExitStack() as stack:
        stack.callback((tmp_path / "samples.npy").unlink)
        file = np.lib.format.open_memmap(tmp_path / "samples.npy", "w+", np.uint8, (samples, y.shape[1]))
        for copy, target in enumerate(np.split(file, samples // len(y))):
            target[:] = y.view(-1, 32, 32, 3).roll((copy // 7, copy % 7), (1, 2)).flatten(1)
        file.flush()
        mapped = np.load(tmp_path / "samples.npy", mmap_mode="r")
        jobs = {"ours": lambda: lf.parzen_log_prob(x, mapped, 0.17 * 255)}
        benchmark.extra_info["peak_bytes"] = {"ours": peak_private_bytes(jobs["ours"])}
        compare(jobs, rounds=1, warm_up=False)
