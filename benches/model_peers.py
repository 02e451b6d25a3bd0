"""Training and sampling as they are usually written in PyTorch, with our nets and batch sizes."""

import copy
import functools
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from race import Job
from torch import Tensor, nn
from torch.nn.functional import interpolate, softplus
from torch.utils.data import DataLoader, Dataset

from lapgan_fast import nets, runs
from lapgan_fast.cascade import Cascade
from lapgan_fast.config import Config, Layers
from lapgan_fast.data.images import Images
from lapgan_fast.nets.precision import uses_bfloat16
from lapgan_fast.nets.spectral import WideConv2d
from lapgan_fast.ranks import RankGroup
from lapgan_fast.training.batches import Store
from lapgan_fast.training.level_trainer import LevelTrainer


def configured(preset: str, side: int = 32, **settings: Any) -> Config:
    facts = {"classes": [*"0123456789"], "class_counts": [1] * 10, "training_images": 10, "fingerprint": ""}
    return Layers(preset, None, settings).resolve((3, side, side), **facts)


def level_trainers(config: Config) -> list[LevelTrainer]:
    pixels = np.random.default_rng(0).integers(0, 256, (10_000, *config.size, 3), dtype=np.uint8)
    store = Store(Images(pixels, np.arange(len(pixels)) % 10), runs.default_device())
    return [LevelTrainer(config, level, store, RankGroup()) for level in range(len(config.levels))]


class Style:
    """Plain is float32, eager and channels-first. Tuned adds channels-last, torch.compile, and bfloat16 if it helps.

    On a GPU, tuned also replays its nets from CUDA graphs, and keeps its images there.
    """

    def __init__(self, tuned: bool, compiled: bool, device: torch.device) -> None:
        self.tuned, self.compiled, self.device = tuned, tuned and compiled, device
        self.layout = torch.channels_last if tuned else torch.contiguous_format

    def net(self, module: nn.Module) -> Any:
        module = copy.deepcopy(module).to(memory_format=self.layout)  # type: ignore[call-overload]
        for layer in module.modules():
            if isinstance(layer, WideConv2d):
                layer.__class__ = nn.Conv2d  # type: ignore[assignment]
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        return torch.compile(module, dynamic=False, mode=mode) if self.compiled else module

    def run(self, net: Any, *arguments: Any) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self.tuned and uses_bfloat16("auto", self.device)):
            return net(*arguments).float()

    @contextmanager
    def applied(self, frozen: bool = False) -> Iterator[None]:
        """With `frozen` weights, the compiler can fold the norms and pack the weights once."""
        with ExitStack() as stack:
            for module in () if self.tuned else (nets.default, nets.paper, nets.dcgan):
                stack.enter_context(mock.patch.object(module, "channels_last", Tensor.contiguous))
            if self.compiled:  # Importing the compiler takes seconds, which an eager script would not spend.
                from torch._dynamo import config as dynamo_config
                from torch._inductor import config as inductor_config

                torch.compiler.cudagraph_mark_step_begin()
                stack.enter_context(dynamo_config.patch(recompile_limit=64))
                stack.enter_context(inductor_config.patch(freezing=frozen))
            yield


def enlarged(coarse: Tensor, config: Config, level: int) -> Tensor:
    return interpolate(coarse, config.level_sizes[level], mode="bilinear", align_corners=config.filter == "lapgan")


class Crops(Dataset):
    def __init__(self, images: Images, crop: tuple[int, int]) -> None:
        self.pixels, self.labels, self.crop = images.stored(slice(None)), images.label_tensor(), crop

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        image, (height, width) = self.pixels[index], self.crop
        image = image[-height:, -width:] if index % 2 else image[:height, :width]
        return image.permute(2, 0, 1) / 255, self.labels[index]  # type: ignore[index]

    def batches_on(self, device: torch.device, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        (height, width), labels = self.crop, self.labels.to(device)
        pixels = self.pixels[:, :height, :width].to(device)
        while True:
            chosen = torch.randint(len(pixels), (size,), device=device)
            yield pixels[chosen].permute(0, 3, 1, 2) / 255, labels[chosen]


class Trainer:
    """One level, with the steps of `trainer`."""

    def __init__(self, trainer: LevelTrainer, tuned: bool, compiled: bool = True) -> None:
        self.trainer, settings = trainer, trainer.settings
        self.style = Style(tuned, compiled, trainer.device)
        self.generator, self.discriminator = (
            self.style.net(trainer.level_model.generator),
            self.style.net(trainer.discriminator),
        )
        self.average = copy.deepcopy(trainer.level_model.generator).requires_grad_(False)
        options: dict[str, Any] = {"lr": settings.learning_rate, "fused": tuned or None}
        kind = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.SGD
        options |= {"betas": settings.betas} if settings.optimizer == "adam" else {"momentum": 0.5, "dampening": 0.5}
        self.optimizers = [kind(net.parameters(), **options) for net in (self.discriminator, self.generator)]
        loader = DataLoader(
            Crops(trainer.batches.images, trainer.config.crop), settings.batch_size, True, drop_last=True
        )
        self.batches = itertools.chain.from_iterable(itertools.repeat(loader))
        if tuned and trainer.device.type == "cuda":
            self.batches = loader.dataset.batches_on(trainer.device, settings.batch_size)

    def batch(self) -> list[Any]:
        level_model, config, level = self.trainer.level_model, self.trainer.config, self.trainer.level
        images, labels = (tensor.to(self.trainer.device) for tensor in next(self.batches))
        for size in config.sizes[:level]:
            images = interpolate(images, size, mode="area")
        if level_model.spec.coarsest:
            return [level_model.standardised(images), None, labels]
        low = enlarged(interpolate(images, config.sizes[level], mode="area"), config, level)
        return [level_model.standardised(images), level_model.standardised(low), labels]

    def generated(self, real: Tensor, low: Tensor | None, labels: Tensor) -> Tensor:
        band = self.style.run(self.generator, self.trainer.level_model.noise(len(real)), low, labels)
        return band if low is None else low + band

    def update(self, which: int, loss: Tensor) -> None:
        self.optimizers[which].zero_grad()
        loss.backward()
        self.optimizers[which].step()

    def step(self) -> None:
        settings, run = self.trainer.settings, self.style.run
        with self.style.applied():
            real, *given = self.batch()
            if settings.schedule == "paper":
                half = len(real) // 2
                with torch.no_grad():
                    made = self.generated(*(None if x is None else x[half:] for x in (real, *given)))  # type: ignore[arg-type]
                on_real, on_made = run(self.discriminator, torch.cat([real[:half], made]), *given).chunk(2)
                real, *given = self.batch()
                made = self.generated(real, *given)
            else:
                on_real = run(self.discriminator, real, *given)
                if settings.spread:  # two draws for each of half the images
                    real, *given = (x[: len(x) // 2].repeat(2, *[1] * (x.ndim - 1)) for x in (real, *given))
                made = self.generated(real, *given)
                on_made = run(self.discriminator, made.detach(), *given)
            self.update(0, softplus(-on_real).mean() + softplus(on_made).mean())
            self.discriminator.requires_grad_(False)
            loss = softplus(-run(self.discriminator, made, *given)).mean()
            if settings.l1:
                loss = loss + settings.l1 * (made - real).abs().mean()
            if settings.spread:
                loss = loss - settings.l1 * settings.spread * torch.sub(*made.chunk(2)).abs().mean()
            self.update(1, loss)
            self.discriminator.requires_grad_(True)
        with torch.no_grad():
            for mean, weight in zip(self.average.parameters(), self.generator.parameters()) if settings.average else ():
                mean.lerp_(weight, 1 - settings.average)


class Sampler:
    def __init__(self, cascade: Cascade, tuned: bool, compiled: bool) -> None:
        self.cascade, self.style = cascade, Style(tuned, compiled, cascade.device)
        self.generators = [self.style.net(level_model.generator).eval() for level_model in cascade.levels]

    @torch.no_grad()
    def sample(self, count: int, coarse: Tensor | None = None) -> Tensor:
        """From noise, or from `count` images of the coarsest level."""
        cascade, blocks = self.cascade, []
        levels = [*enumerate(cascade.levels)][: None if coarse is None else -1]
        with self.style.applied(frozen=True):
            for start in range(0, count, cascade.block):
                size = min(cascade.block, count - start)
                labels = torch.randint(len(cascade.classes), (size,), device=cascade.device)
                images = None if coarse is None else coarse[start : start + size]
                for level, level_model in reversed(levels):
                    low = None if images is None else enlarged(images, cascade.config, level)
                    given = None if low is None else level_model.standardised(low)
                    band = self.style.run(self.generators[level], level_model.noise(size), given, labels)
                    images = (level_model.mean if low is None else low) + band * level_model.deviation
                blocks.append(images.clamp(0, 1))  # type: ignore[union-attr]
        return torch.cat(blocks)


def sampling_jobs(cascade: Cascade, count: int, coarse: Tensor | None = None, tuned: bool = True) -> dict[str, Job]:
    styles = {"plain": (False, False)} | ({"tuned, eager": (True, False), "tuned": (True, True)} if tuned else {})
    samplers = {name: Sampler(cascade, *style) for name, style in styles.items()}
    return {name: functools.partial(sampler.sample, count=count, coarse=coarse) for name, sampler in samplers.items()}
