"""What the Parzen engine asks of a back end. The modules `cpu`, `gpu` and `reference` each provide all of it."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lapgan_fast import backends
from lapgan_fast.parzen.jobs import Job, Method, RoundedRows
from lapgan_fast.parzen.soundness import Rounding
from lapgan_fast.parzen.terms import Neighbours, Pairs, Partial


class Traits(NamedTuple):
    """All that planning needs to know of a back end."""

    only_streams: bool  # Whether STREAM is its one method.
    integer_speedup: int  # Of byte products over float32's, or zero if it has no fast ones.
    reads_wait: bool  # Whether reading a tensor's value waits for all the work that is queued.
    probes: bool  # If not, a probe would cost as much as a screen, so a screen is tried, and may raise ScreenFailed.
    least_screened_job: float  # The multiply-adds of a dense product that planning a screen takes as long as.
    fit_iterations: int  # Of the power method, for a basis.
    code_rounding: float  # Of its dot product of two projected codes, as a share of the sum of their squared norms.


class JobShape(NamedTuple):
    queries: int
    samples: int


class Product(NamedTuple):
    dots: Tensor  # (left - centre) @ right.T, in right's type
    norms: Tensor  # the float64 squared norms of the rows of left - centre


class Backend(Protocol):
    """Every scan raises FloatingPointError where a distance is not finite."""

    def traits(self) -> Traits: ...

    def rounding(self, dtype: torch.dtype, dimensions: int) -> Rounding:
        """That of `product`."""

    def job_shape(self, method: Method, dimensions: int) -> JobShape:
        """The most that `sums` and `neighbours` should get at once."""

    def pair_job_shape(self, method: Method, queries: int, dimensions: int, sigmas: int) -> JobShape:
        """The most that `pairs` should get at once."""

    def sums(self, job: Job, most_pairs: int) -> tuple[Partial, Pairs | None]:
        """The job's sum. With it may come all the pairs that matter, if there are at most `most_pairs`."""

    def neighbours(self, job: Job, k: int) -> Neighbours:
        """Candidates in any order, among which are each query's k nearest."""

    def pairs(self, job: Job) -> Iterator[Pairs | Tensor]:
        """The pairs that matter, each either listed or in a tile [N, M] of distances that is elsewhere infinite.

        The job's floor must be the largest term itself.
        """

    def product(self, left: Tensor, centre: Tensor | None, right: Tensor) -> Product:
        """Its bits depend neither on the threads nor on torch's settings."""

    def rough_product(self, left: Tensor, right: Tensor) -> Tensor:
        """left @ right.T, where a few digits are enough."""

    def mix(self, weight: Tensor, rows: Tensor) -> Tensor:
        """weight @ rows, where a row of zero weight costs no digits, however large it is."""

    def quantise(self, rows: Tensor, centre: Tensor) -> RoundedRows:
        """Rows [n, D] less the centre, each scaled to the range of a byte and rounded."""

    def byte_product(self, left: Tensor, right: Tensor) -> Tensor:
        """(left - BYTE_ZERO) @ (right - BYTE_ZERO).T for uint8, exact until it is rounded to float32."""

    def invert_cholesky(self, gram: Tensor) -> Tensor:
        """The inverse of a float64 matrix's lower Cholesky factor."""

    def grouped_distances(self, x: Tensor, y: Tensor) -> Tensor:
        """[M, N] squared distances from each row of x [M, D] to its own N rows of y [M * N, D], in x's arithmetic."""

    def weighted_displacement(
        self, x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor
    ) -> Tensor:
        """[R, D] float64: for each run r of pairs, from starts[r] on, the sum of weight * (y[j] - x[i[r]])."""

    def checksums(self, y: Tensor, keys: Tensor) -> Tensor:
        """[N] int64: for each row of y, the sum of its words times their int32 keys, wrapping around."""


def backend_for(backend_override: str, device: torch.device) -> Backend:
    # The back ends import this module, and `gpu` needs Triton, so each is imported when it is wanted.
    name = backends.resolve(backend_override, device)
    if name == "cpu":
        import lapgan_fast.parzen.cpu as cpu

        return cpu
    if name == "reference":
        import lapgan_fast.parzen.reference as reference

        return reference
    import lapgan_fast.parzen.gpu as gpu

    return gpu
