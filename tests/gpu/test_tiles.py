"""The CUDA kernel on planes that it cuts into tiles, against the float64 reference."""

import pytest
import torch
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast.pyramid import cuda_stage, stages, tables

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)

FILTERS = ["binomial", "box", "lapgan", lf.Filter([1, -2, 5, 9, 5, -2, 1])]


@pytest.fixture
def small_tiles(backend, monkeypatch):
    """Tiles of a few pixels, so that small planes have many seams and some tiles have nothing to do at a level."""
    tile_counts, start = [], cuda_stage.CudaStage.start

    def noting(stage, *arguments):
        tile_counts.append(len(stage._tiles.down) * len(stage._tiles.across))
        start(stage, *arguments)

    monkeypatch.setattr(stages, "_TILE_SIDES", (5,))
    monkeypatch.setattr(stages, "_MOST_WHOLE_PIXELS", 12)
    monkeypatch.setattr(cuda_stage.CudaStage, "start", noting)
    yield
    assert max(tile_counts) > 1
    for clear in tables.budget.clear_caches:
        clear()


def agrees(function, *inputs, tolerance=1e-5):
    """In values, and in the gradients of random sums of them."""

    def results(inputs):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        values = function(*leaves)
        values = values if isinstance(values, list) else [values]
        if not values[0].is_floating_point():
            return [values]
        seeds = [torch.arange(value.numel()).sin().view(value.shape).to(value.dtype) for value in values]
        return [values, list(torch.autograd.grad(values, leaves, seeds))]

    ours = results(inputs)
    with lf.backend("reference"):
        expected = results([x.double() if x.is_floating_point() else x for x in inputs])
    for found, right in zip(ours, expected, strict=True):
        # A small band is a difference of large levels, and has their rounding.
        largest = max(tensor.abs().max().item() for tensor in right)
        assert_close(found, right, rtol=0, atol=tolerance * largest, check_dtype=False)


@pytest.mark.parametrize("filter", FILTERS, ids=str)
@pytest.mark.parametrize("shape", [(1, 2, 23, 18), (1, 1, 2, 61), (2, 1, 37, 1)], ids=str)
def test_pyramids_and_their_gradients(small_tiles, shape, filter):
    x = torch.rand(shape).contiguous(memory_format=torch.channels_last)
    agrees(lambda x: lf.laplacian_pyramid(x, 4, filter=filter), x)
    agrees(lambda x: lf.gaussian_pyramid(x, 4, filter=filter)[1:], x)
    agrees(lambda *bands: lf.reconstruct(bands, filter=filter), *lf.laplacian_pyramid(x, 4, filter=filter))


def test_other_types_sizes_and_axes(small_tiles):
    x = torch.rand(2, 19, 26)
    agrees(lambda x: lf.laplacian_pyramid(x, 3), (255 * x).byte(), tolerance=0)
    agrees(lambda x: lf.laplacian_pyramid(x, 3), x.double(), tolerance=1e-13)
    agrees(lambda x: lf.laplacian_pyramid(x, sizes=[(14, 15), (8, 3)], filter="lapgan"), x)
    agrees(lambda x: lf.laplacian_pyramid(x, 3, dims=1), x)
    agrees(lambda x: lf.laplacian_pyramid(x, 3, dims=-1), x.flatten(1))
    share = torch.rand(19, 26)
    agrees(lambda x: lf.blend([*x], [share.to(x.dtype), 0.4], 3), x)


@pytest.mark.parametrize(
    "options",
    [{}, {"norm": "l2", "lowpass": False}, {"norm": "charbonnier", "reduction": "none"}, {"preset": "rvm"}],
    ids=str,
)
@pytest.mark.parametrize("masked", [False, True])
def test_each_pixel_counts_once_in_the_loss(small_tiles, options, masked):
    pred, target = torch.rand(2, 2, 2, 21, 17)
    mask = (torch.rand(21, 17) - 0.3).clamp(min=0) if masked else None
    agrees(lambda pred, target: lf.laplacian_loss(pred, target, 3, mask=mask, **options), pred, target)


@pytest.mark.parametrize("shape", [(1, 2, 256, 256), (2, 1, 131, 250), (1, 1, 260, 300)], ids=str)
def test_tiles_of_the_real_size(slow_backend, shape, monkeypatch):
    if slow_backend:  # The largest level goes to Triton's interpreter, whose time goes by programs.
        monkeypatch.setattr("lapgan_fast.pyramid.triton_step._TILE", 2**15)
        monkeypatch.setattr("lapgan_fast.pyramid.triton_step._ENOUGH_PROGRAMS", 1)
    pred, target = torch.rand(2, *shape)
    agrees(lambda x: lf.laplacian_pyramid(x), pred)
    agrees(lambda pred, target: lf.laplacian_loss(pred, target, norm="l2", reduction="none"), pred, target)


def test_more_steps_than_one_launch_holds(backend):
    agrees(lambda x: lf.laplacian_pyramid(x, 30), torch.rand(1, 9, 7))
