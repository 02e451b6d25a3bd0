"""How much memory a level's training step takes, worked out before anything large is allocated."""

import torch
from torch import Tensor, nn

from lapgan_fast import limits, nets, torch_private
from lapgan_fast.cascade import net_spec
from lapgan_fast.config import Config
from lapgan_fast.nets.precision import uses_bfloat16

_PROBE_BATCH, _LARGEST_USUAL_BATCH = 2, 1024
# A step's peak, with its gradients and temporaries, measured 1.3 to 3 times what autograd holds, over the presets.
_PEAK_OVER_HELD = 2
_COPIES_OF_WEIGHTS = 3  # at the least: the weights, their gradients, and the optimiser's momentum
_PASSES_OF_DISCRIMINATOR = {"separate": 2, "paper": 1}  # whole batches whose activations are held at once


def _held_bytes(net: nn.Module, *inputs: Tensor | None) -> int:
    """Of what autograd keeps for backward, apart from the weights."""
    held: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        base = torch_private.base(tensor)
        if not isinstance(base, nn.Parameter):
            held[id(base)] = base
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        net(*inputs)
    return sum(tensor.nbytes for tensor in held.values())


def step_bytes(config: Config, index: int, factories: tuple[nets.Factory | None, ...], device: torch.device) -> float:
    """An estimate, good to within half. It also refuses the name of a net that does not exist."""
    settings, total = config.levels[index], 0.0
    roles = (
        (nets.GENERATORS, settings.generator, settings.generator_width, 1),
        (
            nets.DISCRIMINATORS,
            settings.discriminator,
            settings.discriminator_width,
            _PASSES_OF_DISCRIMINATOR[settings.schedule],
        ),
    )
    for (table, name, width, passes), factory in zip(roles, factories):
        spec = net_spec(config, index, width)
        build = nets.find(table, name, spec, factory)
        # The meta device allocates nothing, but a user's own net may not run there. Running it for real may have
        # effects that its author does not expect, so that is done only for a batch that looks like a mistake.
        if name == "custom" and settings.batch_size <= _LARGEST_USUAL_BATCH:
            continue
        place = device if name == "custom" else torch.device("meta")
        with torch.device("cpu" if name == "custom" else "meta"):
            net = build(spec).to(place)
        images = torch.zeros(_PROBE_BATCH, spec.channels, *spec.size, device=place)
        first = images.new_zeros(_PROBE_BATCH, *spec.noise_shape) if table is nets.GENERATORS else images
        labels = images.new_zeros(_PROBE_BATCH, dtype=torch.int64) if spec.classes else None
        per_image = _held_bytes(net, first, None if spec.coarsest else images, labels) / _PROBE_BATCH
        per_image /= 2 if uses_bfloat16(config.precision, device) else 1
        total += _PEAK_OVER_HELD * passes * settings.batch_size * per_image
        total += _COPIES_OF_WEIGHTS * sum(parameter.nbytes for parameter in net.parameters())
    return total


def require_room(
    config: Config, levels: list[int], factories: tuple[nets.Factory | None, ...], device: torch.device, ranks: int
) -> None:
    for index in levels:
        needed = step_bytes(config, index, factories, device) / max(1, ranks // len(levels))
        what = f"a step of level {index} with a batch of {config.levels[index].batch_size:,}"
        limits.require_memory(needed, device, what, "lower the batch size or the nets' widths")
