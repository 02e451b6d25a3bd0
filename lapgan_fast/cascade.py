"""The model: one generator per level, each adding a band to the enlarged coarser image."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lapgan_fast import _core, limits, nets, terminal
from lapgan_fast.config import Config
from lapgan_fast.data.images import centre_crop
from lapgan_fast.nets import precision
from lapgan_fast.nets.inference import for_sampling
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


def real_pyramid(config: Config, images: Tensor) -> list[Tensor]:
    """Real images [B, C, H, W], centre-cropped, at each level's size from fine to coarse."""
    return gaussian_pyramid(centre_crop(images, config.crop), sizes=config.sizes, filter=config.filter)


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
            # Channels-last, as the images are: arithmetic between two layouts is several times slower.
            self.register_buffer(name, torch.full((*self.spec.size, config.channels), 0.5).movedim(-1, 0))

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
        return band * self.deviation + (self.mean if low is None else low)


class LevelSampler:
    """`Level.forward` for sampling: without gradients, with stored statistics, and in the precision of training."""

    def __init__(self, level: Level) -> None:
        self.native, self._device = precision.runs_natively(level.generator), level.mean.device
        self._bfloat16 = precision.uses_bfloat16(level.config.precision, self._device)
        # Native layers fold their norms as they go. Other nets are folded in a copy, unless they are the user's own.
        ready = self.native and not level.generator.training
        self._level = (
            level if ready else for_sampling(level, fold=not self.native and level.settings.generator != "custom")
        )

    def __call__(self, noise: Tensor, coarse: Tensor | None, labels: Tensor | None) -> Tensor:
        arithmetic = precision.arithmetic(self.native, self._bfloat16, self._device, torch.get_num_threads())
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False), arithmetic:
            return self._level(noise, coarse, labels)


class Cascade(nn.Module):
    """`levels` runs from fine to coarse. A plain GAN is a cascade of one level.

    Image i of a seed is the same however many are drawn, because noise is always drawn in the same blocks.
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
    def trained_classes(self) -> list[str]:
        """Those of which the model has seen an image."""
        return [name for name, count in zip(self.classes, self.config.class_counts) if count]

    @property
    def device(self) -> torch.device:
        return self.level(0).mean.device

    def level(self, index: int) -> Level:
        return self.levels[index]  # type: ignore[return-value]

    def pyramid(self, images: Tensor) -> list[Tensor]:
        """Real images, centre-cropped, at each level's size."""
        return real_pyramid(self.config, images)

    def forward(self, noises: Sequence[Tensor], labels: Tensor | None, coarse: Tensor | None = None) -> list[Tensor]:
        """The images of levels 0 to len(noises) - 1, grown from `coarse` or from nothing. Not clamped."""
        return _grow([self.level(index) for index in range(len(noises))], noises, labels, coarse)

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
        samplers = self._samplers(depth)
        for start, noises, chosen in self._batches(n, seed, samplers):
            size = len(noises[0])
            chosen = chosen if given is None else self._block_of(given, start, size)
            low = None if coarse is None else self._block_of(coarse, start, size, draws).float()
            stages = [stage.clamp_(0, 1) for stage in _grow(samplers, noises, chosen, low)]
            yield [stage[: n - start] for stage in stages + ([] if low is None else [low])]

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
        given, seed, samplers = self._checked_labels(n, labels), _checked_seed(seed), self._samplers(len(self.levels))
        # Around a circle, not along a line, so that the noise keeps its variance.
        angles = torch.linspace(0, torch.pi / 2, steps, device=self.device)
        ends = zip(self._batches(n, seed, samplers), self._batches(n, seed + 1, samplers))
        for (start, first, chosen), (_, last, _) in ends:
            rows = min(len(first[0]), n - start)
            chosen = chosen if given is None else self._block_of(given, start, rows)
            pieces = []
            for some in angles.split(max(1, self.block // rows)):
                noises = [_on_circle(a[:rows], b[:rows], some) for a, b in zip(first, last)]
                images = _grow(samplers, noises, None if chosen is None else chosen[:rows].repeat(len(some)), None)[0]
                pieces.append(images.clamp_(0, 1).unflatten(0, (len(some), rows)))
            yield torch.cat(pieces).transpose(0, 1)

    def _samplers(self, depth: int) -> list[LevelSampler]:
        return [LevelSampler(self.level(index)) for index in range(depth)]

    def _batches(self, n: int, seed: int, samplers: list[LevelSampler]) -> Iterator[tuple[int, list[Tensor], Any]]:
        """The start, each level's noise and the labels of each batch of images.

        torch's kernels round differently for each size of batch, so they get whole blocks, one at a time. Native
        layers give an image the same bits in any batch, so they get small blocks together, and no image too many.
        """
        native, waiting = all(sampler.native for sampler in samplers), list[list[Any]]()
        for start, size in self._blocks(n):
            noises, labels = self._draw(seed, start, size, len(samplers))
            if not native:
                yield start, noises, labels
                continue
            waiting.append([*noises, labels])
            first, end = start - sum(len(block[0]) for block in waiting[:-1]), min(start + size, n)
            if end == n or end - first >= self.block:
                joined: list[Any] = [None if p[0] is None else torch.cat(p)[: end - first] for p in zip(*waiting)]
                yield first, joined[:-1], joined[-1]
                waiting = []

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
        if images.is_cpu:
            _core.prefer_huge_pages(images.data_ptr(), images.nbytes)
        start = 0
        for block in blocks:
            images[start : start + len(block)] = block
            start += len(block)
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


def _grow(
    levels: Sequence[Callable[..., Tensor]], noises: Sequence[Tensor], labels: Tensor | None, coarse: Tensor | None
) -> list[Tensor]:
    """The images of these levels, fine to coarse."""
    stages: list[Tensor] = []
    for level, noise in reversed(list(zip(levels, noises))):
        stages.insert(0, level(noise, stages[0] if stages else coarse, labels))
    return stages


def _on_circle(first: Tensor, last: Tensor, angles: Tensor) -> Tensor:
    """[angles * rows, ...], from the noises [rows, ...] at the two ends."""
    angles = angles.view(-1, *[1] * first.ndim)
    return (angles.cos() * first + angles.sin() * last).flatten(0, 1)


def _checked_seed(seed: int | None) -> int:
    if seed is not None and seed < 0:
        raise ValueError(f"seed must not be negative, not {seed}")
    return int(torch.randint(2**62, ())) if seed is None else seed
