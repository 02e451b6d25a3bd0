"""Finding the pairs of a job that must be refined, on a GPU.

A GPU cannot tighten a query's reach as it goes, so it looks twice: once for a promising sample, whose exact term
sets the reach, and once for the pairs within that reach.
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

SCREEN_SHAPE = {"QUERIES": 64, "SAMPLES": 128, "num_warps": 4, "num_stages": 2}
DENSE_SHAPE = {"SAMPLES": 32, "QUERIES": 32, "num_warps": 4}
_CODE_ROWS = 8  # that one program converts to float16
_MOST_PASSING = 1 / 64  # of all pairs: refining one costs as much as 64 in a dense tile
_FEW_MARKED = 2**16  # pairs that are quicker to refine than to start again
_MOST_LISTED = 2**24  # refined pairs that are held at once, with up to four terms each
_LEAST_ERROR = 1e-9  # nats; a product's error is never assumed to be smaller


class Piece(NamedTuple):
    """Of the list of a job's refined pairs. There are several when a collapsed generator leaves every pair in doubt."""

    pairs: Pairs
    first: int  # the place of its first pair in the whole list
    ends: Tensor  # [M]: where each query's pairs end in the whole list


_Listed = Iterator[tuple[Tensor, Tensor, int, Tensor]]  # i, j, and the last two fields of a Piece


def _in_float16(codes: ProjectedCodes) -> parzen.HalfCodes:
    rows, width = len(codes.norm), HEAD + codes.tail.shape[1]
    entries, scale = codes.head.new_empty(rows, width, dtype=torch.float16), codes.head.new_empty(rows)
    arguments = (codes.head.contiguous(), codes.tail.contiguous(), entries, scale, rows, width)
    shape = {"HEAD": HEAD, "ROWS": _CODE_ROWS, "COLUMNS": next_power_of_2(width)}
    programs, least = cdiv(rows, _CODE_ROWS), soundness.FLOAT_UNDERFLOW
    launch.launch(code_kernels.in_float16, programs, entries.device, *arguments, LEAST_SCALE=least, **shape)
    return parzen.HalfCodes(entries, scale, codes.norm)


def _byte_dots(x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    """[N, M] with padding, and the stride of its rows."""
    dots = gpu_rows.integer_dots(gpu_rows.signed_bytes(y), gpu_rows.signed_bytes(x))
    return dots, dots.stride(0)


class _Distances(NamedTuple):
    """Where the `dense` kernel gets its distances from. It describes the fields."""

    x: Tensor | None = None
    y: Tensor | None = None
    x_norms: Tensor | None = None
    y_norms: Tensor | None = None
    product: parzen.ByteProduct | None = None


class Scan:
    """Without `trusting`, every pair that matters is refined. With `may_fail`, a poor screen raises ScreenFailed."""

    def __init__(self, job: Job, trusting: bool = True, may_fail: bool = True) -> None:
        self.job, self.method, self.trusting, self.may_fail = job, job.plan.method, trusting, may_fail
        self.shape: dict[str, Any] = SCREEN_SHAPE if self.method == Method.PROJECTED else DENSE_SHAPE
        self.tile: Tensor | None = None  # [N, M], for the methods that have tiles
        self._distances = _Distances()
        x, y = job.x_codes, job.y_codes
        if isinstance(x, ProjectedCodes) and isinstance(y, ProjectedCodes):
            self._half_codes = _in_float16(x), _in_float16(y)
        elif isinstance(x, QuantisedCodes) and isinstance(y, QuantisedCodes):
            self._rounded = parzen.ByteProduct(*_byte_dots(x.bytes, y.bytes), x.norm, y.norm, x.scale, y.scale)
        elif self.method == Method.BYTES:
            x_bytes, self.tile = job.x.to(torch.uint8), job.x.new_empty(len(job.y), len(job.x))
            norms = gpu_rows.byte_norms(x_bytes), gpu_rows.byte_norms(job.y)
            self._distances = _Distances(product=parzen.ByteProduct(*_byte_dots(x_bytes, job.y), *norms, None, None))
        elif job.centre is not None:
            centred = job.x - job.centre
            self.tile, y_norms = gpu_rows.product(job.y, job.centre, centred)
            x_norms = torch.linalg.vector_norm(centred, dim=1, dtype=torch.float64).square()
            self._distances = _Distances(x_norms=x_norms, y_norms=y_norms)
        elif self.method == Method.DIRECT:
            self.tile = job.x.new_empty(len(job.y), len(job.x))
            self._distances = _Distances(x=job.x, y=job.y.to(job.x.dtype).contiguous())

    def _reach_in_nats(self, floor: Tensor) -> Tensor:
        job, (_, _, x_norms, y_norms, _) = self.job, self._distances
        reach = job.plan.window - floor
        if x_norms is not None and y_norms is not None and self.trusting:
            # A pair out of reach stays in the tile, so the sum loses not its term but only that term's error.
            likely = gpu_rows.rounding(job.plan.compute_dtype, job.x.shape[1]).likely
            error = likely * (x_norms + y_norms.max()) * job.terms.query_precision
            reach += error.nan_to_num(1).clamp(_LEAST_ERROR, 1).log()
        return reach

    def _problem(self, floor: Tensor | None) -> parzen.Problem:
        """With no floor, it is for finding candidates. Each limit costs launches, so only those in use are made."""
        job, terms, precision = self.job, self.job.terms, self.job.terms.query_precision
        dtype = torch.float32 if self.tile is None else job.plan.compute_dtype
        per_nat = reach = allowed = None
        if terms.log_weight is not None:
            per_nat = ((1 - soundness.FLOAT_MARGIN) / precision).to(dtype)
        if floor is not None:
            distance = self._reach_in_nats(floor).div_(precision).mul_(1 + soundness.FLOAT_MARGIN)
            reach = torch.add(
                distance, soundness.FLOAT_UNDERFLOW, out=precision.new_empty(precision.shape, dtype=dtype)
            )
        if floor is not None and self.tile is not None:
            allowed = ((job.plan.budget if self.trusting else -math.inf) / precision).to(dtype)
        return parzen.Problem(
            queries=len(job.x),
            samples=len(job.y),
            sigmas=len(precision),
            sample_precision=terms.sample_precision,
            log_weight=terms.log_weight,
            left_out=terms.left_out,
            per_nat=per_nat,
            reach=reach,
            allowed=allowed,
        )

    def _launch(self, floor: Tensor | None, out: Tensor) -> None:
        """Fills `out` with a mark for each pair that must be refined, or with no floor with each band's candidate."""
        job, problem, device = self.job, self._problem(floor), self.job.x.device
        programs = cdiv(len(job.x), self.shape["QUERIES"]) * cdiv(len(job.y), self.shape["SAMPLES"])
        constants = {"FIND_CANDIDATES": floor is None, **self.shape}
        if self.method == Method.PROJECTED:
            width = self._half_codes[0].entries.shape[1]
            constants |= {"WIDTH": width, "DEPTH": 32 if width % 128 else 64}
            launch.launch(parzen.screen, programs, device, *self._half_codes, problem, out, **constants)
        elif self.method == Method.QUANTISED:
            launch.launch(parzen.byte_screen, programs, device, self._rounded, problem, out, **constants)
        else:
            worst, likely = gpu_rows.rounding(job.plan.compute_dtype, job.x.shape[1])
            # Only a float product needs trust. Other distances are doubtful only after an overflow or a NaN.
            trust = (likely, job.plan.relative + likely / 2) if self.method == Method.DENSE else (0.0, 0.0)
            operands = (*self._distances, self.tile, problem, out, job.x.shape[1], worst, *trust)
            launch.launch(parzen.dense, programs, device, *operands, UNDERFLOW=soundness.FLOAT_UNDERFLOW, **constants)

    def _candidates(self, count: int) -> tuple[Tensor, Tensor]:
        """The samples [M, count] of the most promising bands, and their squared distances."""
        x, y, band_width = self.job.x, self.job.y, self.shape["SAMPLES"]
        cost = x.new_empty(len(x), cdiv(len(y), band_width), dtype=torch.float32)
        self._launch(None, cost)
        cost, band = cost.topk(count, largest=False, sorted=False)
        j, distance = torch.empty_like(band), torch.empty_like(band, dtype=torch.float64)
        height, width = row_tile(x.shape[1])
        arguments = (x, y, cost, band, j, distance, j.numel(), count, x.shape[1], x.stride(0), y.stride(0))
        shape = {"SAMPLES": band_width, "PAIRS": height, "DEPTH": width}
        launch.launch(distances.refine_candidates, cdiv(j.numel(), height), x.device, *arguments, **shape)
        return j, distance

    def raised_floor(self, k: int) -> Tensor:
        """The job's floor, or the k-th largest exact term among promising samples where that is higher."""
        job, bands = self.job, cdiv(len(self.job.y), self.shape["SAMPLES"])
        trusts_all = self.trusting and self.method in (Method.DIRECT, Method.BYTES)
        if self.method == Method.STREAM or trusts_all or bands < k:
            return job.floor
        j, distance = self._candidates(min(bands, 2 * k + 1))
        terms = job.terms.of_each_query(j, distance).nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
        return torch.maximum(job.floor, terms.amax(2) if k == 1 else terms.topk(k).values[..., -1])

    def _all_pairs(self, most: int) -> _Listed:
        job, samples = self.job, len(self.job.y)
        queries = torch.arange(len(job.x), device=job.x.device)
        for start in range(0, count := len(job.x) * samples, most):
            pair = torch.arange(start, min(start + most, count), device=job.x.device)
            if job.terms.left_out is not None:
                pair = pair[pair % samples != job.terms.left_out[pair // samples]]
            i = pair // samples
            yield i, pair % samples, 0, torch.searchsorted(i, queries, right=True)

    def _marked_pairs(self, floor: Tensor, most: int) -> _Listed:
        job, device = self.job, self.job.x.device
        words = job.x.new_empty(len(job.x), cdiv(len(job.y), 32), dtype=torch.int32)
        self._launch(floor, words)
        (height, width), ends = row_tile(words.shape[1], 512), words.new_empty(len(words), dtype=torch.int64)
        programs, shape = cdiv(len(words), height), {"QUERIES": height, "WORDS": width, "num_warps": 8}
        launch.launch(marks.count, programs, device, words, ends, *words.shape, **shape)
        count = int(job.read(ends.cumsum_(0)[-1]))
        if self.method.screens and self.may_fail and count > max(_MOST_PASSING * len(job.x) * len(job.y), _FEW_MARKED):
            raise ScreenFailed
        for first in range(0, count, most):
            i, j = (ends.new_empty(min(most, count - first)) for _ in "ij")
            launch.launch(marks.expand, programs, device, words, ends, i, j, first, len(i), *words.shape, **shape)
            yield i, j, first, ends

    def refined(self, floor: Tensor) -> Iterator[Piece]:
        """In the order of queries and then samples. Afterwards the tile holds what is trusted."""
        job, most = self.job, max(_MOST_LISTED // cdiv(len(floor), 4), 1)
        listed = self._all_pairs(most) if self.method == Method.STREAM else self._marked_pairs(floor, most)
        for i, j, first, ends in listed:
            if len(i):
                distance = gpu_rows.refine(job.x, job.y, i, j)
                yield Piece(Pairs(i, j, distance), first, ends)
                # Only now, so that the caller's launches overlap the refinement.
                if not job.distances_are_finite and not math.isfinite(job.read(distance.max())):
                    raise FloatingPointError
