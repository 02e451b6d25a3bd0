"""The public `Parzen` class. It checks its arguments, and leaves the work to the modules that it imports."""

import numbers
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import dispatch
from lapgan_fast.backends import choice
from lapgan_fast.parzen import drawing, inputs, leave_one_out, storage, tuning
from lapgan_fast.parzen.backend import backend_for
from lapgan_fast.parzen.inputs import ArrayLike, Sigma
from lapgan_fast.parzen.mixture import Mixture
from lapgan_fast.parzen.preparation import Preparation
from lapgan_fast.parzen.samples import spaced_indices
from lapgan_fast.parzen.selection import best_sigma

Samples = ArrayLike | Iterable[ArrayLike]
Device = torch.device | str | None


class Parzen:
    """A Parzen window, which is a mixture of isotropic Gaussians around samples, prepared once for many calls.

    - `samples`: `[N, ...]`, as a tensor, a NumPy array, a memory map, a DataFrame, nested lists, or an iterable of
      chunks. An array of floats or uint8 is not copied. Each call then answers for its values at that time, which
      costs one read of it.
    - `group`: a `torch.distributed` process group. With one, `samples` is this rank's shard, every rank must make the
      same calls with the same queries, and arguments with a value for each sample cover this shard alone.
    - `prepare`: whether to build and keep an index of the samples, which makes later calls quicker.
    - `copy`: whether to copy the samples, so that calls need not check them for changes. Chunks are always copied.
    - `device`: where the work is done, by default where the samples are. Given a GPU, samples on the CPU stay there,
      and each call streams them to it.

    The methods share these arguments.

    - `x`: the queries `[M, ...]`, with the samples' trailing shape.
    - `sigma`: the Gaussians' standard deviation, in the units of the data. It is a scalar, `[M, 1, ...]` for one per
      query, or `[1, N]` for one per sample.
    - `tol`: the error allowed, in nats. A log-density is within `tol + 1e-6 * d / (2 * sigma**2)` of the truth, where
      `d` is the squared distance to the sample that adds most to it. The default is 1e-4. For float64 inputs both
      constants are 1e-12.
    - `log_weights`: `[N]`, the log of each sample's weight in the mixture. They need not be normalised, and `-inf` is
      a weight of zero.
    """

    @dispatch.profiled
    def __init__(
        self, samples: Samples, *, group: Any = None, prepare: bool = True, copy: bool = False, device: Device = None
    ) -> None:
        is_one_array = inputs.is_one_array(samples)
        self._columns = inputs.Columns()
        self.samples = inputs.read_samples(samples, self._columns, copy)
        self.device = self.samples.device if device is None else _with_index(device)
        if self.samples.device != self.device and not self.samples.is_cpu:
            self.samples = self.samples.to(self.device)
        self._mixture = Mixture(self.samples, self.device, group)
        if prepare and not is_compiling():
            self._mixture.prepare(owns_samples=copy or not is_one_array)

    @dispatch.profiled
    def log_prob(
        self, x: ArrayLike, sigma: Sigma, *, tol: float | None = None, log_weights: ArrayLike | None = None
    ) -> Tensor:
        """Return the log-density of each query in `x` `[M, ...]`, as float64 nats `[M]`.

        `Parzen` describes the arguments. The result is differentiable, and is NaN for a query that is not finite.
        """
        x = self._queries(x)
        bandwidths = self._mixture.bandwidths(sigma, x.shape[0])
        return self._mixture.log_density(x, bandwidths, tol, log_weights)[0]

    @dispatch.profiled
    def sweep(
        self, x: ArrayLike, sigmas: ArrayLike, *, tol: float | None = None, log_weights: ArrayLike | None = None
    ) -> Tensor:
        """Return the log-density of each query at each of several bandwidths, in one pass over the samples.

        `x` is `[M, ...]`, and `sigmas` is a sequence of S scalars. The result is float64 nats `[S, M]`. `Parzen`
        describes the other arguments.
        """
        x = self._queries(x)
        return self._mixture.log_density(x, self._mixture.swept_bandwidths(sigmas), tol, log_weights)

    @dispatch.profiled
    def mean(
        self, x: ArrayLike, sigma: Sigma, *, tol: float | None = None, log_weights: ArrayLike | None = None
    ) -> Tensor:
        """Return each query's posterior mean: the average of the samples, weighted by their shares of its density.

        The result has the shape `[M, ...]` and the type of `x`, except that uint8 gives float32. `Parzen` describes
        the arguments.
        """
        x = self._queries(x)
        bandwidths = self._mixture.bandwidths(sigma, x.shape[0])
        return self._mixture.posterior_mean(x, bandwidths, tol, log_weights)

    @dispatch.profiled
    def nearest(self, x: ArrayLike, k: int = 1) -> tuple[Tensor, Tensor]:
        """Find the `k` samples that are nearest to each query in `x` `[M, ...]`, exactly.

        The result is the float64 squared distances and the int64 indices, both `[M, k]`, nearest first. Ties go to the
        lower index. A query that is not finite gets NaN distances and indices of -1. There is no gradient.
        """
        count = self._mixture.shards.total
        if not isinstance(k, int) and hasattr(k, "__index__"):
            k = k.__index__()
        if not isinstance(k, int) or not 1 <= k <= count:
            raise ValueError(f"k must be an integer between 1 and the {count} samples, not {k}")
        distance, index = self._mixture.nearest(self._queries(x), k)
        return distance, index

    @dispatch.profiled
    def leave_one_out(self, sigma: Sigma, *, tol: float | None = None, log_weights: ArrayLike | None = None) -> Tensor:
        """Return the log-density of each sample under the mixture of all the others, as float64 nats `[N]`.

        A sample is left out by its index, so a duplicate of it still counts. `Parzen` describes the arguments. The
        samples are the queries here, so a `sigma` for each query is `[N, 1]`.
        """
        bandwidths = self._mixture.bandwidths(sigma, self._mixture.shards.total)
        return leave_one_out.log_density(self._mixture, bandwidths, tol, log_weights)[0]

    @dispatch.profiled
    @torch.no_grad()
    def select_sigma(
        self, x: ArrayLike | None = None, *, tol: float | None = None, log_weights: ArrayLike | None = None
    ) -> float:
        """Return the scalar bandwidth that gives the highest mean log-density, to about 0.1%. It needs no grid.

        The mean is over the validation rows `x` `[M, ...]`, or without them over `leave_one_out`. If every row has an
        exact copy among the samples there is no maximum, and it raises a `ValueError`. `Parzen` describes the other
        arguments.
        """
        mixture = self._mixture
        queries = None if x is None else self._queries(x)

        def mean_log_density(sigmas: Tensor) -> Tensor:
            bandwidths = mixture.swept_bandwidths(sigmas.tolist())
            if queries is None:
                return leave_one_out.log_density(mixture, bandwidths, tol, log_weights).mean(1)
            return mixture.log_density(queries, bandwidths, tol, log_weights).mean(1)

        def nearest_distances(count: int) -> Tensor:
            if queries is None:
                return leave_one_out.nearest_distances(mixture, count)
            some_queries = queries[spaced_indices(len(queries), count, self.device)]
            return mixture.nearest(some_queries, k=1).distance[:, 0]

        # A few queries give a good enough start, unless each of them has a copy among the samples.
        nearest = nearest_distances(tuning.STARTING_QUERIES)
        if not nearest.any():
            nearest = nearest_distances(mixture.shards.total if queries is None else len(queries))
        return best_sigma(mean_log_density, nearest, mixture.dimensions)

    @dispatch.profiled
    def sample(self, n: int, sigma: Sigma, seed: int | None = None, *, log_weights: ArrayLike | None = None) -> Tensor:
        """Draw `n` points from the mixture, each of which is a random sample plus Gaussian noise.

        - `sigma`: the noise's standard deviation: a scalar, `[n, 1, ...]` (per draw) or `[1, N]` (per sample).
        - `seed`: the same seed gives the same draws. With none, torch's default generator supplies one.
        - `log_weights`: `[N]`, the log of each sample's chance of being drawn. They need not be normalised.

        The result is `[n, ...]` in the samples' type. uint8 samples give float32, still on the scale of 0 to 255.
        """
        if not isinstance(n, numbers.Integral) or n < 0:
            raise ValueError(f"n must be an integer that is not negative, not {n}")
        return drawing.draw(self._mixture, n, self._mixture.bandwidths(sigma, n), seed, log_weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the samples and their index to one safetensors file at `path`, which `Parzen.load` reads.

        With a process group, each rank writes its own shard, and needs a path of its own.
        """
        mixture = self._mixture
        preparation = mixture.preparation or Preparation(owns_samples=False)
        stored = storage.Stored(
            samples=self.samples.permute(mixture.axes),
            axes=mixture.axes,
            columns=self._columns.names,
            prepared=preparation.current(mixture.sample_set()),
        )
        storage.save(Path(path), stored)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, group: Any = None, device: Device = None) -> "Parzen":
        """Return the `Parzen` that `save` wrote to `path`.

        The samples are mapped into memory rather than copied, and no code from the file runs. A damaged file raises a
        `ValueError`. `group` and `device` are as for `Parzen`, and the default device is the CPU.
        """
        device = _with_index(device or "cpu")
        stored = storage.load(Path(path), device, backend_for(choice.override, device))
        samples = stored.samples.movedim(list(range(len(stored.axes))), stored.axes)
        parzen = cls(samples, group=group, prepare=False, device=device)
        parzen._columns = inputs.Columns(stored.columns)
        mixture = parzen._mixture
        mixture.preparation = Preparation(owns_samples=True)
        # Codes depend on the order of a row's values, and a process group may have changed that order.
        if stored.prepared is not None and mixture.axes == stored.axes:
            mixture.preparation.keep(mixture.sample_set(), stored.prepared)
        return parzen

    def _queries(self, given: ArrayLike) -> Tensor:
        """Return the queries as a tensor on our device, once they are known to match the samples."""
        self._columns.check(given, "x")
        x = inputs.tensor(given, "x")
        if self.device != self.samples.device:
            x = x.to(self.device)
        inputs.check_match(x, self.samples, self.samples.shape[1:], self.device)
        return x


def _with_index(device: torch.device | str) -> torch.device:
    """Return the device as a tensor on it would name it, so that "cuda" becomes the current GPU."""
    return torch.empty(0, device=device).device
