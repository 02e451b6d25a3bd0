"""Centred, chunked product plus logsumexp, on NumPy and on torch, and the specialised libraries."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from race import Job
from torch import Tensor

QUERIES, SAMPLES = 2048, 2048  # large enough for a product to run at its full rate


def log_normaliser(y: Tensor, sigmas: Sequence[float]) -> Tensor:
    volume = y.shape[1] * torch.tensor(sigmas, dtype=torch.float64, device=y.device).mul(math.sqrt(2 * math.pi)).log()
    return math.log(len(y)) + volume[:, None]


def tile_shape(x: Tensor) -> tuple[int, int]:
    """In few dimensions the tile should stay in cache; with few queries, the centred samples should."""
    if x.is_cuda:
        return 10_000, 25_000
    return (256, SAMPLES) if x.shape[1] <= 64 else (QUERIES, SAMPLES if len(x) > 64 else 256)


def centred(y: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """What a baseline can prepare once: the centre, and chunks of centred samples with half their squared norms."""
    centre = y[:: max(1, len(y) // 256)].mean(0)
    return centre, [(chunk, chunk.square().sum(1) / 2) for chunk in (y - centre).split(8 * SAMPLES)]


def numpy_tile(x: Tensor, y: Tensor, half_norms: Tensor, scales: Tensor) -> Tensor:
    gain = x.numpy() @ y.numpy().T
    gain -= half_norms.numpy()
    peak = gain.max(1, keepdims=True)
    gain -= peak
    spare = np.empty_like(gain)
    # The floor keeps exp away from its slow subnormal path.
    totals = [
        np.exp(np.maximum(np.multiply(gain, s, out=spare), -80, out=spare), out=spare).sum(1) for s in scales.numpy()
    ]
    return torch.from_numpy(peak.T * scales.double().numpy()[:, None] + np.log(totals))


def torch_tile(x: Tensor, y: Tensor, half_norms: Tensor, scales: Tensor) -> Tensor:
    gain = torch.addmm(-half_norms, x, y.T)
    peak = gain.detach().amax(1, keepdim=True)
    gain = gain - peak
    totals = torch.stack([(gain * scale).clamp(min=-80).exp().sum(1) for scale in scales])
    return peak.T * scales.double()[:, None] + totals.log()


def dense(
    tile: Callable[..., Tensor], x: Tensor, y: Tensor, sigmas: Sequence[float], prepared: tuple | None = None
) -> Tensor:
    """[S, M] log-densities."""
    height, width = tile_shape(x)
    centre = prepared[0] if prepared else y[:: max(1, len(y) // 256)].mean(0)
    pieces = (chunk - centre for chunk in y.split(width))
    chunks = prepared[1] if prepared else ((chunk, torch.linalg.vector_norm(chunk, dim=1) ** 2 / 2) for chunk in pieces)
    x, scales = x - centre, torch.tensor(sigmas, dtype=torch.float64, device=x.device) ** -2
    parts = [torch.cat([tile(rows, *chunk, scales.float()) for rows in x.split(height)], 1) for chunk in chunks]
    own = torch.linalg.vector_norm(x, dim=1).double() ** 2 / 2 * scales.float().double()[:, None]
    return torch.stack(parts).logsumexp(0) - own - log_normaliser(y, sigmas)


def dense_job(name: str, x: Tensor, y: Tensor, sigmas: Sequence[float], prepared: tuple | None = None) -> Job:
    tile = numpy_tile if name == "NumPy" else torch_tile
    if name == "torch.compile":
        tile, (height, width) = torch.compile(tile, dynamic=False), tile_shape(x)
        # One chunk of each shape, so that compiling is not timed.
        dense(tile, x[: height + len(x) % height], y[: width + len(y) % width], sigmas, prepared)
    return lambda: dense(tile, x, y, sigmas, prepared)


def dense_jobs(x: Tensor, y: Tensor, sigmas: Sequence[float], prepared: tuple | None = None) -> dict[str, Job]:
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


def keops(x: Tensor, y: Tensor, sigma: float) -> Tensor:
    from pykeops.torch import LazyTensor

    distance = LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))
    return (distance * (-0.5 / sigma**2)).logsumexp(1).T - log_normaliser(y, [sigma])


def scikit_learn(x: Tensor, y: Tensor, sigma: float) -> Tensor:
    from sklearn.neighbors import KernelDensity

    return torch.from_numpy(KernelDensity(bandwidth=sigma, rtol=1e-4).fit(y.numpy()).score_samples(x.numpy()))[None]


def faiss_flat(x: Tensor, y: Tensor, k: int) -> Tensor:
    import faiss

    index = faiss.IndexFlatL2(y.shape[1])
    index.add(y.numpy())
    return torch.from_numpy(index.search(x.numpy(), k)[1])
