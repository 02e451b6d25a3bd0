"""Direct differences of listed pairs, in float64."""

import triton
import triton.language as tl
from lapgan_fast.kernels.parzen import NO_COST


@triton.jit
def refine(
    x: tl.tensor,
    y: tl.tensor,
    i: tl.tensor,  # [pairs], with j; or both None, for row p of y against row p // group of x
    j: tl.tensor,
    out: tl.tensor,  # [pairs], float64: |x[i] - y[j]|^2
    pairs: tl.tensor,
    group: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    PAIRS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program computes the squared distances of PAIRS pairs."""
    pair = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    if i is None:
        query = pair // group
        sample = pair
    else:
        query = tl.load(i + pair, pair < pairs, 0)
        sample = tl.load(j + pair, pair < pairs, 0)
    distance = _squared_distances(x + query * x_stride, y + sample * y_stride, pair < pairs, depth, DEPTH)
    tl.store(out + pair, distance, pair < pairs)


@triton.jit
def refine_candidates(
    x: tl.tensor,
    y: tl.tensor,
    cost: tl.tensor,  # [queries, group]: some of the costs that parzen._find_candidates gives
    band: tl.tensor,  # [queries, group]: the band of each
    j: tl.tensor,  # [queries, group]: gets each one's sample
    out: tl.tensor,  # [queries, group], float64: gets its squared distance, or infinity if the band had no candidate
    pairs: tl.tensor,
    group: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    SAMPLES: tl.constexpr,  # in a band
    PAIRS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Recover each candidate's sample from the lowest bits of its cost, and compute its squared distance."""
    pair = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    tagged = tl.load(cost + pair, pair < pairs, NO_COST)
    exists = tagged < NO_COST
    in_band = tagged.to(tl.int32, bitcast=True) & (SAMPLES - 1)
    sample = tl.where(exists, tl.load(band + pair, pair < pairs, 0) * SAMPLES + in_band, 0)
    query = pair // group
    distance = _squared_distances(x + query * x_stride, y + sample * y_stride, exists, depth, DEPTH)
    tl.store(j + pair, sample, pair < pairs)
    tl.store(out + pair, tl.where(exists, distance, float("inf")), pair < pairs)


@triton.jit
def _squared_distances(
    x_rows: tl.tensor, y_rows: tl.tensor, wanted: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Return float64 squared distances [PAIRS], from the addresses of each pair's two rows."""
    squares = tl.zeros((wanted.shape[0], DEPTH), tl.float64)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        inside = wanted[:, None] & (k < depth)[None, :]
        difference = tl.load(x_rows[:, None] + k[None, :], inside, 0).to(tl.float64)
        difference -= _widened(tl.load(y_rows[:, None] + k[None, :], inside, 0))
        squares += difference * difference
    return tl.sum(squares, 1)


@triton.jit
def _widened(values: tl.tensor) -> tl.tensor:
    """Convert values to float64. Half types and bytes go through float32, which holds them exactly."""
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values.to(tl.float64)


@triton.jit
def weighted_displacement(
    x: tl.tensor,
    y: tl.tensor,
    i: tl.tensor,  # [runs]
    starts: tl.tensor,  # [runs + 1]
    j: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,  # [runs, depth], float64: the sum over each run's pairs of weight * (y[j] - x[i])
    depth: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    PAIRS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A run is the pairs from starts[r] to starts[r + 1]. One program sums DEPTH columns of it, with no atomics."""
    program = tl.program_id(0)
    tiles_across = tl.cdiv(depth, DEPTH)
    run = (program // tiles_across).to(tl.int64)
    k = program % tiles_across * DEPTH + tl.arange(0, DEPTH)
    origin = _widened(tl.load(x + tl.load(i + run) * x_stride + k, k < depth, 0))
    total = tl.zeros((PAIRS, DEPTH), tl.float64)
    start = tl.load(starts + run)
    end = tl.load(starts + run + 1)
    while start < end:
        pair = start + tl.arange(0, PAIRS)
        rows = y + tl.load(j + pair, pair < end, 0)[:, None] * y_stride
        inside = (pair < end)[:, None] & (k < depth)[None, :]
        targets = _widened(tl.load(rows + k[None, :], inside, 0))
        total += tl.load(weight + pair, pair < end, 0)[:, None] * (targets - origin[None, :])
        start += PAIRS
    tl.store(out + run * depth + k, tl.sum(total, 0), k < depth)
