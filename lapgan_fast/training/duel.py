"""One level's generator and discriminator, their optimisers, and the step that trains them."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lapgan_fast import nets
from lapgan_fast.cascade import Level, derived_seed, net_spec
from lapgan_fast.config import Config, LevelSettings
from lapgan_fast.nets.inference import uses_bfloat16
from lapgan_fast.training.batches import Batch, Batches, Store, pixel_statistics, shifted
from lapgan_fast.training.graphs import Replayed
from lapgan_fast.training.ranks import Team

STATISTICS = ("discriminator", "generator", "real", "generated")  # two losses, and D's mean belief in each


def paper_schedule(epoch: int, learning_rate: float) -> dict[str, float]:
    """SGD's settings in an epoch. Torch7 damps the gradient by the momentum; undamped steps go 2 to 5 times too far."""
    momentum = min(0.5 + 0.0008 * epoch, 0.8)
    return {"lr": learning_rate / (1 + 4e-5) ** epoch, "momentum": momentum, "dampening": momentum}


def _optimizer(module: nn.Module, settings: LevelSettings, rate: float) -> torch.optim.Optimizer:
    if settings.optimizer == "adam":
        on_gpu = next(module.parameters()).is_cuda
        return torch.optim.Adam(module.parameters(), rate, settings.betas, fused=True, capturable=on_gpu)
    return torch.optim.SGD(module.parameters(), **paper_schedule(0, rate), fused=True)  # type: ignore[arg-type]


def seed_torch(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class Duel:
    def __init__(
        self,
        config: Config,
        index: int,
        store: Store,
        team: Team,
        factories: tuple[nets.Factory | None, nets.Factory | None] = (None, None),
    ) -> None:
        self.config, self.index, self.settings, self.team = config, index, config.levels[index], team
        self.device = device = store.device
        seed_torch(device, derived_seed(config.seed, index))
        self.level = Level(config, index, factories[0])
        self.level.mean[:], self.level.deviation[:] = pixel_statistics(store.images, config, index)
        spec = net_spec(config, index, self.settings.discriminator_width)
        self.discriminator = nets.find(nets.DISCRIMINATORS, self.settings.discriminator, spec, factories[1])(spec)
        for module in (self.level, self.discriminator):
            module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average = copy.deepcopy(self.level).requires_grad_(False) if self.settings.average else None
        self._rates = (self.settings.learning_rate, self.settings.learning_rate * self.settings.discriminator_pace)
        self.optimizers = {
            "generator_optimizer": _optimizer(self.level, self.settings, self._rates[0]),
            "discriminator_optimizer": _optimizer(self.discriminator, self.settings, self._rates[1]),
        }
        self.batches = Batches(store, self.level)
        self._bfloat16 = uses_bfloat16(config.precision, device)
        self._shared_generator, self._shared_discriminator = (
            team.share(self.level.generator),
            team.share(self.discriminator),
        )
        self._judge_parameters = [parameter for parameter in self.discriminator.parameters() if parameter.requires_grad]
        # A graph would silently freeze any Python decision in a user's own module.
        built_in = "custom" not in (self.settings.generator, self.settings.discriminator)
        self.replayed = Replayed(self._play, device) if device.type == "cuda" and built_in and team.size == 1 else None

    def modules(self) -> dict[str, nn.Module]:
        named = {"current": self.level, "average": self.average, "discriminator": self.discriminator}
        return {name: module for name, module in named.items() if module is not None}

    def state(self) -> dict[str, Tensor]:
        tensors = {
            f"{name}.{key}": v for name, module in self.modules().items() for key, v in module.state_dict().items()
        }
        for name, optimizer in self.optimizers.items():
            for number, values in optimizer.state_dict()["state"].items():
                tensors |= {f"{name}.{number}.{key}": value for key, value in values.items()}
        return tensors

    def restore_optimizers(self, groups: dict[str, dict[str, Tensor]]) -> None:
        for name, optimizer in self.optimizers.items():
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in groups.get(name, {}).items():
                number, field = key.split(".")
                # A fused optimiser walks memory, so its state must have the parameter's strides.
                parameter = optimizer.param_groups[0]["params"][int(number)]
                like = torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value
                state.setdefault(int(number), {})[field] = like
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _run(self, net: nn.Module, *arguments: Any) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bfloat16):
            return net(*arguments).float()

    def _judged(self, discriminator: nn.Module, image: Any, low: Tensor | None, labels: Tensor | None) -> Tensor:
        # G cannot make a background exactly uniform, and a D that sees that looks at nothing else.
        if self.config.plain_backgrounds and self.settings.background_noise:
            image = image.add(torch.randn_like(image), alpha=self.settings.background_noise)
        if most := self.settings.shift:
            image, low = (
                (shifted(image, most), None) if low is None else shifted(torch.cat([image, low], 1), most).chunk(2, 1)
            )
        return self._run(discriminator, image, low, labels)

    def _generated(self, batch: Batch) -> Tensor:
        band = self._run(self._shared_generator, self.level.noise(len(batch.real)), batch.low, batch.labels)
        if band.shape != batch.real.shape:
            raise ValueError(
                f"the generator of level {self.index} made {list(band.shape)}, not {list(batch.real.shape)}"
            )
        return band if batch.low is None else batch.low + band

    @property
    def _counts(self) -> tuple[int, ...]:
        """How many real images a step takes from each stream."""
        size = self.settings.batch_size
        return (size // 2, size // 2, size) if self.settings.schedule == "paper" else (size,)

    def fetch(self, step: int) -> list[Tensor]:
        """This rank's part of the step's images: pixels and items for each stream in turn."""
        turn, fetched = step * self.team.size + self.team.rank, list[Tensor]()
        for stream, count in enumerate(self._counts):
            ours = max(count // self.team.size, 1)
            fetched += self.batches.fetch(stream, turn * ours, ours)
        return fetched

    def _update(self, name: str, loss: Tensor) -> None:
        loss.backward()
        self.optimizers[name].step()
        self.optimizers[name].zero_grad()

    def step(self, step: int) -> Tensor:
        """Update D and then G. Returns the STATISTICS without waiting for the device."""
        seed = derived_seed(self.config.seed, self.index, step, self.team.rank, 1)
        seed_torch(self.device, seed)
        epoch = None  # that the optimisers' settings depend on
        if self.settings.optimizer == "sgd":
            epoch = step * self._counts[0] // self.batches.epoch_size
            for optimizer, rate in zip(self.optimizers.values(), self._rates):
                optimizer.param_groups[0].update(paper_schedule(epoch, rate))
        fetched = self.fetch(step)
        statistics = self._play(*fetched) if self.replayed is None else self.replayed(seed, epoch, *fetched)
        self.update_average(step)
        return statistics

    def _play(self, *fetched: Tensor) -> Tensor:
        settings, paper = self.settings, self.settings.schedule == "paper"
        seen, *others = map(self.batches.prepare, fetched[::2], fetched[1::2])
        if paper:
            batch = others[0]
            with torch.no_grad():
                generated = self._generated(batch)
            both = [None if a is None else torch.cat([a, b]) for a, b in zip(seen, batch._replace(real=generated))]  # type: ignore[list-item]
            on_real, on_generated = self._judged(self._shared_discriminator, *both).chunk(2)
        else:
            batch, generated = seen, self._generated(seen)
            on_real = self._judged(self._shared_discriminator, *seen)
            on_generated = self._judged(self._shared_discriminator, generated.detach(), seen.low, seen.labels)
        judge_loss = (softplus(-on_real).mean() + softplus(on_generated).mean()) / 2
        self._update("discriminator_optimizer", judge_loss)

        if paper:
            batch = others[1]
            generated = self._generated(batch)
        for parameter in self._judge_parameters:
            parameter.requires_grad_(False)
        loss = softplus(-self._judged(self.discriminator, generated, batch.low, batch.labels)).mean()
        if settings.l1 and batch.low is not None:
            loss = loss + settings.l1 * (generated - batch.real).abs().mean()
        self._update("generator_optimizer", loss)
        for parameter in self._judge_parameters:
            parameter.requires_grad_(True)

        with torch.no_grad():
            return torch.stack([judge_loss, loss, on_real.sigmoid().mean(), on_generated.sigmoid().mean()])

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        if self.average is not None:
            # Early on the average is short, or it would remember the untrained weights.
            torch._foreach_lerp_(*self._averaged, 1 - min(self.settings.average, step / (step + 10)))

    @functools.cached_property
    def _averaged(self) -> tuple[list[Tensor], list[Tensor]]:
        ours, theirs = (
            [tensor for tensor in (*level.parameters(), *level.buffers()) if tensor.is_floating_point()]
            for level in (self.average or self.level, self.level)
        )
        return ours, theirs
