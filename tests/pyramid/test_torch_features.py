import io
from concurrent.futures import ThreadPoolExecutor

import pyramid_truth as truth
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import lapgan_fast as lf
from lapgan_fast.pyramid import cpu
from lapgan_fast.pyramid.ops import pyramid_recipe

CUBIC = lf.Filter([-1, 0, 9, 16, 9, 0, -1], "replicate")
FUNCTIONS = {
    "down": lambda x: lf.pyr_down(x, filter=CUBIC),
    "up": lambda x: lf.pyr_up(x, filter="linear"),
    "up_add": lambda x: lf.pyr_up(x[..., ::2, ::2], add=x * x),
    "gaussian": lambda x: tuple(lf.gaussian_pyramid(x, 2)[1:]),
    "laplacian": lambda x: tuple(lf.laplacian_pyramid(x, 2)),
    "reconstruct": lambda x: lf.reconstruct([band * band for band in lf.laplacian_pyramid(x, 2)]),
    "loss": lambda x: lf.laplacian_loss(x * x, x.flip(-1), 2) ** 2,
    "masked_loss": lambda x: lf.laplacian_loss(x * x, x.flip(-1), 1, mask=torch.arange(x.shape[-1]) > 1, preset="rvm"),
    "smooth_loss": lambda x: lf.laplacian_loss(
        x * x, x.flip(-1), 2, norm="charbonnier", epsilon=0.1, reduction="none", dims=-1
    ),
    "blend": lambda x: lf.blend([x, x.flip(-1)], [x * x, 0.5], 1),
}


def everything(x):
    results = [function(x) for function in FUNCTIONS.values()]
    return [item for result in results for item in (result if isinstance(result, tuple) else [result])]


def scalar(x):
    return sum((result**2).sum() for result in everything(x))


def test_border_gradient(backend):
    x = torch.rand(6, 6, requires_grad=True)
    edge = torch.tensor([7, 12, 9, 8, 8, 4]) / 16
    assert torch.equal(torch.autograd.grad(lf.pyr_down(x).sum(), x)[0], torch.outer(edge, edge))
    one = torch.tensor([[3.0]], requires_grad=True)
    assert torch.autograd.grad(lf.pyr_up(lf.pyr_down(one)).sum(), one)[0].item() == 4


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(backend, slow_backend, name):
    x = torch.rand(5, 6, dtype=torch.float64, requires_grad=True)
    # Forward mode, batches and missing gradients reach a back end as the same programs, so the interpreter skips them.
    routes = not (slow_backend and backend == "triton")
    options = {"fast_mode": True, "check_undefined_grad": routes}
    assert gradcheck(FUNCTIONS[name], x, check_forward_ad=routes, check_batched_grad=routes, **options)
    assert gradgradcheck(FUNCTIONS[name], x, check_fwd_over_rev=routes, **options)


def test_third_derivative():
    x = torch.rand(5, 6, dtype=torch.float64, requires_grad=True)

    def third(pyramid):
        value = sum((band**4).sum() for band in pyramid(x, 2))
        for _ in range(3):
            value = torch.autograd.grad(value.square().sum(), x, create_graph=True)[0]
        return value

    assert_close(third(lf.laplacian_pyramid), third(truth.laplacian))


def test_func_transforms():
    x, tangent = torch.rand(2, 3, 5, 6, dtype=torch.float64)
    (gradient,) = torch.autograd.grad(scalar(x.requires_grad_()), x)
    assert_close(torch.func.grad(scalar)(x), gradient)
    assert_close(torch.func.jvp(scalar, (x,), (tangent,))[1], (gradient * tangent).sum())
    assert_close(torch.vmap(scalar, 1)(x.movedim(0, 1)), torch.stack([scalar(image) for image in x]))
    assert_close(torch.vmap(torch.func.grad(scalar))(x)[1], torch.func.grad(scalar)(x[1]))
    assert_close(torch.func.hessian(scalar)(x[0]), torch.autograd.functional.hessian(scalar, x[0]))
    coarse = torch.rand(3, 3, dtype=torch.float64)
    assert_close(torch.vmap(lambda band: lf.pyr_up(coarse, add=band))(x), x + truth.up(coarse, (5, 6)))


def test_compile_with_dynamic_shapes_needs_one_graph():
    compiled = torch.compile(scalar, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in [((3, 21, 25), "default"), ((4, 33, 19), "fail_on_recompile")]:
        x = torch.rand(shape, dtype=torch.float64, requires_grad=True)
        with torch.compiler.set_stance(stance):
            actual = compiled(x)
        assert_close(actual, scalar(x))
        assert_close(torch.autograd.grad(actual, x), torch.autograd.grad(scalar(x), x))


def test_each_op_can_be_compiled_by_itself():
    x = torch.rand(8, 8)
    with torch._dynamo.config.patch(recompile_limit=1):
        for op in (lf.pyr_down, lf.pyr_up, lf.gaussian_pyramid):
            assert_close(torch.compile(op, fullgraph=True, backend="eager")(x), op(x))


def test_bands_may_be_parameters():
    bands = torch.nn.ParameterList(lf.laplacian_pyramid(torch.rand(6, 6), 1))
    lf.reconstruct(bands).sum().backward()
    assert (bands[0].grad == 1).all() and bands[1].grad.sum() == 36


def test_inductor():
    def step(x):
        return lf.laplacian_loss(lf.reconstruct([2 * band for band in lf.laplacian_pyramid(x, 2)]), x.detach())

    x = torch.rand(2, 3, 16, 12).contiguous(memory_format=torch.channels_last).requires_grad_()
    actual = torch.compile(step, fullgraph=True)(x)
    assert_close(torch.autograd.grad(actual, x), torch.autograd.grad(step(x), x))


def test_jvp_inside_compile_is_not_zero():
    x, tangent = torch.rand(2, 6, 6)
    compiled = torch.compile(lambda x: torch.func.jvp(lf.pyr_down, (x,), (tangent,))[1], backend="aot_eager")
    assert_close(compiled(x), lf.pyr_down(tangent))


class Model(torch.nn.Module):
    def forward(self, x):
        return lf.laplacian_pyramid(x, 2), lf.laplacian_loss(x, x.flip(-1), 2)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    free = {dimension: torch.export.Dim.AUTO for dimension in range(3)}
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(Model(), (torch.rand(3, 20, 24),), dynamic_shapes=[free], strict=strict), file
    )
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    x = torch.rand(5, 17, 31, requires_grad=True)
    assert_close(loaded(x), Model()(x))
    assert_close(torch.autograd.grad(loaded(x)[1], x), torch.autograd.grad(Model()(x)[1], x))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        loaded(forward_ad.make_dual(x.detach(), x.detach()))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_opcheck(memory_format):
    x, y = [torch.rand(2, 3, 9, 8).contiguous(memory_format=memory_format).requires_grad_() for _ in range(2)]
    recipe = pyramid_recipe("laplacian", x.shape, x.dtype, 2, None, None, "binomial")
    loss = recipe._replace(kind="loss_and_signs", weights=(1.0, 2.0), masked=(False, False))
    for tensors, fields in [([x], recipe), ([x, y], loss)]:
        assert set(torch.library.opcheck(torch.ops.lapgan_fast.pyramid, (tensors, "", *fields)).values()) == {"SUCCESS"}


def test_every_op_shows_in_the_profiler():
    x = torch.rand(5, 8, 8, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        scalar(x).backward()
        lf.parzen_log_prob(x, x, 1.0).sum().backward()
        (
            lf.parzen_sweep(x, x, [1.0]),
            lf.parzen_mean(x, x, 1.0),
            lf.nearest(x, x),
            lf.parzen_conditional(x, x[:, None], 1.0),
        )
        window = lf.Parzen(x.detach())
        window.leave_one_out(1.0), window.select_sigma()
    names = {event.name.removeprefix("lapgan_fast::") for event in profile.events() if "lapgan_fast::" in event.name}
    assert names >= {
        *("pyr_down", "pyr_up", "gaussian_pyramid", "laplacian_pyramid", "reconstruct", "laplacian_loss", "blend"),
        *("parzen_log_prob", "parzen_sweep", "parzen_mean", "nearest", "parzen_conditional", "Parzen.__init__"),
        *("Parzen.log_prob", "Parzen.leave_one_out", "Parzen.select_sigma", "pyramid_backward", "parzen_backward"),
    }


def test_autocast_and_meta_tensors():
    x = torch.rand(2, 9, 8)
    with torch.autocast("cpu", torch.bfloat16):
        under = everything(x)
    assert all(map(torch.equal, under, everything(x)))
    assert lf.pyr_down(x.to("meta")).shape == (2, 5, 4)


def test_backward_uses_the_backend_of_forward(monkeypatch):
    x = torch.rand(3, 11, 13, requires_grad=True)
    with lf.backend("reference"):
        low = lf.pyr_down(x)
    monkeypatch.setattr(cpu, "runner", None)
    assert_close(torch.autograd.grad(low.sum(), x), torch.autograd.grad(truth.down(x).sum(), x))


def test_a_missing_backend_raises():
    with pytest.raises(ValueError, match="backend must be"), lf.backend("tpu"):
        pass
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="not available"), lf.backend("cuda"):
            pass


@pytest.mark.parametrize("shape", [(3, 301, 400), (201, 20, 20)])
def test_bitwise_equal_for_any_thread_count(threads, shape):
    x, mask = torch.rand(shape, requires_grad=True), torch.rand(shape)

    def results(count):
        threads(count)
        losses = [lf.laplacian_loss(x, x.flip(-1)), lf.laplacian_loss(x, x.flip(-1), mask=mask)]
        return [*lf.laplacian_pyramid(x), *losses, *torch.autograd.grad(losses, x)]

    expected = results(1)
    for count in (2, 5):
        assert all(map(torch.equal, results(count), expected))


def test_python_threads():
    images = [torch.rand(3, 100 + i, 150) for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for x, bands in zip(images * 4, pool.map(lf.laplacian_pyramid, images * 4)):
            assert all(map(torch.equal, bands, lf.laplacian_pyramid(x)))


def test_forked_dataloader_workers():
    images = list(torch.rand(4, 3, 128, 128))
    expected = [lf.pyr_down(x) for x in images]
    loader = torch.utils.data.DataLoader(
        images, None, num_workers=2, collate_fn=lf.pyr_down, multiprocessing_context="fork", timeout=60
    )
    assert_close(list(loader), expected, atol=0, rtol=0)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_compiled_weights_may_change_at_every_call(dynamic, kind):
    def loss(x, weights, mask):
        return lf.laplacian_loss(x, x.detach().flip(-1), 2, weights=weights, mask=mask, filter=lf.Filter([1, 2.5, 1]))

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    x, mask = torch.rand(3, 12, 10, requires_grad=True), (torch.rand(12, 10) - 0.3).clamp(min=0)
    for step in range(12):  # more than the compiler's limit of recompilations
        weights = kind([1.0 + step, 0.5, 2 / (1 + step)])
        actual, expected = compiled(x, weights, mask), loss(x, weights, mask)
        assert_close((actual, torch.autograd.grad(actual, x)), (expected, torch.autograd.grad(expected, x)))
    with pytest.raises(RuntimeError, match="not negative"):
        compiled(x, weights, -mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_no_loss_or_blend(dtype, autocast):
    x, other, mask = torch.rand(3, 2, 33, 35).to(dtype)

    def results():
        losses = [lf.laplacian_loss(x, other, mask=mask, **options) for options in ({}, {"preset": "rvm"})]
        return [*losses, lf.blend([x, other], [mask, 1 - mask], 2)]

    with torch.autocast("cpu", autocast):
        actual = results()
    assert_close(actual, results(), atol=0, rtol=0)
