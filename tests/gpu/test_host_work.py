"""How many launches, allocations and synchronisations each call costs. On a GPU these set a small call's time."""

import contextlib

import host_work
import pytest
import torch

import lapgan_fast as lf
from lapgan_fast.pyramid import layout, ops, stages

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


@pytest.fixture
def stubbed(slow_backend):
    """A pyramid's work does not depend on its values, so the interpreter need not compute them."""
    with host_work.launches_stubbed_out() if slow_backend else contextlib.nullcontext():
        yield


@pytest.mark.parametrize(
    ("side", "levels", "launches"), [(32, 3, 1), (96, 4, 1), (128, 5, 2), (201, 5, 2), (256, 2, 1), (256, 8, 2)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_a_pyramid_takes_at_most_two_launches(stubbed, side, levels, launches, dtype):
    x = torch.ones(1, side, side, dtype=dtype)
    bands = lf.laplacian_pyramid(x, levels)
    scratch = launches - 1
    assert host_work.count(lambda: lf.laplacian_pyramid(x, levels)).counts() == (launches, levels + 1 + scratch, 0)
    assert host_work.count(lambda: lf.reconstruct(bands)).counts() == (launches, 1 + scratch, 0)
    gaussian = host_work.count(lambda: lf.gaussian_pyramid(x, levels))
    assert len(gaussian.launches) <= launches and gaussian.counts()[1:] == (levels, 0)


@pytest.mark.parametrize("side", [32, 256])
def test_one_step_takes_one_launch(stubbed, side):
    x = torch.rand(1, side // 2, side)
    for op in (lf.pyr_down, lf.pyr_up):
        assert host_work.count(lambda op=op: op(x)).counts() == (1, 1, 0)


@pytest.mark.parametrize("options", [{}, {"norm": "charbonnier", "reduction": "none"}], ids=str)
@pytest.mark.parametrize(("side", "expected"), [(32, (3, 4, 0)), (256, (5, 6, 0))])
def test_the_loss_with_backward(stubbed, side, expected, options):
    pred, target = torch.rand(1, side, side, requires_grad=True), torch.rand(1, side, side)
    seed = torch.ones((1,) if options else ())
    work = host_work.count(lambda: torch.autograd.grad(lf.laplacian_loss(pred, target, **options), pred, seed))
    assert work.counts() == expected, work


def test_masks_and_blending_never_wait(backend, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # A check on the CPU would read its answer at once.
    x, mask = torch.rand(2, 3, 32, 32), torch.rand(32, 32)
    for call in (lambda: lf.laplacian_loss(x, x, 2, mask=mask), lambda: lf.blend([x, x], [mask, 0.5], 2)):
        work = host_work.count(call)
        assert "planes" in work.launches and not work.synchronisations


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(16, 3, 256, 256), (5, 1, 255, 131), (9, 2, 8, 8000), (2, 3, 1080, 1920)], ids=str)
def test_the_small_levels_of_any_plane_take_two_launches(backend, shape, dtype):
    recipe = ops.pyramid_recipe("laplacian", shape, dtype, 7, None, None, "binomial")
    bound = layout.bind(recipe, layout.specs_of([torch.empty(shape, dtype=dtype, device="meta")]))
    in_cuda = [stage.tiles is not None for stage in stages.stages(bound, has_cuda_kernel=True)]
    assert in_cuda == [False] * (6 if shape[2] == 1080 else 0) + [True, True]
