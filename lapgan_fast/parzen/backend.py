"""What the Parzen engine asks of a back end. The modules `cpu`, `gpu` and `reference` each provide all of it."""

import functools
import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from lapgan_fast import backends
from lapgan_fast.parzen.jobs import Job, Method, RoundedRows
from lapgan_fast.parzen.soundness import Rounding
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial


class Traits(NamedTuple):
    """All that planning needs to know of a back end."""

    only_streams: bool  # Whether STREAM is its one method.
    integer_speedup: int  # How many times faster its byte products are than float32's, or zero if it has no fast ones.
    reads_synchronise: bool  # Whether reading a tensor's value waits for all the work that is queued.
    # Whether the planner should estimate each screen's cost on a few pairs. On a GPU that would cost as much as the
    # screen, so the screen is simply tried, and may raise ScreenFailed.
    probes: bool
    least_screened_job: float  # Below this many multiply-adds, a dense product is done before a screen is planned.
    fit_iterations: int  # The steps of the power method that fit a projection's basis.
    code_rounding: float  # The error of its dot product of projected codes, as a share of their summed squared norms.


class JobShape(NamedTuple):
    queries: int
    samples: int


class Product(NamedTuple):
    dots: Tensor  # (left - centre) @ right.T, in right's type
    norms: Tensor  # the float64 squared norms of the rows of left - centre


class MeanAndRadii(NamedTuple):
    mean: Tensor  # [D], float64
    largest_mean: float  # The largest magnitude in the mean. It is not finite if any value of a row is not.
    radii: list[float]  # The Euclidean distance, not squared, from the mean to each row.


class Backend(Protocol):
    """`sums`, `neighbours` and `pairs` raise FloatingPointError where a distance is not finite."""

    def traits(self) -> Traits: ...

    def rounding(self, dtype: torch.dtype, dimensions: int) -> Rounding:
        """Return the error of a distance that is computed with `product`."""

    def job_shape(self, method: Method, dimensions: int) -> JobShape:
        """Return the largest job that `sums` and `neighbours` should get."""

    def pair_job_shape(self, method: Method, queries: int, dimensions: int, sigmas: int) -> JobShape:
        """Return the largest job that `pairs` should get."""

    def sums(self, job: Job, most_pairs: int) -> tuple[Partial, Pairs | None]:
        """Return the job's sum. With it may come all the pairs that matter, if there are at most `most_pairs`."""

    def neighbours(self, job: Job, k: int) -> Neighbours:
        """Return at least k candidates for each query, in any order, among which are its k nearest samples."""

    def pairs(self, job: Job) -> Iterator[Pairs | Tensor]:
        """Yield the pairs that matter, each either in a list or in a tile [N, M] that is infinite elsewhere.

        The job's floor must be the peak itself.
        """

    def product(self, left: Tensor, centre: Tensor | None, right: Tensor) -> Product:
        """Multiply rows [m, D], less a centre, by rows [n, D]. No thread count or torch setting changes the bits."""

    def rough_product(self, left: Tensor, right: Tensor) -> Tensor:
        """Return left @ right.T, for uses where a few digits are enough."""

    def mix(self, weight: Tensor, rows: Tensor) -> Tensor:
        """Return weight @ rows. A row whose weight is zero costs the result no digits, however large it is."""

    def mean_and_radii(self, rows: Tensor) -> MeanAndRadii:
        """Measure a few rows [n, D], in float64."""

    def quantise(self, rows: Tensor, centre: Tensor) -> RoundedRows:
        """Subtract the centre from rows [n, D], scale each row to the range of a byte, and round it."""

    def byte_product(self, left: Tensor, right: Tensor) -> Tensor:
        """Return (left - BYTE_ZERO) @ (right - BYTE_ZERO).T for uint8, exact until it is rounded to float32."""

    def invert_cholesky(self, gram: Tensor) -> Tensor:
        """Return the inverse of a float64 matrix's lower Cholesky factor."""

    def grouped_distances(self, x: Tensor, y: Tensor) -> Tensor:
        """Return float64 squared distances [M, N] from each row of x [M, D] to its own N rows of y [M * N, D].

        The arithmetic is at least as precise as x's type.
        """

    def weighted_displacement(
        self, x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor
    ) -> Tensor:
        """Return float64 [R, D]: row r sums weight[p] * (y[j[p]] - x[i[r]]) over starts[r] <= p < starts[r + 1]."""

    def checksums(self, y: Tensor, keys: Tensor) -> Tensor:
        """Return int64 [N]: for each row of y, the sum of its words times their int32 keys, wrapping around."""


def backend_for(backend_override: str, device: torch.device) -> Backend:
    """Return the back end for tensors on this device. `backend_override` is the name of a forced one, or empty."""
    return _imported(backends.resolve(backend_override, device))


@functools.cache
def _imported(name: str) -> Backend:
    # The back ends import this module, and `gpu` needs Triton, so each is imported when it is first wanted.
    module = name if name in ("cpu", "reference") else "gpu"
    return cast(Backend, importlib.import_module(f"lapgan_fast.parzen.{module}"))


if TYPE_CHECKING:  # This has mypy check each module against the protocol.
    from lapgan_fast.parzen import cpu, gpu, reference

    _CHECKED: tuple[Backend, ...] = (cpu, gpu, reference)
