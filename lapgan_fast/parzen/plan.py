"""How to meet the error contract at the least cost: the arithmetic, the shares of `tol`, and the method."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast.parzen.bound import Codes
from lapgan_fast.parzen.terms import Terms

# Up to this many dimensions, direct differences cost no more than a product, and they never cancel.
DIRECT_DIMENSIONS = 8
# Up to this many queries, reading each sample once is all the time there is.
FEW_QUERIES = 6
# Up to this many differences, float64 costs nothing that a caller would notice.
SMALL_JOB = 2**18


class Method(IntEnum):
    STREAM = 0  # refine every pair
    DIRECT = 1  # tiles of direct differences
    DENSE = 2  # tiles of a centred product, refining the pairs that it cannot be trusted for
    SCREEN = 3  # bound every pair from codes, and refine those that may matter


class ScreenFailed(Exception):
    """So many pairs passed a screen that dense tiles are quicker than refining them."""


class Rounding(NamedTuple):
    """How far a product's squared distance d is from the truth, where n is the sum of the centred squared norms."""

    worst: float  # never more than worst * n
    likely: float  # in practice under likely * (n - d / 2): several deviations of independent roundings


class Plan(NamedTuple):
    method: Method
    real: torch.dtype
    window: float  # Terms this far below a query's largest are dropped.
    budget: float  # The nats that a trusted product may be off...
    relative: float  # ...besides this share of its own exponent.
    segments: int  # The samples are cut in this many, so that few queries still fill the threads.


class Job(NamedTuple):
    """Some queries against some samples, as a back end gets them."""

    plan: Plan
    x: Tensor  # [M, D] of the plan's type
    y: Tensor  # [N, D]
    terms: Terms
    floor: Tensor  # [S, M], a lower bound of each query's largest term
    centre: Tensor | None  # for DENSE
    codes: tuple[Codes, Codes] | None  # of x and y, for SCREEN


def float32_suffices(terms: Terms, tol: float, samples: int) -> bool:
    """Whether half of tol covers float32's relative error on the exponents that count, beyond the dominant one's."""
    low, high = torch.stack(torch.aminmax(terms.a)).tolist()
    if not 1e-20 < low <= high < 1e20:
        return False
    spread = 0.0
    if terms.b is not None and terms.c is not None:
        spread = -terms.c.nan_to_num(neginf=0).min().item() if terms.b.min() > 1e-10 else math.inf
    return 1e-6 * (math.log(samples) + spread + 3) <= tol / 2


def make(method: Method, wide: bool, tol: float, terms: Terms, samples: int) -> Plan:
    """A quarter of tol goes to pruning, and a quarter to trusted products."""
    weighted = terms.b is not None
    # Weighted tiles cannot subtract before they scale, so in float32 only small exponents are trusted.
    wide = wide or (weighted and method == Method.DIRECT)
    relative = 0.8e-12 if wide else 0.0 if weighted else 0.8e-6
    window = math.log(4 * samples) - math.log(tol) if tol else math.inf
    few = terms.a.shape[1] < (32 if method == Method.SCREEN else 512)
    segments = max(1, min(8 if method == Method.SCREEN else 16, samples // 1000)) if few else 1
    return Plan(method, torch.float64 if wide else torch.float32, window, tol / 4, relative, segments)


def without_codes(queries: int, samples: int, dimensions: int) -> Method:
    if queries * samples * dimensions <= 4096 or queries <= (FEW_QUERIES if dimensions > DIRECT_DIMENSIONS else 1):
        return Method.STREAM
    return Method.DIRECT if dimensions <= DIRECT_DIMENSIONS else Method.DENSE


def code_width(queries: float, samples: int, dimensions: int) -> int:
    """Wider codes leave fewer pairs but take longer to make. Zero where no width can repay its preparation."""
    smaller = min(queries, samples)
    if smaller < 200 or samples < 1500 or dimensions < 192 or queries * samples < 1e6:
        return 0
    return min(64 if smaller < 800 else 128 if smaller < 4000 else 256, max(64, dimensions // 128 * 32))


def screening_pays(past_head: float, past_tail: float, width: int, dimensions: int) -> bool:
    """From the shares of pairs that pass each bound. Costs are in multiply-adds of a dense product."""
    return 40 + past_head * (4 * width + 200) + past_tail * 4 * dimensions < dimensions
