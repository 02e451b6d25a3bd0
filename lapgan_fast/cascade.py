"""The model: one generator per level, each adding a band to the enlarged coarser image."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from lapgan_fast import _core, limits
from lapgan_fast.class_labels import Labels, class_positions
from lapgan_fast.config import Config
from lapgan_fast.data.images import centre_crop
from lapgan_fast.level_model import Level, LevelSampler
from lapgan_fast.noise import NoiseBatch, checked_seed, largest_block, noise_batches
from lapgan_fast.pixels import unit_images
from lapgan_fast.pyramid.ops import gaussian_pyramid

_COPIES_OF_A_PATH = 3  # `paths` holds a block's images and their concatenation, and its caller converts that.


def real_pyramid(config: Config, images: Tensor) -> list[Tensor]:
    """Return real images [B, C, H, W], centre-cropped, at each level's size from fine to coarse."""
    return gaussian_pyramid(centre_crop(images, config.crop), sizes=config.sizes, filter=config.filter)


class Cascade(nn.Module):
    """A trained image generator, as `lf.train` and `lf.load` return it.

    It has one generator for each level of a pyramid, and level 0 is the finest. The coarsest level makes a small image
    from noise. Each other level enlarges the image so far and adds a band of detail. A plain GAN is a cascade of one
    level. It is a `torch.nn.Module`, so `.to(device)` moves it.

    The sampling methods share two arguments:

    - `labels` is one class for all the images, or a sequence with a class for each. A class is a name or a number. If
      the classes are named by numbers, a number means the class of that name, and otherwise it is a position in
      `classes`. With None, classes are drawn with their frequencies in the training data.
    - `seed` is an integer that is not negative. With None, one is drawn from torch's default generator. On one kind of
      device, image i of a seed is the same however many images are drawn.
    """

    def __init__(self, config: Config, levels: Sequence[Level]) -> None:
        super().__init__()
        self.config = config
        self.levels = nn.ModuleList(levels)  # fine to coarse
        self.eval()

    @property
    def block(self) -> int:
        """The number of images that sampling makes at a time."""
        return largest_block(self.config, self.device)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes. It is empty if the model is not class-conditional."""
        return self.config.classes

    @property
    def trained_classes(self) -> list[str]:
        """The names of the classes that had at least one training image."""
        return [name for name, count in zip(self.classes, self.config.class_counts) if count]

    @property
    def device(self) -> torch.device:
        """The device that holds the weights, and on which samples are returned."""
        return self.level_model(0).mean.device

    def level_model(self, level: int) -> Level:
        """Return the module of one level, where 0 is the finest."""
        return self.levels[level]  # type: ignore[return-value]

    def pyramid(self, images: Tensor) -> list[Tensor]:
        """Reduce real images to the size of each level, with the filter that training used.

        `images` is `[n, C, H, W]` in [0, 1], at the size that the run loads its data at. They are first cropped about
        their centre to the size that the cascade makes. The result is a list of `[n, C, h, w]`, from fine to coarse.
        Any entry but the first can go to `refine`.
        """
        return real_pyramid(self.config, images)

    def forward(self, noises: Sequence[Tensor], labels: Tensor | None, coarse: Tensor | None = None) -> list[Tensor]:
        """Run the generators on noise that you give, with gradients.

        - `noises` has a tensor for each level to run, from level 0 on. `cascade.levels[k].noise(n)` draws level k's.
        - `labels` is int64 `[n]`, with each image's position in `classes`, or None if there are no classes.
        - `coarse` is the images `[n, C, h, w]` of the next coarser level, if `noises` stops short of the coarsest.

        The result is a list of those levels' images `[n, C, h, w]`, from fine to coarse. They are not clamped.
        """
        return _grow(self._level_models(len(noises)), noises, labels, coarse)

    def sample(self, n: int, labels: Labels = None, seed: int | None = None) -> Tensor:
        """Draw `n` images.

        `labels` is one class or `n` classes, by name or number, and by default they follow the training data's
        frequencies. `seed` makes the draw repeatable. The result is float32 `[n, C, H, W]` in [0, 1].
        """
        return self._collect(n, self.stream(n, labels, seed))

    def refine(self, coarse: Tensor, labels: Labels = None, seed: int | None = None) -> Tensor:
        """Grow small images to the full size, by running only the levels that are finer than they are.

        `coarse` is `[n, C, h, w]`, as uint8 or as floats in [0, 1], and (h, w) is the size of any level but the finest.
        Repeat an image to get several draws from it. `labels` and `seed` are as in `sample`. The result is float32
        `[n, C, H, W]` in [0, 1].
        """
        return self._collect(len(coarse), self.stream(len(coarse), labels, seed, coarse))

    def stream(
        self, n: int, labels: Labels = None, seed: int | None = None, coarse: Tensor | None = None, draws: int = 1
    ) -> Iterator[Tensor]:
        """Yield `n` images in batches `[B, C, H, W]`, so that any number of them fits in memory.

        They are the images that `sample` gives for the same `labels` and `seed`. With `coarse` they are those of
        `refine`, and each coarse image is used `draws` times in a row.
        """
        return (images[0] for images in self.stages(n, labels, seed, coarse, draws))

    def stages(
        self, n: int, labels: Labels = None, seed: int | None = None, coarse: Tensor | None = None, draws: int = 1
    ) -> Iterator[list[Tensor]]:
        """Yield `n` images in batches, together with the coarser images that they grew from.

        The arguments are those of `stream`. Each batch is a list of `[B, C, h, w]` in [0, 1], from fine to coarse. It
        ends with the coarsest level, or with the images of `coarse` if those were given.
        """
        if n < 0:
            raise ValueError(f"n must not be negative, not {n}")
        if coarse is not None:
            coarse = unit_images(coarse, "coarse")
        given_labels = class_positions(self.config, labels, n)
        seed = checked_seed(seed)
        samplers = self._samplers(self._levels_finer_than(coarse))
        if coarse is not None and n > len(coarse) * draws:
            raise ValueError(f"{len(coarse)} coarse images, {draws} time(s) each, do not make {n}")

        for batch in self._noise_batches(samplers, n, seed):
            batch_labels = batch.labels if given_labels is None else self._rows_for(batch, given_labels)
            batch_coarse = None if coarse is None else self._rows_for(batch, coarse, repeats=draws).float()
            pyramid = [images.clamp_(0, 1) for images in _grow(samplers, batch.noises, batch_labels, batch_coarse)]
            if batch_coarse is not None:
                pyramid.append(batch_coarse)
            yield [images[: n - batch.start] for images in pyramid]

    def interpolate(self, n: int, steps: int, labels: Labels = None, seed: int | None = None) -> Tensor:
        """Draw `n` sequences of `steps` images, each of which changes smoothly from one sample to another.

        Sequence i goes from the noise of image i of `seed` to that of image i of `seed + 1`, and keeps one class
        throughout. `labels` is one class or `n` classes. The result is float32 `[n, steps, C, H, W]` in [0, 1].
        """
        limits.require_memory(2 * n * steps * self._image_bytes, self.device, f"{n * steps:,} images", "use `paths`")
        return torch.cat(list(self.paths(n, steps, labels, seed)))

    def paths(self, n: int, steps: int, labels: Labels = None, seed: int | None = None) -> Iterator[Tensor]:
        """Yield the sequences of `interpolate` in batches `[B, steps, C, H, W]`, so that any `n` fits in memory."""
        if n < 1 or steps < 2:
            raise ValueError(f"an interpolation needs at least one row and two steps, not {n} and {steps}")
        held_bytes = _COPIES_OF_A_PATH * min(n, self.block) * steps * self._image_bytes
        limits.require_memory(held_bytes, self.device, f"paths of {steps:,} steps", "take fewer steps")
        given_labels = class_positions(self.config, labels, n)
        seed = checked_seed(seed)
        samplers = self._samplers(len(self.levels))
        # A path follows a quarter of a circle. Along a straight line, the noise would lose variance in the middle.
        angles = torch.linspace(0, torch.pi / 2, steps, device=self.device)

        for first, last in zip(self._noise_batches(samplers, n, seed), self._noise_batches(samplers, n, seed + 1)):
            rows = min(first.size, n - first.start)
            row_labels = first.labels if given_labels is None else self._rows_for(first, given_labels)
            steps_at_once = max(1, self.block // rows)
            pieces = []
            for some_angles in angles.split(steps_at_once):
                ends = zip(first.noises, last.noises)
                noises = [_on_circle(start[:rows], end[:rows], some_angles) for start, end in ends]
                piece_labels = None if row_labels is None else row_labels[:rows].repeat(len(some_angles))
                images = _grow(samplers, noises, piece_labels, coarse=None)[0].clamp_(0, 1)
                pieces.append(images.unflatten(0, (len(some_angles), rows)))
            yield torch.cat(pieces).transpose(0, 1)

    @property
    def _image_bytes(self) -> int:
        height, width = self.config.crop
        return torch.float32.itemsize * self.config.channels * height * width

    def _level_models(self, count: int) -> list[Level]:
        return [self.level_model(level) for level in range(count)]

    def _samplers(self, count: int) -> list[LevelSampler]:
        return [LevelSampler(level_model) for level_model in self._level_models(count)]

    def _noise_batches(self, samplers: Sequence[LevelSampler], n: int, seed: int) -> Iterator[NoiseBatch]:
        all_native = all(sampler.native for sampler in samplers)
        return noise_batches(self._level_models(len(samplers)), n, seed, merge_blocks=all_native)

    def _rows_for(self, batch: NoiseBatch, values: Tensor, repeats: int = 1) -> Tensor:
        """Return the row of `values` for each image of the batch, where a row serves `repeats` images in turn.

        A batch may go past the last image that was asked for, and the last row then fills it up.
        """
        rows = torch.arange(batch.start, batch.start + batch.size, device=values.device) // repeats
        return values[rows.clamp(max=len(values) - 1)].to(self.device)

    def _collect(self, n: int, batches: Iterator[Tensor]) -> Tensor:
        """Copy the batches into one tensor as they come, which takes half the memory of concatenating them."""
        limits.require_memory(n * self._image_bytes, self.device, f"{n:,} images", "use `stream`")
        # A negative n is refused, with a better message than torch's, when the first batch is asked for.
        images = torch.empty(max(n, 0), self.config.channels, *self.config.crop, device=self.device)
        if images.is_cpu:
            _core.prefer_huge_pages(images.data_ptr(), images.nbytes)
        start = 0
        for batch in batches:
            images[start : start + len(batch)] = batch
            start += len(batch)
        return images

    def _levels_finer_than(self, coarse: Tensor | None) -> int:
        """Return how many levels must run to grow these images to the full size."""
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


def _grow(
    level_models: Sequence[Callable[..., Tensor]],
    noises: Sequence[Tensor],
    labels: Tensor | None,
    coarse: Tensor | None,
) -> list[Tensor]:
    """Run the levels from the coarsest to the finest, and return their images from fine to coarse."""
    pyramid: list[Tensor] = []
    for level_model, noise in zip(reversed(level_models), reversed(noises)):
        coarse = level_model(noise, coarse, labels)
        pyramid.insert(0, coarse)
    return pyramid


def _on_circle(start: Tensor, end: Tensor, angles: Tensor) -> Tensor:
    """Return the noise [angles * rows, ...] at each angle between the noises [rows, ...] at the two ends."""
    angles = angles.view(-1, *[1] * start.ndim)
    return (angles.cos() * start + angles.sin() * end).flatten(0, 1)
