"""The form of a net for sampling on torch's kernels."""

import copy
import itertools
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

Net = TypeVar("Net", bound=nn.Module)

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)


def for_sampling(net: Net, fold: bool) -> Net:
    """Return a copy in eval mode that shares the net's weights.

    With `fold`, each batch norm is folded into the convolution before it, and all convolutions become channels-last.
    """
    shared = {id(tensor): tensor for tensor in (*net.parameters(), *net.buffers())}
    net = copy.deepcopy(net, memo=shared).eval()
    if not fold:
        return net
    for module in list(net.modules()):
        if isinstance(module, nn.Sequential):
            _fold_norms(module)
    for layer in net.modules():
        if isinstance(layer, _CONVOLUTIONS):
            weight = layer.weight.contiguous(memory_format=torch.channels_last)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return net


def _fold_norms(layers: nn.Sequential) -> None:
    for position, (layer, following) in enumerate(itertools.pairwise(list(layers))):
        if isinstance(layer, _CONVOLUTIONS) and isinstance(following, nn.BatchNorm2d):
            layers[position] = fuse_conv_bn_eval(layer, following, transpose=isinstance(layer, nn.ConvTranspose2d))
            layers[position + 1] = nn.Identity()
