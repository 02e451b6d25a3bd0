"""Products on tensor cores, and direct differences in float64."""

import triton
import triton.language as tl


@triton.jit
def _high(values: tl.tensor) -> tl.tensor:
    """The nearest TF32 value."""
    return (values.to(tl.int32, bitcast=True) + 0x1000 & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def split(values: tl.tensor, high: tl.tensor, low: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    whole = tl.load(values + at, at < count)
    tl.store(high + at, _high(whole), at < count)
    tl.store(low + at, whole - _high(whole), at < count)


@triton.jit
def product(
    left: tl.tensor,  # [rows, depth], of any type
    centre: tl.tensor,  # [depth] or None
    right_high: tl.tensor,  # [columns, depth], contiguous float32, from `split`
    right_low: tl.tensor,
    out: tl.tensor,  # [rows, columns]: (left - centre) @ right.T
    norms: tl.tensor,  # [rows], float64: |left - centre|^2
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    left_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """float32 from three TF32 products. Split beforehand, the right side goes straight to the tensor cores."""
    program, tiles_across = tl.program_id(0), tl.cdiv(columns, COLUMNS)
    row = (program // tiles_across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (program % tiles_across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, DEPTH), tl.float32)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        ours = tl.load(left + row[:, None] * left_stride + k[None, :], (row < rows)[:, None] & (k < depth)[None, :], 0)
        negated = -ours.to(tl.float32)
        if centre is not None:
            negated += tl.load(centre + k, k < depth, 0)[None, :]
        place, inside = column[None, :] * depth + k[:, None], (column < columns)[None, :] & (k < depth)[:, None]
        high, theirs = _high(negated), tl.load(right_high + place, inside, 0)
        part = tl.dot(negated - high, theirs, input_precision="tf32")
        part = tl.dot(high, tl.load(right_low + place, inside, 0), part, input_precision="tf32")
        # An addition would be folded into the tensor cores' accumulator, which rounds toward zero every time.
        total -= tl.dot(high, theirs, part, input_precision="tf32")
        squares += negated * negated
    tl.store(out + row[:, None] * columns + column[None, :], total, (row < rows)[:, None] & (column < columns)[None, :])
    tl.store(norms + row, tl.sum(squares.to(tl.float64), 1), row < tl.where(program % tiles_across == 0, rows, 0))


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
def pull(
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
