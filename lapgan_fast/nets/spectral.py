"""Convolution with a wide kernel through the Fourier transform, which on a CPU takes a fraction of the arithmetic.

The transforms are real matrix products. On planes this small they beat an FFT, and they leave each frequency's
channels together, ready for the product that mixes them.
"""

import functools
import math

import torch
from torch import Tensor, nn

from lapgan_fast import dispatch

# Below this batch, or above this side, transforming the weights costs more than it saves.
_LEAST_BATCH, _LONGEST_SIDE = 32, 64


def _as_real(angles: Tensor) -> Tensor:
    """[..., 2, 2]: multiplication by exp(i * angles), acting on a real and an imaginary part."""
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))


@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)
def _transforms(height: int, width: int, side: int) -> tuple[Tensor, ...]:
    """For rows, columns and the kernel, and the weights of the row frequencies in the inverse."""
    # Periods are long enough that nothing wraps, and odd, so that only the zero frequency lacks a mirror image.
    periods = [(length + side // 2) | 1 for length in (height, width)]
    counts = (periods[0] // 2 + 1, periods[1])
    down, across = (
        torch.arange(n, dtype=torch.float64, device="cpu") * 2 * math.pi / p for n, p in zip(counts, periods)
    )
    places = torch.arange(max(height, width, side), dtype=torch.float64, device="cpu")
    rows = _as_real(-down[:, None] * places[:height])[..., 0].mT.flatten(0, 1)
    columns = _as_real(-across[:, None] * places[:width]).permute(0, 2, 3, 1).reshape(-1, 2 * width)
    taps = places[:side] - side // 2
    angles = (down[:, None] * taps)[:, None, :, None] + (across[:, None] * taps)[None, :, None, :]
    kernel = _as_real(angles.flatten(2)).movedim(2, -1).reshape(-1, 2 * side * side)
    shares = torch.where(down == 0, 1.0, 2.0).repeat_interleave(2).double() / math.prod(periods)
    return tuple(matrix.float() for matrix in (rows, columns, kernel, rows.T * shares))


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
        rows, columns, kernel, inverse_rows = _transforms(height, width, self.kernel_size[0])
        outputs, half = self.out_channels, len(rows) // 2

        # One product gives every frequency's [2 * outputs, 2 * inputs] block in place, with no transposition after.
        taps = self.weight.flatten(2).permute(2, 0, 1)
        spread = torch.stack([nn.functional.pad(taps, (0, inputs)), nn.functional.pad(taps, (inputs, 0))])
        blocks = (kernel @ spread.view(kernel.shape[1], -1)).view(-1, 2 * outputs, 2 * inputs)

        spectrum = rows @ x.permute(0, 2, 3, 1).reshape(count, -1).T.contiguous().view(height, -1)
        spectrum = torch.bmm(columns.expand(half, -1, -1), spectrum.view(half, 2 * width, -1))
        mixed = torch.bmm(blocks, spectrum.view(-1, 2 * inputs, count))
        mixed = torch.bmm(columns.T.expand(half, -1, -1), mixed.view(half, len(columns), -1))
        image = (inverse_rows @ mixed.view(2 * half, -1)).view(-1, count).T.contiguous()
        return (image.view(count, height, width, outputs) + self.bias).permute(0, 3, 1, 2)  # type: ignore[operator]
