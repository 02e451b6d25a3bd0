"""One pyramid step, for any table, type and layout. Transposed tables make it the adjoint; SCORE makes it the loss."""

import triton
import triton.language as tl


@triton.jit
def _row_starts(pointer: tl.tensor, outer: tl.tensor, inner: tl.tensor, row: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return (pointer + outer * strides[0] + inner * strides[1] + row * strides[2])[:, None]


@triton.jit
def step(
    source: tl.tensor,
    base: tl.tensor,  # or None, as may be the next four
    mask: tl.tensor,
    target: tl.tensor,  # dense
    gain: tl.tensor,
    scores: tl.tensor,  # float64, one for each program
    row_spans: tl.tensor,  # [height, 2]: the first input and the number of them
    row_weights: tl.tensor,  # [height, ROW_TAPS], in the type of the arithmetic
    column_spans: tl.tensor,
    column_weights: tl.tensor,
    source_strides: tl.tuple,  # outer, inner, row
    base_strides: tl.tuple,
    mask_strides: tl.tuple,
    planes: tl.tensor,
    inner_planes: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,  # elements in a target row, channels included
    a: tl.float64,
    b: tl.float64,
    weight: tl.float64,
    CHANNELS: tl.constexpr,
    ROW_TAPS: tl.constexpr,
    COLUMN_TAPS: tl.constexpr,
    LOWEST: tl.constexpr,  # With HIGHEST, the range of an integer target. Both are None for floats.
    HIGHEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes ROWS x COLUMNS outputs. Rows run on through planes, so that small planes fill a tile too."""
    real = row_weights.dtype.element_ty
    program, tiles_across = tl.program_id(0), tl.cdiv(width, COLUMNS)
    line = (program // tiles_across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x = (program % tiles_across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    plane, row, column = line // height, line % height, x // CHANNELS
    outer, inner = plane // inner_planes, plane % inner_planes
    in_rows, in_columns = plane < planes, x < width
    inside = in_rows[:, None] & in_columns[None, :]

    row_length = tl.load(row_spans + 2 * row + 1, in_rows, 0)
    column_length = tl.load(column_spans + 2 * column + 1, in_columns, 0)
    first_row = tl.load(row_spans + 2 * row).to(tl.int64)
    first_x = tl.load(column_spans + 2 * column, in_columns, 0).to(tl.int64) * CHANNELS + x % CHANNELS
    corner = _row_starts(source, outer, inner, first_row, source_strides) + first_x[None, :]
    value = tl.zeros((ROWS, COLUMNS), real)
    for across in range(COLUMN_TAPS):
        mixed, pointers = tl.zeros((ROWS, COLUMNS), real), corner + across * CHANNELS
        for down in range(ROW_TAPS):
            # Padding is never read, so it cannot spread a NaN.
            taken = tl.load(pointers, (down < row_length)[:, None] & (across < column_length)[None, :], 0)
            mixed += tl.load(row_weights + row * ROW_TAPS + down)[:, None] * taken.to(real)
            pointers += source_strides[2]
        value += tl.load(column_weights + column * COLUMN_TAPS + across, in_columns, 0)[None, :] * mixed

    if LOWEST is not None:
        value = tl.floor(value + tl.full((), 0.5 + 2**-30, real))  # The nudge settles ties that weights like 1/3 blur.
    value *= tl.full((), b, real)
    if base is not None:
        added = tl.load(_row_starts(base, outer, inner, row, base_strides) + x[None, :], inside, 0)
        value += tl.full((), a, real) * added.to(real)
    if gain is not None:
        value *= tl.load(gain).to(real)
    if scores is not None:
        share = inside.to(real)
        if mask is not None:
            share = tl.load(_row_starts(mask, outer, inner, row, mask_strides) + x[None, :], inside, 0).to(real)
        total = tl.sum(tl.abs(tl.where(share != 0, share * value, 0)))
        tl.store(scores + program, total.to(tl.float64) * tl.full((), weight, tl.float64))
        value = tl.where(value > 0, share, tl.where(value < 0, -share, 0))
    if LOWEST is not None:
        value = tl.minimum(tl.maximum(value, LOWEST), HIGHEST)
    if target is not None:
        tl.store(target + line[:, None] * width + x[None, :], value.to(target.dtype.element_ty), inside)
