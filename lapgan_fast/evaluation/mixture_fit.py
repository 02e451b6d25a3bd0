"""Fitting the variances of a mixture of isotropic Gaussians with fixed centres, as FLD does.

The fit takes many steps, and no distance changes between them. So the few pairs of a point and a centre that can
matter are listed once with their distances, and most steps read only that list. The variances live on the CPU.
"""

import math

import torch
from torch import Tensor

from lapgan_fast import terminal
from lapgan_fast.parzen.balls import pairs_within
from lapgan_fast.parzen.functions import nearest, parzen_log_prob
from lapgan_fast.parzen.terms import Pairs

# These are the settings of the FLD authors' code.
_BATCH_SIZE = 10_000
_EPOCHS = 50
_LEARNING_RATE = 0.5
_LOG_VARIANCE_RANGE = (-40, 20)
# This is added to a centre's squared distance from the training set, so that an exact copy starts with some variance.
_INITIAL_DISTANCE_OFFSET = 1e-3
# During the fit, a background Gaussian at the training set's mean catches the points that no centre is near. Distances
# to it are multiplied by this.
_BACKGROUND_DISTANCE_SCALE = 0.9

# The tolerance of a Parzen pass, in nats. It is given so that float64 features do not get a far stricter, slower one.
_TOLERANCE = 1e-4
# A pair is ignored if its term is this many nats below its point's log-likelihood. Its gradient would be far under
# Adam's epsilon.
_NEGLIGIBLE_NATS = 16.0
# Pairs are listed out to this multiple of the squared radius that is needed now, so that the list lasts for many steps.
_RADIUS_HEADROOM = 1.1
# With more listed pairs than this for each point, a step on the list is no quicker than a Parzen pass.
_MAX_PAIRS_PER_POINT = 512


def mixture_log_density(points: Tensor, centres: Tensor, log_variances: Tensor) -> Tensor:
    """Return the log-density [M] of points [M, D] under Gaussians at centres [N, D], on the CPU."""
    sigmas = (log_variances / 2).exp()[None].to(points.device)
    return parzen_log_prob(points, centres, sigmas, tol=_TOLERANCE).cpu()


def fit_log_variances(centres: Tensor, train: Tensor, generator: torch.Generator) -> Tensor:
    """Return the log-variance [N] of each centre that Adam finds for the training points, in float64 on the CPU."""
    dimensions = centres.shape[1]
    squared_distances, _ = nearest(centres, train)
    initial_variances = (squared_distances[:, 0].cpu() + _INITIAL_DISTANCE_OFFSET) / dimensions
    log_variances = initial_variances.log().requires_grad_()
    background_log_variance = log_variances.new_zeros(()).requires_grad_()
    optimizer = torch.optim.Adam([log_variances, background_log_variance], lr=_LEARNING_RATE)

    training_mean = train.mean(0)
    order = torch.randperm(len(train), generator=generator, device="cpu")
    batches = [_Batch(train[rows], centres, training_mean) for rows in order.split(_BATCH_SIZE)]
    for batch in terminal.track(_EPOCHS * batches, "Fitting FLD"):
        optimizer.zero_grad()
        loss = -batch.log_likelihood(log_variances, background_log_variance).mean() / dimensions
        loss.backward()
        optimizer.step()
        log_variances.detach().clamp_(*_LOG_VARIANCE_RANGE)
    return log_variances.detach()


def _log_gaussian(squared_distance: Tensor, log_variance: Tensor, dimensions: int) -> Tensor:
    return -0.5 * squared_distance * (-log_variance).exp() - dimensions / 2 * (log_variance + math.log(2 * math.pi))


class _Batch:
    """B training points, with a list of the centres that are near enough to matter to each at any variance."""

    def __init__(self, points: Tensor, centres: Tensor, training_mean: Tensor) -> None:
        self._points = points
        self._centres = centres
        self._dimensions = points.shape[1]
        to_background = _BACKGROUND_DISTANCE_SCALE * (points - training_mean)
        self._background_squared_distance = to_background.square().sum(1).double().cpu()
        # The list holds every centre within this squared radius [B] of each point.
        self._listed_radius = torch.zeros_like(self._background_squared_distance)
        # It starts empty, and becomes None for good if it grows too long.
        no_indices = torch.empty(0, dtype=torch.int64, device="cpu")
        self._pairs: Pairs | None = Pairs(no_indices, no_indices, no_indices.double())

    def log_likelihood(self, log_variances: Tensor, background_log_variance: Tensor) -> Tensor:
        """Return each point's log-likelihood [B] under the mixture plus the background. It is differentiable."""
        background = _log_gaussian(self._background_squared_distance, background_log_variance, self._dimensions)
        if self._pairs is not None and self._listed_radius.any():
            values = self._sum_over_pairs(self._pairs, log_variances, background)
            # Missing pairs could only raise the values, so these are lower bounds, against which the list is checked.
            was_too_short = self._extend_list(values.detach())
            if not was_too_short:
                return values
            if self._pairs is not None:
                return self._sum_over_pairs(self._pairs, log_variances, background)

        # This is the first step, or the list has grown too long.
        values = torch.logaddexp(mixture_log_density(self._points, self._centres, log_variances), background)
        if self._pairs is not None:
            self._extend_list(values.detach())
        return values

    def _sum_over_pairs(self, pairs: Pairs, log_variances: Tensor, background: Tensor) -> Tensor:
        """Return the log-likelihoods [B] from the listed pairs and the background's terms [B]."""
        # A centre's term is intercept + slope * squared distance.
        slope = -0.5 * (-log_variances).exp()
        intercept = _log_gaussian(slope.new_zeros(()), log_variances, self._dimensions) - math.log(len(self._centres))

        # Few of the listed pairs matter at any one step. They are found first, so that only they go through autograd.
        with torch.no_grad():
            terms = torch.addcmul(intercept.index_select(0, pairs.j), slope.index_select(0, pairs.j), pairs.distance)
            largest = background.scatter_reduce(0, pairs.i, terms, "amax")
            cutoff = (largest - _NEGLIGIBLE_NATS).index_select(0, pairs.i)
            kept = (terms > cutoff).nonzero()[:, 0]
        point, centre, squared_distance = (column[kept] for column in pairs)

        terms = intercept.index_select(0, centre) + slope.index_select(0, centre) * squared_distance
        relative_terms = (terms - largest[point]).exp()
        relative_sums = (background - largest).exp().index_add(0, point, relative_terms)
        return largest + relative_sums.log()

    def _needed_radius(self, log_likelihood: Tensor) -> Tensor:
        """Return the squared radius [B] beyond which no centre matters, given lower bounds of the log-likelihoods.

        At squared distance d in D dimensions, a Gaussian is highest if its variance is d / D. Its log-density is then
        -D / 2 * (1 + log(2 pi d / D)). This solves for the d at which even that is negligible.
        """
        negligible = log_likelihood - _NEGLIGIBLE_NATS + math.log(len(self._centres))
        return self._dimensions / (2 * math.pi) * (-2 * negligible / self._dimensions - 1).exp()

    def _extend_list(self, log_likelihood: Tensor) -> bool:
        """List the pairs anew for each point whose radius has become too small, and return whether there was any."""
        assert self._pairs is not None
        needed_radius = self._needed_radius(log_likelihood)
        is_stale = needed_radius > self._listed_radius
        stale = is_stale.nonzero()[:, 0]
        if not len(stale):
            return False
        self._listed_radius[stale] = _RADIUS_HEADROOM * needed_radius[stale]

        is_kept = ~is_stale[self._pairs.i]
        parts = [Pairs(*(column[is_kept] for column in self._pairs))]
        room = _MAX_PAIRS_PER_POINT * len(self._points) - len(parts[0].i)
        radius = self._listed_radius[stale].to(self._points.device)
        for pairs in pairs_within(self._points[stale], self._centres, radius):
            room -= len(pairs.i)
            if room < 0:
                self._pairs = None
                return True
            parts.append(Pairs(stale[pairs.i.cpu()], pairs.j.cpu(), pairs.distance.cpu()))
        self._pairs = Pairs(*(torch.cat(columns) for columns in zip(*parts)))
        return True
