"""Convolution with a wide kernel through the Fourier transform, which on a CPU takes a fraction of the arithmetic.

The transforms are real matrix products. On planes this small they beat an FFT, and they leave each frequency's
channels together, ready for the product that mixes them.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lapgan_fast import dispatch

# Below this batch, or above this side, transforming the weights costs more than it saves.
_LEAST_BATCH, _LONGEST_SIDE = 32, 64


class _Transforms(NamedTuple):
    """Real matrices, for U vertical and V horizontal frequencies. Each factor of 2 is a real and an imaginary part."""

    vertical: Tensor  # [U * 2, H]
    horizontal: Tensor  # [V * 2, 2 * W], whose transpose is its inverse up to a scale
    kernel: Tensor  # [U * V * 2, 2 * side * side]
    inverse_vertical: Tensor  # [H, U * 2], with the scale of the whole inverse


def _rotations(angles: Tensor) -> Tensor:
    """Return the matrices [..., 2, 2] that multiply a real and an imaginary part by exp(i * angles)."""
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))


@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)  # A later call that records gradients could not use inference tensors.
def _transforms(height: int, width: int, side: int) -> _Transforms:
    """Return the transforms for planes of this size and a kernel of side x side."""

    def counting(count: int) -> Tensor:
        return torch.arange(count, dtype=torch.float64, device="cpu")

    # Periods are long enough that nothing wraps, and odd, so that only the zero frequency lacks a mirror image.
    vertical_period = (height + side // 2) | 1
    horizontal_period = (width + side // 2) | 1
    # The spectrum of a real image is symmetric, so half of the vertical frequencies are enough.
    down = counting(vertical_period // 2 + 1) * 2 * math.pi / vertical_period
    across = counting(horizontal_period) * 2 * math.pi / horizontal_period

    # The image is real, so the first transform needs only the first column of each rotation.
    vertical = _rotations(-down[:, None] * counting(height))[..., 0].mT.flatten(0, 1)
    horizontal = _rotations(-across[:, None] * counting(width)).permute(0, 2, 3, 1).reshape(-1, 2 * width)
    offsets = counting(side) - side // 2
    angles = (down[:, None] * offsets)[:, None, :, None] + (across[:, None] * offsets)[None, :, None, :]
    kernel = _rotations(angles.flatten(2)).movedim(2, -1).reshape(-1, 2 * side * side)
    # In the inverse, each vertical frequency but zero also stands for its mirror image.
    multiplicity = torch.where(down == 0, 1.0, 2.0).repeat_interleave(2).double()
    inverse_vertical = vertical.T * (multiplicity / (vertical_period * horizontal_period))
    return _Transforms(vertical.float(), horizontal.float(), kernel.float(), inverse_vertical.float())


class WideConv2d(nn.Conv2d):
    """`nn.Conv2d` with a square, odd kernel and "same" zero padding."""

    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__(inputs, outputs, side, padding=side // 2)

    def forward(self, x: Tensor) -> Tensor:
        count, inputs, height, width = x.shape
        in_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        # Under torch.export, the cache of transforms would keep fake tensors, and hand them to later real calls.
        traced = torch.compiler.is_compiling() or not dispatch.has_memory([x])
        if traced or not in_float32 or count < _LEAST_BATCH or max(height, width) > _LONGEST_SIDE:
            return super().forward(x)
        vertical, horizontal, kernel, inverse_vertical = _transforms(height, width, self.kernel_size[0])
        outputs = self.out_channels
        vertical_frequencies = len(vertical) // 2

        # At each frequency, the complex weights act as a real block [2 * outputs, 2 * inputs]. With the weights laid
        # out once against the real parts of the inputs and once against the imaginary parts, one product gives all
        # those blocks, with no transposition after it.
        taps = self.weight.flatten(2).permute(2, 0, 1)  # [side * side, outputs, inputs]
        by_part = torch.stack([nn.functional.pad(taps, (0, inputs)), nn.functional.pad(taps, (inputs, 0))])
        blocks = (kernel @ by_part.view(kernel.shape[1], -1)).view(-1, 2 * outputs, 2 * inputs)

        # With the batch as the last axis, each step is a product along the first axes.
        pixels = x.permute(0, 2, 3, 1).reshape(count, -1).T.contiguous()  # [H * W * inputs, B]
        spectrum = (vertical @ pixels.view(height, -1)).view(vertical_frequencies, 2 * width, -1)
        spectrum = torch.bmm(horizontal.expand(vertical_frequencies, -1, -1), spectrum)  # [U, V * 2, inputs * B]
        mixed = torch.bmm(blocks, spectrum.view(-1, 2 * inputs, count))  # [U * V, 2 * outputs, B]
        mixed = mixed.view(vertical_frequencies, len(horizontal), -1)
        mixed = torch.bmm(horizontal.T.expand(vertical_frequencies, -1, -1), mixed)  # [U, 2 * W, outputs * B]
        pixels = inverse_vertical @ mixed.view(len(vertical), -1)  # [H, W * outputs * B]
        maps = pixels.view(-1, count).T.contiguous().view(count, height, width, outputs)
        return (maps + self.bias).permute(0, 3, 1, 2)  # type: ignore[operator]
