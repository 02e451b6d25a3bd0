"""The scores on features, beside the packages that define them. The features are real embeddings of CIFAR-10."""

import runpy
from pathlib import Path
from typing import Any

import pytest
import real_data
import score_peers
import torch
from race import peak_bytes
from torch import Tensor

import lapgan_fast as lf

# name: encoder, and the rows of each set
SETS = {
    f"{count}-{encoder}": (encoder, count) for count in (500, 10_000, 50_000) for encoder in ("dinov2", "inception")
}


def two_sets(encoder: str, count: int) -> tuple[Tensor, Tensor]:
    """Beyond the real rows come others, each a fifth of the way from one real row to another."""
    sets = []
    for rows in real_data.embeddings(encoder):
        extra = torch.randint(len(rows), (2, max(count - len(rows), 0)))
        sets.append(torch.cat([rows[:count], rows[extra[0]].lerp(rows[extra[1]], 0.2)]))
    return sets[0], sets[1]


@pytest.mark.parametrize("name", ["500-dinov2", "10000-dinov2", "10000-inception", "50000-dinov2"])
def test_precision_recall(compare: Any, benchmark: Any, name: str) -> None:
    samples, real = two_sets(*SETS[name])
    jobs = {"ours": lambda: lf.precision_recall(samples, real)._asdict()}
    benchmark.extra_info["peak_bytes"] = {"ours": peak_bytes(jobs["ours"])}
    if len(real) > 10_000:  # The peer would need over 30 GB.
        compare(jobs, rounds=1, warm_up=False)
        return
    jobs["prdc"] = lambda: score_peers.precision_recall(samples, real)
    results = compare(jobs, rounds=3, warm_up=False)
    benchmark.extra_info["difference"] = max(
        abs(value - results["prdc"][key]) for key, value in results["ours"].items()
    )


@pytest.mark.parametrize("name", ["500-dinov2", "10000-dinov2"])
def test_feature_likelihood(compare: Any, benchmark: Any, name: str) -> None:
    plain = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "plain_fld.py"))
    (test, others), count = real_data.embeddings("dinov2"), SETS[name][1]
    sets = others[:count], others[-count:], test[:count]
    compiled = torch.compile(plain["mixture"], dynamic=False)
    centres = count // 2
    for points in (count, count - centres):  # Compiling is not timed.
        compiled(torch.rand(points, centres), torch.zeros(centres, requires_grad=True), test.shape[1]).sum().backward()
    jobs = {
        "ours": lambda: lf.feature_likelihood(*sets),
        "torch": lambda: plain["feature_likelihood"](*sets),
        "torch.compile": lambda: plain["feature_likelihood"](*sets, fitted_mixture=compiled),
    }
    results = compare(jobs, rounds=3, warm_up=False)
    benchmark.extra_info["difference"] = max(abs(a - b) for a, b in zip(results["ours"], results["torch"]))


@pytest.mark.parametrize("name", SETS)
def test_frechet_distance(compare: Any, benchmark: Any, name: str) -> None:
    sets = two_sets(*SETS[name])
    jobs = {"ours": lambda: lf.frechet_distance(*sets), "torchmetrics": lambda: score_peers.frechet_distance(*sets)}
    results = compare(jobs, rounds=3, warm_up=False)
    benchmark.extra_info["difference"] = abs(results["ours"] - results["torchmetrics"])


@pytest.mark.parametrize("name", SETS)
def test_kernel_distance(compare: Any, benchmark: Any, name: str) -> None:
    sets = two_sets(*SETS[name])
    jobs = {"ours": lambda: lf.kernel_distance(*sets), "torchmetrics": lambda: score_peers.kernel_distance(*sets)}
    results = compare(jobs, rounds=3, warm_up=False)
    benchmark.extra_info["difference"] = abs(results["ours"] - results["torchmetrics"])
