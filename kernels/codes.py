"""Projected codes in the form that tensor cores take."""

import triton
import triton.language as tl


@triton.jit
def in_float16(
    head: tl.tensor,  # [rows, HEAD]
    tail: tl.tensor,  # [rows, width - HEAD]
    entries: tl.tensor,  # [rows, width], float16: the whole code, divided by its largest magnitude
    scales: tl.tensor,  # [rows]: that magnitude
    rows: tl.tensor,
    width: tl.tensor,
    LEAST_SCALE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,  # at least the width
) -> None:
    """Join the head and the tail of each code, and scale it so that float16 has the range for it."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows)[:, None] & (column < width)
    # The head's last entry is the norm of its residual. The tail describes that residual, so the entry stays zero.
    whole = tl.load(head + row[:, None] * HEAD + column, inside & (column < HEAD - 1), 0)
    whole += tl.load(tail + row[:, None] * (width - HEAD) + (column - HEAD), inside & (column >= HEAD), 0)
    scale = tl.maximum(tl.max(tl.abs(whole), 1), LEAST_SCALE)
    tl.store(scales + row, scale, row < rows)
    tl.store(entries + row[:, None] * width + column, (whole / scale[:, None]).to(tl.float16), inside)
