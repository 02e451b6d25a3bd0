"""How much memory a level's training step takes, worked out before anything large is allocated."""

import torch
from torch import Tensor, nn

from lapgan_fast import limits, nets, torch_private
from lapgan_fast.config import Config
from lapgan_fast.level_model import net_spec
from lapgan_fast.nets.precision import uses_bfloat16

_PROBE_BATCH = 2  # the fewest images that a batch norm accepts
_LARGEST_USUAL_BATCH = 1024  # A larger batch may be a mistake, and is worth checking even with a user's own nets.
# A step's peak, with its gradients and temporaries, measured 1.3 to 3 times what autograd saves, over the presets.
_PEAK_OVER_SAVED = 2
_COPIES_OF_WEIGHTS = 3  # at the least: the weights, their gradients, and the optimiser's momentum
_DISCRIMINATOR_BATCHES = {"separate": 2, "paper": 1}  # by schedule, the batches whose activations are held at once


def require_room(
    config: Config, levels: list[int], factories: nets.Factories, device: torch.device, ranks: int
) -> None:
    """Raise a ValueError if a step of one of these levels cannot fit in memory, or if its settings name no net."""
    ranks_per_level = max(1, ranks // len(levels))
    for level in levels:
        needed = step_bytes(config, level, factories, device) / ranks_per_level
        what = f"a step of level {level} with a batch of {config.levels[level].batch_size:,}"
        limits.require_memory(needed, device, what, "lower the batch size or the nets' widths")


def step_bytes(config: Config, level: int, factories: nets.Factories, device: torch.device) -> float:
    """Estimate the peak memory of one training step. The estimate is good to within about half."""
    settings = config.levels[level]

    def net_bytes(table: dict[str, nets.Factory], name: str, width: int, custom: nets.Factory | None) -> float:
        is_generator = table is nets.GENERATORS
        spec = net_spec(config, level, width)
        build = nets.find(table, name, spec, custom)
        # The meta device allocates nothing, but a user's own net may not run there. Running it for real may have
        # effects that its author does not expect, so that is done only for a batch that looks like a mistake.
        if name == "custom" and settings.batch_size <= _LARGEST_USUAL_BATCH:
            return 0
        probe_device = device if name == "custom" else torch.device("meta")
        with torch.device("cpu" if name == "custom" else "meta"):
            net = build(spec).to(probe_device)

        images = torch.zeros(_PROBE_BATCH, spec.channels, *spec.size, device=probe_device)
        noise = images.new_zeros(_PROBE_BATCH, *spec.noise_shape)
        low = None if spec.coarsest else images
        labels = images.new_zeros(_PROBE_BATCH, dtype=torch.int64) if spec.classes else None
        saved_per_image = _saved_bytes(net, noise if is_generator else images, low, labels) / _PROBE_BATCH
        if uses_bfloat16(config.precision, device):
            saved_per_image /= 2

        batches = 1 if is_generator else _DISCRIMINATOR_BATCHES[settings.schedule]
        activations = _PEAK_OVER_SAVED * batches * settings.batch_size * saved_per_image
        weights = _COPIES_OF_WEIGHTS * sum(parameter.nbytes for parameter in net.parameters())
        return activations + weights

    total = net_bytes(nets.GENERATORS, settings.generator, settings.generator_width, factories.generator)
    total += net_bytes(
        nets.DISCRIMINATORS, settings.discriminator, settings.discriminator_width, factories.discriminator
    )
    return total


def _saved_bytes(net: nn.Module, *inputs: Tensor | None) -> int:
    """Run the net, and return the size of the tensors that autograd saves for backward, apart from the weights."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        base = torch_private.base(tensor)  # Views of one tensor count once.
        if not isinstance(base, nn.Parameter):
            saved[id(base)] = base
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        net(*inputs)
    return sum(tensor.nbytes for tensor in saved.values())
