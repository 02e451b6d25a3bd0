"""A checksum of each row, which tells whether prepared samples have changed."""

import triton
import triton.language as tl


@triton.jit
def checksums(
    words: tl.tensor,  # [rows, depth]: the samples' bits, as integers of at most 32 bits
    keys: tl.tensor,  # [depth], int32
    out: tl.tensor,  # [rows], int64: the sum of key * word, wrapping around
    rows: tl.tensor,
    depth: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program sums ROWS rows, DEPTH words at a time."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, DEPTH), tl.int64)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        inside = (row < rows)[:, None] & (k < depth)[None, :]
        word = tl.load(words + row[:, None] * stride + k[None, :], inside, 0).to(tl.int64)
        key = tl.load(keys + k, k < depth, 0).to(tl.int64)
        total += word * key[None, :]
    tl.store(out + row, tl.sum(total, 1), row < rows)
