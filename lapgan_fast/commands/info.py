"""`lapgan-fast info`"""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast import _core, backends, runs


def _exercise(device: str) -> Iterator[tuple[str, Tensor, float]]:
    """Each op's name, a result, and the error allowed to it as a share of its largest value."""
    source = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=source).to(device)

    for x in (random(2, 3, 21, 30), random(1, 3, 5, 270).contiguous(memory_format=torch.channels_last)):
        loss = lf.laplacian_loss(x.requires_grad_(), x.detach().flip(-1), 2, filter="linear")
        yield "laplacian_pyramid", lf.laplacian_pyramid(x, 3)[1], 1e-5
        yield "laplacian_loss", loss, 1e-5
        yield "pyr_up backward", torch.autograd.grad(lf.pyr_up(x).square().sum(), x)[0], 1e-5
        yield "pyramid of a volume", lf.laplacian_pyramid(x.detach(), 1, dims=(-3, -2, -1))[0], 1e-5
        yield "uint8 pyramid", lf.laplacian_pyramid((255 * x).byte(), 2)[0], 0
    # A GPU cuts a plane of this size into tiles. An interpreter would take minutes over it.
    if torch.cuda.is_available():
        x = random(1, 2, 150, 230).requires_grad_()
        loss = lf.laplacian_loss(x, x.detach().flip(-1), norm="l2")
        yield "loss of a large plane", loss, 1e-5
        yield "its gradient", torch.autograd.grad(loss, x)[0], 1e-5
    for dimensions in (3, 200):
        rows = random(1540, 3) @ random(3, dimensions) + 0.05 * random(1540, dimensions)
        x, parzen = rows[:20].requires_grad_(), lf.Parzen(rows[20:])
        for sigma in (0.03, math.sqrt(dimensions)):
            values = parzen.log_prob(x, sigma)
            yield "parzen_log_prob", values - values.detach().amax().round() + 1, 2e-4
            yield "parzen backward", torch.autograd.grad(values.sum(), x)[0], 2e-3
        yield "nearest", parzen.nearest(x, 3)[1], 0
    x, y = (255 * random(2, 40, 75)).byte()
    values = lf.parzen_log_prob(x, y, 300)
    yield "Parzen of uint8", values - values.amax().round() + 1, 2e-4


def _check(name: str, instruction_set: str | None, expected: list[Tensor]) -> bool:
    device = "cuda" if name != "cpu" and torch.cuda.is_available() else "cpu"
    with lf.backend(name), backends.forced_instruction_set(instruction_set) if instruction_set else nullcontext():
        wrong = {
            op
            for (op, ours, allowed), right in zip(_exercise(device), expected, strict=True)
            if not (ours.cpu().double() - right).abs().max() <= allowed * right.abs().max()
        }
    verdict = f"WRONG in {', '.join(sorted(wrong))}" if wrong else "agrees with the reference"
    print(f"check {name}{f' ({instruction_set})' if instruction_set else ''}: {verdict}")
    return not wrong


def info(check: bool) -> bool:
    """Whether every check passed."""
    device = runs.default_device()
    print(f"lapgan_fast {lf.__version__}, torch {torch.__version__}")
    print(f"device: {torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}")
    print(f"back end in use: {backends.resolve('', device)}")
    print(f"CPU instruction set: {backends.instruction_set()}, {torch.get_num_threads()} threads")
    for name in backends.NAMES:
        print(f"back end {name}: {backends.why_missing(name) or 'available'}")
    if not check:
        return True
    with lf.backend("reference"):
        expected = [result.detach().double() for _, result, _ in _exercise("cpu")]
    cases = [("cpu", level) for level in _core.instruction_sets()]
    cases += [(name, "") for name in ("triton", "cuda") if not backends.why_missing(name)]
    return all([_check(name, level, expected) for name, level in cases])
