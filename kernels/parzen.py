"""Tiles of Parzen terms. The grids run over queries and samples, so a few queries still fill the GPU.

lapgan_fast/parzen/__init__.py defines most words. These kernels restate terms in units of squared distance.

- A query's per_nat is the distance that lowers its terms by one nat.
- A pair's cost is sample_precision * distance - log_weight * per_nat. Without weights it is just the distance.
- A query's reach is the highest cost at which a pair may matter.
- A band is the SAMPLES consecutive samples that one program takes.

`screen`, `byte_screen` and `dense` each run twice. With FIND_CANDIDATES, `out` gets the result of `_find_candidates`.
Without it, `out` gets that of `_mark_pairs`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# The cost of a pair that is no candidate. It is finite, because an index in an infinity's lowest bits would make a NaN.
NO_COST = tl.constexpr(2.0**127)


class HalfCodes(NamedTuple):
    """Projected codes for tensor cores. A code is scale * entries."""

    entries: Any  # [n, WIDTH], float16, each at most one
    scale: Any  # [n]
    norm: Any  # [n], as in jobs.ProjectedCodes


class ByteProduct(NamedTuple):
    """An exact product of rows of bytes, and what makes distances, or lower bounds of them, out of it."""

    dots: Any  # [samples, queries], int32
    stride: Any  # of its rows, which are padded
    x_norm: Any  # [queries]; for distances in int64
    y_norm: Any  # [samples]
    x_scale: Any  # [queries], with y_scale [samples], for lower bounds; else both None
    y_scale: Any


class Problem(NamedTuple):
    """The sizes of a job, and the values that decide whether each of its pairs must be refined."""

    queries: Any
    samples: Any
    sigmas: Any
    sample_precision: Any  # [samples], with log_weight; or both None
    log_weight: Any
    left_out: Any  # [queries] or None
    # Each of these is [sigmas, queries], or None where the kernel has no use for it.
    per_nat: Any
    reach: Any
    allowed: Any  # A distance whose excess error is at most this is trusted.


@triton.jit
def screen(
    x: HalfCodes,
    y: HalfCodes,
    problem: Problem,
    out: tl.tensor,
    FIND_CANDIDATES: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Screen with projected codes. To rank candidates, their leading DEPTH entries do nearly as well as all WIDTH."""
    i, j, _ = _tile(problem, QUERIES, SAMPLES)
    dots = tl.zeros((QUERIES, SAMPLES), tl.float32)
    for start in range(0, DEPTH if FIND_CANDIDATES else WIDTH, DEPTH):
        k = start + tl.arange(0, DEPTH)
        x_entries = tl.load(x.entries + i[:, None] * WIDTH + k[None, :])
        y_entries = tl.load(y.entries + j[None, :] * WIDTH + k[:, None])
        dots = tl.dot(x_entries, y_entries, dots)
    x_scale, y_scale = tl.load(x.scale + i), tl.load(y.scale + j)
    lower = tl.load(x.norm + i)[:, None] + tl.load(y.norm + j)[None, :]
    lower -= 2 * x_scale[:, None] * (y_scale[None, :] * dots)
    if FIND_CANDIDATES:
        _find_candidates(lower, problem, out, QUERIES, SAMPLES)
    else:
        _mark_pairs(lower, None, problem, out, QUERIES, SAMPLES)


@triton.jit
def byte_screen(
    product: ByteProduct,
    problem: Problem,
    out: tl.tensor,
    FIND_CANDIDATES: tl.constexpr,
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Screen with the product of rows that were rounded to bytes."""
    i, j, _ = _tile(problem, QUERIES, SAMPLES)
    dots = tl.load(product.dots + j[None, :] * product.stride + i[:, None]).to(tl.float32)
    lower = tl.load(product.x_norm + i)[:, None] + tl.load(product.y_norm + j)[None, :]
    lower -= 2 * tl.load(product.x_scale + i)[:, None] * (tl.load(product.y_scale + j)[None, :] * dots)
    if FIND_CANDIDATES:
        _find_candidates(lower, problem, out, QUERIES, SAMPLES)
    else:
        _mark_pairs(lower, None, problem, out, QUERIES, SAMPLES)


@triton.jit
def dense(
    x: tl.tensor,
    y: tl.tensor,
    x_norms: tl.tensor,
    y_norms: tl.tensor,
    product: ByteProduct,
    tile: tl.tensor,  # [samples, queries]
    problem: Problem,
    out: tl.tensor,
    depth: tl.tensor,
    worst: tl.tensor,  # This and the next two are as in Trust, in csrc/parzen/scan.h.
    likely: tl.tensor,
    relative: tl.tensor,
    UNDERFLOW: tl.constexpr,
    FIND_CANDIDATES: tl.constexpr,
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Compute a tile of distances from one of three sources. The arguments of the other two are None.

    - `x_norms` and `y_norms` are centred squared norms, and the tile already holds the centred products.
    - `x` and `y` are the rows, for direct differences.
    - `product` is that of rows of bytes.

    Without FIND_CANDIDATES, the tile gets the distances of the pairs that need no refining, and infinity elsewhere.
    """
    dtype = tile.dtype.element_ty
    i, j, exists = _tile(problem, QUERIES, SAMPLES)
    address = tile + j[None, :] * problem.queries + i[:, None]
    if x_norms is not None:
        norms = (tl.load(x_norms + i)[:, None] + tl.load(y_norms + j)[None, :]).to(dtype)
        distance = norms - 2 * tl.load(address, exists, 0)
    elif x is not None:
        distance = tl.zeros((QUERIES, SAMPLES), dtype)
        for k in range(depth):
            difference = tl.load(y + j * depth + k)[None, :] - tl.load(x + i * depth + k)[:, None]
            distance += difference * difference
        norms = distance
    else:  # This cannot test `product is not None`, because Triton 3.6 cannot compare a tuple that holds a None.
        dots = tl.load(product.dots + j[None, :] * product.stride + i[:, None]).to(tl.int64)
        distance = (tl.load(product.x_norm + i)[:, None] + tl.load(product.y_norm + j)[None, :] - 2 * dots).to(dtype)
        norms = distance
    if FIND_CANDIDATES:
        _find_candidates(distance, problem, out, QUERIES, SAMPLES)
    else:
        lower = distance - worst * norms - UNDERFLOW
        excess = likely * norms - relative * distance
        trusted = _mark_pairs(lower, excess, problem, out, QUERIES, SAMPLES)
        tl.store(address, tl.where(trusted, distance, float("inf")), exists)


@triton.jit
def _positions(queries: tl.tensor, QUERIES: tl.constexpr, SAMPLES: tl.constexpr) -> tl.tuple:
    """Return the program's band, and the indices of its queries and samples, which may run past the end."""
    program = tl.program_id(0)
    tiles_across = tl.cdiv(queries, QUERIES)
    band = program // tiles_across
    i = program % tiles_across * QUERIES + tl.arange(0, QUERIES)
    j = band * SAMPLES + tl.arange(0, SAMPLES)
    return band, i, j


@triton.jit
def _tile(problem: Problem, QUERIES: tl.constexpr, SAMPLES: tl.constexpr) -> tl.tuple:
    """Return the program's indices, and which pairs exist. Indices past the end repeat the last, to need no mask."""
    _, i, j = _positions(problem.queries, QUERIES, SAMPLES)
    exists = (i < problem.queries)[:, None] & (j < problem.samples)[None, :]
    return tl.minimum(i, problem.queries - 1).to(tl.int64), tl.minimum(j, problem.samples - 1).to(tl.int64), exists


@triton.jit
def _included(problem: Problem, QUERIES: tl.constexpr, SAMPLES: tl.constexpr) -> tl.tuple:
    """Return the indices of `_tile`, and which pairs both exist and are not left out."""
    i, j, included = _tile(problem, QUERIES, SAMPLES)
    if problem.left_out is not None:
        included &= j[None, :] != tl.load(problem.left_out + i)[:, None]
    return i, j, included


@triton.jit
def _find_candidates(
    estimate: tl.tensor,
    problem: Problem,
    best: tl.tensor,  # [queries, bands]: each band's least cost, with the number of its sample in the lowest bits
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Store each query's least cost in this band, given estimates [QUERIES, SAMPLES] of the distances."""
    band, unclamped_i, _ = _positions(problem.queries, QUERIES, SAMPLES)
    i, j, included = _included(problem, QUERIES, SAMPLES)
    cost = estimate
    if problem.log_weight is not None:
        precision = tl.load(problem.sample_precision + j).to(estimate.dtype)[None, :]
        log_weight = tl.load(problem.log_weight + j).to(estimate.dtype)[None, :]
        cost = precision * estimate - log_weight * tl.load(problem.per_nat + i)[:, None]
    cost = tl.where(included & (tl.abs(cost) < NO_COST), cost, NO_COST).to(tl.float32)
    # Each cost gives up its lowest bits to its sample's number, so that one minimum finds both.
    tagged = (cost.to(tl.int32, bitcast=True) & -SAMPLES) | tl.arange(0, SAMPLES)[None, :]
    least = tl.min(tagged.to(tl.float32, bitcast=True), 1)
    tl.store(best + i * tl.cdiv(problem.samples, SAMPLES) + band, least, unclamped_i < problem.queries)


@triton.jit
def _mark_pairs(
    lower: tl.tensor,  # [QUERIES, SAMPLES]: lower bounds of the distances
    excess: tl.tensor,  # how far a distance's likely error is above its relative allowance; None if never trusted
    problem: Problem,
    marks: tl.tensor,  # [queries, words]: a bit for each pair that may matter and cannot be trusted
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> tl.tensor:
    """Mark the pairs that must be refined, and return which of the others may stay in a tile.

    A pair is settled if at every bandwidth it is out of reach or trusted. A NaN fails both tests, so it is marked.
    """
    band, unclamped_i, _ = _positions(problem.queries, QUERIES, SAMPLES)
    i, j, _ = _tile(problem, QUERIES, SAMPLES)
    if problem.log_weight is not None:
        precision = tl.load(problem.sample_precision + j).to(lower.dtype)[None, :]
        log_weight = tl.load(problem.log_weight + j).to(lower.dtype)[None, :]
    settled = tl.full((QUERIES, SAMPLES), 1, tl.int1)
    for s in range(problem.sigmas):
        offset = s * problem.queries + i
        cost = lower
        error = excess
        if problem.log_weight is not None:
            cost = precision * lower - log_weight * tl.load(problem.per_nat + offset)[:, None]
        settled_here = cost > tl.load(problem.reach + offset)[:, None]
        if excess is not None:
            if problem.log_weight is not None:
                error = precision * excess
            settled_here |= error <= tl.load(problem.allowed + offset)[:, None]
        settled &= settled_here
    # This mask is made only now, so that it takes no registers during the loop.
    _, _, included = _included(problem, QUERIES, SAMPLES)
    bits = tl.where(included & ~settled, tl.full((), 1, tl.int32) << (tl.arange(0, SAMPLES) % 32), 0)
    word = band * (SAMPLES // 32) + tl.arange(0, SAMPLES // 32)
    words = tl.cdiv(problem.samples, 32)
    inside = (unclamped_i < problem.queries)[:, None] & (word < words)[None, :]
    tl.store(marks + i[:, None] * words + word, tl.sum(bits.reshape(QUERIES, SAMPLES // 32, 32), 2), inside)
    return included & settled


@triton.jit
def sum_tile(
    tile: tl.tensor,  # [samples, queries]
    query_precision: tl.tensor,  # [sigmas, queries], float64
    sample_precision: tl.tensor,
    log_weight: tl.tensor,
    peak: tl.tensor,  # [splits, sigmas, queries], float64, as is total
    total: tl.tensor,
    sigmas: tl.tensor,
    queries: tl.tensor,
    samples: tl.tensor,
    per_split: tl.tensor,
    SAMPLES: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Each program sums `per_split` samples for QUERIES queries at one bandwidth, with a running peak."""
    dtype = tile.dtype.element_ty
    band, i, _ = _positions(queries, QUERIES, SAMPLES)
    part = band.to(tl.int64)  # split * sigmas + bandwidth
    precision = tl.load(query_precision + part % sigmas * queries + i, i < queries, 1)
    # A term is -slope * cost. Without weights the cost is the distance itself, so that the least distance is subtracted
    # before scaling, and a large exponent costs no digits.
    slope = precision if sample_precision is None else tl.full((QUERIES,), 1, tl.float64)
    least = tl.full((QUERIES,), float("inf"), dtype)
    sums = tl.zeros((QUERIES,), tl.float64)
    for start in range(0, per_split, SAMPLES):
        j = part // sigmas * per_split + start + tl.arange(0, SAMPLES)
        inside = (j < samples)[:, None] & (i < queries)[None, :]
        cost = tl.load(tile + j[:, None] * queries + i[None, :], inside, float("inf"))
        if sample_precision is not None:
            scaled_distance = tl.load(sample_precision + j, j < samples, 1).to(dtype)[:, None] * cost
            cost = precision.to(dtype)[None, :] * scaled_distance
            cost -= tl.load(log_weight + j, j < samples, 0).to(dtype)[:, None]
        new_least = tl.minimum(least, tl.min(cost, 0))
        finite_least = tl.where(new_least < float("inf"), new_least, 0)  # Subtracting infinities would give NaN.
        sums *= tl.exp((finite_least - least).to(tl.float64) * slope)
        shares = tl.exp((finite_least[None, :] - cost) * slope.to(dtype)[None, :])
        sums += tl.sum(shares, 0).to(tl.float64)
        least = new_least
    tl.store(peak + part * queries + i, -slope * least.to(tl.float64), i < queries)
    tl.store(total + part * queries + i, sums, i < queries)
