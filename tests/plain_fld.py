"""FLD in plain torch, on a whole matrix of distances. It is the tests' truth, and the benchmarks' peer.

The constants are the settings of the authors' code, which lapgan_fast/evaluation/mixture_fit.py explains.
"""

import math

import torch

MAX_SAMPLES = 10_000
EPOCHS = 50


def _log_gaussians(squared_distance, log_variance, dimensions):
    log_normaliser = -dimensions / 2 * (log_variance + math.log(2 * math.pi))
    return torch.addcmul(log_normaliser, squared_distance, -0.5 / log_variance.exp())


def mixture(squared_distance, log_variance, dimensions):
    """Return the log-density [M] of points under N Gaussians, given their squared distances [M, N]."""
    return _log_gaussians(squared_distance, log_variance, dimensions).logsumexp(1) - math.log(len(log_variance))


def fit(centres, train, generator, batch_size, fitted_mixture):
    """Return each centre's fitted log-variance."""
    dimensions = train.shape[1]
    train = train[torch.randperm(len(train), generator=generator)]
    to_centres = torch.cdist(train, centres).square_()
    to_background = 0.81 * (train - train.mean(0)).square().sum(1)
    log_variance = ((to_centres.amin(0) + 1e-3) / dimensions).log().requires_grad_()
    background_log_variance = train.new_zeros((), requires_grad=True)
    optimizer = torch.optim.Adam([log_variance, background_log_variance], lr=0.5)
    batches = list(zip(to_centres.split(batch_size), to_background.split(batch_size)))
    for batch_to_centres, batch_to_background in EPOCHS * batches:
        optimizer.zero_grad()
        from_centres = fitted_mixture(batch_to_centres, log_variance, dimensions)
        from_background = _log_gaussians(batch_to_background, background_log_variance, dimensions)
        loss = -torch.logaddexp(from_centres, from_background).mean() / dimensions
        loss.backward()
        optimizer.step()
        log_variance.detach().clamp_(-40, 20)
    return log_variance.detach()


def _loss(points, centres, log_variance):
    dimensions = points.shape[1]
    log_density = mixture(torch.cdist(points, centres).square_(), log_variance, dimensions)
    return -100 * log_density.mean().item() / dimensions


def feature_likelihood(samples, train, test, seed=0, batch_size=10_000, fitted_mixture=mixture):
    """Return FLD and the gap. A seed gives the same subsets and batches as it does in lapgan_fast.

    The benchmarks pass a compiled `mixture` as `fitted_mixture`.
    """
    samples, train, test = ((rows - test.mean(0)) / test.std(0) for rows in (samples, train, test))
    count = min(len(samples), len(train) // 2, MAX_SAMPLES)

    generator = torch.Generator().manual_seed(seed)
    centres = samples[torch.randperm(len(samples), generator=generator)[:count]]
    log_variance = fit(centres, train, generator, batch_size, fitted_mixture)
    train_loss = _loss(train, centres, log_variance)
    test_loss = _loss(test, centres, log_variance)

    generator.manual_seed(seed + 1)
    shuffled = train[torch.randperm(len(train), generator=generator)]
    real_centres = shuffled[:count]
    real_log_variance = fit(real_centres, shuffled[count:], generator, batch_size, fitted_mixture)
    baseline = _loss(test, real_centres, real_log_variance)
    return test_loss - baseline, train_loss - test_loss
