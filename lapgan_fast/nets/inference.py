"""What the nets compute in, and their form for sampling."""

import copy
import itertools
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

Net = TypeVar("Net", bound=nn.Module)

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """Where the hardware lacks it, bfloat16 is far slower than float32."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch answers for the current GPU.
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def for_sampling(net: Net, fold: bool) -> Net:
    """A copy in eval mode that shares the weights. With `fold`, each norm goes into the convolution before it."""
    net = copy.deepcopy(net, {id(tensor): tensor for tensor in (*net.parameters(), *net.buffers())}).eval()
    for layers in [module for module in net.modules() if fold and isinstance(module, nn.Sequential)]:
        for index, (layer, norm) in enumerate(itertools.pairwise([*layers])):
            if isinstance(layer, _CONVOLUTIONS) and isinstance(norm, nn.BatchNorm2d):
                layers[index] = fuse_conv_bn_eval(layer, norm, isinstance(layer, nn.ConvTranspose2d))
                layers[index + 1] = nn.Identity()
    for layer in net.modules() if fold else ():
        if isinstance(layer, _CONVOLUTIONS):
            layer.weight = nn.Parameter(layer.weight.contiguous(memory_format=torch.channels_last), False)
    return net
