"""Fast, exact, differentiable image pyramids and Parzen likelihoods, and LAPGAN on top of them."""

from lapgan_fast.backends import backend
from lapgan_fast.parzen.conditional import parzen_conditional
from lapgan_fast.parzen.estimator import Parzen, nearest, parzen_log_prob, parzen_mean, parzen_sweep
from lapgan_fast.pyramid.filters import Filter
from lapgan_fast.pyramid.loss import laplacian_loss
from lapgan_fast.pyramid.ops import blend, gaussian_pyramid, laplacian_pyramid, pyr_down, pyr_up, reconstruct
