"""The model of one level of a cascade, and the form of it that sampling calls."""

import torch
from torch import Tensor, nn

from lapgan_fast import nets
from lapgan_fast.config import Config
from lapgan_fast.nets import precision
from lapgan_fast.nets.inference import for_sampling
from lapgan_fast.nets.spec import Spec, channels_last
from lapgan_fast.pyramid.ops import pyr_up


def net_spec(config: Config, level: int, width: int) -> Spec:
    """Return what a generator or a discriminator of this width is told about its level."""
    settings = config.levels[level]
    size = config.level_sizes[level]
    coarsest = level == config.coarsest_level
    return Spec(
        level=level,
        coarsest=coarsest,
        channels=config.channels,
        size=size,
        classes=len(config.classes),
        width=width,
        noise_shape=(settings.noise_size,) if coarsest else (1, *size),
        depth=settings.depth,
        saturated=config.plain_backgrounds and config.pixels == "centred",
    )


class Level(nn.Module):
    """One level's generator, with the conversion between pixels in [0, 1] and the standardised values of the nets."""

    mean: Tensor  # [C, H, W]
    deviation: Tensor

    def __init__(self, config: Config, level: int, generator: nets.Factory | None = None) -> None:
        super().__init__()
        self.config = config
        self.settings = config.levels[level]
        self.spec = net_spec(config, level, self.settings.generator_width)
        build = nets.find(nets.GENERATORS, self.settings.generator, self.spec, custom=generator)
        self.generator = build(self.spec)
        for name in ("mean", "deviation"):
            # These are channels-last, as the images are, because arithmetic between two layouts is much slower.
            self.register_buffer(name, torch.full((*self.spec.size, config.channels), 0.5).movedim(-1, 0))

    def noise(self, count: int, source: torch.Generator | None = None) -> Tensor:
        """Draw the noise [count, *spec.noise_shape] of `count` images, and put it on the model's device."""
        drawn_on = self.mean.device if source is None else source.device
        noise = torch.empty(count, *self.spec.noise_shape, device=drawn_on)
        if self.settings.noise == "normal":
            noise.normal_(generator=source)
        else:
            noise.uniform_(-1, 1, generator=source)
        return noise.to(self.mean.device)

    def standardised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation

    def enlarged(self, coarse: Tensor) -> Tensor:
        return pyr_up(coarse, self.spec.size, filter=self.config.filter)

    def forward(self, noise: Tensor, coarse: Tensor | None, labels: Tensor | None) -> Tensor:
        """Return this level's images [B, C, H, W], not clamped. `coarse` is None at the coarsest level."""
        if coarse is None:
            return self.generator(noise, None, labels) * self.deviation + self.mean
        low = self.enlarged(channels_last(coarse))
        band = self.generator(noise, self.standardised(low), labels)
        return band * self.deviation + low


class LevelSampler:
    """`Level.forward` for sampling: without gradients, with stored statistics, and in the precision of training."""

    def __init__(self, level_model: Level) -> None:
        self.native = precision.runs_natively(level_model.generator)
        self._device = level_model.mean.device
        self._bfloat16 = precision.uses_bfloat16(level_model.config.precision, self._device)
        if self.native and not level_model.generator.training:
            self._level_model = level_model
        else:
            # Native layers fold their norms as they run, and a user's own net must stay as it was built.
            fold = not self.native and level_model.settings.generator != "custom"
            self._level_model = for_sampling(level_model, fold=fold)

    def __call__(self, noise: Tensor, coarse: Tensor | None, labels: Tensor | None) -> Tensor:
        arithmetic = precision.arithmetic(self.native, self._bfloat16, self._device, torch.get_num_threads())
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False), arithmetic:
            return self._level_model(noise, coarse, labels)
