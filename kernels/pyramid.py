"""One pyramid step, for any table, type and layout. Transposed tables make it the adjoint; scores make it the loss.

A program takes COLUMNS columns of LANES strips of rows. Going down a strip, it keeps the last ROW_TAPS source rows,
already mixed along the row, in registers, so each is read once. Strips run on through planes, so that small planes
fill a tile too.
"""

# mypy: disable-error-code="assignment"
# Tuples grow as Triton unrolls the loops.

import triton
import triton.language as tl

# Told of no alignment, Triton gives neighbouring columns to neighbouring threads, which is what gathers need.
_UNALIGNED = ["source", "base", "mask", "target", "gain", "scores"]
_SIZES = ["source_outer", "source_inner", "source_row", "base_outer", "base_inner", "base_row", "mask_outer"]
_SIZES += ["mask_inner", "mask_row", "planes", "inner_planes", "source_height", "height", "width", "strip"]


@triton.jit
def _across(
    start: tl.tensor,  # [LANES, COLUMNS], the first input of each output
    wanted: tl.tensor,  # [LANES]
    length: tl.tensor,  # [COLUMNS]
    weights: tl.tensor,  # a tuple of [COLUMNS] for each tap, or where there are too many the addresses of the first
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    real: tl.constexpr,
) -> tl.tensor:
    """One source row for each lane, mixed along the row. Padding is never read, so it cannot spread a NaN."""
    mixed = tl.zeros(start.shape, real)
    if KEPT:
        for k in tl.static_range(TAPS):
            taken = tl.load(start + k * CHANNELS, wanted[:, None] & (k < length)[None, :], 0)
            mixed += weights[k][None, :] * taken.to(real)
    else:
        for k in range(TAPS):
            taken = tl.load(start + k * CHANNELS, wanted[:, None] & (k < length)[None, :], 0)
            mixed += tl.load(weights + k)[None, :] * taken.to(real)
    return mixed


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_UNALIGNED)
def step(
    source: tl.tensor,
    base: tl.tensor,  # or None, as may be the next four
    mask: tl.tensor,
    target: tl.tensor,  # dense
    gain: tl.tensor,
    scores: tl.tensor,  # one for each program, in the type of the arithmetic
    row_spans: tl.tensor,  # [height, 2]: the first input and the number of them
    row_weights: tl.tensor,  # [height, ROW_TAPS], in the type of the arithmetic
    column_spans: tl.tensor,
    column_weights: tl.tensor,
    source_outer: tl.tensor,  # strides
    source_inner: tl.tensor,
    source_row: tl.tensor,
    base_outer: tl.tensor,
    base_inner: tl.tensor,
    base_row: tl.tensor,
    mask_outer: tl.tensor,
    mask_inner: tl.tensor,
    mask_row: tl.tensor,
    planes: tl.tensor,
    inner_planes: tl.tensor,
    source_height: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,  # elements in a target row, channels included
    strip: tl.tensor,  # its rows
    a: tl.float64,
    b: tl.float64,
    weight: tl.float64,
    CHANNELS: tl.constexpr,
    ROW_TAPS: tl.constexpr,
    COLUMN_TAPS: tl.constexpr,
    ADVANCE: tl.constexpr,  # the most that a row's first input lies past the one before; None to keep no rows
    LOWEST: tl.constexpr,  # With HIGHEST, the range of an integer target. Both are None for floats.
    HIGHEST: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    real: tl.constexpr = row_weights.dtype.element_ty
    KEPT: tl.constexpr = ADVANCE is not None
    program, tiles_across, strips = tl.program_id(0), tl.cdiv(width, COLUMNS), tl.cdiv(height, strip)
    lane = (program // tiles_across).to(tl.int64) * LANES + tl.arange(0, LANES)
    plane, top = lane // strips, (lane % strips).to(tl.int32) * strip
    outer, inner, in_planes = plane // inner_planes, plane % inner_planes, plane < planes
    x = (program % tiles_across).to(width.dtype) * COLUMNS + tl.arange(0, COLUMNS)
    column = (tl.minimum(x, width - 1) // CHANNELS).to(tl.int64)

    length, weights = tl.load(column_spans + 2 * column + 1), column_weights + column * COLUMN_TAPS
    first_x = tl.load(column_spans + 2 * column).to(tl.int64) * CHANNELS + x % CHANNELS
    corner = (source + outer * source_outer + inner * source_inner)[:, None] + first_x[None, :]
    if KEPT:
        taps, window, at = (), (), tl.load(row_spans + 2 * top).to(tl.int64)
        for k in tl.static_range(COLUMN_TAPS):
            taps = taps + (tl.load(weights + k),)  # noqa: RUF005 (Triton cannot unpack)
        for k in tl.static_range(ROW_TAPS):
            start, wanted = corner + ((at + k) * source_row)[:, None], in_planes & (at + k < source_height)
            window = window + (_across(start, wanted, length, taps, CHANNELS, COLUMN_TAPS, KEPT, real),)  # noqa: RUF005

    magnitudes = tl.zeros((LANES, COLUMNS), real)
    for down in range(strip):
        row = tl.minimum(top + down, height - 1).to(tl.int64)
        inside = (in_planes & (top + down < height))[:, None] & (x < width)[None, :]
        if base is not None:
            added = tl.load((base + outer * base_outer + inner * base_inner + row * base_row)[:, None] + x, inside, 0)
        first, rows = tl.load(row_spans + 2 * row), tl.load(row_spans + 2 * row + 1)
        value = tl.zeros((LANES, COLUMNS), real)
        if KEPT:
            for _ in tl.static_range(ADVANCE):
                moves = at < first
                start = corner + ((at + ROW_TAPS) * source_row)[:, None]
                wanted = moves & in_planes & (at + ROW_TAPS < source_height)
                longer = window + (_across(start, wanted, length, taps, CHANNELS, COLUMN_TAPS, KEPT, real),)  # noqa: RUF005
                moved = ()
                for k in tl.static_range(ROW_TAPS):
                    moved = moved + (tl.where(moves[:, None], longer[k + 1], longer[k]),)  # noqa: RUF005
                window, at = moved, at + moves
            for k in tl.static_range(ROW_TAPS):
                share = tl.load(row_weights + row * ROW_TAPS + k)[:, None]
                value = tl.where((k < rows)[:, None], value + share * window[k], value)
        else:
            for k in range(ROW_TAPS):
                start, wanted = corner + ((first.to(tl.int64) + k) * source_row)[:, None], in_planes & (k < rows)
                mixed = _across(start, wanted, length, weights, CHANNELS, COLUMN_TAPS, KEPT, real)
                value += tl.load(row_weights + row * ROW_TAPS + k)[:, None] * mixed

        if LOWEST is not None:  # The nudge settles ties that weights like 1/3 blur.
            value = tl.floor(value + tl.full((), 0.5 + 2**-30, real))
        value *= tl.full((), b, real)
        if base is not None:
            value += tl.full((), a, real) * added.to(real)
        if gain is not None:
            value *= tl.load(gain).to(real)
        counts = inside.to(real)
        if mask is not None:
            starts = mask + outer * mask_outer + inner * mask_inner + row * mask_row
            counts = tl.load(starts[:, None] + x, inside, 0).to(real)
        if mask is not None or scores is not None:
            value = tl.where(counts != 0, value, 0)
        if scores is not None:
            magnitudes += tl.abs(counts * value)
            value = tl.where(value > 0, counts, tl.where(value < 0, -counts, 0))
        if LOWEST is not None:
            value = tl.minimum(tl.maximum(value, LOWEST), HIGHEST)
        if target is not None:
            tl.store((target + (plane * height + row) * width)[:, None] + x, value.to(target.dtype.element_ty), inside)
    if scores is not None:
        tl.store(scores + program, tl.sum(magnitudes) * tl.full((), weight, real))
