"""NumPy arrays, 16-bit images, and the memory of large results."""

import itertools
import pickle
import warnings

import cv2
import numpy as np
import pytest
import torch

import lapgan_fast as lf
from lapgan_fast.pyramid import recycling

HWC = {"dims": (0, 1)}


def picture(dtype, shape=(37, 50, 3)):
    info = np.iinfo(dtype)
    return np.random.default_rng(0).integers(info.min, info.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16])
def test_arrays_equal_opencv(dtype):
    for height, width, channels in itertools.product([1, 2, 7, 64], [1, 3, 50, 301], [2, 3, 4]):
        image = picture(dtype, (height, width, channels))
        coarse = lf.pyr_down(image, **HWC)
        np.testing.assert_array_equal(coarse, cv2.pyrDown(image), strict=True)
        expected = cv2.pyrUp(coarse, dstsize=(width, height))
        np.testing.assert_array_equal(lf.pyr_up(coarse, (height, width), **HWC), expected, strict=True)
        bands = lf.laplacian_pyramid(image, 3, **HWC)
        np.testing.assert_array_equal(bands[0], image.astype(int) - expected)
        np.testing.assert_array_equal(lf.reconstruct(bands, dtype=dtype, **HWC), image, strict=True)
        np.testing.assert_array_equal(lf.pyr_up(coarse, add=bands[0], **HWC), image, strict=True)


def test_every_op_gives_arrays_for_arrays():
    image = np.random.default_rng(0).random((9, 12))
    results = [*lf.gaussian_pyramid(image, 1), lf.blend([image, image], [image, 1], 1), lf.pyr_up(image)]
    assert all(type(result) is np.ndarray and result.dtype == np.float64 for result in results)
    assert lf.laplacian_loss(image + 1, image, mask=image > 0.5) > 0 == lf.laplacian_loss(image, image)
    assert isinstance(lf.laplacian_loss(image, image), np.float64)


def test_arrays_in_any_state_are_read_alike():
    image = picture(np.uint16)
    read_only = image.copy()
    read_only.flags.writeable = False
    reversed_twice, big_endian = image[::-1, :, ::-1].copy()[::-1, :, ::-1], image.astype(">u2")
    field = np.zeros(image.shape, [("flag", "u1"), ("value", "u2")])["value"]
    field[...] = image
    with warnings.catch_warnings(action="error"):
        for array in (read_only, reversed_twice, big_endian, np.asfortranarray(image), field):
            np.testing.assert_array_equal(lf.pyr_down(array, **HWC), cv2.pyrDown(image))


@pytest.mark.parametrize(
    "call",
    [
        lf.pyr_down,
        lf.pyr_up,
        lf.gaussian_pyramid,
        lf.laplacian_pyramid,
        lambda x: lf.reconstruct([x]),
        lambda x: lf.laplacian_loss(x, x),
        lambda x: lf.blend([x], [1], 1),
    ],
)
def test_channels_last_arrays_need_dims(call):
    for shape in [(20, 30, 3), (2, 20, 30, 1)]:
        with pytest.raises(ValueError, match=r"dims=\(-3, -2\)"):
            call(np.zeros(shape, np.float32))
    call(np.zeros((3, 4, 4), np.float32))


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="masked"):
        lf.pyr_down(np.ma.masked_equal(np.eye(4), 1))


def test_memory_is_used_again_only_when_nothing_refers_to_it():
    x = torch.ones(600, 600)
    first = lf.pyr_up(x)
    address, corner = first.data_ptr(), first[:2, :2].numpy()
    del first
    second = lf.pyr_up(2 * x)
    assert second.data_ptr() != address and (corner == 1).all()
    del corner
    assert lf.pyr_up(3 * x).data_ptr() == address and (second == 2).all()


def test_large_results_are_ordinary_tensors():
    x = torch.ones(1100, 1100, requires_grad=True)
    bands = lf.laplacian_pyramid(x, 1)
    bands[0].add_(1)
    (bands[0].sum() + bands[1].sum()).backward()
    assert x.grad.sum().item() == pytest.approx(550**2)
    result = lf.pyr_up(x.detach())
    assert torch.equal(pickle.loads(pickle.dumps(result)), result)
    shared = result.share_memory_()
    lf.pyr_up(2 * x.detach())
    assert (shared == 1).all()


def test_kept_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(recycling, "MOST_KEPT_BYTES", 20 << 20)
    results = [lf.pyr_up(torch.ones(side, 600)) for side in range(600, 1600, 200)]
    del results
    assert 0 < sum(map(len, recycling._free)) <= 20 << 20
