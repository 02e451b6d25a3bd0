"""What a net is told of its level, and the pieces that several nets share."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Spec:
    level: int  # 0 is the finest
    coarsest: bool
    channels: int
    size: tuple[int, int]
    classes: int  # 0 without labels
    width: int
    noise_shape: tuple[int, ...]  # of one image: a vector at the coarsest level, and else [1, H, W]
    depth: int = 0  # extra layers, for nets that can grow
    saturated: bool = False  # whether many values may lie at exactly -1 or 1, which stand for black and white

    @property
    def values(self) -> int:
        return self.channels * self.size[0] * self.size[1]


def one_hot(labels: Tensor, classes: int, like: Tensor) -> Tensor:
    return (labels[:, None] == torch.arange(classes, device=labels.device)).to(like.dtype)


def with_labels(x: Tensor, labels: Tensor | None, classes: int) -> Tensor:
    """One-hot labels appended to a vector [B, F], or as constant planes to maps [B, F, H, W]."""
    if labels is None:
        return x
    code = one_hot(labels, classes, x)
    return torch.cat([x, code if x.ndim == 2 else code[:, :, None, None].expand(-1, -1, *x.shape[2:])], 1)


def padded_to_multiple(x: Tensor, step: int, mode: str = "constant") -> Tensor:
    extra = (0, -x.shape[3] % step, 0, -x.shape[2] % step)
    return pad(x, extra, mode) if any(extra) else x


def channels_last(x: Tensor) -> Tensor:
    """The layout in which convolutions are fastest."""
    return x.contiguous(memory_format=torch.channels_last)
