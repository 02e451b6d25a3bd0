"""The bandwidth with the highest mean log-density."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_POINTS = 9


def best_sigma(mean_log_density: Callable[[Tensor], Tensor], nearest: Tensor, dimensions: int) -> float:
    """Maximise a function of bandwidths [S], given each query's squared distance [M] to its nearest sample.

    At the optimum, D sigma^2 is the mean posterior squared distance, so the nearest distances bound it from
    below. The search climbs from there until the density has clearly fallen, and then narrows the bracket.
    """
    if not nearest.numel() or not nearest.isfinite().all():
        raise ValueError("sigma needs at least one validation row, and all must be finite")
    start = math.sqrt(math.fsum(nearest.tolist()) / nearest.numel() / dimensions)
    if start == 0:
        raise ValueError(
            "every validation row is also a sample, so the likelihood grows without bound as sigma shrinks"
        )
    scores: dict[float, float] = {}

    def look(low: float, high: float) -> tuple[list[float], int]:
        logs = torch.linspace(low, high, _POINTS, dtype=torch.float64, device="cpu")
        scores.update(zip([round(value, 9) for value in logs.tolist()], mean_log_density(logs.exp()).tolist()))
        grid = sorted(scores)
        return grid, max(range(len(grid)), key=lambda index: scores[grid[index]])

    # In many dimensions the optimum is barely above the start, and large bandwidths are the costly ones.
    step = min(0.4, 4 / math.sqrt(dimensions))
    grid, best = look(math.log(start) - step, math.log(start) + (_POINTS - 2) * step)
    while best > len(grid) - 4:
        grid, best = look(grid[-1] + step, grid[-1] + _POINTS * step)
    best = max(best, 1)
    while grid[best + 1] - grid[best - 1] > 0.05:
        grid, best = look(grid[best - 1], grid[best + 1])
    (left, middle, right), (low, top, high) = grid[best - 1 : best + 2], [scores[g] for g in grid[best - 1 : best + 2]]
    rise, fall = (top - low) / (middle - left), (top - high) / (right - middle)
    return math.exp((left + middle + (right - left) * rise / (rise + fall)) / 2 if rise + fall > 0 else middle)
