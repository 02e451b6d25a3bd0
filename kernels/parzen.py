"""Tiles of Parzen terms. The grids run over queries and samples, so a few queries still fill the GPU."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

NO_COST = tl.constexpr(2.0**127)  # of a pair that is no candidate. Bits added to an infinity would make it a NaN.


class HalfCodes(NamedTuple):
    entries: Any  # [n, WIDTH], float16, each at most one
    scale: Any  # [n]
    norm: Any  # [n]


class ByteProduct(NamedTuple):
    """An exact product of rows of bytes, and what makes distances, or lower bounds of them, out of it."""

    dots: Any  # [samples, queries], int32
    stride: Any  # of its rows, which are padded
    x_norm: Any  # [queries]; for distances in int64
    y_norm: Any  # [samples]
    x_scale: Any  # [queries], with y_scale [samples], for lower bounds; else both None
    y_scale: Any


class Problem(NamedTuple):
    """What decides whether a pair matters. A pair's cost is sample_precision * distance - log_weight * per_nat."""

    queries: Any
    samples: Any
    sigmas: Any
    sample_precision: Any  # [samples], with log_weight; or both None
    log_weight: Any
    left_out: Any  # [queries] or None
    # Each of these is [sigmas, queries], or None where the kernel has no use for it.
    per_nat: Any  # the distance that lowers a term by one
    reach: Any  # A pair of higher cost does not matter.
    allowed: Any  # A distance whose excess error is at most this is trusted.


@triton.jit
def screen(
    x: HalfCodes,
    y: HalfCodes,
    problem: Problem,
    out: tl.tensor,  # that of _find_candidates, or of _mark_pairs
    FIND_CANDIDATES: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Lower bounds from whole codes. To rank candidates, their leading DEPTH entries do nearly as well."""
    i, j, _ = _tile(problem, QUERIES, SAMPLES)
    dots = tl.zeros((QUERIES, SAMPLES), tl.float32)
    for start in range(0, DEPTH if FIND_CANDIDATES else WIDTH, DEPTH):
        k = start + tl.arange(0, DEPTH)
        ours = tl.load(x.entries + i[:, None] * WIDTH + k[None, :])
        dots = tl.dot(ours, tl.load(y.entries + j[None, :] * WIDTH + k[:, None]), dots)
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
    out: tl.tensor,  # that of _find_candidates, or of _mark_pairs
    FIND_CANDIDATES: tl.constexpr,
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Lower bounds from the product of rows that were rounded to bytes."""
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
    x: tl.tensor,  # With y, the rows, if distances come from direct differences. Else None, as are the next three.
    y: tl.tensor,
    x_norms: tl.tensor,  # With y_norms, the centred squared norms, if the tile holds centred products.
    y_norms: tl.tensor,
    product: ByteProduct,  # if the rows are bytes
    tile: tl.tensor,  # [samples, queries]. Unless candidates are sought, it gets the trusted distances, else inf.
    problem: Problem,
    out: tl.tensor,  # that of _find_candidates, or of _mark_pairs
    depth: tl.tensor,
    worst: tl.tensor,
    likely: tl.tensor,
    relative: tl.tensor,
    UNDERFLOW: tl.constexpr,
    FIND_CANDIDATES: tl.constexpr,
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    dtype = tile.dtype.element_ty
    i, j, exists = _tile(problem, QUERIES, SAMPLES)
    place = tile + j[None, :] * problem.queries + i[:, None]
    if x_norms is not None:
        norms = (tl.load(x_norms + i)[:, None] + tl.load(y_norms + j)[None, :]).to(dtype)
        distance = norms - 2 * tl.load(place, exists, 0)
    elif x is not None:
        distance = tl.zeros((QUERIES, SAMPLES), dtype)
        for k in range(depth):
            difference = tl.load(y + j * depth + k)[None, :] - tl.load(x + i * depth + k)[:, None]
            distance += difference * difference
        norms = distance
    else:  # Triton 3.6 cannot compare a tuple that holds a None, so the product is not asked about.
        dots = tl.load(product.dots + j[None, :] * product.stride + i[:, None]).to(tl.int64)
        distance = (tl.load(product.x_norm + i)[:, None] + tl.load(product.y_norm + j)[None, :] - 2 * dots).to(dtype)
        norms = distance
    if FIND_CANDIDATES:
        _find_candidates(distance, problem, out, QUERIES, SAMPLES)
    else:
        lower, excess = distance - worst * norms - UNDERFLOW, likely * norms - relative * distance
        trusted = _mark_pairs(lower, excess, problem, out, QUERIES, SAMPLES)
        tl.store(place, tl.where(trusted, distance, float("inf")), exists)


@triton.jit
def _positions(queries: tl.tensor, QUERIES: tl.constexpr, SAMPLES: tl.constexpr) -> tl.tuple:
    """The program's band of the samples, and the indices of its queries and samples."""
    program, tiles_across = tl.program_id(0), tl.cdiv(queries, QUERIES)
    band = program // tiles_across
    return band, program % tiles_across * QUERIES + tl.arange(0, QUERIES), band * SAMPLES + tl.arange(0, SAMPLES)


@triton.jit
def _tile(problem: Problem, QUERIES: tl.constexpr, SAMPLES: tl.constexpr) -> tl.tuple:
    """The program's indices, and which pairs exist. Indices past the end repeat the last, so loads need no mask."""
    _, i, j = _positions(problem.queries, QUERIES, SAMPLES)
    exists = (i < problem.queries)[:, None] & (j < problem.samples)[None, :]
    return tl.minimum(i, problem.queries - 1).to(tl.int64), tl.minimum(j, problem.samples - 1).to(tl.int64), exists


@triton.jit
def _counted(problem: Problem, QUERIES: tl.constexpr, SAMPLES: tl.constexpr) -> tl.tuple:
    """As _tile, without the pairs that are left out."""
    i, j, counts = _tile(problem, QUERIES, SAMPLES)
    if problem.left_out is not None:
        counts &= j[None, :] != tl.load(problem.left_out + i)[:, None]
    return i, j, counts


@triton.jit
def _find_candidates(
    estimate: tl.tensor,
    problem: Problem,
    best: tl.tensor,  # [queries, bands]: each band's least cost, with the number of its sample in the lowest bits
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    band, own_i, _ = _positions(problem.queries, QUERIES, SAMPLES)
    i, j, counts = _counted(problem, QUERIES, SAMPLES)
    cost = estimate
    if problem.log_weight is not None:
        precision = tl.load(problem.sample_precision + j).to(estimate.dtype)[None, :]
        log_weight = tl.load(problem.log_weight + j).to(estimate.dtype)[None, :]
        cost = precision * estimate - log_weight * tl.load(problem.per_nat + i)[:, None]
    cost = tl.where(counts & (tl.abs(cost) < NO_COST), cost, NO_COST).to(tl.float32)
    tagged = cost.to(tl.int32, bitcast=True) & -SAMPLES | tl.arange(0, SAMPLES)[None, :]
    least = tl.min(tagged.to(tl.float32, bitcast=True), 1)
    tl.store(best + i * tl.cdiv(problem.samples, SAMPLES) + band, least, own_i < problem.queries)


@triton.jit
def _mark_pairs(
    lower: tl.tensor,
    excess: tl.tensor,  # how far a distance's likely error is above its relative allowance; None if never trusted
    problem: Problem,
    marks: tl.tensor,  # [queries, words]: a bit for each pair that may matter and cannot be trusted
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> tl.tensor:
    """Returns which pairs stay in the tile. Comparisons are written so that a NaN is marked."""
    band, own_i, _ = _positions(problem.queries, QUERIES, SAMPLES)
    i, j, _ = _tile(problem, QUERIES, SAMPLES)
    if problem.log_weight is not None:
        precision = tl.load(problem.sample_precision + j).to(lower.dtype)[None, :]
        log_weight = tl.load(problem.log_weight + j).to(lower.dtype)[None, :]
    settled = tl.full((QUERIES, SAMPLES), 1, tl.int1)
    for s in range(problem.sigmas):
        place, cost, error = s * problem.queries + i, lower, excess
        if problem.log_weight is not None:
            cost = precision * lower - log_weight * tl.load(problem.per_nat + place)[:, None]
        fine = cost > tl.load(problem.reach + place)[:, None]
        if excess is not None:
            if problem.log_weight is not None:
                error = precision * excess
            fine |= error <= tl.load(problem.allowed + place)[:, None]
        settled &= fine
    _, _, counts = _counted(problem, QUERIES, SAMPLES)  # Only now, so that it takes no registers during the loop.
    bits = tl.where(counts & ~settled, tl.full((), 1, tl.int32) << tl.arange(0, SAMPLES) % 32, 0)
    word, words = band * (SAMPLES // 32) + tl.arange(0, SAMPLES // 32), tl.cdiv(problem.samples, 32)
    inside = (own_i < problem.queries)[:, None] & (word < words)[None, :]
    tl.store(marks + i[:, None] * words + word, tl.sum(bits.reshape(QUERIES, SAMPLES // 32, 32), 2), inside)
    return counts & settled


@triton.jit
def fold(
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
    """The online sum of one split of the samples, at one bandwidth."""
    dtype = tile.dtype.element_ty
    band, i, _ = _positions(queries, QUERIES, SAMPLES)
    part = band.to(tl.int64)
    precision = tl.load(query_precision + part % sigmas * queries + i, i < queries, 1)
    # Without weights the cost is the distance itself, so that subtraction comes before scaling.
    slope = precision if sample_precision is None else tl.full((QUERIES,), 1, tl.float64)
    least, sums = tl.full((QUERIES,), float("inf"), dtype), tl.zeros((QUERIES,), tl.float64)
    for start in range(0, per_split, SAMPLES):
        j = part // sigmas * per_split + start + tl.arange(0, SAMPLES)
        cost = tl.load(
            tile + j[:, None] * queries + i[None, :], (j < samples)[:, None] & (i < queries)[None, :], float("inf")
        )
        if sample_precision is not None:
            cost = precision.to(dtype)[None, :] * (
                tl.load(sample_precision + j, j < samples, 1).to(dtype)[:, None] * cost
            )
            cost -= tl.load(log_weight + j, j < samples, 0).to(dtype)[:, None]
        lesser = tl.minimum(least, tl.min(cost, 0))
        finite = tl.where(lesser < float("inf"), lesser, 0)
        sums *= tl.exp((finite - least).to(tl.float64) * slope)
        sums += tl.sum(tl.exp((finite[None, :] - cost) * slope.to(dtype)[None, :]), 0).to(tl.float64)
        least = lesser
    tl.store(peak + part * queries + i, -slope * least.to(tl.float64), i < queries)
    tl.store(total + part * queries + i, sums, i < queries)
