"""What a net is told of its level, and the pieces that several nets share."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


@dataclass(frozen=True)
class Spec:
    """The argument that a generator or a discriminator is built from."""

    level: int  # 0 is the finest
    coarsest: bool
    channels: int
    size: tuple[int, int]  # the height and width of this level's images
    classes: int  # 0 without labels
    width: int  # the setting generator_width or discriminator_width
    noise_shape: tuple[int, ...]  # of one image: a vector at the coarsest level, and else [1, H, W]
    depth: int = 0  # extra layers, for nets that can grow
    saturated: bool = False  # whether many values may lie at exactly -1 or 1, which stand for black and white

    @property
    def values(self) -> int:
        """The number of values in one image."""
        return self.channels * self.size[0] * self.size[1]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def same_conv(inputs: int, outputs: int, side: int = 3, groups: int = 1) -> nn.Conv2d:
    """Return a convolution whose zero padding keeps the size of the maps."""
    return nn.Conv2d(inputs, outputs, side, padding=side // 2, groups=groups)


def one_hot(labels: Tensor, classes: int, like: Tensor) -> Tensor:
    """Return [B, classes] in the type of `like`, without the checks of torch's own, which can wait for the device."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)).to(like.dtype)


def with_labels(x: Tensor, labels: Tensor | None, classes: int) -> Tensor:
    """Append one-hot labels to vectors [B, F], or as constant planes to maps [B, F, H, W]."""
    if labels is None:
        return x
    code = one_hot(labels, classes, x)
    if x.ndim == 4:
        code = code[:, :, None, None].expand(-1, -1, *x.shape[2:])
    return torch.cat([x, code], dim=1)


def padded_to_multiple(x: Tensor, step: int, mode: str = "constant") -> Tensor:
    """Pad maps [B, C, H, W] at the bottom and on the right, until both sides are multiples of `step`."""
    extra = (0, -x.shape[3] % step, 0, -x.shape[2] % step)
    return pad(x, extra, mode) if any(extra) else x


def channels_last(x: Tensor) -> Tensor:
    """Return the maps in the memory layout in which convolutions are fastest."""
    return x.contiguous(memory_format=torch.channels_last)
