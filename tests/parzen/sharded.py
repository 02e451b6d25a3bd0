"""Run by torchrun, from test_estimator.py."""

import weakref

import pytest
import torch
import torch.distributed as distributed
from torch.testing import assert_close

import lapgan_fast as lf

distributed.init_process_group("gloo")
torch.manual_seed(0)
x, y, widths, weights = (torch.rand(shape, dtype=torch.float64) + 0.2 for shape in [(6, 4), (20, 4), (1, 20), (20,)])
sigma = torch.tensor(0.3, dtype=torch.float64)
inputs = [value.requires_grad_() for value in (x, sigma, y, widths, weights)]


def results(parzen, ours):
    values = parzen.log_prob(x, sigma, log_weights=weights[ours]) + parzen.log_prob(x, widths[:, ours])
    mean = parzen.mean(x, sigma)
    of_x, of_sigma, of_y, of_widths, of_weights = torch.autograd.grad(values.sum() + mean.square().sum(), inputs)
    with torch.no_grad():
        shared = [values, mean, of_x, of_sigma, parzen.sweep(x, [0.1, 1]), *parzen.nearest(x, 9)]
        shared += [
            parzen.leave_one_out(sigma, log_weights=weights[ours]),
            parzen.select_sigma(),
            parzen.select_sigma(x),
            parzen.sample(9, widths[:, ours], seed=1, log_weights=weights[ours]),
        ]
    return shared, [of_y, of_widths[0], of_weights]


expected = results(lf.Parzen(y), slice(None))
for cut in (7, 0, 20, 1):
    ours = slice(cut, None) if distributed.get_rank() else slice(cut)
    shared, own = results(lf.Parzen(y[ours], group=distributed.group.WORLD), ours)
    assert_close(shared, expected[0], atol=1e-9, rtol=1e-9)
    assert_close([values[ours] for values in own], [values[ours] for values in expected[1]], atol=1e-9, rtol=1e-9)

# A group that outlives its destruction keeps its threads, and one of them can abort the process as Python exits.
group, kept = weakref.ref(distributed.group.WORLD), lf.Parzen(y, group=distributed.group.WORLD)
values = kept.log_prob(x, sigma)
distributed.destroy_process_group()
assert group() is None
with pytest.raises(RuntimeError, match="has been destroyed"):
    kept.log_prob(x, sigma)
print("agreed")
