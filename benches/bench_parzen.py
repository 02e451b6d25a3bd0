"""Parzen calls, preparation included, beside dense products, KeOps, scikit-learn and FAISS.

Errors are the largest over some of the queries, against float64.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import parzen_peers as peers
import pytest
import real_data
import torch
from race import Job, peak_bytes, race
from torch import Tensor

import lapgan_fast as lf

CHECKED = 200
# name: data, queries, bandwidths
JOBS = {
    "cifar10": (real_data.cifar10, 10_000, [0.17]),
    "generated": (real_data.generated, 10_000, [0.17]),
    "z-scored": (real_data.z_scored, 10_000, [0.7]),
    "photos": (real_data.photos, 10_000, [0.2]),
    "ten sigmas": (real_data.cifar10, 10_000, np.geomspace(0.1, 1, 10).tolist()),
    "sigma 5": (real_data.cifar10, 4096, [5.0]),
    "white noise": (real_data.white_noise, 4096, [0.4]),
}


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
    x = x[:queries]
    winner = fastest(peers.dense_jobs(x[: peers.QUERIES], y[: peers.SAMPLES], sigmas))
    rival = peers.dense_job(winner, x, y, sigmas)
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


def test_nearest(compare: Any, benchmark: Any) -> None:
    x, y = real_data.cifar10()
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
