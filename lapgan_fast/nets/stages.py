"""From torch modules to the stages of csrc/nets/chain.h. Shapes are checked here, once for each kind of call."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from lapgan_fast import _core, torch_private

KINDS = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.BatchNorm2d, nn.LeakyReLU)
# Each stage's fields of StageTensors are the convolution's two and the norm's five. The first four get gradients.
_TENSORS, _NORM_FIELD, _GRADIENTS = 7, 2, 4

Shape = tuple[int, int, int, int]  # [B, C, H, W]


class _Convolution(NamedTuple):
    transposed: bool
    weight_shape: tuple[int, ...]
    has_bias: bool
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    unusual: bool = False


class _Norm(NamedTuple):
    channels: int
    training: bool
    epsilon: float
    momentum: float | None


class Plan(NamedTuple):
    chain: _core.Chain
    shape: Shape  # of the result
    slots: int  # in the list of all stages' tensors
    tensor_slots: list[int]  # of each of the layers' tensors in turn
    parameters: list[int]  # the positions of those tensors that get gradients
    gradient_count: int
    gradient_slots: list[int]  # of each parameter
    differentiable: bool
    reads_result: bool  # whether backward does


def describe(layer: Any) -> _Convolution | _Norm | float:
    """All that a plan depends on. A leaky ReLU is its slope."""
    if type(layer) is nn.LeakyReLU:
        return layer.negative_slope
    if type(layer) is nn.BatchNorm2d:
        return _Norm(layer.num_features, layer.training, layer.eps, layer.momentum)
    parameters: dict[str, Any] = torch_private.own_parameters(layer)
    shape, has_bias = parameters["weight"].shape, parameters["bias"] is not None
    if type(layer) is nn.Linear:
        return _Convolution(False, (*shape, 1, 1), has_bias)
    unusual = (layer.groups, layer.dilation, layer.output_padding, layer.padding_mode) != (1, (1, 1), (0, 0), "zeros")
    return _Convolution(layer.transposed, shape, has_bias, layer.stride, layer.padding, unusual)


def tensors_of(layer: nn.Module) -> list[Tensor]:
    """In the order of StageTensors, which is also torch's."""
    parameters, buffers = torch_private.own_parameters(layer), torch_private.own_buffers(layer)
    return [tensor for tensor in (*parameters.values(), *buffers.values()) if tensor is not None]


@dataclass
class _Stage:
    shape: Shape  # of its result
    convolution: _Convolution | None = None
    geometry: tuple[int, ...] = (0,) * 7
    norm: _Norm | None = None
    slope: float = 1.0

    def native(self) -> _core.Stage:
        images, channels, height, width = self.shape
        transposed = self.convolution is not None and self.convolution.transposed
        fields: list[Any] = [self.convolution is not None, transposed, self.geometry]
        if self.norm is None:
            fields += [False, False, 0, 0]
        else:
            fields += [True, not self.norm.training, self.norm.epsilon, self.norm.momentum]
        fields += [self.slope, images * height * width, channels]
        return _core.Stage(*fields)


def _convolving(layer: _Convolution, shape: Shape) -> _Stage:
    (coarse_channels, fine_channels, side, other_side), stride = layer.weight_shape, layer.stride[0]
    keeps_the_grid = side % stride == 0 and all(side == stride + 2 * padding for padding in layer.padding)
    if layer.unusual or side != other_side or layer.stride != (stride, stride) or not keeps_the_grid:
        raise ValueError(f"the core has no convolution like {layer}")
    images, channels, height, width = shape
    if layer.transposed:
        fits, result = channels == coarse_channels, (images, fine_channels, stride * height, stride * width)
    else:
        fits = channels == fine_channels and height % stride == width % stride == 0
        height, width = height // stride, width // stride
        result = (images, coarse_channels, height, width)
    if not fits:
        raise ValueError(f"weights of shape {list(layer.weight_shape)} cannot take maps of shape {list(shape)}")
    return _Stage(result, layer, (images, height, width, fine_channels, coarse_channels, side, stride))


@functools.lru_cache(maxsize=256)
def plan(layers: tuple[_Convolution | _Norm | float, ...], shape: Shape, batches: int) -> Plan:
    """For layers as `describe` gives them, on maps that are `batches` equal batches in a row."""
    if 0 in shape or shape[0] % batches:
        raise ValueError(f"the layers cannot take maps of shape {list(shape)} as {batches} batch(es)")
    stages, fields = list[_Stage](), list[tuple[int, int]]()
    for layer in layers:
        last = stages[-1] if stages and stages[-1].slope == 1 else None  # if more can still be fused into it
        if isinstance(layer, _Convolution):
            stages.append(_convolving(layer, shape))
            fields += [(len(stages) - 1, field) for field in range(1 + layer.has_bias)]
        elif isinstance(layer, _Norm):
            if layer.channels != shape[1] or (layer.training and shape[0] * shape[2] * shape[3] < 2 * batches):
                raise ValueError(f"a norm of {layer.channels} channels cannot take maps of shape {list(shape)}")
            if last is None or last.norm is not None or (last.convolution and last.convolution.has_bias):
                stages.append(_Stage(shape))
            stages[-1].norm = layer
            fields += [(len(stages) - 1, field) for field in range(_NORM_FIELD, _TENSORS)]
        else:
            if not 0 < layer < 1:
                raise ValueError(f"the core has no leaky ReLU of slope {layer}")
            if last is None:
                stages.append(_Stage(shape))
            stages[-1].slope = layer
        shape = stages[-1].shape
    return Plan(
        chain=_core.Chain([stage.native() for stage in stages], batches),
        shape=shape,
        slots=_TENSORS * len(stages),
        tensor_slots=[_TENSORS * stage + field for stage, field in fields],
        parameters=[position for position, (_, field) in enumerate(fields) if field < _GRADIENTS],
        gradient_count=_GRADIENTS * len(stages),
        gradient_slots=[_GRADIENTS * stage + field for stage, field in fields if field < _GRADIENTS],
        differentiable=all(stage.norm is None or stage.norm.training for stage in stages),
        reads_result=stages[-1].slope != 1 and stages[-1].norm is None,
    )
