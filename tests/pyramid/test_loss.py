import inspect

import pyramid_truth as truth
import pytest
import torch
from pyramid_truth import loss as plain
from torch.testing import assert_close

import lapgan_fast as lf


def rvm(pred, target):
    x, total = pred.double() - target.double(), 0
    for level in range(5):
        x = x[..., : x.shape[-2] // 2 * 2, : x.shape[-1] // 2 * 2]
        band, x = truth.laplacian(x, 1)
        total = total + 2**level * band.abs().mean() / 5
    return total


def fba(pred, target, mask):
    masks = [mask[..., :: 2**level, :: 2**level] for level in range(5)]
    bands = truth.laplacian(pred.double() - target.double(), 5)
    return sum(2**level * (masks[level] * bands[level].abs()).sum() / masks[level].sum() for level in range(5))


def assert_same_loss(actual, expected, inputs, rtol=1e-5):
    assert_close(actual.double(), expected, rtol=rtol, atol=0)
    for ours, right in zip(torch.autograd.grad(3 * actual, inputs), torch.autograd.grad(3 * expected, inputs)):
        assert_close(ours, right, rtol=0, atol=rtol * right.abs().max().item())


@pytest.fixture(params=[torch.contiguous_format, torch.channels_last], ids=["planar", "channels_last"])
def pair(backend, request):
    return [torch.rand(2, 2, 45, 38).contiguous(memory_format=request.param).requires_grad_() for _ in range(2)]


def test_default_weights_and_filters(pair):
    assert_same_loss(lf.laplacian_loss(*pair), plain(*pair, 5, [1] * 6), pair)
    actual = lf.laplacian_loss(*pair, 2, weights=[2, 0.5], lowpass=False, filter="lapgan")
    assert_same_loss(actual, plain(*pair, 2, [2, 0.5], filter="lapgan"), pair)
    assert_same_loss(lf.laplacian_loss(*pair, 0), plain(*pair, 0, [1]), pair)
    with torch.no_grad():
        assert_close(lf.laplacian_loss(*pair, 2), plain(*pair, 2, [1] * 3).float())


def test_presets(pair):
    mask = torch.rand(2, 1, 45, 38) < 0.7
    assert_same_loss(lf.laplacian_loss(*pair, preset="rife"), plain(*pair, 5, [1] * 5), pair)
    assert_same_loss(lf.laplacian_loss(*pair, preset="rvm"), rvm(*pair), pair)
    assert_same_loss(lf.laplacian_loss(*pair, preset="fba"), plain(*pair, 5, [1, 2, 4, 8, 16]), pair)
    assert_same_loss(lf.laplacian_loss(*pair, preset="fba", mask=mask), fba(*pair, mask), pair)


@pytest.mark.parametrize("shape", [(2, 1, 45, 38), (45, 38), (2, 45, 1)])
def test_masks(pair, shape):
    mask = (torch.rand(shape) - 0.3).clamp(min=0)
    expected = plain(*pair, 2, [1] * 3, mask.expand(*shape[:-2], 45, 38))
    assert_same_loss(lf.laplacian_loss(*pair, 2, mask=mask), expected, pair)


@pytest.mark.parametrize("filling", [0.0, 1e30, torch.nan, torch.inf])
@pytest.mark.parametrize("options", [{"levels": 0}, {"levels": 2}, {"preset": "rife"}, {"preset": "rvm"}], ids=str)
def test_what_a_mask_leaves_out_does_not_count(backend, slow_backend, options, filling):
    if slow_backend and (options != {"levels": 2} or filling == filling):
        pytest.skip("one case reaches all of the kernel")
    image, mask = torch.rand(2, 33, 34), torch.ones(33, 34, dtype=torch.bool)
    mask[9:20, 5:17] = False
    holed = image.masked_fill(~mask, filling)
    assert lf.laplacian_loss(image, holed, mask=mask, **options) == 0
    assert lf.laplacian_loss(holed, image, mask=mask, **options) == 0

    def loss(pred, target):
        return lf.laplacian_loss(pred, target, mask=mask, **options)

    pred = torch.rand_like(image).requires_grad_()
    assert_same_loss(loss(pred, holed), loss(pred, image).double(), [pred])
    gradient = torch.autograd.grad(loss(pred, holed), pred)[0]
    assert (gradient[:, ~mask] == 0).all() and gradient.abs().sum() > 0.1
    assert_close(torch.func.grad(loss)(pred, holed), gradient)


def test_weights_in_tensors_are_read_at_each_call(pair):
    for weights in ([torch.tensor(1.0), torch.tensor([2.0]), 3], torch.tensor([1.0, 2, 3])):
        for first in (1, 10):
            assert_same_loss(lf.laplacian_loss(*pair, 2, weights=weights), plain(*pair, 2, [first, 2, 3]), pair)
            weights[0].mul_(10)


@pytest.mark.parametrize("mask", [None, torch.arange(38) % 5], ids=["unmasked", "masked"])
def test_weights_get_gradients(pair, mask):
    mask = mask if mask is None else mask.to(pair[0].device).expand(45, 38)
    weights = torch.nn.Parameter(torch.tensor([0.5, -2, 3]))
    for given in (weights, [weights[0], weights[1], 3.0]):
        expected = plain(*pair, 2, given, mask)
        actual = lf.laplacian_loss(*pair, 2, weights=given, mask=mask)
        assert actual.dtype == torch.float32
        assert_close(*(torch.autograd.grad(loss, [weights, *pair], retain_graph=True) for loss in (actual, expected)))


def test_a_negative_mask_is_refused_under_vmap_too():
    x, masks = torch.rand(2, 8, 8), torch.rand(2, 8, 8)
    batched = torch.func.vmap(lambda x, mask: lf.laplacian_loss(x, x * x, 1, mask=mask))
    assert batched(x, masks)[1].item() == pytest.approx(plain(x[1], x[1] ** 2, 1, [1, 1], masks[1]).item())
    masks[1, 3, 3] = -1
    with pytest.raises(ValueError, match="not negative"):
        batched(x, masks)


def test_gradient_of_a_mask(backend):
    pred, target, mask = inputs = [torch.rand(2, 9, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert_same_loss(
        lf.laplacian_loss(pred, target, 2, mask=mask), plain(pred, target, 2, [1] * 3, mask), inputs, 1e-12
    )


def test_an_all_zero_mask_gives_zero(pair):
    loss = lf.laplacian_loss(*pair, mask=torch.zeros(45, 38))
    assert loss.item() == 0
    assert (torch.autograd.grad(loss, pair[0])[0] == 0).all()


def test_the_default_sees_an_offset_and_a_nan(backend):
    x = torch.rand(16, 16)
    assert lf.laplacian_loss(x + 0.25, x, 2).item() == pytest.approx(0.25, abs=1e-6)
    assert lf.laplacian_loss(x + 0.25, x, 2, lowpass=False).item() < 1e-6
    assert lf.laplacian_loss(x.masked_fill(x == x.max(), torch.nan), x, 2).isnan()


def test_half_predictions_keep_small_gradients_under_a_loss_scale(backend):
    pred, target = torch.rand(3, 24, 24).half().requires_grad_(), torch.rand(3, 24, 24).half()
    loss = lf.laplacian_loss(pred, target, 2, weights=[1e-5] * 3)
    assert loss.dtype == torch.float32
    (expected,) = torch.autograd.grad(65536 * plain(pred, target, 2, [1e-5] * 3), pred)
    assert_close(torch.autograd.grad(65536 * loss, pred)[0], expected, rtol=2e-3, atol=1e-7)


PENALTIES = {"l1": torch.abs, "l2": torch.square, "charbonnier": lambda band: (band**2 + 0.05**2).sqrt()}


@pytest.mark.parametrize("norm", PENALTIES)
@pytest.mark.parametrize("mask_shape", [None, (5, 6), (2, 1, 5, 6)])
def test_norms_and_a_loss_for_each_item(backend, slow_backend, norm, mask_shape):
    if slow_backend and mask_shape == (5, 6):
        pytest.skip("the other cases reach all of the kernel")
    pair = [torch.rand(2, 2, 5, 6, requires_grad=True) for _ in range(2)]
    mask = mask_shape and (torch.rand(mask_shape) - 0.3).clamp(min=0)
    options, penalty = {"mask": mask, "norm": norm, "epsilon": 0.05}, PENALTIES[norm]
    assert_same_loss(lf.laplacian_loss(*pair, 2, **options), plain(*pair, 2, mask=mask, penalty=penalty), pair)

    masks = [None] * 2 if mask is None else mask.expand(2, 1, 5, 6)
    expected = torch.stack([plain(*item[:2], 2, mask=item[2], penalty=penalty) for item in zip(*pair, masks)])
    for weights in (None, torch.ones(3, requires_grad=True))[: 1 if slow_backend else 2]:
        each, gains = lf.laplacian_loss(*pair, 2, weights=weights, reduction="none", **options), torch.tensor([2, -0.5])
        assert_close(each.double(), expected, rtol=1e-5, atol=0)
        ours, right = (torch.autograd.grad(loss, pair, gains.to(loss), retain_graph=True) for loss in (each, expected))
        assert_close(ours, right, rtol=0, atol=1e-5 * right[0].abs().max().item())


@pytest.mark.parametrize("preset", ["rife", "rvm", "fba"])
def test_an_items_loss_is_what_it_would_have_alone(preset):
    (pred, target), mask = torch.rand(2, 3, 2, 37, 35), torch.rand(3, 1, 37, 35).round()
    mask[1] = 0
    expected = [lf.laplacian_loss(*item[:2], mask=item[2], preset=preset) for item in zip(pred, target, mask)]
    assert_close(lf.laplacian_loss(pred, target, mask=mask, preset=preset, reduction="none"), torch.stack(expected))
    assert lf.laplacian_loss(pred[:0], target[:0], preset=preset, reduction="none").shape == (0,)


@pytest.mark.parametrize("norm", ["l2", "charbonnier"])
def test_smooth_norms_have_second_derivatives(norm):
    pair = [torch.rand(2, 5, 6, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    mask = (torch.rand(5, 6) - 0.2).clamp(min=0)

    def curvature(loss):
        (gradient,) = torch.autograd.grad(loss, pair[0], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), pair)

    target = pair[1] * pair[0].flip(-1)
    ours = curvature(lf.laplacian_loss(pair[0], target, 2, mask=mask, norm=norm, epsilon=0.05))
    assert_close(ours, curvature(plain(pair[0], pair[1] * pair[0].flip(-1), 2, mask=mask, penalty=PENALTIES[norm])))


def test_the_module_keeps_its_options_and_its_tensors():
    pred, target, mask = torch.rand(3, 2, 12, 9)
    options = {"lowpass": False, "norm": "l2", "reduction": "none", "dims": -1, "filter": "box"}
    expected = lf.laplacian_loss(pred, target, 2, weights=[1, 3], mask=mask, **options)
    assert torch.equal(lf.LaplacianLoss(2, weights=[1, 3], **options)(pred, target, mask), expected)
    module = lf.LaplacianLoss(2, weights=torch.nn.Parameter(torch.tensor([1.0, 3])), mask=mask, **options)
    assert_close(module(pred, target), expected)
    module(pred, target).sum().backward()
    assert (next(module.parameters()).grad > 0).all() and module.double().mask.dtype == torch.float64
    function, constructor = (inspect.signature(call).parameters for call in (lf.laplacian_loss, lf.LaplacianLoss))
    assert [(p.name, p.default) for p in constructor.values()] == [(p.name, p.default) for p in function.values()][2:]


def test_large_planes():
    pair = [torch.rand(3, 300, 401, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    mask = (torch.rand(300, 401, dtype=torch.float64) - 0.3).clamp(min=0)
    assert_same_loss(lf.laplacian_loss(*pair), plain(*pair, 5, [1] * 6), pair, 1e-12)
    assert_same_loss(lf.laplacian_loss(*pair, mask=mask), plain(*pair, 5, [1] * 6, mask), pair, 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": torch.zeros(8, 9)}, "one shape"),
        ({"target": torch.zeros(8, 8, dtype=torch.uint8)}, "floating point"),
        ({"weights": [1, 2]}, "weights must be 6"),
        ({"mask": torch.ones(2, 8, 8)}, "mask"),
        ({"mask": torch.eye(8) - 0.01}, "mask must be finite and not negative"),
        ({"mask": torch.eye(8).int() - 1}, "mask must be finite and not negative"),
        ({"mask": torch.eye(8) / 0}, "mask must be finite and not negative"),
        ({"weights": torch.ones(6, 2)}, "one number for each term"),
        ({"norm": "huber"}, "l1, l2, charbonnier"),
        ({"norm": "charbonnier", "epsilon": 0}, "epsilon"),
        ({"reduction": "sum"}, "mean, none"),
        ({"reduction": "none"}, "needs a batch"),
        ({"preset": "other"}, "preset"),
        ({"preset": "rife", "filter": "box"}, "preset fixes"),
        ({"preset": "rvm"}, "at least 32"),
        ({"levels": 0, "lowpass": False}, "no terms"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lf.laplacian_loss(**{"pred": torch.zeros(8, 8), "target": torch.zeros(8, 8), **options})
