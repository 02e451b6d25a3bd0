"""The bandwidth with the highest mean log-density."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# The search works on log sigma. A polynomial through five points that are this far apart finds the maximum to 0.1%.
_FITTED_POINTS, _WIDEST_GAP = 5, 0.2
# Large bandwidths are the costly ones. In D dimensions, the first points are therefore only this over sqrt(D) apart,
# but no closer than a start from a few queries is right.
_GAP_IN_ONE_DIMENSION, _NARROWEST_GAP = 2.0, 0.06
# Points that are added at once, beyond the grid's end or inside one of its gaps.
_ADDED_POINTS = 3
_INTERPOLATED_POINTS = 2001


def best_sigma(mean_log_density: Callable[[Tensor], Tensor], nearest: Tensor, dimensions: int) -> float:
    """Maximise a function of bandwidths [S], given some queries' squared distances [m] to their nearest samples.

    At the optimum, D sigma^2 is the mean posterior squared distance. So it is never below the mean of all nearest
    distances, and in many dimensions barely above. The search starts there.
    """
    _require_finite(nearest)
    start = math.sqrt(math.fsum(nearest.tolist()) / nearest.numel() / dimensions)
    if start == 0:
        raise ValueError(
            "every validation row is also a sample, so the likelihood grows without bound as sigma shrinks"
        )
    gap = max(_NARROWEST_GAP, min(_GAP_IN_ONE_DIMENSION / math.sqrt(dimensions), (_ADDED_POINTS + 1) * _WIDEST_GAP))
    points_below = _FITTED_POINTS // 2 if gap <= _WIDEST_GAP else 1
    added = [math.log(start) + gap * (step - points_below) for step in range(_FITTED_POINTS)]
    scores: dict[float, float] = {}
    while added:
        values = mean_log_density(torch.tensor(added, dtype=torch.float64, device="cpu").exp())
        _require_finite(values)
        scores.update(zip(added, values.tolist()))
        best = max(scores, key=scores.__getitem__)
        added = _next_points(sorted(scores), best)
    return math.exp(_interpolated_maximum(scores, best))


def _require_finite(values: Tensor) -> None:
    if not values.numel() or not values.isfinite().all():
        raise ValueError("sigma needs at least one validation row, and all must be finite")


def _next_points(grid: list[float], best: float) -> list[float]:
    """None once the best point has a near neighbour on each side."""
    position = grid.index(best)
    if position in (0, len(grid) - 1):
        outward = best - (grid[1] if position == 0 else grid[-2])
        return [best + outward * 2**step for step in range(_ADDED_POINTS)]
    gaps = [grid[position - 1] - best, grid[position + 1] - best]
    # The margin keeps rounding from splitting a gap that is already narrow enough.
    wide = [gap for gap in gaps if abs(gap) > 1.01 * _WIDEST_GAP]
    return [best + gap * step / (_ADDED_POINTS + 1) for gap in wide for step in range(1, _ADDED_POINTS + 1)]


def _interpolated_maximum(scores: dict[float, float], best: float) -> float:
    grid = sorted(scores)
    position = grid.index(best)
    first = min(max(position - _FITTED_POINTS // 2, 0), len(grid) - _FITTED_POINTS)
    fitted = grid[first : first + _FITTED_POINTS]
    powers = np.vander(np.array(fitted) - best)
    polynomial = np.linalg.solve(powers, [scores[point] - scores[best] for point in fitted])
    offsets = np.linspace(grid[position - 1] - best, grid[position + 1] - best, _INTERPOLATED_POINTS)
    return best + float(offsets[np.polyval(polynomial, offsets).argmax()])
