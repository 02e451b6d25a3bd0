"""FLD in plain torch, on a whole matrix of distances. It is the tests' truth, and the benchmarks' peer."""

import math

import torch


def _log_gaussians(distance, log_variance, dimensions):
    return torch.addcmul(-dimensions / 2 * (log_variance + math.log(2 * math.pi)), distance, -0.5 / log_variance.exp())


def mixture(distance, log_variance, dimensions):
    return _log_gaussians(distance, log_variance, dimensions).logsumexp(1) - math.log(len(log_variance))


def fit(centres, train, generator, batch_size, fitted_mixture):
    train, dimensions = train[torch.randperm(len(train), generator=generator)], train.shape[1]
    distance = torch.cdist(train, centres).square_()
    to_mean = 0.81 * (train - train.mean(0)).square().sum(1)
    log_variance = ((distance.amin(0) + 1e-3) / dimensions).log().requires_grad_()
    background = train.new_zeros((), requires_grad=True)
    optimizer = torch.optim.Adam([log_variance, background], 0.5)
    for near, far in 50 * list(zip(distance.split(batch_size), to_mean.split(batch_size))):
        optimizer.zero_grad()
        values = torch.logaddexp(
            fitted_mixture(near, log_variance, dimensions), _log_gaussians(far, background, dimensions)
        )
        (-values.mean() / dimensions).backward()
        optimizer.step()
        log_variance.detach().clamp_(-40, 20)
    return log_variance.detach()


def _loss(points, centres, log_variance):
    values = mixture(torch.cdist(points, centres).square_(), log_variance, points.shape[1])
    return -100 * values.mean().item() / points.shape[1]


def feature_likelihood(samples, train, test, seed=0, batch_size=10_000, fitted_mixture=mixture):
    """FLD and the gap. It draws the same subsets and batches from a seed as lapgan_fast does."""
    samples, train, test = ((rows - test.mean(0)) / test.std(0) for rows in (samples, train, test))
    generator = torch.Generator().manual_seed(seed)
    centres = samples[torch.randperm(len(samples), generator=generator)[:10_000]]
    log_variance = fit(centres, train, generator, batch_size, fitted_mixture)
    train_loss, test_loss = (_loss(points, centres, log_variance) for points in (train, test))

    generator.manual_seed(seed + 1)
    shuffled, size = train[torch.randperm(len(train), generator=generator)], min(len(centres), len(train) // 2)
    baseline = _loss(
        test, shuffled[:size], fit(shuffled[:size], shuffled[size:], generator, batch_size, fitted_mixture)
    )
    return test_loss - baseline, train_loss - test_loss
