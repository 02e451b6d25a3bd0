"""The native layers against the same torch modules in float64."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from lapgan_fast import _core, backends, nets
from lapgan_fast.nets import native
from lapgan_fast.nets.spec import Spec

KERNELS = [(1, 1), (3, 1), (5, 1), (2, 2), (4, 2), (6, 2), (9, 3)]  # side and stride


@pytest.fixture(params=[*_core.instruction_sets(), "bfloat16"])
def options(request):
    bfloat16 = request.param == "bfloat16"
    with backends.forced_instruction_set(_core.instruction_sets()[-1] if bfloat16 else request.param):
        yield native.Options(bfloat16, threads=1)


def results(net, *inputs, options=None):
    """The output, the gradients of the inputs and the parameters, and the buffers, of a copy of the net."""
    net = copy.deepcopy(net) if options else copy.deepcopy(net).double()
    inputs = [
        x if x is None or not x.is_floating_point() else x.to(next(net.parameters())).requires_grad_() for x in inputs
    ]
    with native.enabled(options):
        out = net(*inputs)
    # These values are exact in bfloat16.
    seed = torch.randint(-8, 9, out.shape, generator=torch.Generator().manual_seed(0)).to(out) / 8
    leaves = [x for x in (*inputs, *net.parameters()) if x is not None and x.requires_grad]
    return [tensor.detach().double() for tensor in (out, *torch.autograd.grad(out, leaves, seed), *net.buffers())]


def assert_near(actual, expected, share):
    for ours, right in zip(actual, expected, strict=True):
        assert ours.shape == right.shape and (ours - right).norm() <= share * right.norm() + 1e-6


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    st.sampled_from([nn.Conv2d, nn.ConvTranspose2d]),
    st.sampled_from(KERNELS),
    st.tuples(*[st.sampled_from([1, 3, 4, 6, 16, 17, 24, 48, 70])] * 2),
    st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(1, 7)),
)
def test_property_convolutions_are_exact_on_factors_that_need_no_rounding(options, kind, kernel, channels, sizes):
    (side, stride), (images, height, width) = kernel, sizes
    net = native.Layers(kind(*channels, side, stride, (side - stride) // 2))
    net[0].weight.data = net[0].weight.data.bfloat16().float()
    maps = torch.randn(images, channels[0], stride * height, stride * width).bfloat16().float()
    assert_near(results(net, maps, options=options), results(net, maps), 2e-6)


def test_large_maps_go_in_chunks_and_threads_change_no_bit(options):
    net = native.Layers(nn.Conv2d(5, 40, 4, 2, 1, bias=False), nn.BatchNorm2d(40), nn.LeakyReLU(0.2))
    net.extend([nn.ConvTranspose2d(40, 70, 4, 2, 1), nn.LeakyReLU(0.1)])
    maps = torch.randn(5, 5, 48, 40)
    alone, shared = (results(net, maps, options=options._replace(threads=threads)) for threads in (1, 3))
    assert_close(alone, shared, atol=0, rtol=0)
    assert_near(alone, results(net, maps), 0.06 if options.bfloat16 else 2e-3)  # Rounding flips a few activations.


@pytest.mark.parametrize("channels", [1, 3, 24, 200])
def test_a_norm_keeps_its_digits_far_from_zero(options, channels):
    net = native.Layers(nn.BatchNorm2d(channels))
    nn.init.normal_(net[0].weight), nn.init.normal_(net[0].bias)
    maps = 300 + torch.randn(7, channels, 9, 11)
    assert_near(results(net, maps, options=options), results(net, maps), 2e-4)


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("name", ["compact", "detail", "compact-bare", "patch"])
def test_whole_nets(options, name, depth):
    coarsest, size, labels = name.startswith("compact"), (10, 13), torch.tensor([0, 2, 1])
    spec = Spec(0, coarsest, 3, size, 3, 6, (7,) if coarsest else (1, *size), depth)
    low = None if coarsest else torch.randn(3, 3, *size)
    for table, first in (
        (nets.GENERATORS, torch.randn(3, *spec.noise_shape)),
        (nets.DISCRIMINATORS, torch.randn(3, 3, *size)),
    ):
        if name in table:
            net = table[name](spec)
            for parameter in net.parameters():  # Some start at zero, which would hide all before them.
                parameter.data += 0.1 * torch.randn_like(parameter)
            share = 0.25 if options.bfloat16 else 1e-4
            assert_near(results(net, first, low, labels, options=options), results(net, first, low, labels), share)
            with torch.no_grad():
                expected = net.eval()(first, low, labels)
                with native.enabled(options):
                    assert_near([net(first, low, labels)], [expected], 0.02 if options.bfloat16 else 1e-5)


def test_a_nan_is_not_lost_and_stays_in_its_image(options):
    net, maps = native.Layers(nn.Conv2d(3, 5, 3, padding=1), nn.LeakyReLU(0.2)), torch.randn(3, 3, 6, 6)
    maps[1, 0, 2, 2] = torch.nan
    with native.enabled(options):
        actual = net(maps)
    assert torch.equal(actual.isnan(), net(maps).isnan()) and actual.isnan().sum() == 45


def test_what_the_core_cannot_read_is_refused(options):
    net = native.Layers(nn.Conv2d(3, 5, 4, 2, 1))
    with native.enabled(options):
        for wrong in (torch.zeros(1, 4, 6, 6), torch.zeros(1, 3, 5, 6), torch.zeros(1, 3, 6, 6).double()):
            with pytest.raises((ValueError, TypeError), match=r"cannot take|need float32"):
                net(wrong)


def test_two_batches_in_one_call_equal_two_calls(options):
    net = nets.DISCRIMINATORS["patch"](Spec(0, False, 3, (8, 8), 0, 6, (1, 8, 8)))
    images, low = torch.randn(2, 6, 3, 8, 8) + torch.arange(6.0)[:, None, None, None]

    class Twice(nn.ModuleList):
        def forward(self, images, low):
            return torch.cat([self[0](*pair, None) for pair in zip(images.chunk(2), low.chunk(2))])

    actual = results(net, images, low, None, options=options._replace(batches=2))
    assert_near(actual, results(Twice([net]), images, low, options=options), 1e-5)
