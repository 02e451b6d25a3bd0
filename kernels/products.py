"""Products as exact as float32's, from three float16 products on tensor cores.

Each row is scaled and split into a high and a low float16 part. A product is then high * high + high * low +
low * high. The fourth term, low * low, is too small to matter.
"""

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
    """Read each row twice: once for its scale and its norm, and once to split it. The padding gets zeros."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    source = values + tl.minimum(row, rows - 1)[:, None] * stride
    largest = tl.zeros((ROWS, DEPTH), tl.float32)
    squares = tl.zeros((ROWS, DEPTH), tl.float64)
    for start in range(0, depth, DEPTH):
        centred = _centred(source, centre, start + tl.arange(0, DEPTH), depth)
        largest = tl.maximum(largest, tl.abs(centred))
        squares += centred.to(tl.float64) * centred.to(tl.float64)
    # A float32 holds its exponent plus 127 above its 23 bits of mantissa. The scale's exponent is 14 less than the
    # largest value's, and the floor of 15 keeps the scale a normal number.
    biased_exponent = (tl.max(largest, 1).to(tl.int32, bitcast=True) >> 23) & 255
    scale_exponent = tl.maximum(biased_exponent, 15) - 14
    tl.store(scales + row, (scale_exponent << 23).to(tl.float32, bitcast=True), row < rows)
    tl.store(norms + row, tl.sum(squares, 1), row < rows)
    inverse = ((2 * 127 - scale_exponent) << 23).to(tl.float32, bitcast=True)
    for start in range(0, padded, DEPTH):
        k = start + tl.arange(0, DEPTH)
        scaled = _centred(source, centre, k, depth) * inverse[:, None]
        high = scaled.to(tl.float16)
        address = halves + 2 * row[:, None] * padded + k[None, :]
        inside = (row < rows)[:, None] & (k < padded)[None, :]
        tl.store(address, high, inside)
        low = (scaled - high.to(tl.float32)).to(tl.float16)
        tl.store(address + padded, low, inside)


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
    """Each program computes one tile [ROWS, COLUMNS] of the result."""
    program = tl.program_id(0)
    tiles_across = tl.cdiv(columns, COLUMNS)
    row = (program // tiles_across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (program % tiles_across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # Indices past the end repeat the last, so loads need no mask.
    i = tl.minimum(row, rows - 1)
    j = tl.minimum(column, columns - 1)
    left_tile = left + 2 * i[:, None] * padded + tl.arange(0, DEPTH)[None, :]
    right_tile = right + 2 * j[None, :] * padded + tl.arange(0, DEPTH)[:, None]
    negated = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, padded, DEPTH):
        left_high = tl.load(left_tile + start)
        right_high = tl.load(right_tile + start)
        left_low = tl.load(left_tile + (padded + start))
        small_terms = tl.dot(left_low, right_high)
        right_low = tl.load(right_tile + (padded + start))
        small_terms = tl.dot(left_high, right_low, small_terms)
        # The compiler would fold an addition into the tensor cores' accumulator, which rounds toward zero every time.
        # It leaves a subtraction alone, so the sum is kept negated.
        negated -= tl.dot(left_high, right_high, small_terms)
    result = negated * (-tl.load(left_scales + i)[:, None] * tl.load(right_scales + j)[None, :])
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None] * columns + column[None, :], result, inside)
