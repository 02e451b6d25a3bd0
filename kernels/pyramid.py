"""One pyramid step, for any table, type and layout. lapgan_fast/pyramid/programs.py defines a step and its terms.

A program takes COLUMNS columns of LANES strips of rows. Going down a strip, it keeps the last ROW_TAPS source rows,
already mixed along the row, in registers, so each is read once. Strips run on through planes, so that small planes
fill a tile too. A volume's layers count as planes, whose source rows are each mixed from several layers.

Each of the three axes has a table, given by its spans, weights, seam, repeats, TAPS, PERIOD and ADVANCE. Table in
lapgan_fast/pyramid/tables.py explains them.
"""

# mypy: disable-error-code="assignment"
# Tuples grow as Triton unrolls the loops.

import triton
import triton.language as tl

# Told of no alignment, Triton gives neighbouring columns to neighbouring threads, which is what gathers need.
_UNALIGNED = ["source", "base", "mask", "target", "grad_loss", "scores"]
_INDICES = ("outer", "inner", "layer", "row")
# Triton would otherwise compile the kernel again whenever one of these became 1 or a multiple of 16.
_SIZES = [f"{operand}_{index}" for operand in ("source", "base", "mask", "target") for index in _INDICES]
_SIZES += [f"{axis}_{field}" for axis in ("layer", "row", "column") for field in ("seam", "repeats")]
_SIZES += [
    "grad_loss_outer",
    "scores_outer",
    "planes",
    "inner_images",
    "depth",
    "source_height",
    "height",
    "width",
    "strip",
]


@triton.jit
def _table_row(
    spans: tl.tensor,
    output: tl.tensor,
    seam: tl.tensor,
    repeats: tl.tensor,
    PERIOD: tl.constexpr,
    ADVANCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return an output's row among the table's stored ones, its first input, and the number of its inputs."""
    skipped = tl.minimum(tl.maximum(output - seam, 0) >> (PERIOD - 1), repeats)  # The shift divides by 1 or 2.
    stored = output - skipped * PERIOD
    return stored, tl.load(spans + 2 * stored) + skipped * ADVANCE, tl.load(spans + 2 * stored + 1)


@triton.jit
def _mix_columns(
    start: tl.tensor,  # [LANES, COLUMNS], the first input of each output
    wanted: tl.tensor,  # [LANES]
    length: tl.tensor,  # [COLUMNS]
    weights: tl.tensor,  # a tuple of [COLUMNS] for each tap, or where there are too many the addresses of the first
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    KEEPS_ROWS: tl.constexpr,
    compute_dtype: tl.constexpr,
) -> tl.tensor:
    """Return one source row for each lane, mixed along the row. Padding is never read, so it cannot spread a NaN."""
    mixed = tl.zeros(start.shape, compute_dtype)
    if KEEPS_ROWS:
        for k in tl.static_range(TAPS):
            taken = tl.load(start + k * CHANNELS, wanted[:, None] & (k < length)[None, :], 0)
            mixed += weights[k][None, :] * taken.to(compute_dtype)
    else:
        for k in range(TAPS):
            taken = tl.load(start + k * CHANNELS, wanted[:, None] & (k < length)[None, :], 0)
            mixed += tl.load(weights + k)[None, :] * taken.to(compute_dtype)
    return mixed


@triton.jit
def _source_row(
    start: tl.tensor,
    wanted: tl.tensor,
    across: tl.tensor,  # the length and the weights, as `_mix_columns` takes them
    layers: tl.tensor,  # their number [LANES], the addresses of their first weights [LANES], and their stride
    CHANNELS: tl.constexpr,
    LAYER_TAPS: tl.constexpr,
    TAPS: tl.constexpr,
    KEEPS_ROWS: tl.constexpr,
    compute_dtype: tl.constexpr,
) -> tl.tensor:
    """Do as `_mix_columns` does, and for a volume mix the layers too."""
    length, weights = across
    if LAYER_TAPS is None:
        mixed = _mix_columns(start, wanted, length, weights, CHANNELS, TAPS, KEEPS_ROWS, compute_dtype)
    else:
        count, layer_taps, stride = layers
        mixed = tl.zeros(start.shape, compute_dtype)
        for k in range(LAYER_TAPS):
            layer = _mix_columns(
                start, wanted & (k < count), length, weights, CHANNELS, TAPS, KEEPS_ROWS, compute_dtype
            )
            mixed += tl.load(layer_taps + k)[:, None] * layer
            start += stride
    return mixed


@triton.jit
def _finish(value: tl.tensor, mask: tl.tensor, epsilon: tl.tensor, FINISH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the target's value and the penalty. FINISH is the lower-case name of a Finish in programs.py."""
    penalty = tl.zeros_like(value)
    if FINISH == "l1":
        penalty = tl.abs(value)
        value = tl.where(value > 0, 1, tl.where(value < 0, -1, 0)).to(value.dtype)
    if FINISH == "l2":
        penalty = value * value
        value = 2 * value
    if FINISH == "charbonnier":
        penalty = tl.sqrt(value * value + epsilon * epsilon)
        value = value / penalty
    if mask is not None:
        value = tl.where(mask != 0, value if FINISH == "holes" else mask * value, 0)
        penalty = tl.where(mask != 0, mask * penalty, 0)
    return value, penalty


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_UNALIGNED)
def step(
    source: tl.tensor,
    base: tl.tensor,  # or None, as may be the next four
    mask: tl.tensor,
    target: tl.tensor,
    grad_loss: tl.tensor,
    scores: tl.tensor,  # for each outer index, one for each strip and tile, in the type of the arithmetic
    layer_spans: tl.tensor,  # [stored rows, 2]: the first input and the number of them
    layer_weights: tl.tensor,  # [stored rows, LAYER_TAPS], in the type of the arithmetic
    layer_seam: tl.tensor,
    layer_repeats: tl.tensor,
    row_spans: tl.tensor,
    row_weights: tl.tensor,
    row_seam: tl.tensor,
    row_repeats: tl.tensor,
    column_spans: tl.tensor,
    column_weights: tl.tensor,
    column_seam: tl.tensor,
    column_repeats: tl.tensor,
    source_outer: tl.tensor,  # strides
    source_inner: tl.tensor,
    source_layer: tl.tensor,
    source_row: tl.tensor,
    base_outer: tl.tensor,
    base_inner: tl.tensor,
    base_layer: tl.tensor,
    base_row: tl.tensor,
    mask_outer: tl.tensor,
    mask_inner: tl.tensor,
    mask_layer: tl.tensor,
    mask_row: tl.tensor,
    target_outer: tl.tensor,
    target_inner: tl.tensor,
    target_layer: tl.tensor,
    target_row: tl.tensor,
    grad_loss_outer: tl.tensor,
    scores_outer: tl.tensor,
    planes: tl.tensor,  # all the target's layers
    inner_images: tl.tensor,
    depth: tl.tensor,
    source_height: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,  # elements in a target row, channels included
    strip: tl.tensor,  # the rows of a strip
    base_scale: tl.float64,
    product_scale: tl.float64,
    weight: tl.float64,
    epsilon: tl.float64,
    CHANNELS: tl.constexpr,
    CHANNELS_PER_MASK_VALUE: tl.constexpr,
    LAYER_TAPS: tl.constexpr,  # None where source and target have one layer, which is taken as it is
    LAYER_PERIOD: tl.constexpr,
    LAYER_ADVANCE: tl.constexpr,
    ROW_TAPS: tl.constexpr,
    ROW_PERIOD: tl.constexpr,
    ROW_ADVANCE: tl.constexpr,
    COLUMN_TAPS: tl.constexpr,
    COLUMN_PERIOD: tl.constexpr,
    COLUMN_ADVANCE: tl.constexpr,
    WINDOW_MOVES: tl.constexpr,  # the most that a row's first input lies past the one before; None to keep no rows
    FINISH: tl.constexpr,
    LOWEST: tl.constexpr,  # With HIGHEST, the range of an integer target. Both are None for floats.
    HIGHEST: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    compute_dtype: tl.constexpr = row_weights.dtype.element_ty
    KEEPS_ROWS: tl.constexpr = WINDOW_MOVES is not None

    # Find each lane's strip, and this program's columns.
    program = tl.program_id(0)
    tiles_across = tl.cdiv(width, COLUMNS)
    strips = tl.cdiv(height, strip)
    lane = (program // tiles_across).to(tl.int64) * LANES + tl.arange(0, LANES)
    plane = lane // strips
    top = (lane % strips).to(tl.int32) * strip
    in_planes = plane < planes
    image = plane
    layer = 0
    if LAYER_TAPS is not None:
        image, layer = plane // depth, plane % depth
    outer, inner = image // inner_images, image % inner_images
    x = (program % tiles_across).to(width.dtype) * COLUMNS + tl.arange(0, COLUMNS)

    # The columns' and the layers' weights are the same all the way down a strip.
    column = tl.minimum(x, width - 1) // CHANNELS
    stored, first_x, length = _table_row(
        column_spans, column, column_seam, column_repeats, COLUMN_PERIOD, COLUMN_ADVANCE
    )
    weights = column_weights + stored * COLUMN_TAPS
    origin = source + outer * source_outer + inner * source_inner
    layers = 0
    if LAYER_TAPS is not None:
        stored_layer, first_layer, count = _table_row(
            layer_spans, layer, layer_seam, layer_repeats, LAYER_PERIOD, LAYER_ADVANCE
        )
        origin += first_layer.to(tl.int64) * source_layer
        layers = (count, layer_weights + stored_layer * LAYER_TAPS, source_layer)
    corner = origin[:, None] + (first_x.to(tl.int64) * CHANNELS + x % CHANNELS)[None, :]
    across = (length, weights)
    if KEEPS_ROWS:  # Fill the window with the source rows of the strip's first output.
        taps = ()
        window = ()
        window_top = _table_row(row_spans, top, row_seam, row_repeats, ROW_PERIOD, ROW_ADVANCE)[1]
        for k in tl.static_range(COLUMN_TAPS):
            taps = taps + (tl.load(weights + k),)  # noqa: RUF005 (Triton cannot unpack)
        across = (length, taps)
        for k in tl.static_range(ROW_TAPS):
            start = corner + ((window_top + k).to(tl.int64) * source_row)[:, None]
            wanted = in_planes & (window_top + k < source_height)
            mixed = _source_row(
                start, wanted, across, layers, CHANNELS, LAYER_TAPS, COLUMN_TAPS, KEEPS_ROWS, compute_dtype
            )
            window = window + (mixed,)  # noqa: RUF005

    if base is not None:
        base_origin = base + outer * base_outer + inner * base_inner + layer * base_layer
    if target is not None:
        target_origin = target + outer * target_outer + inner * target_inner + layer * target_layer
    if grad_loss is not None:
        grad = tl.load(grad_loss + outer * grad_loss_outer, in_planes, 0)[:, None]
    penalties = tl.zeros((LANES, COLUMNS), compute_dtype)
    for down in range(strip):
        y = tl.minimum(top + down, height - 1)
        row = y.to(tl.int64)
        inside = (in_planes & (top + down < height))[:, None] & (x < width)[None, :]
        if base is not None:
            added = tl.load((base_origin + row * base_row)[:, None] + x, inside, 0)
        stored_row, first, rows = _table_row(row_spans, y, row_seam, row_repeats, ROW_PERIOD, ROW_ADVANCE)
        value = tl.zeros((LANES, COLUMNS), compute_dtype)
        if KEEPS_ROWS:
            # Move each lane's window down, a row at a time, until it starts at this output's first input.
            for _ in tl.static_range(WINDOW_MOVES):
                moves = window_top < first
                start = corner + ((window_top + ROW_TAPS).to(tl.int64) * source_row)[:, None]
                wanted = moves & in_planes & (window_top + ROW_TAPS < source_height)
                mixed = _source_row(
                    start, wanted, across, layers, CHANNELS, LAYER_TAPS, COLUMN_TAPS, KEEPS_ROWS, compute_dtype
                )
                longer = window + (mixed,)  # noqa: RUF005
                moved = ()
                for k in tl.static_range(ROW_TAPS):
                    moved = moved + (tl.where(moves[:, None], longer[k + 1], longer[k]),)  # noqa: RUF005
                window = moved
                window_top = window_top + moves
            for k in tl.static_range(ROW_TAPS):
                row_weight = tl.load(row_weights + stored_row * ROW_TAPS + k)[:, None]
                value = tl.where((k < rows)[:, None], value + row_weight * window[k], value)
        else:
            for k in range(ROW_TAPS):
                start = corner + ((first.to(tl.int64) + k) * source_row)[:, None]
                wanted = in_planes & (k < rows)
                mixed = _source_row(
                    start, wanted, across, layers, CHANNELS, LAYER_TAPS, COLUMN_TAPS, KEEPS_ROWS, compute_dtype
                )
                value += tl.load(row_weights + stored_row * ROW_TAPS + k)[:, None] * mixed

        if LOWEST is not None:
            # Weights such as 1/3 can leave an exact tie a little below one half. Adding 2^-30 still rounds it up.
            value = tl.floor(value + tl.full((), 0.5 + 2**-30, compute_dtype))
        value *= tl.full((), product_scale, compute_dtype)
        if base is not None:
            value += tl.full((), base_scale, compute_dtype) * added.to(compute_dtype)
        if grad_loss is not None:
            value *= grad
        mask_values = None
        if mask is not None:
            mask_starts = mask + outer * mask_outer + inner * mask_inner + layer * mask_layer + row * mask_row
            mask_values = tl.load(mask_starts[:, None] + x // CHANNELS_PER_MASK_VALUE, inside, 0).to(compute_dtype)
        value, penalty = _finish(value, mask_values, tl.full((), epsilon, compute_dtype), FINISH)
        if scores is not None:
            penalties += tl.where(inside, penalty, 0)
        if LOWEST is not None:
            value = tl.minimum(tl.maximum(value, LOWEST), HIGHEST)
        if target is not None:
            tl.store((target_origin + row * target_row)[:, None] + x, value.to(target.dtype.element_ty), inside)
    if scores is not None:
        strip_in_item = lane - outer * inner_images * depth * strips
        place = outer * scores_outer + strip_in_item * tiles_across + program % tiles_across
        tl.store(scores + place, tl.sum(penalties, 1) * tl.full((), weight, compute_dtype), in_planes)
