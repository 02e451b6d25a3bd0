"""Turning marks into a list of pairs, and summing the terms of that list.

A mark is one bit for each pair, in int32 words [queries, words]. The list is in the order of queries and then samples.
"""

import triton
import triton.language as tl


@triton.jit
def _popcount(bits: tl.tensor) -> tl.tensor:
    """Count the set bits of each int32, in pairs, nibbles and then bytes. The interpreter has no such instruction."""
    bits = (bits & 0x55555555) + ((bits >> 1) & 0x55555555)
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    bits = (bits & 0x0F0F0F0F) + ((bits >> 4) & 0x0F0F0F0F)
    return (bits * 0x01010101) >> 24  # The product adds all four bytes into the highest.


@triton.jit
def count(
    marks: tl.tensor,
    counts: tl.tensor,
    queries: tl.tensor,
    words: tl.tensor,
    QUERIES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Fill `counts` [queries] with the number of each query's marks."""
    query = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    found = tl.zeros((QUERIES, WORDS), tl.int32)
    for start in range(0, words, WORDS):
        word = start + tl.arange(0, WORDS)[None, :]
        inside = (query < queries)[:, None] & (word < words)
        found += _popcount(tl.load(marks + query[:, None] * words + word, inside, 0))
    tl.store(counts + query, tl.sum(found, 1).to(tl.int64), query < queries)


@triton.jit
def expand(
    marks: tl.tensor,
    ends: tl.tensor,  # [queries]: the running total of the counts
    i: tl.tensor,  # [pairs], with j: the list from its entry `first` on
    j: tl.tensor,
    first: tl.tensor,
    pairs: tl.tensor,
    queries: tl.tensor,
    words: tl.tensor,
    QUERIES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Write the indices of `pairs` marked pairs, from position `first` of the whole list on."""
    query = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    # Where each query's next pair goes in i and j. It is negative for a pair that comes before `first`.
    next_position = (tl.load(ends + query - 1, (query > 0) & (query < queries), 0) - first).to(tl.int32)
    wanted = (query < queries) & (next_position < pairs) & (tl.load(ends + query, query < queries, 0) > first)
    for start in range(0, words, WORDS):
        word = start + tl.arange(0, WORDS)[None, :]
        bits = tl.load(marks + query[:, None] * words + word, wanted[:, None] & (word < words), 0)
        counts = _popcount(bits)
        position = next_position[:, None] + tl.cumsum(counts, 1) - counts
        # Each turn lists the lowest set bit of every word, and clears it.
        for _ in range(tl.max(counts)):
            inside = (bits != 0) & (position >= 0) & (position < pairs)
            tl.store(i + position, query[:, None], inside)
            lowest_bit = _popcount(~bits & (bits - 1))
            tl.store(j + position, (32 * word + lowest_bit).to(tl.int64), inside)
            bits &= bits - 1
            position += 1
        next_position += tl.sum(counts, 1)


@triton.jit
def _load_terms(row: tl.tensor, position: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(row + position, position < end[:, None], -float("inf"))


@triton.jit
def sum_listed(
    terms: tl.tensor,  # [sigmas, pairs], float64: those of the list from its entry `first` on
    ends: tl.tensor,  # [queries]: where each query's pairs end in the whole list
    peak: tl.tensor,  # [sigmas, queries], float64: each query's largest term
    total: tl.tensor,  # [sigmas, queries], float64: its sum of exp(term - peak)
    first: tl.tensor,
    pairs: tl.tensor,
    queries: tl.tensor,
    QUERIES: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Each program reads the terms of QUERIES queries at one bandwidth twice: for their peaks, and for their sums."""
    program = tl.program_id(0)
    tiles_across = tl.cdiv(queries, QUERIES)
    sigma = (program // tiles_across).to(tl.int64)
    query = program % tiles_across * QUERIES + tl.arange(0, QUERIES)
    start = tl.maximum(tl.load(ends + query - 1, (query > 0) & (query < queries), 0) - first, 0)
    end = tl.minimum(tl.load(ends + query, query < queries, 0) - first, pairs)
    row = terms + sigma * pairs
    position = start[:, None] + tl.arange(0, PAIRS)[None, :]
    longest = tl.max(tl.maximum(end - start, 0)).to(tl.int32)
    largest = tl.full((QUERIES, PAIRS), -float("inf"), tl.float64)
    for offset in range(0, longest, PAIRS):
        largest = tl.maximum(largest, _load_terms(row, position + offset, end))
    highest = tl.max(largest, 1)
    finite = tl.where(highest > -float("inf"), highest, 0)  # A query with no pairs must sum to zero, not NaN.
    sums = tl.zeros((QUERIES, PAIRS), tl.float64)
    for offset in range(0, longest, PAIRS):
        sums += tl.exp(_load_terms(row, position + offset, end) - finite[:, None])
    tl.store(peak + sigma * queries + query, highest, query < queries)
    tl.store(total + sigma * queries + query, tl.sum(sums, 1), query < queries)
