"""From a bit for each pair to a list of the marked pairs, in the order of queries and then samples, and its sums."""

import triton
import triton.language as tl


@triton.jit
def _ones(bits: tl.tensor) -> tl.tensor:
    """Set bits of each int32. The interpreter has no instruction for it."""
    bits = (bits & 0x55555555) + (bits >> 1 & 0x55555555)
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits & 0x0F0F0F0F) + (bits >> 4 & 0x0F0F0F0F)) * 0x01010101 >> 24


@triton.jit
def count(
    marks: tl.tensor,
    counts: tl.tensor,
    queries: tl.tensor,
    words: tl.tensor,
    QUERIES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """marks is [queries, words], and counts [queries]."""
    query = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    found = tl.zeros((QUERIES, WORDS), tl.int32)
    for start in range(0, words, WORDS):
        word = start + tl.arange(0, WORDS)[None, :]
        found += _ones(tl.load(marks + query[:, None] * words + word, (query < queries)[:, None] & (word < words), 0))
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
    query = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    before = (tl.load(ends + query - 1, (query > 0) & (query < queries), 0) - first).to(tl.int32)
    wanted = (query < queries) & (before < pairs) & (tl.load(ends + query, query < queries, 0) > first)
    for start in range(0, words, WORDS):
        word = start + tl.arange(0, WORDS)[None, :]
        bits = tl.load(marks + query[:, None] * words + word, wanted[:, None] & (word < words), 0)
        ones = _ones(bits)
        place = before[:, None] + tl.cumsum(ones, 1) - ones
        for _ in range(tl.max(ones)):
            inside = (bits != 0) & (place >= 0) & (place < pairs)
            tl.store(i + place, query[:, None], inside)
            tl.store(j + place, (32 * word + _ones(~bits & bits - 1)).to(tl.int64), inside)
            bits &= bits - 1
            place += 1
        before += tl.sum(ones, 1)


@triton.jit
def _run_of_terms(row: tl.tensor, place: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(row + place, place < end[:, None], -float("inf"))


@triton.jit
def fold_listed(
    terms: tl.tensor,  # [sigmas, pairs], float64: those of the list from its entry `first` on
    ends: tl.tensor,  # [queries]: where each query's pairs end in the whole list
    peak: tl.tensor,  # [sigmas, queries], float64: each query's largest term
    total: tl.tensor,  # the same: its sum of exp(term - peak)
    first: tl.tensor,
    pairs: tl.tensor,
    queries: tl.tensor,
    QUERIES: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    program, tiles_across = tl.program_id(0), tl.cdiv(queries, QUERIES)
    sigma = (program // tiles_across).to(tl.int64)
    query = program % tiles_across * QUERIES + tl.arange(0, QUERIES)
    start = tl.maximum(tl.load(ends + query - 1, (query > 0) & (query < queries), 0) - first, 0)
    end = tl.minimum(tl.load(ends + query, query < queries, 0) - first, pairs)
    row, place = terms + sigma * pairs, start[:, None] + tl.arange(0, PAIRS)[None, :]
    longest = tl.max(tl.maximum(end - start, 0)).to(tl.int32)
    largest = tl.full((QUERIES, PAIRS), -float("inf"), tl.float64)
    for offset in range(0, longest, PAIRS):
        largest = tl.maximum(largest, _run_of_terms(row, place + offset, end))
    highest = tl.max(largest, 1)
    finite = tl.where(highest > -float("inf"), highest, 0)
    sums = tl.zeros((QUERIES, PAIRS), tl.float64)
    for offset in range(0, longest, PAIRS):
        sums += tl.exp(_run_of_terms(row, place + offset, end) - finite[:, None])
    tl.store(peak + sigma * queries + query, highest, query < queries)
    tl.store(total + sigma * queries + query, tl.sum(sums, 1), query < queries)
