"""Products as exact as float32's, from three float16 products on tensor cores."""

import triton
import triton.language as tl


@triton.jit
def _centred(row: tl.tensor, centre: tl.tensor, k: tl.tensor, depth: tl.tensor) -> tl.tensor:
    values = tl.load(row + k[None, :], (k < depth)[None, :], 0).to(tl.float32)
    if centre is not None:
        values -= tl.load(centre + k, k < depth, 0)[None, :]
    return values


@triton.jit
def split(
    values: tl.tensor,  # [rows, depth], of any type
    centre: tl.tensor,  # [depth] or None
    halves: tl.tensor,  # [rows, 2, padded], float16: the leading bits of (values - centre) / scale, and the next ones
    scales: tl.tensor,  # [rows]: powers of two, which bring a row's largest value just under 2^15
    norms: tl.tensor,  # [rows], float64: |values - centre|^2
    rows: tl.tensor,
    depth: tl.tensor,
    padded: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    source = values + tl.minimum(row, rows - 1)[:, None] * stride
    largest, squares = tl.zeros((ROWS, DEPTH), tl.float32), tl.zeros((ROWS, DEPTH), tl.float64)
    for start in range(0, depth, DEPTH):
        centred = _centred(source, centre, start + tl.arange(0, DEPTH), depth)
        largest = tl.maximum(largest, tl.abs(centred))
        squares += centred.to(tl.float64) * centred.to(tl.float64)
    exponent = tl.maximum(tl.max(largest, 1).to(tl.int32, bitcast=True) >> 23 & 255, 15)
    tl.store(scales + row, (exponent - 14 << 23).to(tl.float32, bitcast=True), row < rows)
    tl.store(norms + row, tl.sum(squares, 1), row < rows)
    inverse = (268 - exponent << 23).to(tl.float32, bitcast=True)
    for start in range(0, padded, DEPTH):
        k = start + tl.arange(0, DEPTH)
        scaled = _centred(source, centre, k, depth) * inverse[:, None]
        high = scaled.to(tl.float16)
        place, inside = halves + 2 * row[:, None] * padded + k[None, :], (row < rows)[:, None] & (k < padded)[None, :]
        tl.store(place, high, inside)
        tl.store(place + padded, (scaled - high.to(tl.float32)).to(tl.float16), inside)


@triton.jit
def product(
    left: tl.tensor,  # the halves and the scales of each side, from `split`
    left_scales: tl.tensor,
    right: tl.tensor,
    right_scales: tl.tensor,
    out: tl.tensor,  # [rows, columns]: left @ right.T
    rows: tl.tensor,
    columns: tl.tensor,
    padded: tl.tensor,  # a multiple of DEPTH
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    program, tiles_across = tl.program_id(0), tl.cdiv(columns, COLUMNS)
    row = (program // tiles_across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (program % tiles_across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # Indices past the end repeat the last, so loads need no mask.
    i, j = tl.minimum(row, rows - 1), tl.minimum(column, columns - 1)
    ours = left + 2 * i[:, None] * padded + tl.arange(0, DEPTH)[None, :]
    theirs = right + 2 * j[None, :] * padded + tl.arange(0, DEPTH)[:, None]
    negated = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, padded, DEPTH):
        our_high, their_high = tl.load(ours + start), tl.load(theirs + start)
        part = tl.dot(tl.load(ours + (padded + start)), their_high)
        part = tl.dot(our_high, tl.load(theirs + (padded + start)), part)
        # An addition would be folded into the tensor cores' accumulator, which rounds toward zero every time.
        negated -= tl.dot(our_high, their_high, part)
    result = negated * (-tl.load(left_scales + i)[:, None] * tl.load(right_scales + j)[None, :])
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None] * columns + column[None, :], result, inside)
