"""The model: one generator per level, each adding a band to the enlarged coarser image."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lapgan_fast import limits, nets, terminal
from lapgan_fast.config import Config
from lapgan_fast.data.images import centre_crop
from lapgan_fast.nets.inference import for_sampling, uses_bfloat16
from lapgan_fast.nets.spec import Spec, channels_last
from lapgan_fast.pixels import unit_images
from lapgan_fast.pyramid.ops import gaussian_pyramid, pyr_up

Labels = int | str | Sequence[int | str] | Tensor | np.ndarray | None

_COPIES_OF_A_PATH = 3  # held at once: its images, their stack, and the caller's conversion of that


def derived_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])


def net_spec(config: Config, index: int, width: int) -> Spec:
    size, coarsest = config.level_sizes[index], index == len(config.sizes)
    noise_shape = (config.levels[index].noise_size,) if coarsest else (1, *size)
    depth, saturated = config.levels[index].depth, config.plain_backgrounds and config.pixels == "centred"
    return Spec(index, coarsest, config.channels, size, len(config.classes), width, noise_shape, depth, saturated)


class Level(nn.Module):
    """A generator between pixels in [0, 1] and the standardised values that nets work on."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: Config, index: int, generator: nets.Factory | None = None) -> None:
        super().__init__()
        self.config, self.settings = config, config.levels[index]
        self.spec = net_spec(config, index, self.settings.generator_width)
        self.generator = nets.find(nets.GENERATORS, self.settings.generator, self.spec, generator)(self.spec)
        for name in ("mean", "deviation"):
            self.register_buffer(name, torch.full((config.channels, *self.spec.size), 0.5))

    def noise(self, count: int, source: torch.Generator | None = None) -> Tensor:
        noise = torch.empty(count, *self.spec.noise_shape, device=self.mean.device if source is None else source.device)
        noise = (
            noise.normal_(generator=source)
            if self.settings.noise == "normal"
            else noise.uniform_(-1, 1, generator=source)
        )
        return noise.to(self.mean.device)

    def standardised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation

    def enlarged(self, coarse: Tensor) -> Tensor:
        return pyr_up(coarse, self.spec.size, filter=self.config.filter)

    def forward(self, noise: Tensor, coarse: Tensor | None, labels: Tensor | None) -> Tensor:
        """This level's images [B, C, H, W], not clamped."""
        low = None if coarse is None else self.enlarged(channels_last(coarse))
        band = self.generator(noise, None if low is None else self.standardised(low), labels)
        return torch.addcmul(self.mean if low is None else low, band, self.deviation)


class Cascade(nn.Module):
    """`levels` runs from fine to coarse. A plain GAN is a cascade of one level.

    Image i of a seed is the same however many are drawn, because images are always made in the same blocks.
    """

    def __init__(self, config: Config, levels: Sequence[Level]) -> None:
        super().__init__()
        self.config, self.levels = config, nn.ModuleList(levels)
        self.eval()

    @property
    def block(self) -> int:
        """The most images that are made at once. Fewer would leave a GPU waiting for launches."""
        block = max(2, min(128, 2**17 // (self.config.crop[0] * self.config.crop[1])))
        return 16 * block if self.device.type == "cuda" else block

    @property
    def _image_bytes(self) -> int:
        return 4 * self.config.channels * self.config.crop[0] * self.config.crop[1]

    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.classes

    @property
    def device(self) -> torch.device:
        return self.level(0).mean.device

    def level(self, index: int) -> Level:
        return self.levels[index]  # type: ignore[return-value]

    def pyramid(self, images: Tensor) -> list[Tensor]:
        """Real images, centre-cropped, at each level's size."""
        return gaussian_pyramid(
            centre_crop(images, self.config.crop), sizes=self.config.sizes, filter=self.config.filter
        )

    def forward(self, noises: Sequence[Tensor], labels: Tensor | None, coarse: Tensor | None = None) -> list[Tensor]:
        """The images of levels 0 to len(noises) - 1, grown from `coarse` or from nothing. Not clamped."""
        stages: list[Tensor] = []
        for index in reversed(range(len(noises))):
            stages.insert(0, self.levels[index](noises[index], stages[0] if stages else coarse, labels))
        return stages

    def sample(self, n: int, labels: Labels = None, seed: int | None = None) -> Tensor:
        """[n, C, H, W] in [0, 1]. `labels` is one class or n, by number or name; by default they follow the data's."""
        return self._collect(n, self.stream(n, labels, seed))

    def refine(self, coarse: Tensor, labels: Labels = None, seed: int | None = None) -> Tensor:
        """Grow images [n, C, h, w] in [0, 1], of a coarser level's size, to [n, C, H, W]. Repeat one for more draws."""
        return self._collect(len(coarse), self.stream(len(coarse), labels, seed, coarse))

    def stream(
        self, n: int, labels: Labels = None, seed: int | None = None, coarse: Tensor | None = None, draws: int = 1
    ) -> Iterator[Tensor]:
        """As `sample` or `refine`, a block at a time, so that any n fits in memory.

        Each of the `coarse` images is used `draws` times in a row.
        """
        return (stages[0] for stages in self.stages(n, labels, seed, coarse, draws))

    def stages(
        self, n: int, labels: Labels = None, seed: int | None = None, coarse: Tensor | None = None, draws: int = 1
    ) -> Iterator[list[Tensor]]:
        """As `stream`, with the images of every level, fine to coarse, down to the given ones."""
        coarse = None if coarse is None else unit_images(coarse, "coarse")
        given, seed, depth = self._checked_labels(n, labels), _checked_seed(seed), self._depth(coarse)
        if coarse is not None and n > len(coarse) * draws:
            raise ValueError(f"{len(coarse)} coarse images, {draws} time(s) each, do not make {n}")
        generate = self._generator()
        for start, size in self._blocks(n):
            noises, chosen = self._draw(seed, start, size, depth)
            if given is not None:
                chosen = self._block_of(given, start, size)
            low = None if coarse is None else self._block_of(coarse, start, size, draws).float()
            yield [stage[: n - start] for stage in generate(noises, chosen, low) + ([] if low is None else [low])]

    def interpolate(self, n: int, steps: int, labels: Labels = None, seed: int | None = None) -> Tensor:
        """[n, steps, C, H, W]: row i goes from the noise of image i of this seed to that of image i of the next."""
        limits.require_memory(2 * n * steps * self._image_bytes, self.device, f"{n * steps:,} images", "use `paths`")
        return torch.cat(list(self.paths(n, steps, labels, seed)))

    def paths(self, n: int, steps: int, labels: Labels = None, seed: int | None = None) -> Iterator[Tensor]:
        """As `interpolate`, a block of rows at a time."""
        if n < 1 or steps < 2:
            raise ValueError(f"an interpolation needs at least one row and two steps, not {n} and {steps}")
        held = _COPIES_OF_A_PATH * min(n, self.block) * steps * self._image_bytes
        limits.require_memory(held, self.device, f"paths of {steps:,} steps", "take fewer steps")
        given, seed, generate = self._checked_labels(n, labels), _checked_seed(seed), self._generator()
        for start, size in self._blocks(n):
            (first, chosen), (last, _) = (self._draw(s, start, size, len(self.levels)) for s in (seed, seed + 1))
            count = min(size, n - start)
            chosen = chosen if given is None else self._block_of(given, start, size)
            # Around a circle, not along a line, so that the noise keeps its variance.
            path = [
                [angle.cos() * a[:count] + angle.sin() * b[:count] for a, b in zip(first, last)]
                for angle in torch.linspace(0, torch.pi / 2, steps)
            ]
            yield torch.stack([generate(z, None if chosen is None else chosen[:count], None)[0] for z in path], 1)

    def _generator(self) -> Callable[[list[Tensor], Tensor | None, Tensor | None], list[Tensor]]:
        """`forward` for sampling: with the weights as they now are, in the precision of training, and clamped."""
        frozen = for_sampling(self, fold=all(level.generator != "custom" for level in self.config.levels))
        bfloat16 = uses_bfloat16(self.config.precision, self.device)

        def generate(noises: list[Tensor], labels: Tensor | None, coarse: Tensor | None) -> list[Tensor]:
            with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, bfloat16):
                return [stage.clamp_(0, 1) for stage in frozen(noises, labels, coarse)]

        return generate

    def _blocks(self, n: int) -> Iterator[tuple[int, int]]:
        """The start and the size of each block. On a CPU they begin small, so that a few images cost little."""
        start, most = 0, self.block
        while start < n:
            size = min(most, 1 << max(start.bit_length() - 3, 2)) if self.device.type == "cpu" else most
            yield start, size
            start += size

    def _draw(self, seed: int, start: int, size: int, depth: int) -> tuple[list[Tensor], Tensor | None]:
        def source(stream: int) -> torch.Generator:
            return torch.Generator(self.device).manual_seed(derived_seed(seed, start, stream))

        noises = [self.level(index).noise(size, source(index + 1)) for index in range(depth)]
        if not self.classes:
            return noises, None
        counts = torch.tensor(self.config.class_counts, dtype=torch.float32).to(self.device, non_blocking=True)
        return noises, torch.multinomial(counts, size, replacement=True, generator=source(0))

    def _block_of(self, values: Tensor, start: int, size: int, repeats: int = 1) -> Tensor:
        """The values of a block's images, where each value serves `repeats` images. The last fills up a short block."""
        positions = torch.arange(start, start + size, device=values.device) // repeats
        return values[positions.clamp(max=len(values) - 1)].to(self.device)

    def _collect(self, n: int, blocks: Iterator[Tensor]) -> Tensor:
        limits.require_memory(n * self._image_bytes, self.device, f"{n:,} images", "use `stream`")
        images = torch.empty(max(n, 0), self.config.channels, *self.config.crop, device=self.device)
        for block, (start, size) in zip(blocks, self._blocks(n)):
            images[start : start + size] = block
        return images

    def _depth(self, coarse: Tensor | None) -> int:
        """How many levels lie above the given images."""
        if coarse is None:
            return len(self.levels)
        shapes: list[tuple[int, ...]] = [(self.config.channels, *size) for size in self.config.sizes]
        if not shapes:
            raise ValueError("this model has one level, so there is nothing to refine")
        if tuple(coarse.shape[1:]) not in shapes:
            raise ValueError(
                f"coarse images must be [n, C, h, w] with (C, h, w) one of {shapes}, not {list(coarse.shape)}"
            )
        return shapes.index(tuple(coarse.shape[1:])) + 1

    def _class_positions(self) -> dict[int | str, int]:
        """Where classes are named by numbers, a number means the class of that name. Otherwise it is a position."""
        by_name: dict[int | str, int] = {name: position for position, name in enumerate(self.classes)}
        numbered = [name for name in self.classes if name.removeprefix("-").isdecimal()]
        if not numbered:
            return by_name | {position: position for position in range(len(self.classes))}
        return by_name | {int(name): by_name[name] for name in sorted(numbered, key=len, reverse=True)}

    def _checked_labels(self, n: int, labels: Any) -> Tensor | None:
        if n < 0:
            raise ValueError(f"n must not be negative, not {n}")
        if labels is None:
            return None
        if not self.classes:
            raise ValueError("this model has no classes")
        values = labels.tolist() if hasattr(labels, "tolist") else labels
        single = isinstance(values, (int, str, float))
        positions = self._class_positions()
        try:
            found = [positions[value] for value in ([values] if single else values)]
        except KeyError as error:
            known = terminal.some_of(self.classes, 100)
            raise ValueError(f"there is no class {error}; the classes are {known}") from None
        if untrained := [self.classes[position] for position in set(found) if not self.config.class_counts[position]]:
            raise ValueError(f"the model was trained on no image of {terminal.some_of(untrained)}")
        if not single and len(found) != n:
            raise ValueError(f"labels must be one class or {n}, not {len(found)}")
        return torch.tensor(found, dtype=torch.int64).expand(n)


def _checked_seed(seed: int | None) -> int:
    if seed is not None and seed < 0:
        raise ValueError(f"seed must not be negative, not {seed}")
    return int(torch.randint(2**62, ())) if seed is None else seed
