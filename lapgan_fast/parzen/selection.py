"""The search for the bandwidth with the highest mean log-density. A point is a value of log sigma."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# A polynomial through this many points, which are at most _WIDEST_GAP apart, finds the maximum to 0.1%.
_FITTED_POINTS = 5
_WIDEST_GAP = 0.2
# Large bandwidths are the costly ones, because they prune little. In D dimensions the maximum lies close to the start,
# so the first points are only this much, over sqrt(D), apart.
_GAP_IN_ONE_DIMENSION = 2.0
# They are no closer than this, because a start that comes from a few queries is no more accurate.
_NARROWEST_GAP = 0.06
# Each further pass adds this many points beyond the grid's end, or inside each gap that is too wide.
_ADDED_POINTS = 3
# The polynomial is evaluated at this many points between the best point's neighbours, which is at most 0.02% apart.
_INTERPOLATED_POINTS = 2001


def best_sigma(mean_log_density: Callable[[Tensor], Tensor], nearest: Tensor, dimensions: int) -> float:
    """Return the bandwidth that maximises `mean_log_density`, which maps bandwidths [S] to their scores [S].

    `nearest` [m] holds some queries' squared distances to their nearest samples. At the optimum, D sigma^2 is the mean
    posterior squared distance. So it is never below the mean of all nearest distances, and in many dimensions it is
    barely above. The search starts there.
    """
    distances = _finite_values(nearest)
    start = math.sqrt(math.fsum(distances) / len(distances) / dimensions)
    if start == 0:
        raise ValueError(
            "every validation row is also a sample, so the likelihood grows without bound as sigma shrinks"
        )
    scores: dict[float, float] = {}
    points = _first_points(math.log(start), dimensions)
    while points:
        sigmas = torch.tensor(points, dtype=torch.float64, device="cpu").exp()
        scores.update(zip(points, _finite_values(mean_log_density(sigmas))))
        best = max(scores, key=scores.__getitem__)
        points = _next_points(sorted(scores), best)
    return math.exp(_interpolated_maximum(scores, best))


def _finite_values(values: Tensor) -> list[float]:
    numbers = values.tolist()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError("sigma needs at least one validation row, and all must be finite")
    return numbers


def _first_points(start: float, dimensions: int) -> list[float]:
    splittable_gap = (_ADDED_POINTS + 1) * _WIDEST_GAP  # One more pass can still narrow so wide a gap enough.
    gap = max(_NARROWEST_GAP, min(_GAP_IN_ONE_DIMENSION / math.sqrt(dimensions), splittable_gap))
    # A narrow grid is centred on the start. A wide one is for few dimensions, where the maximum lies far above it.
    points_below = _FITTED_POINTS // 2 if gap <= _WIDEST_GAP else 1
    return [start + gap * (step - points_below) for step in range(_FITTED_POINTS)]


def _next_points(grid: list[float], best: float) -> list[float]:
    """Return the points to score next. There are none once the best point has a near neighbour on each side."""
    position = grid.index(best)
    if position in (0, len(grid) - 1):
        outward = best - (grid[1] if position == 0 else grid[-2])
        return [best + outward * 2**step for step in range(_ADDED_POINTS)]
    gaps = [grid[position - 1] - best, grid[position + 1] - best]
    # The margin keeps rounding from splitting a gap that is already narrow enough.
    wide = [gap for gap in gaps if abs(gap) > 1.01 * _WIDEST_GAP]
    return [best + gap * step / (_ADDED_POINTS + 1) for gap in wide for step in range(1, _ADDED_POINTS + 1)]


def _interpolated_maximum(scores: dict[float, float], best: float) -> float:
    """Return the maximum, between the best point's neighbours, of a polynomial through the points around it."""
    grid = sorted(scores)
    position = grid.index(best)
    first = min(max(position - _FITTED_POINTS // 2, 0), len(grid) - _FITTED_POINTS)
    fitted = grid[first : first + _FITTED_POINTS]
    powers = np.vander(np.array(fitted) - best)
    polynomial = np.linalg.solve(powers, [scores[point] - scores[best] for point in fitted])
    offsets = np.linspace(grid[position - 1] - best, grid[position + 1] - best, _INTERPOLATED_POINTS)
    return best + float(offsets[np.polyval(polynomial, offsets).argmax()])
