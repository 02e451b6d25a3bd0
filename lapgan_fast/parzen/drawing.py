"""Random draws from a mixture. The random numbers come from the CPU, so a seed gives the same ones on any device."""

import torch
from torch import Tensor

from lapgan_fast.parzen.inputs import ArrayLike
from lapgan_fast.parzen.mixture import Bandwidths, Mixture


def draw(mixture: Mixture, n: int, sigma: Bandwidths, seed: int | None, log_weights: ArrayLike | None) -> Tensor:
    """Return n draws [n, ...], which are the same on every rank."""
    shards = mixture.shards
    weights = mixture.log_weights(log_weights)
    if seed is None:
        own_seed = torch.randint(2**62, (1,), device="cpu").to(mixture.device)
        seed = int(shards.broadcast(own_seed, rank=0, count=1))
    generator = torch.Generator().manual_seed(seed)
    chosen = _draw_indices(n, shards.total, weights.all_shards, generator).to(mixture.device)
    centres = mixture.samples_at(chosen)

    if sigma.per_sample is None:
        deviation = torch.as_tensor(sigma.per_query, dtype=torch.float64, device=mixture.device)
    else:
        deviation = shards.concatenated(sigma.per_sample)[chosen]
    compute_dtype = torch.promote_types(centres.dtype, torch.float32)
    deviation = deviation.to(compute_dtype).reshape(deviation.numel(), *[1] * (centres.ndim - 1))
    noise = torch.randn(centres.shape, generator=generator, dtype=compute_dtype, device="cpu").to(mixture.device)
    draws = noise.mul_(deviation).add_(centres)
    return draws.to(centres.dtype) if centres.is_floating_point() else draws


def _draw_indices(n: int, total: int, log_weights: Tensor | None, generator: torch.Generator) -> Tensor:
    if log_weights is None:
        return torch.randint(total, (n,), generator=generator, device="cpu")
    # torch.multinomial takes at most 2^24 weights, so this inverts the cumulative distribution instead.
    cumulative = log_weights.detach().cpu().exp().cumsum(0)
    uniform = torch.rand(n, generator=generator, dtype=torch.float64, device="cpu")
    return torch.searchsorted(cumulative / cumulative[-1], uniform, right=True)
