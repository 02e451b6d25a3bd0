"""Signals, videos, volumes and every other choice of `dims`, and the tiles and tables that long axes take."""

import itertools
import tracemalloc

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
from lapgan_fast.pyramid import filters, tables

CASES = {
    "audio": ((3, 2, 301), (-1,)),
    "stereo": ((2, 157, 2), (1,)),
    "time in a video": ((2, 11, 3, 4, 5), (1,)),
    "HWC": ((21, 47, 3), (0, 1)),
    "width, then height": ((2, 9, 14), (2, 1)),
    "two axes apart": ((2, 9, 3, 12), (1, 3)),
    "a volume": ((2, 9, 10, 13), (-3, -2, -1)),
    "a volume with channels": ((7, 6, 9, 2), (0, 1, 2)),
    "a video": ((2, 7, 3, 6, 9), (1, 3, 4)),
    "three axes apart": ((2, 5, 2, 4, 3, 6), (1, 3, 5)),
}


def close(actual, expected, tolerance=2e-6):
    assert_close(actual, expected, atol=tolerance, rtol=0, check_dtype=False)


@pytest.fixture
def sized(backend, slow_backend):
    """A case's shape and dims. Triton's interpreter takes seconds for each few rows of a volume."""

    def shape_and_dims(case):
        shape, dims = CASES[case]
        if not slow_backend:
            return shape, dims
        if len(dims) == 3 and (backend, case) != ("triton", "a video"):
            pytest.skip("one volume reaches all of the kernel, and the cuda back end hands volumes to it")
        filtered, longest = [dim % len(shape) for dim in dims], 3 if len(dims) == 3 else 7
        return [
            min(side, longest if dim in filtered else 2 if len(dims) == 3 else 4) for dim, side in enumerate(shape)
        ], dims

    return shape_and_dims


@pytest.mark.parametrize("case", CASES)
def test_values_gradients_and_rebuilding(sized, slow_backend, case):
    shape, dims = sized(case)
    x = torch.rand(shape, requires_grad=True)
    levels = 1 if slow_backend else 2
    bands, expected = lf.laplacian_pyramid(x, levels, dims=dims), truth.laplacian(x, levels, dims=dims)
    close(bands, expected)
    assert all(band.is_contiguous() for band in bands) or case == "three axes apart"
    seeds = [torch.rand_like(band) for band in expected]
    close(torch.autograd.grad(bands, x, [seed.float() for seed in seeds]), torch.autograd.grad(expected, x, seeds))
    close(lf.reconstruct(bands, dims=dims), x)
    if not slow_backend:
        size = [shape[dim] for dim in dims]
        close(lf.pyr_down(x, dims=dims), truth.down(x, dims=dims))
        close(lf.gaussian_pyramid(x, 2, dims=dims)[2], expected[2])
        close(lf.pyr_up(lf.pyr_down(x, dims=dims), size, dims=dims), x - expected[0])
        close(lf.pyr_up(lf.pyr_down(x, dims=dims), add=bands[0], dims=dims), x)


@pytest.mark.parametrize("case", CASES)
def test_the_loss(sized, slow_backend, case):
    shape, dims = sized(case)
    if slow_backend and case not in ("stereo", "a video"):
        pytest.skip("two cases reach all of the kernel")
    (pred, target), levels = torch.rand(2, *shape, requires_grad=True).unbind(), 1 if slow_backend else 2
    mask = (torch.rand([side if dim % 2 else 1 for dim, side in enumerate(shape)]) - 0.1).clamp(min=0)
    losses = [
        lf.laplacian_loss(pred, target, levels, mask=mask, dims=dims),
        truth.loss(pred, target, levels, mask=mask, dims=dims),
    ]
    if 0 not in dims:
        each = lf.laplacian_loss(pred, target, levels, dims=dims, reduction="none")
        losses = [losses[0] + 3 * each[1], losses[1] + 3 * truth.loss(pred[1:2], target[1:2], levels, dims=dims)]
    close(*losses, 1e-5)
    ours, right = (torch.autograd.grad(loss, pred)[0] for loss in losses)
    close(ours, right, 1e-5 * right.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int16])
@pytest.mark.parametrize("case", ["audio", "HWC", "a video"])
def test_integers_are_rounded_once_and_rebuilt_without_loss(sized, slow_backend, case, dtype):
    (shape, dims), info = sized(case), torch.iinfo(dtype)
    if slow_backend and case != "HWC" and dtype != torch.uint16:
        pytest.skip("the other cases reach all of the kernel")
    extremes = torch.where(torch.rand(shape) < 0.5, info.min, info.max)
    x = torch.where(torch.rand(shape) < 0.5, extremes, torch.randint(info.min, info.max, shape)).to(dtype)
    assert torch.equal(lf.pyr_down(x, dims=dims).double(), (truth.down(x, dims=dims) + 0.5).floor())
    for filter in FILTERS[:1] if slow_backend else [FILTERS[0], FILTERS[3], FILTERS[8]]:
        bands = lf.laplacian_pyramid(x, 1 if slow_backend else 2, dims=dims, filter=filter)
        assert torch.equal(lf.reconstruct(bands, dims=dims, filter=filter, dtype=dtype), x)
        with lf.backend("reference"):
            assert torch.equal(lf.reconstruct(bands, dims=dims, filter=filter).long(), x.long())
    assert torch.equal(lf.reconstruct(lf.laplacian_pyramid(x, 0, dims=dims), dims=dims).long(), x.long())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 5, 8, 19]), min_size=1, max_size=5), st.sampled_from(FILTERS))
def test_property_any_axes_in_any_layout(data, shape, filter):
    everything = range(len(shape))
    dims = data.draw(st.lists(st.sampled_from(everything), min_size=1, max_size=3, unique=True))
    order, step = data.draw(st.permutations(everything)), data.draw(st.sampled_from([1, 1, 2]))
    stored = torch.rand([shape[dim] * (step if dim == 0 else 1) for dim in order], dtype=torch.float64)
    x = stored.permute(np.argsort(order).tolist())[::step]
    bands = lf.laplacian_pyramid(x, 2, dims=dims, filter=filter)
    close(bands, truth.laplacian(x, 2, filter, dims), 1e-12)
    assert all(map(torch.equal, bands, lf.laplacian_pyramid(x.contiguous(), 2, dims=dims, filter=filter)))
    close(lf.pyr_up(x, dims=dims, filter=filter), truth.up(x, [2 * shape[dim] for dim in dims], filter, dims), 1e-12)
    if 0 not in dims:
        expected = [truth.loss(item[None], 0 * item[None], 1, filter=filter, dims=dims) for item in x]
        each = lf.laplacian_loss(x, 0 * x, 1, dims=dims, filter=filter, reduction="none")
        close(each, torch.stack(expected), 1e-12)


LARGE = {
    "a long row": ((1, 700_001), (-1,)),
    "long rows of three channels": ((2, 150_002, 3), (1,)),
    "tiles in both directions": ((1, 301, 4201), (-2, -1)),
    "tall": ((3, 3001, 130), (-2, -1)),
    "HWC": ((533, 1402, 4), (0, 1)),
    "many channels": ((270, 90, 19), (0, 1)),
    "a volume": ((1, 41, 90, 103), (-3, -2, -1)),
    "time in a video": ((9, 3, 101, 333), (0,)),
}


@pytest.mark.parametrize("case", LARGE)
@pytest.mark.parametrize("filter", [FILTERS[0], FILTERS[3], FILTERS[8]], ids=["binomial", "lapgan", "cubic"])
def test_tiles_meet_without_seams(threads, case, filter):
    shape, dims = LARGE[case]
    x, mask = torch.rand(shape, requires_grad=True), (torch.rand(shape) - 0.1).clamp(min=0)
    options = {"dims": dims, "filter": filter}

    def results():
        bands = lf.laplacian_pyramid(x, 5, **options)
        loss = lf.laplacian_loss(x, mask, mask=mask, norm="l2", **options) * x.numel() / 10
        with torch.no_grad():
            others = [lf.reconstruct(bands, **options), lf.blend([x, mask], [mask, 0.5], 3, **options)]
            others += lf.gaussian_pyramid(x, 3, **options)
        return [*bands, *others, *torch.autograd.grad(loss, x)], loss

    with lf.backend("reference"):
        expected = results()
    threads(1)
    alone = results()
    close(alone[0], expected[0], 5e-6)
    assert_close(alone[1], expected[1], rtol=1e-5, atol=0)
    threads(3)
    assert_close(results(), alone, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["baseline", "avx2", "avx512"], indirect=True)
def test_results_too_large_for_the_cache_equal_opencv(backend):
    image = np.random.default_rng(0).random((1501, 1403, 3), dtype=np.float32)
    coarse = cv2.pyrDown(image)
    enlarged = cv2.pyrUp(coarse, dstsize=(1403, 1501))
    bands = lf.laplacian_pyramid(image, 1, dims=(0, 1))
    close([*bands, lf.reconstruct(bands, dims=(0, 1))], [image - enlarged, coarse, image])


@pytest.mark.parametrize("filter", FILTERS, ids=range(len(FILTERS)))
def test_a_stretched_table_is_the_whole_matrix(filter):
    for fine, transposed in itertools.product([39, 40, 41, 42, 43, 200, 203], [False, True]):
        coarse = (fine + 1) // 2
        for operator, matrix in [("reduce", truth.reduce_matrix), ("expand", truth.expand_matrix)]:
            table = tables.table(operator, transposed, *filters.describe(filter), fine, coarse)
            expected = matrix(filter, fine, coarse)
            close(table.unrolled().dense(), expected.T if transposed else expected, 1e-13)


def test_every_back_end_reads_stretched_tables(backend):
    for shape, dims in [((2, 131), (-1,)), ((45, 43), (0, 1)), ((47, 1, 1), (0, 1, 2))]:
        x = torch.rand(shape)
        close(lf.laplacian_pyramid(x, 1, dims=dims), truth.laplacian(x, 1, dims=dims))


def held_bytes(lengths, filter):
    signal = torch.zeros(max(lengths))
    tracemalloc.start()
    try:
        for length in lengths:
            lf.pyr_down(signal[:length], dims=0, filter=filter)
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_new_lengths_take_no_tables_or_a_bounded_amount(monkeypatch):
    assert held_bytes(range(160_000, 160_020), "binomial") < 200_000
    monkeypatch.setattr(tables, "MOST_CACHED_BYTES", 1 << 20)
    assert held_bytes(range(20_001, 20_041, 2), "box") < 1.5 * (1 << 20)  # An odd length has no period.


def test_sizes_follow_the_order_of_dims():
    x = torch.rand(8, 3, 12)
    assert lf.pyr_down(x, (4, 2), dims=(2, 0), filter="box").shape == (2, 3, 4)
    assert [level.shape for level in lf.gaussian_pyramid(x, dims=-1)] == [(8, 3, 12), (8, 3, 6)]
    assert lf.pyr_up(x, add=torch.zeros(5, 16, 1, 12), dims=0).shape == (5, 16, 3, 12)
    assert torch.equal(lf.pyr_up(torch.ones(2, 1, 3, 4), dims=(1, 3)), torch.ones(2, 2, 3, 8))
    assert lf.pyr_down(torch.rand(4, 0), dims=0).shape == (2, 0)


def test_transforms_and_the_compiler_keep_dims():
    def bands(x):
        return lf.laplacian_pyramid(x, 1, dims=(0, 2))

    batch = torch.rand(4, 9, 2, 7)
    close(torch.vmap(bands)(batch), truth.laplacian(batch, 1, dims=(1, 3)))
    close(torch.compile(bands, fullgraph=True, dynamic=True, backend="aot_eager")(batch[0]), bands(batch[0]))


@pytest.mark.parametrize("dims", [(), (0, 1, 2, 3), (1, -3), 4, (-5,), "rows", (1.0,)], ids=str)
def test_bad_dims_are_refused(dims):
    with pytest.raises((ValueError, TypeError), match="dims"):
        lf.pyr_down(torch.rand(2, 3, 4, 5), dims=dims)
