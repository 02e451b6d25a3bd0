import itertools

import cv2
import numpy as np
import pyramid_truth as truth
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyramid_truth import FILTERS
from torch.testing import assert_close

import lapgan_fast as lf


def rows(values, height=4):
    return torch.tensor([values] * height, dtype=torch.float32)


def close(actual, expected, tolerance=2e-6):
    assert_close(actual.double(), expected.double(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_equals_opencv_on_every_small_size(backend, dtype):
    sides = range(1, 41) if backend == "cpu" else (1, 2, 3, 8, 13)
    for height, width in itertools.product(sides, sides):
        x = (256 * torch.rand(height, width)).to(dtype)
        coarse, tolerance = lf.pyr_down(x), 1e-4 if dtype.is_floating_point else 0
        assert np.abs(coarse.cpu().double().numpy() - cv2.pyrDown(x.cpu().numpy())).max() <= tolerance
        expected = cv2.pyrUp(coarse.cpu().numpy(), dstsize=(width, height))
        assert np.abs(lf.pyr_up(coarse, (height, width)).cpu().double().numpy() - expected).max() <= tolerance


@pytest.mark.parametrize("shape", [(3, 301, 517), (1, 9, 9001), (5, 700, 20)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_equals_opencv_on_planes_of_many_blocks(backend, slow_backend, shape, dtype):
    x = (256 * torch.rand((1, 70, 150) if slow_backend else shape)).to(dtype)
    image = x.movedim(0, -1).cpu().numpy()
    expected = image - cv2.pyrUp(cv2.pyrDown(image), dstsize=image.shape[1::-1]).reshape(image.shape).astype(float)
    for given_x in (x, x.movedim(0, -1).contiguous().movedim(-1, 0)):
        close(lf.laplacian_pyramid(given_x, 2)[0].movedim(0, -1).cpu(), torch.from_numpy(expected), 2e-4)


@pytest.mark.parametrize("filter", FILTERS, ids=range(len(FILTERS)))
def test_filters_equal_their_definitions(backend, slow_backend, filter):
    for shape in [(2, 1, 1), (2, 6, 9)] if slow_backend else [(2, 1, 1), (2, 2, 5), (3, 18, 37), (2, 7, 277)]:
        x = torch.rand(shape)
        bands = lf.laplacian_pyramid(x, 2, filter=filter)
        for band, expected in zip(bands, truth.laplacian(x, 2, filter), strict=True):
            close(band, expected)
        close(lf.reconstruct(bands, filter=filter), x)


@pytest.mark.parametrize("filter", ["box", "linear", "lapgan"])
@pytest.mark.parametrize(
    ("fine", "coarse"), [((14, 14), (8, 8)), ((96, 96), (64, 64)), ((9, 40), (9, 3)), ((5, 6), (1, 6))]
)
def test_any_ratio(backend, filter, fine, coarse):
    x = torch.rand(2, *fine)
    low = lf.pyr_down(x, coarse, filter=filter)
    close(low, truth.down(x, coarse, filter))
    close(lf.pyr_up(low, add=x, filter=filter), x + truth.up(low, fine, filter))


def test_the_papers_sizes(backend):
    x = torch.rand(2, 3, 28, 28)
    levels = lf.gaussian_pyramid(x, sizes=[14, 8], filter="lapgan")
    close(levels[2], truth.down(truth.down(x, (14, 14), "box"), (8, 8), "box"))
    close(lf.reconstruct(lf.laplacian_pyramid(x, sizes=[14, 8], filter="lapgan"), filter="lapgan"), x)


def test_closed_forms(backend):
    close(lf.pyr_up(rows([0, 8, 16]), (8, 6))[0], torch.tensor([2, 4, 8, 12, 15, 16]))
    close(lf.pyr_up(rows([0, 8, 16]), (8, 5))[0], torch.tensor([2, 4, 8, 12, 15]))
    band, low = lf.laplacian_pyramid(rows([0, 16, 32, 48, 64]), 1)
    close(low[0], torch.tensor([12, 32, 52]))
    close(band[0], torch.tensor([-17, -6, 0, 6, 14.5]))
    assert lf.pyr_down(torch.tensor([[0.0, 1], [2, 3]])).item() == 1.5
    assert lf.pyr_down(torch.tensor([[3.0]])).item() == 3
    assert lf.pyr_up(torch.tensor([[3.0]])).tolist() == [[3, 3], [3, 3]]
    for border, expected in {"mirror": 0.5, "replicate": 0.3125, "symmetric": 0.375}.items():
        assert lf.pyr_down(rows([0, 1], 2), filter=lf.Filter([1, 4, 6, 4, 1], border)).item() == expected
    for shape in [(6, 5), (5, 6)]:
        band, low = lf.laplacian_pyramid(torch.ones(shape), 1)
        assert (band == 0).all() and (low == 1).all()


def test_levels_are_not_padded():
    assert [band.shape for band in lf.laplacian_pyramid(torch.rand(5, 8), 1)] == [(5, 8), (3, 4)]
    assert [level.shape[-1] for level in lf.gaussian_pyramid(torch.rand(32, 32))] == [32, 16, 8, 4]
    x = torch.rand(3, 3)
    assert torch.equal(lf.reconstruct(lf.laplacian_pyramid(x, 0)), x)
    assert lf.laplacian_pyramid(x, np.int64(4))[-1].shape == (1, 1)


def test_integer_bands_are_not_clipped(backend):
    x = torch.zeros(5, 5, dtype=torch.uint8)
    x[2, 2] = 255
    band, low = lf.laplacian_pyramid(x, 1)
    assert band.dtype == low.dtype == torch.int16
    assert low.tolist() == [[4, 12, 4], [12, 36, 12], [4, 12, 4]]
    assert band[2].tolist() == [-15, -20, 230, -20, -13]
    assert torch.equal(lf.reconstruct([band, low]), x)
    assert lf.reconstruct([band * 2, low])[2].tolist() == [0, 0, 255, 0, 0]


@pytest.mark.parametrize("filter", FILTERS, ids=range(len(FILTERS)))
def test_integer_bands_rebuild_losslessly_on_another_backend(backend, slow_backend, filter):
    x = torch.randint(0, 2, (2, 7, 11) if slow_backend else (2, 23, 137), dtype=torch.uint8) * 255
    bands = lf.laplacian_pyramid(x, 3, filter=filter)
    with lf.backend("reference"):
        assert torch.equal(lf.reconstruct(bands, filter=filter), x)
        assert all(map(torch.equal, lf.laplacian_pyramid(x, 3, filter=filter), bands))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_floats_round_once(backend, slow_backend, dtype):
    places = (
        1.01 if slow_backend and backend == "triton" and dtype == torch.bfloat16 else 0.51
    )  # The interpreter truncates.
    x = torch.rand(2, 21, 43 if slow_backend else 301).to(dtype)
    for actual, expected in [(lf.pyr_down(x), truth.down(x)), (lf.pyr_up(x), truth.up(x, (42, 2 * x.shape[2])))]:
        assert actual.dtype == dtype
        assert_close(actual.double(), expected, atol=0, rtol=max(places * torch.finfo(dtype).eps, 1e-15))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_converts_as_in_torch(backend, slow_backend, dtype):
    if slow_backend and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter truncates to bfloat16, where a GPU rounds")
    values = torch.arange(-(2**15), 2**15, 61 if slow_backend else 1).to(torch.int16).view(dtype)
    pairs = torch.stack([values[:-1], values[1:]], 1)[:, None]
    expected = (pairs.float() / 2).sum(-1, keepdim=True).to(dtype)
    for shaped in (pairs, pairs.reshape(1, -1)):
        actual = lf.pyr_down(shaped, filter="box").reshape(expected.shape)
        assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


# On the CPU, rows from 256 pixels take other loops than short ones do, at every vector width.
WIDTHS = [9, 300]


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 19])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_channels_last_is_kept_and_changes_no_bit(backend, slow_backend, channels, dtype):
    for width, filter in [(9, "binomial")] if slow_backend else itertools.product([6, *WIDTHS], FILTERS[:3]):
        x = (255 * torch.rand(2, channels, 9, width)).to(dtype)
        bands = lf.laplacian_pyramid(x.contiguous(memory_format=torch.channels_last), 2, filter=filter)
        singles = lf.laplacian_pyramid(x[:, -1], 2, filter=filter)
        for ours, single in zip([*bands, lf.reconstruct(bands)], [*singles, lf.reconstruct(singles)]):
            assert ours.is_contiguous(memory_format=torch.channels_last)
            assert torch.equal(ours[:, -1], single)


@pytest.mark.parametrize("width", WIDTHS)
def test_strided_views(backend, slow_backend, width):
    if slow_backend and width > 20:
        pytest.skip("the GPU kernels have one loop for all widths")
    x = torch.rand(3, 4, 12, width + 11)
    views = [x[:, 1:3], x[::2, :, 1:-2, 3:], x[..., ::2, ::3], x.mT, x[:1].expand(2, -1, -1, -1), x.permute(1, 0, 2, 3)]
    views += [x.permute(0, 3, 1, 2)[:, :3], x[None, :, None, 1:], x[0, 0, :1].expand(6, -1), torch._neg_view(x)]
    views += [x[:, :3].contiguous(memory_format=torch.channels_last)[..., 1:, 2:]]
    for view in views:
        close(lf.pyr_down(view), truth.down(view))
        close(lf.pyr_up(lf.pyr_down(view).contiguous(), add=view), view + truth.up(truth.down(view), view.shape[-2:]))


def test_sizes_in_tensors_are_read_at_each_call():
    x, levels, side = torch.rand(32, 32), torch.tensor(1), torch.tensor(16)
    for expected in ((2, 16), (3, 8)):
        assert (len(lf.laplacian_pyramid(x, levels)), len(lf.pyr_down(x, (side, side), filter="box"))) == expected
        levels.add_(1), side.sub_(8)


def test_empty_batches(backend):
    x = torch.rand(0, 3, 8, 8, requires_grad=True)
    bands = lf.laplacian_pyramid(x, 2)
    assert bands[2].shape == (0, 3, 2, 2)
    (lf.reconstruct(bands).sum() + lf.laplacian_loss(x, x.detach())).backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("leading", [(70000, 1), (1, 70000)])
def test_many_planes(backend, slow_backend, leading):
    x = torch.ones(*(min(n, 300) if slow_backend else n for n in leading), 4, 4, requires_grad=True)
    low = lf.pyr_down(x)
    low.sum().backward()
    assert (low == 1).all() and (x.grad.sum((2, 3)) == 4).all()


@pytest.mark.parametrize("filter", FILTERS[:4])
@pytest.mark.parametrize("width", [7, 36, 137])
def test_a_nan_reaches_only_the_outputs_that_weigh_it(backend, filter, width):
    for column in (0, 1, width // 2, width - 1):
        x = torch.zeros(6, width)
        x[2, column] = 1
        spoiled = x.masked_fill(x == 1, torch.nan)
        assert torch.equal(lf.pyr_down(spoiled, filter=filter).isnan(), truth.down(x, filter=filter) > 1e-9)
        assert torch.equal(lf.pyr_up(spoiled, filter=filter).isnan(), truth.up(x, (12, 2 * width), filter) > 1e-9)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.integers(1, 50), st.integers(1, 300), st.integers(1, 4), st.sampled_from(FILTERS), st.booleans())
def test_property_values_and_adjoints(example_wanted, height, width, channels, filter, channels_last):
    if not example_wanted():
        return
    x = torch.rand(1, channels, height, width, dtype=torch.float64)
    x = x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format).requires_grad_()
    bands, expected = lf.laplacian_pyramid(x, 2, filter=filter), truth.laplacian(x, 2, filter)
    assert_close(bands, expected, atol=1e-12, rtol=0)
    seeds = [torch.rand_like(band) for band in bands]
    assert_close(torch.autograd.grad(bands, x, seeds), torch.autograd.grad(expected, x, seeds), atol=1e-12, rtol=0)


X = torch.zeros(2, 6, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lf.laplacian_pyramid(X, -1), "levels"),
        (lambda: lf.laplacian_pyramid(X, 10**9), "levels"),
        (lambda: lf.laplacian_pyramid(X, 1.5), "levels"),
        (lambda: lf.laplacian_pyramid(X, 2, sizes=[3]), "sizes"),
        (lambda: lf.pyr_up(X[..., :3], (12, 7)), "box, linear, lapgan"),
        (lambda: lf.pyr_down(X, 7, filter="box"), "coarser"),
        (lambda: lf.pyr_down(X, 0, filter="box"), "coarser"),
        (lambda: lf.pyr_down(X, (3, 3, 3)), "size"),
        (lambda: lf.pyr_down(X[0, 0]), r"\[..., H, W\]"),
        (lambda: lf.pyr_down(X[:, :0]), "at least 1"),
        (lambda: lf.pyr_down(X.tolist()), "Tensor"),
        (lambda: lf.pyr_down(X.long()), "int64"),
        (lambda: lf.pyr_down(X, filter="gauss"), "filter"),
        (lambda: lf.pyr_up(X, 11, add=torch.zeros(2, 12, 12)), "size"),
        (lambda: lf.pyr_up(X, add=torch.zeros(3, 12, 12)), "broadcast"),
        (lambda: lf.pyr_up(X, filter=lf.Filter([1])), "cannot expand"),
        (lambda: lf.reconstruct([X, torch.zeros(1, 3, 3)]), "level 1 must have shape"),
        (lambda: lf.reconstruct([X, torch.zeros(2, 3, 3, dtype=torch.int16)]), "unmixed"),
        (lambda: lf.reconstruct([]), "bands"),
        (lambda: lf.Filter([1, 1]), "odd"),
        (lambda: lf.Filter([1], "wrap"), "border"),
        (lambda: lf.Filter(torch.nn.Parameter(torch.ones(3))), "cannot be learned"),
        (lambda: lf.Filter([1, torch.nn.Parameter(torch.tensor(2.0)), 1]), "cannot be learned"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
