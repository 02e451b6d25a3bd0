"""Pyramid ops beside OpenCV, kornia, kornia-rs, convolutions, and a copy of as many bytes as the op moves."""

import random
from collections.abc import Sequence
from typing import Any

import pyramid_peers as peers
import pytest
import torch
from race import Job, peak_bytes
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast import backends

SHAPES = {
    "1x3x32x32": (1, 3, 32, 32),
    "128x3x32x32": (128, 3, 32, 32),
    "128x3x64x64": (128, 3, 64, 64),
    "16x3x256x256": (16, 3, 256, 256),
    "8x3x1024x1024": (8, 3, 1024, 1024),
    "1080p": (1, 3, 1080, 1920),
    "odd": (random.randrange(3, 20), 3, random.randrange(101, 500, 2), random.randrange(101, 500, 2)),
}
# These are raced on the CPU only, and the loss leaves them out.
MORE_SHAPES = {
    "256x1x28x28": (256, 1, 28, 28),
    "4x2x480x854": (4, 2, 480, 854),
    "2x4x721x1281": (2, 4, 721, 1281),
    "12 megapixels": (1, 3, 3024, 4032),
}
OPS = ("pyr_down", "pyr_up", "laplacian_pyramid", "reconstruct")
VARIANTS = {
    "channels-last": {"memory_format": torch.channels_last},
    "float64": {"dtype": torch.float64},
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
    "uint8": {"dtype": torch.uint8},
    "box": {"filter": "box"},
    "lapgan": {"filter": "lapgan"},
    "avx2": {},
}
LOSS_OPTIONS = {"l2": {"norm": "l2"}, "charbonnier": {"norm": "charbonnier"}, "each item": {"reduction": "none"}}

pytestmark = pytest.mark.usefixtures("recycled_memory")


def depth(x: Tensor) -> int:
    return min(5, min(x.shape[-2:]).bit_length() - 3)


def call(op: str, x: Tensor, filter: str = "binomial") -> tuple[list[Any], Job]:
    """The op's arguments for images x, and our call."""
    if op == "pyr_up":
        arguments = [lf.pyr_down(x, filter=filter), tuple(x.shape[-2:])]
    else:
        arguments = [lf.laplacian_pyramid(x, depth(x), filter=filter) if op == "reconstruct" else x]
    function, levels = getattr(lf, op), [depth(x)] if op.endswith("_pyramid") else []
    given = (*arguments, *levels)
    return arguments, lambda: function(*given, filter=filter)


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def copy_job(inputs: list[Tensor], outputs: list[Tensor]) -> Job:
    """A copy between two existing tensors that reads and writes as many bytes in all as the op."""
    source = torch.ones(sum(x.nbytes for x in inputs + outputs) // 8, device=inputs[0].device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def rivals(
    op: str, x: Tensor, filter: str = "binomial", libraries: bool = True, compiled: bool = True
) -> dict[str, Job]:
    arguments, ours = call(op, x, filter)
    inputs, outputs = listed(arguments[0]), [output for output in listed(ours()) if output is not x]
    jobs = {"ours": ours, "copy": copy_job(inputs, outputs)}
    if x.is_floating_point():
        jobs |= peers.torch_jobs(op, arguments, x, depth(x), filter, compiled)
    if libraries and filter == "binomial":
        jobs |= peers.image_library_jobs(op, inputs, outputs)
    if libraries and filter == "binomial" and x.element_size() > 2:
        jobs |= peers.kornia_jobs(op, arguments, depth(x))
    return jobs


def loss_rivals(
    x: Tensor, weights: Tensor | None = None, mask: Tensor | None = None, norm: str = "l1", reduction: str = "mean"
) -> dict[str, Job]:
    pred, target = x.requires_grad_(), torch.rand_like(x)
    leaves = [pred] if weights is None else [pred, weights]

    def ours() -> Any:
        loss = lf.laplacian_loss(pred, target, depth(x), weights=weights, mask=mask, norm=norm, reduction=reduction)
        return peers.gradients(loss, leaves)

    arguments = [pred, target, weights, mask, norm, reduction]
    return {"ours": ours} | peers.torch_jobs("laplacian_loss", arguments, x, depth(x))


@pytest.mark.parametrize("shape", SHAPES | MORE_SHAPES)
@pytest.mark.parametrize("op", OPS)
def test_pyramid(compare: Any, benchmark: Any, op: str, shape: str) -> None:
    x = torch.rand((SHAPES | MORE_SHAPES)[shape])
    # The large shapes above show the compiler far behind OpenCV, and compiling takes most of this file's time.
    results = compare(rivals(op, x, compiled=shape in SHAPES or x.shape[-1] <= peers.LONGEST_DENSE_SIDE), rounds=5)
    benchmark.extra_info.update(shape=x.shape, bytes=2 * results["copy"].nbytes)


@pytest.mark.parametrize("shape", ["16x3x256x256", "1080p", "8x3x1024x1024"])
@pytest.mark.parametrize("op", ["laplacian_pyramid", "reconstruct"])
def test_then_read(compare: Any, op: str, shape: str) -> None:
    """A result that went past the cache must be fetched again by whatever reads it."""

    def and_a_sum(job: Job) -> Job:
        return lambda: [torch.as_tensor(level).sum() for level in listed(job())]

    jobs = rivals(op, torch.rand(SHAPES[shape]), compiled=False)
    compare({name: and_a_sum(job) for name, job in jobs.items() if name.startswith(("ours", "OpenCV"))}, rounds=5)


@pytest.mark.parametrize("shape", SHAPES)
def test_loss(compare: Any, benchmark: Any, shape: str) -> None:
    jobs = loss_rivals(torch.rand(SHAPES[shape]))
    compare(jobs, rounds=5)
    seconds = benchmark.extra_info["seconds"]
    fastest = min(seconds.keys() - {"ours"}, key=seconds.__getitem__)
    peaks = {name: peak_bytes(jobs[name]) for name in ("ours", fastest)}
    benchmark.extra_info.update(shape=SHAPES[shape], peak_bytes=peaks)


@pytest.mark.parametrize("option", ["a mask", "learned weights", *LOSS_OPTIONS])
def test_loss_with(compare: Any, option: str) -> None:
    x = torch.rand(SHAPES["16x3x256x256"])
    if option == "a mask":
        compare(loss_rivals(x, mask=(torch.rand_like(x[:, :1]) > 0.3).float()), rounds=5)
    elif option == "learned weights":
        compare(loss_rivals(x, weights=torch.ones(depth(x) + 1, requires_grad=True)), rounds=5)
    else:
        compare(loss_rivals(x, **LOSS_OPTIONS[option]), rounds=5)


@pytest.mark.parametrize("shape", ["128x3x32x32", "16x3x256x256"])
@pytest.mark.parametrize("op", ["pyr_down", "laplacian_pyramid"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(compare: Any, variant: str, op: str, shape: str) -> None:
    options = dict(VARIANTS[variant])
    filter, planar = options.pop("filter", "binomial"), 255 * torch.rand(SHAPES[shape])
    jobs = rivals(op, planar.to(**options) if options else planar, filter) | {"planar float32": call(op, planar)[1]}
    if variant == "avx2":
        if backends.instruction_set() != "avx512":
            pytest.skip("this CPU has nothing wider than AVX2")
        jobs["ours"] = backends.forced_instruction_set("avx2")(jobs["ours"])
    compare(jobs, rounds=3)
