"""`lapgan-fast info`: name the back ends, and check each against the plain-torch reference."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

import lapgan_fast as lf
from lapgan_fast import _core, backends, runs

# The error that a result may have, as a share of its largest value. Pyramids differ from the reference only by float32
# rounding. Parzen calls may also leave out terms, up to their default `tol`, and their gradients magnify that.
_EXACT = 0
_PYRAMID_TOLERANCE = 1e-5
_LOG_PROB_TOLERANCE = 2e-4
_PARZEN_GRADIENT_TOLERANCE = 2e-3

Random = Callable[..., Tensor]  # returns uniform values of the given shape


class _Result(NamedTuple):
    name: str
    values: Tensor
    tolerance: float


def info(check: bool) -> bool:
    """Print what is in use, and if asked `check` every back end that is available. Return False if one is wrong."""
    device = runs.default_device()
    print(f"lapgan_fast {lf.__version__}, torch {torch.__version__}")
    print(f"device: {torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}")
    print(f"back end in use: {backends.resolve('', device)}")
    print(f"CPU instruction set: {backends.instruction_set()}")
    print(f"CPU threads: {torch.get_num_threads()}")
    for name in backends.NAMES:
        reason = backends.why_missing(name)
        print(f"back end {name}: not available ({reason})" if reason else f"back end {name}: available")
    if not check:
        return True

    with lf.backend("reference"):
        expected = [result.values.detach().double() for result in _results("cpu")]
    passed = [_check("cpu", instruction_set, expected) for instruction_set in _core.instruction_sets()]
    passed += [_check(name, None, expected) for name in ("triton", "cuda") if not backends.why_missing(name)]
    return all(passed)


def _check(backend: str, instruction_set: str | None, expected: list[Tensor]) -> bool:
    """Print and return whether a back end gives the reference's results."""
    device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
    wrong = set()
    with lf.backend(backend), backends.forced_instruction_set(instruction_set) if instruction_set else nullcontext():
        for result, reference in zip(_results(device), expected, strict=True):
            error = (result.values.cpu().double() - reference).abs().max()
            if not error <= result.tolerance * reference.abs().max():  # Written so, a NaN is wrong too.
                wrong.add(result.name)
    title = f"{backend} ({instruction_set})" if instruction_set else backend
    verdict = f"WRONG in {', '.join(sorted(wrong))}" if wrong else "agrees with the reference"
    print(f"check {title}: {verdict}")
    return not wrong


def _results(device: str) -> Iterator[_Result]:
    """Yield the results of a few calls of each op on the back end in use. The inputs are the same on every device."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator).to(device)

    yield from _pyramid_results(random)
    yield from _parzen_results(random)


def _pyramid_results(random: Random) -> Iterator[_Result]:
    planar = random(2, 3, 21, 30)
    channels_last = random(1, 3, 5, 270).contiguous(memory_format=torch.channels_last)
    for x in (planar, channels_last):
        x.requires_grad_()
        loss = lf.laplacian_loss(x, x.detach().flip(-1), 2, filter="linear")
        (gradient,) = torch.autograd.grad(lf.pyr_up(x).square().sum(), x)
        volume_bands = lf.laplacian_pyramid(x.detach(), 1, dims=(-3, -2, -1))
        yield _Result("laplacian_pyramid", lf.laplacian_pyramid(x, 3)[1], _PYRAMID_TOLERANCE)
        yield _Result("laplacian_loss", loss, _PYRAMID_TOLERANCE)
        yield _Result("pyr_up backward", gradient, _PYRAMID_TOLERANCE)
        yield _Result("pyramid of a volume", volume_bands[0], _PYRAMID_TOLERANCE)
        yield _Result("uint8 pyramid", lf.laplacian_pyramid((255 * x).byte(), 2)[0], _EXACT)
    # A GPU cuts a plane of this size into tiles. Triton's interpreter would take minutes over it.
    if torch.cuda.is_available():
        x = random(1, 2, 150, 230).requires_grad_()
        loss = lf.laplacian_loss(x, x.detach().flip(-1), norm="l2")
        (gradient,) = torch.autograd.grad(loss, x)
        yield _Result("loss of a large plane", loss, _PYRAMID_TOLERANCE)
        yield _Result("gradient of a large plane", gradient, _PYRAMID_TOLERANCE)


def _parzen_results(random: Random) -> Iterator[_Result]:
    query_count, sample_count = 20, 1520
    for dimensions in (3, 200):
        # The rows lie near a space of three dimensions, so that a narrow window leaves most pairs out.
        count = query_count + sample_count
        rows = random(count, 3) @ random(3, dimensions) + 0.05 * random(count, dimensions)
        queries = rows[:query_count].requires_grad_()
        parzen = lf.Parzen(rows[query_count:])
        for sigma in (0.03, math.sqrt(dimensions)):
            log_probs = parzen.log_prob(queries, sigma)
            (gradient,) = torch.autograd.grad(log_probs.sum(), queries)
            yield _Result("parzen_log_prob", _shifted_near_one(log_probs), _LOG_PROB_TOLERANCE)
            yield _Result("parzen backward", gradient, _PARZEN_GRADIENT_TOLERANCE)
        _, indices = parzen.nearest(queries, 3)
        yield _Result("nearest", indices, _EXACT)
    queries, samples = (255 * random(2, 40, 75)).byte()
    log_probs = lf.parzen_log_prob(queries, samples, 300)
    yield _Result("Parzen of uint8", _shifted_near_one(log_probs), _LOG_PROB_TOLERANCE)


def _shifted_near_one(log_probs: Tensor) -> Tensor:
    """Remove the large constant that log-densities share, which would make a relative tolerance far too wide."""
    return log_probs - log_probs.detach().amax().round() + 1
