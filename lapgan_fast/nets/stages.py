"""From torch modules to the stages of csrc/nets/chain.h. Shapes are checked here, once for each kind of call."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from lapgan_fast import _core, torch_private

KINDS = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.BatchNorm2d, nn.LeakyReLU)
# The core takes a flat list of addresses, with a slot for each field of each stage's StageTensors. Those fields are the
# convolution's weight and bias, and then the norm's weight, bias, running mean, running variance and count of batches.
_TENSORS_PER_STAGE = 7
_FIRST_NORM_FIELD = 2
_GRADIENTS_PER_STAGE = 4  # The first four fields are parameters, and the others are buffers.

Shape = tuple[int, int, int, int]  # [B, C, H, W]


class _Convolution(NamedTuple):
    transposed: bool
    weight_shape: tuple[int, ...]
    has_bias: bool
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    unusual: bool = False  # It has groups, dilation, output padding or a padding mode, which the core lacks.


class _Norm(NamedTuple):
    channels: int
    training: bool
    epsilon: float
    momentum: float | None


class Plan(NamedTuple):
    """How to call the core for a run of layers. Their tensors are listed layer by layer, as `tensors_of` gives them."""

    chain: _core.Chain
    shape: Shape  # of the result
    tensor_slot_count: int  # the length of the list of addresses
    tensor_slots: list[int]  # the slot in that list of each of the layers' tensors
    parameter_positions: list[int]  # which of the layers' tensors get gradients
    gradient_slot_count: int  # the length of the list of the gradients' addresses
    gradient_slots: list[int]  # the slot in that list of each parameter
    differentiable: bool
    reads_result: bool  # whether the backward pass reads the forward pass's result


def describe(layer: Any) -> _Convolution | _Norm | float:
    """Return all that a plan needs to know of a layer, as a hashable value. For a leaky ReLU that is its slope."""
    if type(layer) is nn.LeakyReLU:
        return layer.negative_slope
    if type(layer) is nn.BatchNorm2d:
        return _Norm(layer.num_features, layer.training, layer.eps, layer.momentum)
    parameters: dict[str, Any] = torch_private.own_parameters(layer)
    shape = parameters["weight"].shape
    has_bias = parameters["bias"] is not None
    if type(layer) is nn.Linear:
        return _Convolution(transposed=False, weight_shape=(*shape, 1, 1), has_bias=has_bias)
    unusual = (layer.groups, layer.dilation, layer.output_padding, layer.padding_mode) != (1, (1, 1), (0, 0), "zeros")
    return _Convolution(layer.transposed, shape, has_bias, layer.stride, layer.padding, unusual)


def tensors_of(layer: nn.Module) -> list[Tensor]:
    """Return the layer's tensors in the order of StageTensors, which is also torch's."""
    parameters = torch_private.own_parameters(layer)
    buffers = torch_private.own_buffers(layer)
    return [tensor for tensor in (*parameters.values(), *buffers.values()) if tensor is not None]


@dataclass
class _Stage:
    """A convolution, a norm and a leaky ReLU, in that order, of which any may be missing."""

    shape: Shape  # of its result
    convolution: _Convolution | None = None
    geometry: tuple[int, ...] = (0,) * 7  # the fields of Geometry in csrc/nets/layers.h
    norm: _Norm | None = None
    slope: float = 1.0  # At 1, there is no activation.

    def can_take_activation(self) -> bool:
        return self.slope == 1

    def can_take_norm(self) -> bool:
        has_bias = self.convolution is not None and self.convolution.has_bias
        return self.can_take_activation() and self.norm is None and not has_bias

    def native(self) -> _core.Stage:
        images, channels, height, width = self.shape
        convolves = self.convolution is not None
        transposed = self.convolution is not None and self.convolution.transposed
        normalises = self.norm is not None
        norm: Any = self.norm or _Norm(channels, training=True, epsilon=0, momentum=0)
        stored_statistics = not norm.training
        rows = images * height * width
        return _core.Stage(
            convolves,
            transposed,
            self.geometry,
            normalises,
            stored_statistics,
            norm.epsilon,
            norm.momentum,
            self.slope,
            rows,
            channels,
        )


def _convolution_stage(layer: _Convolution, shape: Shape) -> _Stage:
    """Return a stage that starts with this convolution, on maps of this shape. Raise if the core cannot run it."""
    coarse_channels, fine_channels, side, other_side = layer.weight_shape
    stride = layer.stride[0]
    is_square = side == other_side and layer.stride == (stride, stride)
    # The fine maps must be exactly `stride` times as large as the coarse ones.
    scales_exactly = side % stride == 0 and all(side == stride + 2 * padding for padding in layer.padding)
    if layer.unusual or not is_square or not scales_exactly:
        raise ValueError(f"the core has no convolution like {layer}")

    images, channels, height, width = shape
    if layer.transposed:
        fits = channels == coarse_channels
        coarse_size = (height, width)
        result = (images, fine_channels, stride * height, stride * width)
    else:
        fits = channels == fine_channels and height % stride == width % stride == 0
        coarse_size = (height // stride, width // stride)
        result = (images, coarse_channels, *coarse_size)
    if not fits:
        raise ValueError(f"weights of shape {list(layer.weight_shape)} cannot take maps of shape {list(shape)}")
    return _Stage(result, layer, geometry=(images, *coarse_size, fine_channels, coarse_channels, side, stride))


@functools.lru_cache(maxsize=256)
def plan(layers: tuple[_Convolution | _Norm | float, ...], shape: Shape, batches: int) -> Plan:
    """Fuse layers, as `describe` gives them, into stages. The maps of `shape` are `batches` equal batches in a row."""
    if 0 in shape or shape[0] % batches:
        raise ValueError(f"the layers cannot take maps of shape {list(shape)} as {batches} batch(es)")
    stages: list[_Stage] = []
    places: list[tuple[int, int]] = []  # the stage and the field of each of the layers' tensors
    for layer in layers:
        if isinstance(layer, _Convolution):
            stages.append(_convolution_stage(layer, shape))
            fields = range(1 + layer.has_bias)
        elif isinstance(layer, _Norm):
            images, channels, height, width = shape
            has_no_variance = layer.training and images * height * width < 2 * batches
            if layer.channels != channels or has_no_variance:
                raise ValueError(f"a norm of {layer.channels} channels cannot take maps of shape {list(shape)}")
            if not stages or not stages[-1].can_take_norm():
                stages.append(_Stage(shape))
            stages[-1].norm = layer
            fields = range(_FIRST_NORM_FIELD, _TENSORS_PER_STAGE)
        else:
            if not 0 < layer < 1:
                raise ValueError(f"the core has no leaky ReLU of slope {layer}")
            if not stages or not stages[-1].can_take_activation():
                stages.append(_Stage(shape))
            stages[-1].slope = layer
            fields = range(0)
        places += [(len(stages) - 1, field) for field in fields]
        shape = stages[-1].shape

    return Plan(
        chain=_core.Chain([stage.native() for stage in stages], batches),
        shape=shape,
        tensor_slot_count=_TENSORS_PER_STAGE * len(stages),
        tensor_slots=[_TENSORS_PER_STAGE * stage + field for stage, field in places],
        parameter_positions=[position for position, (_, field) in enumerate(places) if field < _GRADIENTS_PER_STAGE],
        gradient_slot_count=_GRADIENTS_PER_STAGE * len(stages),
        gradient_slots=[
            _GRADIENTS_PER_STAGE * stage + field for stage, field in places if field < _GRADIENTS_PER_STAGE
        ],
        differentiable=all(stage.norm is None or stage.norm.training for stage in stages),
        reads_result=stages[-1].slope != 1 and stages[-1].norm is None,
    )
