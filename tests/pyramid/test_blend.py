import numpy as np
import pyramid_truth as truth
import pytest
import torch
from torch.testing import assert_close

import lapgan_fast as lf


def close(actual, expected):
    assert_close(actual.double(), expected.double(), atol=2e-6, rtol=0)


def plain(images, weights, levels, filter="binomial", dims=(-2, -1)):
    mixed = [0] * (levels + 1)
    for image, weight in zip(images, weights):
        share = (weight / sum(weights)).expand_as(image)
        for level, band in enumerate(truth.laplacian(image, levels, filter, dims)):
            mixed[level], share = mixed[level] + share * band, truth.down(share, filter=filter, dims=dims)
    result = mixed.pop()
    for band in reversed(mixed):
        result = band + truth.up(result, [band.shape[dim] for dim in dims], filter, dims)
    return result


def test_blend(backend):
    left, right = torch.rand(2, 3, 20, 30)
    mask = (torch.arange(30) < 11).float().expand(20, 30)
    expected = plain([left, right], [mask, 1 - mask], 2)
    close(lf.blend([left, right], [3 * mask[0], 3 * (1 - mask)], 2), expected)
    close(lf.blend([left, right], [0, torch.zeros(20, 1)], 2), (left + right) / 2)
    photo = (255 * left).byte()
    assert torch.equal(lf.blend([photo, photo], [mask, 1 - mask], 2), photo)
    close(lf.blend([left, right], [255 * mask.byte(), 255 - 255 * mask.byte()], 2), expected)


@pytest.mark.parametrize("filter", truth.FILTERS, ids=range(len(truth.FILTERS)))
@pytest.mark.parametrize(("dims", "weight_shape"), [((0, 1), (13, 18, 1)), ((1,), (18, 3)), ((0, 1, 2), (13, 1, 3))])
def test_three_images_along_any_axes_with_and_without_gradients(filter, dims, weight_shape):
    images, weights = torch.rand(3, 13, 18, 3, requires_grad=True), torch.rand(3, *weight_shape, requires_grad=True)
    for levels in (0, 3):
        expected, actual = (
            plain(images, weights, levels, filter, dims),
            lf.blend(images, weights, levels, filter=filter, dims=dims),
        )
        close(actual, expected)
        close(lf.blend(images.detach(), weights.detach(), levels, filter=filter, dims=dims), expected)
        ours, right = (torch.autograd.grad(result.square().sum(), [images, weights]) for result in (actual, expected))
        assert_close(ours, right, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channels", [3, 5])
def test_one_weight_serves_interleaved_channels(backend, channels):
    images, weights = (255 * torch.rand(2, 5, 9, channels)).byte(), torch.rand(2, 5, 9, 1)
    expected = plain(images, weights, 1, dims=(0, 1)).clamp(0, 255)
    assert (lf.blend(images, weights, 1, dims=(0, 1)) - expected).abs().max() < 0.5001


@pytest.mark.parametrize("outlier", [1e30, torch.nan])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_value_far_inside_zero_weight_changes_nothing(outlier, gradients):
    images, left = torch.rand(2, 8, 200, requires_grad=gradients), (torch.arange(200) < 100).float()
    spoiled = images.clone()
    spoiled[0, 4, -1] = spoiled[1, 4, 0] = outlier
    close(lf.blend(spoiled, [left, 1 - left], 2), plain(images, [left, 1 - left], 2))


@pytest.mark.parametrize("filter", [truth.FILTERS[0], truth.FILTERS[6]], ids=["mirror", "zero"])
@pytest.mark.parametrize("gradients", [False, True])
def test_three_integer_images(filter, gradients):
    images, weights = (60000 * torch.rand(3, 11, 14)).to(torch.uint16), torch.rand(3, 11, 14, requires_grad=gradients)
    actual = lf.blend(images, weights, 2, filter=filter)
    assert actual.dtype == torch.uint16
    assert (actual.double() - plain(images, weights, 2, filter).clamp(0, 65535)).abs().max() < 0.52


def test_one_image_comes_back_as_a_copy():
    x = torch.rand(5, 6)
    assert torch.equal(result := lf.blend([x], [1], 2), x) and result.data_ptr() != x.data_ptr()


def halves(outside, left=200, right=200):
    """Two flat images that overlap by 16 pixels, with a seam in the middle of that."""
    column = torch.arange(128).expand(64, 128)
    valid, seam = [column < 72, column >= 56], column < 64
    images = [torch.where(mask, value, outside).expand(3, -1, -1) for mask, value in zip(valid, (left, right))]
    return images, [seam, ~seam], valid


def test_what_lies_outside_an_images_content_does_not_leak(backend, slow_backend):
    if slow_backend:
        pytest.skip("this takes no kernel that the other blends do not")
    images, weights, valid = halves(0)
    images = [image.byte() for image in images]
    assert (lf.blend(images, weights, 5) != 200).any()
    assert (lf.blend(images, weights, 5, valid=valid) == 200).all()
    assert (lf.blend(images, valid, 5, valid=valid) == 200).all()
    assert (lf.blend(halves(torch.nan)[0], weights, 5, valid=valid) - 200).abs().max() < 1e-3


def test_valid_images_blend_as_if_they_went_on():
    images, weights, valid = halves(0.0, 0.2, 0.8)
    whole = [torch.full((3, 64, 128), value) for value in (0.2, 0.8)]
    close(lf.blend(images, weights, 4, valid=valid), plain(whole, [weight.float() for weight in weights], 4))
    textured = torch.rand(2, 3, 64, 128)
    close(lf.blend(textured, weights, 4, valid=[None, torch.ones(128)]), lf.blend(textured, weights, 4))


def test_no_content_gives_zero_and_takes_no_share():
    image, valid = np.full((40, 50, 3), 200, np.uint8), np.zeros((40, 50, 1), bool)
    valid[5:30, 8:31] = True
    result = lf.blend([0 * image, image * valid], [1, 0], 4, valid=[valid & False, valid], dims=(0, 1))
    np.testing.assert_array_equal(result, image * valid, strict=True)


X = torch.zeros(2, 6, 6)


@pytest.mark.parametrize(
    ("images", "weights", "options", "message"),
    [
        ([X], [], {}, "one weight"),
        ([X], [torch.ones(5)], {}, "broadcast"),
        ([X, X[:, :1]], [1, 1], {}, "one height and width"),
        ([X, X], [X + 255, 1 - (X + 255)], {}, "not negative"),
        ([X, X], [X.byte() + 255, 1 - (X.byte() + 255)], {}, "255 - mask"),
        ([X, X], [X.byte().numpy() + 255, 1 - (X.byte().numpy() + 255)], {}, "255 - mask"),
        ([X, X], [2, -1], {}, "not negative"),
        ([X, X], [X / 0, 1], {}, "finite"),
        ([X, X], [1, 1], {"valid": [X]}, "one mask for each"),
        ([X, X], [1, 1], {"valid": [X, torch.ones(5)]}, "broadcast"),
    ],
)
def test_refusals(images, weights, options, message):
    with pytest.raises(ValueError, match=message):
        lf.blend(images, weights, 1, **options)
