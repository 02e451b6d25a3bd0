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
