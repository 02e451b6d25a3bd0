"""Direct differences of listed pairs, in float64."""

import triton
import triton.language as tl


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
    pair = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    if i is None:
        query, sample = pair // group, pair
    else:
        query, sample = tl.load(i + pair, pair < pairs, 0), tl.load(j + pair, pair < pairs, 0)
    squares = tl.zeros((PAIRS, DEPTH), tl.float64)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        inside = (pair < pairs)[:, None] & (k < depth)[None, :]
        difference = tl.load(x + query[:, None] * x_stride + k[None, :], inside, 0).to(tl.float64)
        difference -= _widened(tl.load(y + sample[:, None] * y_stride + k[None, :], inside, 0))
        squares += difference * difference
    tl.store(out + pair, tl.sum(squares, 1), pair < pairs)


@triton.jit
def _widened(values: tl.tensor) -> tl.tensor:
    """Half types and bytes reach float64 through float32."""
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
    """A run belongs to one program, so there are no atomics."""
    program, tiles_across = tl.program_id(0), tl.cdiv(depth, DEPTH)
    run = (program // tiles_across).to(tl.int64)
    k = program % tiles_across * DEPTH + tl.arange(0, DEPTH)
    origin = _widened(tl.load(x + tl.load(i + run) * x_stride + k, k < depth, 0))
    total = tl.zeros((PAIRS, DEPTH), tl.float64)
    start, end = tl.load(starts + run), tl.load(starts + run + 1)
    while start < end:
        pair = start + tl.arange(0, PAIRS)
        rows = y + tl.load(j + pair, pair < end, 0)[:, None] * y_stride
        others = _widened(tl.load(rows + k[None, :], (pair < end)[:, None] & (k < depth)[None, :], 0))
        total += tl.load(weight + pair, pair < end, 0)[:, None] * (others - origin[None, :])
        start += PAIRS
    tl.store(out + run * depth + k, tl.sum(total, 0), k < depth)
