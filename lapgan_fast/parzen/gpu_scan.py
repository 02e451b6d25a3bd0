"""Finding the pairs of a job that must be refined, on a GPU.

The CPU rules out more pairs as it finds better samples. A GPU takes all samples at once, so it scans twice instead. The
first scan finds a few promising samples for each query, whose exact terms give a floor close to the peak. The second
marks the pairs that may matter given that floor. kernels/parzen.py defines cost, reach and band.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lapgan_fast.kernels import codes as code_kernels
from lapgan_fast.kernels import distances, launch, marks, parzen
from lapgan_fast.kernels.launch import cdiv, next_power_of_2
from lapgan_fast.parzen import gpu_rows, soundness
from lapgan_fast.parzen.gpu_rows import row_tile
from lapgan_fast.parzen.jobs import Job, Method, ProjectedCodes, QuantisedCodes, ScreenFailed
from lapgan_fast.parzen.terms import Pairs
from lapgan_fast.parzen.tuning import HEAD

# The tiles of one program. They must fit in shared memory and spill no registers, as a test checks.
SCREEN_SHAPE = {"QUERIES": 64, "SAMPLES": 128, "num_warps": 4, "num_stages": 2}
DENSE_SHAPE = {"SAMPLES": 32, "QUERIES": 32, "num_warps": 4}
_CODE_ROWS = 8  # One program converts this many codes to float16.
# A screen has failed if more than this share of all pairs passes, since refining one costs as much as 64 in a tile,
_MOST_PASSING = 1 / 64
_FEW_MARKED = 2**16  # unless they are at most this many, which are quicker to refine than to start again.
# At most this many refined pairs are held at once, and fewer if each has more terms than _TERMS_PER_LISTED_PAIR.
_MOST_LISTED = 2**24
_TERMS_PER_LISTED_PAIR = 4
_LEAST_ERROR = 1e-9  # A product's error in a term is never assumed to be fewer nats than this.
_MARKS_PER_WORD = 32


class PairBatch(NamedTuple):
    """A part of the list of a job's refined pairs. A list has several if it is huge, as for a collapsed generator."""

    pairs: Pairs
    first: int  # the position of its first pair in the whole list
    ends: Tensor  # [M]: where each query's pairs end in the whole list


class _UnrefinedBatch(NamedTuple):
    """A `PairBatch` whose distances are not yet known."""

    i: Tensor
    j: Tensor
    first: int
    ends: Tensor


def _in_float16(codes: ProjectedCodes) -> parzen.HalfCodes:
    rows = len(codes.norm)
    width = HEAD + codes.tail.shape[1]
    entries = codes.head.new_empty(rows, width, dtype=torch.float16)
    scale = codes.head.new_empty(rows)
    launch.launch(
        code_kernels.in_float16,
        cdiv(rows, _CODE_ROWS),
        entries.device,
        *(codes.head.contiguous(), codes.tail.contiguous(), entries, scale, rows, width),
        LEAST_SCALE=soundness.FLOAT_UNDERFLOW,
        HEAD=HEAD,
        ROWS=_CODE_ROWS,
        COLUMNS=next_power_of_2(width),
    )
    return parzen.HalfCodes(entries, scale, codes.norm)


def _byte_dots(x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    """Return the int32 dot products [N, M] of rows of bytes, with padding, and the stride of their rows."""
    dots = gpu_rows.integer_dots(gpu_rows.signed_bytes(y), gpu_rows.signed_bytes(x))
    return dots, dots.stride(0)


class _TileSource(NamedTuple):
    """Where the `dense` kernel gets its distances from. That kernel describes the fields."""

    x: Tensor | None = None
    y: Tensor | None = None
    x_norms: Tensor | None = None
    y_norms: Tensor | None = None
    product: parzen.ByteProduct | None = None


class Scan:
    """The search for one job's pairs that must be refined.

    With `trusting`, a tile keeps the pairs whose distances are accurate enough. Without it, every pair that matters is
    refined. With `may_fail`, a screen that too many pairs pass raises ScreenFailed.
    """

    def __init__(self, job: Job, trusting: bool = True, may_fail: bool = True) -> None:
        self.job = job
        self.method = job.plan.method
        self.trusting = trusting
        self.may_fail = may_fail
        self.shape: dict[str, Any] = SCREEN_SHAPE if self.method == Method.PROJECTED else DENSE_SHAPE
        self.tile: Tensor | None = None  # [N, M], for the methods that have tiles
        self._source = _TileSource()
        x_codes, y_codes = job.x_codes, job.y_codes
        if isinstance(x_codes, ProjectedCodes) and isinstance(y_codes, ProjectedCodes):
            self._half_codes = _in_float16(x_codes), _in_float16(y_codes)
        elif isinstance(x_codes, QuantisedCodes) and isinstance(y_codes, QuantisedCodes):
            dots, stride = _byte_dots(x_codes.bytes, y_codes.bytes)
            self._product = parzen.ByteProduct(dots, stride, x_codes.norm, y_codes.norm, x_codes.scale, y_codes.scale)
        elif self.method == Method.BYTES:
            x_bytes = job.x.to(torch.uint8)
            self.tile = job.x.new_empty(len(job.y), len(job.x))
            x_norms, y_norms = gpu_rows.byte_norms(x_bytes), gpu_rows.byte_norms(job.y)
            dots, stride = _byte_dots(x_bytes, job.y)
            product = parzen.ByteProduct(dots, stride, x_norms, y_norms, x_scale=None, y_scale=None)
            self._source = _TileSource(product=product)
        elif job.centre is not None:
            centred = job.x - job.centre
            self.tile, y_norms = gpu_rows.product(job.y, job.centre, centred)
            x_norms = torch.linalg.vector_norm(centred, dim=1, dtype=torch.float64).square()
            self._source = _TileSource(x_norms=x_norms, y_norms=y_norms)
        elif self.method == Method.DIRECT:
            self.tile = job.x.new_empty(len(job.y), len(job.x))
            self._source = _TileSource(x=job.x, y=job.y.to(job.x.dtype).contiguous())

    def raised_floor(self, k: int) -> Tensor:
        """Return the job's floor [S, M], or the k-th largest exact term of promising samples where that is higher."""
        job = self.job
        bands = cdiv(len(job.y), self.shape["SAMPLES"])
        trusts_all = self.trusting and self.method in (Method.DIRECT, Method.BYTES)
        if self.method == Method.STREAM or trusts_all or bands < k:
            return job.floor
        # Candidates are ranked by rough distances, so more than k of them are refined.
        j, distance = self._candidates(count=min(bands, 2 * k + 1))
        terms = job.terms.of_each_query(j, distance).nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
        kth_largest = terms.amax(2) if k == 1 else terms.topk(k).values[..., -1]
        return torch.maximum(job.floor, kth_largest)

    def refined(self, floor: Tensor) -> Iterator[PairBatch]:
        """Yield the refined pairs, in the order of queries and then samples. After that the tile holds the others."""
        job = self.job
        batch_size = max(_MOST_LISTED // cdiv(len(floor), _TERMS_PER_LISTED_PAIR), 1)
        batches = self._all_pairs(batch_size) if self.method == Method.STREAM else self._marked_pairs(floor, batch_size)
        for i, j, first, ends in batches:
            if len(i):
                distance = gpu_rows.refine(job.x, job.y, i, j)
                yield PairBatch(Pairs(i, j, distance), first, ends)
                # This check waits for the GPU, so it comes only after the caller has queued its own launches.
                if not job.distances_are_finite and not math.isfinite(job.read_scalar(distance.max())):
                    raise FloatingPointError

    def _reach_in_nats(self, floor: Tensor) -> Tensor:
        """Return [S, M]: a pair whose term is below minus this need not be refined."""
        job = self.job
        x_norms, y_norms = self._source.x_norms, self._source.y_norms
        reach = job.plan.window - floor
        if x_norms is not None and y_norms is not None and self.trusting:
            # A pair out of reach stays in the tile, so the sum loses not its term but only that term's error. The
            # window can therefore shrink by the log of that error.
            likely = gpu_rows.rounding(job.plan.compute_dtype, job.x.shape[1]).likely
            error = likely * (x_norms + y_norms.max()) * job.terms.query_precision
            reach += error.nan_to_num(1).clamp(_LEAST_ERROR, 1).log()
        return reach

    def _problem(self, floor: Tensor | None) -> parzen.Problem:
        """Return the kernels' limits, which with no floor are for finding candidates.

        Each limit costs launches, so only those that the kernel will use are made.
        """
        job = self.job
        precision = job.terms.query_precision
        dtype = torch.float32 if self.tile is None else job.plan.compute_dtype
        per_nat = reach = allowed = None
        if job.terms.log_weight is not None:
            per_nat = ((1 - soundness.FLOAT_MARGIN) / precision).to(dtype)
        if floor is not None:
            distance = self._reach_in_nats(floor).div_(precision).mul_(1 + soundness.FLOAT_MARGIN)
            reach = precision.new_empty(precision.shape, dtype=dtype)
            torch.add(distance, soundness.FLOAT_UNDERFLOW, out=reach)  # It converts the type in the same launch.
        if floor is not None and self.tile is not None:
            budget = job.plan.budget if self.trusting else -math.inf
            allowed = (budget / precision).to(dtype)
        return parzen.Problem(
            queries=len(job.x),
            samples=len(job.y),
            sigmas=len(precision),
            sample_precision=job.terms.sample_precision,
            log_weight=job.terms.log_weight,
            left_out=job.terms.left_out,
            per_nat=per_nat,
            reach=reach,
            allowed=allowed,
        )

    def _launch(self, floor: Tensor | None, out: Tensor) -> None:
        """Fill `out` with a mark for each pair that must be refined, or with no floor with each band's candidate."""
        job = self.job
        device = job.x.device
        problem = self._problem(floor)
        programs = cdiv(len(job.x), self.shape["QUERIES"]) * cdiv(len(job.y), self.shape["SAMPLES"])
        constants = {"FIND_CANDIDATES": floor is None, **self.shape}
        if self.method == Method.PROJECTED:
            width = self._half_codes[0].entries.shape[1]
            # The kernel takes a code DEPTH entries at a time, which must divide its width.
            constants |= {"WIDTH": width, "DEPTH": 32 if width % 128 else 64}
            launch.launch(parzen.screen, programs, device, *self._half_codes, problem, out, **constants)
        elif self.method == Method.QUANTISED:
            launch.launch(parzen.byte_screen, programs, device, self._product, problem, out, **constants)
        else:
            worst, likely = gpu_rows.rounding(job.plan.compute_dtype, job.x.shape[1])
            relative = job.plan.relative + likely / 2
            if self.method != Method.DENSE:  # Distances that do not cancel are doubtful only if they are not finite.
                likely = relative = 0.0
            operands = (*self._source, self.tile, problem, out, job.x.shape[1], worst, likely, relative)
            launch.launch(parzen.dense, programs, device, *operands, UNDERFLOW=soundness.FLOAT_UNDERFLOW, **constants)

    def _candidates(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the best sample of each query's `count` most promising bands, and its squared distance: [M, count]."""
        x, y = self.job.x, self.job.y
        band_width = self.shape["SAMPLES"]
        band_costs = x.new_empty(len(x), cdiv(len(y), band_width), dtype=torch.float32)
        self._launch(None, band_costs)
        cost, band = band_costs.topk(count, largest=False, sorted=False)
        j = torch.empty_like(band)
        distance = torch.empty_like(band, dtype=torch.float64)
        height, width = row_tile(x.shape[1])
        arguments = (x, y, cost, band, j, distance, j.numel(), count, x.shape[1], x.stride(0), y.stride(0))
        shape = {"SAMPLES": band_width, "PAIRS": height, "DEPTH": width}
        launch.launch(distances.refine_candidates, cdiv(j.numel(), height), x.device, *arguments, **shape)
        return j, distance

    def _all_pairs(self, batch_size: int) -> Iterator[_UnrefinedBatch]:
        """Yield every pair that is not left out. Each batch counts its positions from its own start."""
        job = self.job
        samples = len(job.y)
        count = len(job.x) * samples
        queries = torch.arange(len(job.x), device=job.x.device)
        for start in range(0, count, batch_size):
            pair = torch.arange(start, min(start + batch_size, count), device=job.x.device)
            if job.terms.left_out is not None:
                pair = pair[pair % samples != job.terms.left_out[pair // samples]]
            i = pair // samples
            yield _UnrefinedBatch(i, pair % samples, first=0, ends=torch.searchsorted(i, queries, right=True))

    def _marked_pairs(self, floor: Tensor, batch_size: int) -> Iterator[_UnrefinedBatch]:
        """Yield the pairs that may matter and cannot be trusted. It waits for the GPU once, to learn their number."""
        job = self.job
        device = job.x.device
        queries, samples = len(job.x), len(job.y)
        words = job.x.new_empty(queries, cdiv(samples, _MARKS_PER_WORD), dtype=torch.int32)
        self._launch(floor, words)

        height, width = row_tile(words.shape[1], widest=512)
        programs = cdiv(queries, height)
        shape = {"QUERIES": height, "WORDS": width, "num_warps": 8}
        counts = words.new_empty(queries, dtype=torch.int64)
        launch.launch(marks.count, programs, device, words, counts, *words.shape, **shape)
        ends = counts.cumsum_(0)
        count = int(job.read_scalar(ends[-1]))
        if self.method.screens and self.may_fail and count > max(_MOST_PASSING * queries * samples, _FEW_MARKED):
            raise ScreenFailed

        for first in range(0, count, batch_size):
            size = min(batch_size, count - first)
            i, j = ends.new_empty(size), ends.new_empty(size)
            launch.launch(marks.expand, programs, device, words, ends, i, j, first, size, *words.shape, **shape)
            yield _UnrefinedBatch(i, j, first, ends)
