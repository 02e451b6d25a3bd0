"""Tiles of Parzen terms. The grids run over queries and samples, so a few queries still fill the GPU."""

import triton
import triton.language as tl

NO_COST = tl.constexpr(2.0**127)  # of a pair that is no candidate. Bits added to an infinity would make it a NaN.


@triton.jit
def screen(
    x_codes: tl.tuple,  # float16 codes [n, WIDTH] with entries of at most one, their scales [n], and the norms [n]
    y_codes: tl.tuple,
    judged: tl.tuple,  # see _judge
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Lower bounds from whole codes. To rank candidates, their leading DEPTH entries do nearly as well."""
    i, j, _ = _tile(judged, QUERIES, SAMPLES)
    dots = tl.zeros((QUERIES, SAMPLES), tl.float32)
    for start in range(0, DEPTH if judged[8] is None else WIDTH, DEPTH):
        k = start + tl.arange(0, DEPTH)
        ours = tl.load(x_codes[0] + i[:, None] * WIDTH + k[None, :])
        dots = tl.dot(ours, tl.load(y_codes[0] + j[None, :] * WIDTH + k[:, None]), dots)
    x_scale, y_scale = tl.load(x_codes[1] + i), tl.load(y_codes[1] + j)
    lower = tl.load(x_codes[2] + i)[:, None] + tl.load(y_codes[2] + j)[None, :]
    lower -= 2 * x_scale[:, None] * (y_scale[None, :] * dots)
    _judge(lower, lower, None, judged, QUERIES, SAMPLES)


@triton.jit
def dense(
    x: tl.tensor,  # With y, the rows for direct differences. Or both None, and then the tile holds centred products.
    y: tl.tensor,
    x_norms: tl.tensor,
    y_norms: tl.tensor,
    tile: tl.tensor,  # [samples, queries]. Unless candidates are sought, it gets the trusted distances, else inf.
    judged: tl.tuple,
    depth: tl.tensor,
    worst: tl.tensor,
    likely: tl.tensor,
    relative: tl.tensor,
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    real = tile.dtype.element_ty
    i, j, own = _tile(judged, QUERIES, SAMPLES)
    place = tile + j[None, :] * judged[0] + i[:, None]
    if x is None:
        norms = (tl.load(x_norms + i)[:, None] + tl.load(y_norms + j)[None, :]).to(real)
        distance = norms - 2 * tl.load(place, own, 0)
    else:
        distance = tl.zeros((QUERIES, SAMPLES), real)
        for k in range(depth):
            difference = tl.load(y + j * depth + k)[None, :] - tl.load(x + i * depth + k)[:, None]
            distance += difference * difference
        norms = distance
    lower, excess = distance - worst * norms - 1e-30, likely * norms - relative * distance
    trusted = _judge(distance, lower, excess, judged, QUERIES, SAMPLES)
    if judged[8] is not None:
        tl.store(place, tl.where(trusted, distance, float("inf")), own)


@triton.jit
def _positions(queries: tl.tensor, QUERIES: tl.constexpr, SAMPLES: tl.constexpr) -> tl.tuple:
    program, tiles_across = tl.program_id(0), tl.cdiv(queries, QUERIES)
    band = program // tiles_across
    return band, program % tiles_across * QUERIES + tl.arange(0, QUERIES), band * SAMPLES + tl.arange(0, SAMPLES)


@triton.jit
def _tile(judged: tl.tuple, QUERIES: tl.constexpr, SAMPLES: tl.constexpr) -> tl.tuple:
    """The program's indices, and which pairs exist. Indices past the end repeat the last, so loads need no mask."""
    queries, samples = judged[0], judged[1]
    _, i, j = _positions(queries, QUERIES, SAMPLES)
    own = (i < queries)[:, None] & (j < samples)[None, :]
    return tl.minimum(i, queries - 1).to(tl.int64), tl.minimum(j, samples - 1).to(tl.int64), own


@triton.jit
def _judge(
    estimate: tl.tensor,
    lower: tl.tensor,
    excess: tl.tensor,  # how far a distance's likely error is above its relative allowance; None if never trusted
    judged: tl.tuple,
    QUERIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> tl.tensor:
    """Returns which pairs stay in the tile. Comparisons are written so that a NaN is doubtful."""
    queries, samples, sigmas = judged[0], judged[1], judged[2]
    b, c = judged[3], judged[4]  # [samples], or both None
    skip = judged[5]  # [queries] or None
    limits = judged[6]  # [sigmas, 3, queries]: distance per nat, reach, and allowed excess
    best = judged[7]  # Either [queries, bands]: each band's least cost, with its sample in the lowest bits...
    doubtful = judged[8]  # ...or [queries, words]: a bit for each pair that may matter and cannot be trusted.
    band, own_i, _ = _positions(queries, QUERIES, SAMPLES)
    i, j, counts = _tile(judged, QUERIES, SAMPLES)
    if skip is not None:
        counts &= j[None, :] != tl.load(skip + i)[:, None]
    if b is not None:
        scale, offset = tl.load(b + j).to(lower.dtype)[None, :], tl.load(c + j).to(lower.dtype)[None, :]
    if doubtful is None:
        cost = estimate
        if b is not None:
            cost = scale * estimate - offset * tl.load(limits + i)[:, None]
        cost = tl.where(counts & (tl.abs(cost) < NO_COST), cost, NO_COST).to(tl.float32)
        tagged = cost.to(tl.int32, bitcast=True) & -SAMPLES | tl.arange(0, SAMPLES)[None, :]
        least = tl.min(tagged.to(tl.float32, bitcast=True), 1)
        tl.store(best + i * tl.cdiv(samples, SAMPLES) + band, least, own_i < queries)
    else:
        settled = tl.full((QUERIES, SAMPLES), 1, tl.int1)
        for s in range(sigmas):
            ours, cost, error = limits + 3 * s * queries + i, lower, excess
            if b is not None:
                cost = scale * lower - offset * tl.load(ours)[:, None]
            fine = cost > tl.load(ours + queries)[:, None]
            if excess is not None:
                if b is not None:
                    error = scale * excess
                fine |= error <= tl.load(ours + 2 * queries)[:, None]
            settled &= fine
        bits = tl.where(counts & ~settled, tl.full((), 1, tl.int32) << tl.arange(0, SAMPLES) % 32, 0)
        word, words = band * (SAMPLES // 32) + tl.arange(0, SAMPLES // 32), tl.cdiv(samples, 32)
        inside = (own_i < queries)[:, None] & (word < words)[None, :]
        tl.store(doubtful + i[:, None] * words + word, tl.sum(bits.reshape(QUERIES, SAMPLES // 32, 32), 2), inside)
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
    band, i, _ = _positions(queries, QUERIES, SAMPLES)
    part = band.to(tl.int64)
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
