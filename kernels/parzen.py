"""Tiles of Parzen terms, [samples, queries]. The grids run over both, so a few queries still fill the GPU."""

import triton
import triton.language as tl


@triton.jit
def _code_product(
    ours: tl.tensor, theirs: tl.tensor, inside: tl.tensor, i: tl.tensor, j: tl.tensor, k: tl.tensor, pitch: int
) -> tl.tensor:
    samples = tl.load(theirs + j[:, None] * pitch + k[None, :], inside[None, :], 0)
    return tl.dot(samples, tl.load(ours + i[None, :] * pitch + k[:, None]), input_precision="tf32")


@triton.jit
def screen(
    x_codes: tl.tuple,  # head, tail, norm
    y_codes: tl.tuple,
    b: tl.tensor,  # The arguments from here to `samples` are those of _judge.
    c: tl.tensor,
    skip: tl.tensor,
    limits: tl.tensor,
    best_cost: tl.tensor,
    best_index: tl.tensor,
    doubtful: tl.tensor,
    sigmas: tl.tensor,
    queries: tl.tensor,
    samples: tl.tensor,
    tail: tl.tensor,
    HEAD: tl.constexpr,
    SAMPLES: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Lower bounds from whole codes. On tensor cores, a first look at the heads alone would save nothing."""
    i, j = _tile(queries, samples, SAMPLES, QUERIES)
    k = tl.arange(0, HEAD)
    dots = _code_product(
        x_codes[0], y_codes[0], k < HEAD - 1, i, j, k, HEAD
    )  # The tail replaces the head's last entry.
    for start in range(0, tail, HEAD):
        dots += _code_product(x_codes[1], y_codes[1], k < HEAD, i, j, start + k, tail)
    lower = tl.load(y_codes[2] + j)[:, None] + tl.load(x_codes[2] + i)[None, :] - 2 * dots
    left_out = tl.load(y_codes[1] + (j + 1) * tail - 1)[:, None] * tl.load(x_codes[1] + (i + 1) * tail - 1)[None, :]
    _judge(
        lower + 2 * left_out,
        lower,
        None,
        b,
        c,
        skip,
        limits,
        best_cost,
        best_index,
        doubtful,
        sigmas,
        queries,
        samples,
        SAMPLES,
        QUERIES,
    )


@triton.jit
def dense(
    x: tl.tensor,  # With y, the rows for direct differences. Or both None, and then the tile holds centred products.
    y: tl.tensor,
    x_norms: tl.tensor,
    y_norms: tl.tensor,
    tile: tl.tensor,  # [samples, queries]. Unless candidates are sought, it gets the trusted distances, else inf.
    b: tl.tensor,
    c: tl.tensor,
    skip: tl.tensor,
    limits: tl.tensor,
    best_cost: tl.tensor,
    best_index: tl.tensor,
    doubtful: tl.tensor,
    sigmas: tl.tensor,
    queries: tl.tensor,
    samples: tl.tensor,
    depth: tl.tensor,
    worst: tl.tensor,
    likely: tl.tensor,
    relative: tl.tensor,
    SAMPLES: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    real = tile.dtype.element_ty
    i, j = _tile(queries, samples, SAMPLES, QUERIES)
    place = tile + j[:, None] * queries + i[None, :]
    own = _is_own(queries, samples, SAMPLES, QUERIES)
    if x is None:
        norms = (tl.load(y_norms + j)[:, None] + tl.load(x_norms + i)[None, :]).to(real)
        distance = norms - 2 * tl.load(place, own, 0)
    else:
        distance = tl.zeros((SAMPLES, QUERIES), real)
        for k in range(depth):
            difference = tl.load(y + j * depth + k)[:, None] - tl.load(x + i * depth + k)[None, :]
            distance += difference * difference
        norms = distance
    lower, excess = distance - worst * norms - 1e-30, likely * norms - relative * distance
    trusted = _judge(
        distance,
        lower,
        excess,
        b,
        c,
        skip,
        limits,
        best_cost,
        best_index,
        doubtful,
        sigmas,
        queries,
        samples,
        SAMPLES,
        QUERIES,
    )
    if doubtful is not None:
        tl.store(place, tl.where(trusted, distance, float("inf")), own)


@triton.jit
def _positions(queries: tl.tensor, SAMPLES: tl.constexpr, QUERIES: tl.constexpr) -> tl.tuple:
    program, tiles_across = tl.program_id(0), tl.cdiv(queries, QUERIES)
    band = (program // tiles_across).to(tl.int64)
    return (
        band,
        (program % tiles_across).to(tl.int64) * QUERIES + tl.arange(0, QUERIES),
        band * SAMPLES + tl.arange(0, SAMPLES),
    )


@triton.jit
def _tile(queries: tl.tensor, samples: tl.tensor, SAMPLES: tl.constexpr, QUERIES: tl.constexpr) -> tl.tuple:
    """The program's indices. Those past the end repeat the last, so loads need no mask."""
    _, i, j = _positions(queries, SAMPLES, QUERIES)
    return tl.minimum(i, queries - 1), tl.minimum(j, samples - 1)


@triton.jit
def _is_own(queries: tl.tensor, samples: tl.tensor, SAMPLES: tl.constexpr, QUERIES: tl.constexpr) -> tl.tensor:
    _, i, j = _positions(queries, SAMPLES, QUERIES)
    return (j < samples)[:, None] & (i < queries)[None, :]


@triton.jit
def _judge(
    estimate: tl.tensor,
    lower: tl.tensor,
    excess: tl.tensor,  # how far a distance's likely error is above its relative allowance; None if never trusted
    b: tl.tensor,  # [samples] with c, or both None
    c: tl.tensor,
    skip: tl.tensor,  # [queries] or None
    limits: tl.tensor,  # [sigmas, 3, queries]: distance per nat, reach, and allowed excess
    best_cost: tl.tensor,  # Either [bands, queries], with best_index: each band's most promising sample...
    best_index: tl.tensor,
    doubtful: tl.tensor,  # ...or [samples, queries] bytes: whether a pair may matter and cannot be trusted.
    sigmas: tl.tensor,
    queries: tl.tensor,
    samples: tl.tensor,
    SAMPLES: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tl.tensor:
    """Returns which pairs stay in the tile. Comparisons are written so that a NaN is doubtful."""
    band, i, j = _positions(queries, SAMPLES, QUERIES)
    own = _is_own(queries, samples, SAMPLES, QUERIES)
    counts = own
    if skip is not None:
        counts &= j[:, None] != tl.load(skip + i, i < queries, 0)[None, :]
    scale, offset = tl.full((SAMPLES, 1), 1, estimate.dtype), tl.zeros((SAMPLES, 1), estimate.dtype)
    if b is not None:
        scale = tl.load(b + j, j < samples, 1).to(estimate.dtype)[:, None]
        offset = tl.load(c + j, j < samples, 0).to(estimate.dtype)[:, None]
    if doubtful is None:
        cost = scale * estimate - offset * tl.load(limits + i, i < queries, 1)[None, :]
        least, row = tl.min(tl.where(counts & (cost == cost), cost, float("inf")), 0, return_indices=True)
        tl.store(best_cost + band * queries + i, least, i < queries)
        tl.store(best_index + band * queries + i, band * SAMPLES + row, i < queries)
    else:
        settled = tl.full((SAMPLES, QUERIES), 1, tl.int1)
        for s in range(sigmas):
            ours = limits + 3 * s * queries + i
            cost = scale * lower - offset * tl.load(ours, i < queries, 1)[None, :]
            fine = cost > tl.load(ours + queries, i < queries, 0)[None, :]
            if excess is not None:
                fine |= scale * excess <= tl.load(ours + 2 * queries, i < queries, 0)[None, :]
            settled &= fine
        tl.store(doubtful + j[:, None] * queries + i[None, :], (counts & ~settled).to(tl.int8), own)
        counts &= settled
    return counts


@triton.jit
def fold(
    tile: tl.tensor,  # [samples, queries]
    a: tl.tensor,  # [sigmas, queries], float64
    b: tl.tensor,
    c: tl.tensor,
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
    real = tile.dtype.element_ty
    part, i, _ = _positions(queries, SAMPLES, QUERIES)
    exact_a = tl.load(a + part % sigmas * queries + i, i < queries, 1)
    # Without weights the cost is the distance itself, so that subtraction comes before scaling.
    slope = exact_a if b is None else tl.full((QUERIES,), 1, tl.float64)
    least, sums = tl.full((QUERIES,), float("inf"), real), tl.zeros((QUERIES,), tl.float64)
    for start in range(0, per_split, SAMPLES):
        j = part // sigmas * per_split + start + tl.arange(0, SAMPLES)
        cost = tl.load(
            tile + j[:, None] * queries + i[None, :], (j < samples)[:, None] & (i < queries)[None, :], float("inf")
        )
        if b is not None:
            cost = exact_a.to(real)[None, :] * (tl.load(b + j, j < samples, 1).to(real)[:, None] * cost)
            cost -= tl.load(c + j, j < samples, 0).to(real)[:, None]
        lesser = tl.minimum(least, tl.min(cost, 0))
        finite = tl.where(lesser < float("inf"), lesser, 0)
        sums *= tl.exp((finite - least).to(tl.float64) * slope)
        sums += tl.sum(tl.exp((finite[None, :] - cost) * slope.to(real)[None, :]), 0).to(tl.float64)
        least = lesser
    tl.store(peak + part * queries + i, -slope * least.to(tl.float64), i < queries)
    tl.store(total + part * queries + i, sums, i < queries)
