"""Centred, chunked product plus logsumexp, on NumPy and on torch, and the specialised libraries."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from race import Job
from torch import Tensor

Prepared = tuple[Tensor, list[tuple[Tensor, Tensor]]]

QUERIES, SAMPLES = 2048, 2048  # large enough for a product to run at its full rate


def log_normaliser(y: Tensor, sigmas: Sequence[float]) -> Tensor:
    volume = y.shape[1] * torch.tensor(sigmas, dtype=torch.float64, device=y.device).mul(math.sqrt(2 * math.pi)).log()
    return math.log(len(y)) + volume[:, None]


def tile_shape(x: Tensor) -> tuple[int, int]:
    """In few dimensions the tile should stay in cache; with few queries, the centred samples should."""
    if x.is_cuda:
        return 10_000, 25_000
    return (256, SAMPLES) if x.shape[1] <= 64 else (QUERIES, SAMPLES if len(x) > 64 else 256)


def centred(y: Tensor) -> Prepared:
    """What a baseline can prepare once: the centre, and chunks of centred samples with half their squared norms."""
    centre = y[:: max(1, len(y) // 256)].mean(0)
    return centre, [(chunk, chunk.square().sum(1) / 2) for chunk in (y - centre).split(8 * SAMPLES)]


def torch_tile(x: Tensor, y: Tensor, half_norms: Tensor, scales: Tensor) -> Tensor:
    return _log_sums(torch.addmm(-half_norms, x, y.T), scales)


def float16_tile(x: Tensor, y: Tensor, half_norms: Tensor, scales: Tensor) -> Tensor:
    return _log_sums((x.half() @ y.half().T).float() - half_norms, scales)


def _log_sums(gain: Tensor, scales: Tensor) -> Tensor:
    peak = gain.detach().amax(1, keepdim=True)
    gain = gain - peak
    totals = torch.stack([(gain * scale).clamp(min=-80).exp().sum(1) for scale in scales])
    return peak.T * scales.double()[:, None] + totals.log()


def dense_torch(
    x: Tensor,
    y: Tensor,
    sigmas: Sequence[float],
    prepared: Prepared | None = None,
    tile: Callable[..., Tensor] = torch_tile,
) -> Tensor:
    """[S, M] log-densities."""
    height, width = tile_shape(x)
    centre = prepared[0] if prepared else y[:: max(1, len(y) // 256)].mean(0)
    pieces = (chunk - centre for chunk in y.split(width))
    chunks = prepared[1] if prepared else ((chunk, torch.linalg.vector_norm(chunk, dim=1) ** 2 / 2) for chunk in pieces)
    x, scales = x - centre, torch.tensor(sigmas, dtype=torch.float64, device=x.device).pow(-2).float()
    parts = [torch.cat([tile(rows, *chunk, scales) for rows in x.split(height)], 1) for chunk in chunks]
    own = torch.linalg.vector_norm(x, dim=1).double() ** 2 / 2 * scales.double()[:, None]
    return torch.stack(parts).logsumexp(0) - own - log_normaliser(y, sigmas)


def dense_numpy(x: Tensor, y: Tensor, sigmas: Sequence[float], prepared: Prepared | None = None) -> Tensor:
    """Wholly in NumPy and in reused buffers: a call into torch would leave its threads spinning beside OpenBLAS's."""
    samples, scales = y.numpy(), (np.array(sigmas) ** -2.0).astype(np.float32)
    height, width = tile_shape(x) if x.shape[1] <= 64 or len(x) <= 64 else (len(x), SAMPLES)
    centre = prepared[0].numpy() if prepared else samples[:: max(1, len(y) // 256)].mean(0)
    queries, buffer, parts = x.numpy() - centre, np.empty_like(samples[:width]), []
    gains = np.empty(min(height, len(x)) * (len(prepared[1][0][0]) if prepared else width), np.float32)

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(y), width):
            chunk = np.subtract(samples[start : start + width], centre, out=buffer[: len(y) - start])
            yield chunk, np.vecdot(chunk, chunk) / 2

    for chunk, half_norms in [(c.numpy(), n.numpy()) for c, n in prepared[1]] if prepared else chunks():
        part = []
        for rows in np.split(queries, range(height, len(x), height)):
            gain = np.matmul(rows, chunk.T, out=gains[: len(rows) * len(chunk)].reshape(len(rows), -1))
            for band in np.split(gain, range(32, len(gain), 32)):  # small enough to stay in cache
                band -= half_norms
                band -= (peak := band.max(1, keepdims=True))
                # The floor keeps exp away from its slow subnormal path.
                totals = [np.exp(np.maximum(band * scale, -80)).sum(1) for scale in scales]
                part.append(peak.T * scales.astype(float)[:, None] + np.log(totals))
        parts.append(np.concatenate(part, 1))
    sums = np.logaddexp.reduce(parts) - np.vecdot(queries, queries).astype(float) / 2 * scales[:, None]
    return torch.from_numpy(sums - log_normaliser(y, sigmas).numpy())


def dense_job(name: str, x: Tensor, y: Tensor, sigmas: Sequence[float], prepared: Prepared | None = None) -> Job:
    if name != "torch.compile":
        return lambda: (dense_numpy if name == "NumPy" else dense_torch)(x, y, sigmas, prepared)
    tile, (height, width) = torch.compile(torch_tile, dynamic=False), tile_shape(x)
    # One chunk of each shape, so that compiling is not timed.
    dense_torch(x[: height + len(x) % height], y[: width + len(y) % width], sigmas, prepared, tile)
    return lambda: dense_torch(x, y, sigmas, prepared, tile)


def dense_jobs(x: Tensor, y: Tensor, sigmas: Sequence[float], prepared: Prepared | None = None) -> dict[str, Job]:
    return {name: dense_job(name, x, y, sigmas, prepared) for name in ("NumPy", "torch", "torch.compile")}


def dense_mean(x: Tensor, y: Tensor, sigma: float, use_numpy: bool) -> Tensor:
    """The posterior mean in two products, which is also the cheapest way to the queries' gradient."""

    def product(left: Tensor, right: Tensor) -> Tensor:
        return torch.from_numpy(left.numpy() @ right.numpy()) if use_numpy else left @ right

    centre = y[:: max(1, len(y) // 256)].mean(0)
    y = y - centre
    half_norms, means = torch.linalg.vector_norm(y, dim=1) ** 2 / 2, []
    for rows in (x - centre).split(QUERIES):
        gain = product(rows, y.T).sub_(half_norms)
        shares = gain.sub_(gain.amax(1, keepdim=True)).mul_(sigma**-2).clamp_(min=-40).exp_()
        means.append(product(shares, y) / shares.sum(1, keepdim=True) + centre)
    return torch.cat(means)


def cached_log_likelihood(distance: Tensor, sigma: Tensor, dimensions: int) -> Tensor:
    """Summed, up to a constant, from squared distances [M, N] and a bandwidth [1, N] for each sample."""
    return torch.addcmul(-dimensions * sigma.log(), distance, -0.5 / sigma.square()).logsumexp(1).sum()


def whole_matrix(x: Tensor, y: Tensor, sigma: float, leave_out: bool = False) -> Tensor:
    """The few lines that suit a small set."""
    distance = torch.cdist(x, y).square_()
    return (distance.fill_diagonal_(math.inf) if leave_out else distance).mul_(-0.5 / sigma**2).logsumexp(1)


def select_on_matrix(y: Tensor) -> float:
    """The best bandwidth by leave-one-out: Brent's method in a tight bracket, on a matrix that is computed once."""
    from scipy.optimize import minimize_scalar

    distance, dimensions = torch.cdist(y, y).square_().fill_diagonal_(math.inf), y.shape[1]
    nearest = distance.amin(1)
    distance -= nearest[:, None]

    def loss(log_sigma: float) -> float:
        precision = 0.5 * math.exp(-2 * log_sigma)
        others = (distance * -precision).clamp_(min=-80).exp_().sum(1).log()
        return (precision * nearest - others).mean().item() + dimensions * log_sigma

    start = math.log(nearest.mean() / dimensions) / 2
    bounds = (start - 0.1, start + 4 / math.sqrt(dimensions))
    return math.exp(minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-3}).x)


def keops(x: Tensor, y: Tensor, sigma: float) -> Tensor:
    from pykeops.torch import LazyTensor

    distance = LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))
    return (distance * (-0.5 / sigma**2)).logsumexp(1).T - log_normaliser(y, [sigma])


def scikit_learn(x: Tensor, y: Tensor, sigma: float) -> Tensor:
    from sklearn.neighbors import KernelDensity

    return torch.from_numpy(KernelDensity(bandwidth=sigma, rtol=1e-4).fit(y.numpy()).score_samples(x.numpy()))[None]


def numpy_nearest(x: Tensor, y: Tensor, k: int) -> Tensor:
    """A centred OpenBLAS product, then torch's top-k, which uses every thread where NumPy's partition uses one."""
    centre = y.numpy()[:: max(1, len(y) // 256)].mean(0)
    queries, samples = x.numpy() - centre, y.numpy() - centre
    half_norms, found = np.vecdot(samples, samples) / 2, []
    gains = np.empty((min(QUERIES, len(x)), len(y)), np.float32)
    for rows in np.split(queries, range(QUERIES, len(x), QUERIES)):
        gain = torch.from_numpy(np.matmul(rows, samples.T, out=gains[: len(rows)]))
        found.append(gain.sub_(torch.from_numpy(half_norms)).topk(k).indices)
    return torch.cat(found)


def nearest_jobs(x: Tensor, y: Tensor, k: int) -> dict[str, Job]:
    return {"FAISS": lambda: faiss_flat(x, y, k), "NumPy": lambda: numpy_nearest(x, y, k)}


def faiss_flat(x: Tensor, y: Tensor, k: int) -> Tensor:
    import faiss

    index = faiss.IndexFlatL2(y.shape[1])
    index.add(y.numpy())
    return torch.from_numpy(index.search(x.numpy(), k)[1])
