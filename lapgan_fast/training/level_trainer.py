"""One level's generator and discriminator, and the step that trains them."""

import copy
import functools
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lapgan_fast import nets, torch_private
from lapgan_fast.cascade import Level, derived_seed, net_spec
from lapgan_fast.config import Config
from lapgan_fast.nets import precision
from lapgan_fast.ranks import RankGroup
from lapgan_fast.training import optimizers
from lapgan_fast.training.batches import Batch, Batches, Store, pixel_statistics, shifted
from lapgan_fast.training.graphs import GraphedStep
from lapgan_fast.training.randomness import LevelRandom, seed_default

STATISTICS = ("discriminator", "generator", "real", "generated")  # two losses, and D's mean belief in each


class LevelTrainer:
    def __init__(
        self,
        config: Config,
        index: int,
        store: Store,
        team: RankGroup,
        factories: tuple[nets.Factory | None, nets.Factory | None] = (None, None),
    ) -> None:
        self.config, self.index, self.settings, self.team = config, index, config.levels[index], team
        self.device = device = store.device
        seed_default(device, derived_seed(config.seed, index))
        self.level = Level(config, index, factories[0])
        self.level.mean[:], self.level.deviation[:] = pixel_statistics(store.images, config, index)
        spec = net_spec(config, index, self.settings.discriminator_width)
        self.discriminator = nets.find(nets.DISCRIMINATORS, self.settings.discriminator, spec, factories[1])(spec)
        for module in (self.level, self.discriminator):
            module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average = copy.deepcopy(self.level).requires_grad_(False) if self.settings.average else None
        self._rates = (self.settings.learning_rate, self.settings.learning_rate * self.settings.discriminator_pace)
        self.optimizers = {
            "generator_optimizer": optimizers.build(self.level, self.settings, self._rates[0]),
            "discriminator_optimizer": optimizers.build(self.discriminator, self.settings, self._rates[1]),
        }
        self._random = LevelRandom(device)
        self.batches = Batches(store, self.level, self._random.generator)
        self._bfloat16 = precision.uses_bfloat16(config.precision, device)
        self._native = {net: precision.runs_natively(net) for net in (self.level.generator, self.discriminator)}
        self.native_threads = torch.get_num_threads()  # It may change between steps, since it changes no result.
        # Where ranks share the level, calls through these average the gradients over them.
        self._shared = {net: team.share(net) for net in (self.level.generator, self.discriminator)}
        self._discriminator_parameters = [p for p in self.discriminator.parameters() if p.requires_grad]
        # A graph would silently freeze any Python decision in a user's own module.
        built_in = "custom" not in (self.settings.generator, self.settings.discriminator)
        use_graph = device.type == "cuda" and built_in and team.size == 1
        self.graphed = GraphedStep(self._train_step, device) if use_graph else None

    def modules(self) -> dict[str, nn.Module]:
        named = {"current": self.level, "average": self.average, "discriminator": self.discriminator}
        return {name: module for name, module in named.items() if module is not None}

    def state(self) -> dict[str, Tensor]:
        groups = {name: module.state_dict() for name, module in self.modules().items()}
        groups |= {name: optimizers.state_of(optimizer) for name, optimizer in self.optimizers.items()}
        return {f"{name}.{key}": tensor for name, group in groups.items() for key, tensor in group.items()}

    def step(self, step: int) -> Tensor:
        """Update D and then G. Returns the STATISTICS without waiting for the device."""
        seed = derived_seed(self.config.seed, self.index, step, self.team.rank, 1)
        self._random.seed(seed)
        epoch = None  # that the optimisers' settings depend on
        if self.settings.optimizer == "sgd":
            epoch = step * self._stream_sizes[0] // self.batches.epoch_size
            for optimizer, rate in zip(self.optimizers.values(), self._rates):
                optimizer.param_groups[0].update(optimizers.paper_schedule(epoch, rate))
        fetched = self.fetch(step)
        statistics = self._train_step(*fetched) if self.graphed is None else self.graphed(seed, epoch, *fetched)
        self.update_average(step)
        return statistics

    @property
    def _stream_sizes(self) -> tuple[int, ...]:
        """How many real images a step takes from each of its shuffled streams."""
        size = self.settings.batch_size
        return (size // 2, size // 2, size) if self.settings.schedule == "paper" else (size,)

    def fetch(self, step: int) -> list[Tensor]:
        """This rank's part of the step's images: pixels and items for each stream in turn."""
        turn, fetched = step * self.team.size + self.team.rank, list[Tensor]()
        for stream, count in enumerate(self._stream_sizes):
            ours = max(count // self.team.size, 1)
            fetched += self.batches.fetch(stream, turn * ours, ours)
        return fetched

    def _train_step(self, *fetched: Tensor) -> Tensor:
        real, *others = map(self.batches.prepare, fetched[::2], fetched[1::2])
        if self.settings.schedule == "paper":
            with torch.no_grad():
                generated = others[0]._replace(images=self._generate(others[0]))
            on_real, on_generated = self._discriminate(self._augmented(Batch.concatenated(real, generated))).chunk(2)
        else:
            target = self._generator_targets(real)
            images = self._generate(target)
            on_real, on_generated = self._discriminate_each(real, target._replace(images=images.detach()))
        discriminator_loss = (softplus(-on_real).mean() + softplus(on_generated).mean()) / 2
        self._update("discriminator_optimizer", discriminator_loss)

        if self.settings.schedule == "paper":
            target = self._generator_targets(others[1])
            images = self._generate(target)
        for parameter in self._discriminator_parameters:
            parameter.requires_grad_(False)
        logits = self._discriminate(self._augmented(target._replace(images=images)), shared=False)
        generator_loss = softplus(-logits).mean()
        if self.settings.l1 and target.low is not None:
            generator_loss = generator_loss + self.settings.l1 * self._distance(images, target.images)
        self._update("generator_optimizer", generator_loss)
        for parameter in self._discriminator_parameters:
            parameter.requires_grad_(True)

        with torch.no_grad():
            beliefs = on_real.sigmoid().mean(), on_generated.sigmoid().mean()
            return torch.stack([discriminator_loss, generator_loss, *beliefs])

    def _draws_twice(self, count: int) -> bool:
        return bool(self.settings.l1 and self.settings.spread) and not self.level.spec.coarsest and count > 1

    def _generator_targets(self, batch: Batch) -> Batch:
        """The real images that G is to imitate. For two draws of each, half of them, twice over."""
        if not self._draws_twice(len(batch.images)):
            return batch
        half = batch.first(len(batch.images) // 2)
        return Batch.concatenated(half, half)

    def _distance(self, generated: Tensor, real: Tensor) -> Tensor:
        """The L1 distance alone is least for a G that ignores its noise. An energy score also rewards spread."""
        distance = (generated - real).abs().mean()
        if not self._draws_twice(len(generated)):
            return distance
        first, second = generated.chunk(2)
        return distance - self.settings.spread * (first - second).abs().mean()

    def _generate(self, batch: Batch) -> Tensor:
        noise = self.level.noise(len(batch.images), self._random.generator)
        band = self._call(self.level.generator, (noise, batch.low, batch.labels))
        if band.shape != batch.images.shape:
            shapes = f"{list(band.shape)}, not {list(batch.images.shape)}"
            raise ValueError(f"the generator of level {self.index} made {shapes}")
        return band if batch.low is None else batch.low + band

    def _augmented(self, batch: Batch) -> Batch:
        """As D sees it."""
        images, low, random = batch.images, batch.low, self._random.generator
        # G cannot make a background exactly uniform, and a D that sees that looks at nothing else.
        if self.config.plain_backgrounds and self.settings.background_noise:
            noise = torch.empty_like(images).normal_(generator=random)
            images = images.add(noise, alpha=self.settings.background_noise)
        if self.settings.shift and low is None:
            images = shifted(images, self.settings.shift, random)
        elif self.settings.shift and low is not None:
            images, low = shifted(torch.cat([images, low], 1), self.settings.shift, random).chunk(2, 1)
        return Batch(images, low, batch.labels)

    def _discriminate(self, batch: Batch, shared: bool = True) -> Tensor:
        """D's logits. Without `shared`, no gradient of D's is expected from the other ranks."""
        return self._call(self.discriminator, batch, shared)

    def _discriminate_each(self, real: Batch, generated: Batch) -> Sequence[Tensor]:
        """In separate passes, so that a norm never mixes their statistics. Native layers do both in one call."""
        if self._native[self.discriminator] and len(real.images) == len(generated.images):
            both = Batch.concatenated(self._augmented(real), self._augmented(generated))
            return self._call(self.discriminator, both, batches=2).chunk(2)
        return [self._discriminate(self._augmented(batch)) for batch in (real, generated)]

    def _call(
        self, net: nn.Module, arguments: Sequence[Tensor | None], shared: bool = True, batches: int = 1
    ) -> Tensor:
        native = self._native[net]
        # Native nets draw no random numbers, so they need not take turns at the default generator.
        randomness = nullcontext() if native else self._random.as_default()
        with randomness, precision.arithmetic(native, self._bfloat16, self.device, self.native_threads, batches):
            return (self._shared[net] if shared else net)(*arguments).float()

    def _update(self, name: str, loss: Tensor) -> None:
        loss.backward()
        optimizers.step_and_clear(self.optimizers[name])

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        if self.average is not None:
            # Early on the average is short, or it would remember the untrained weights.
            torch_private.lerp_each_(*self._averaged, 1 - min(self.settings.average, step / (step + 10)))

    @functools.cached_property
    def _averaged(self) -> tuple[list[Tensor], list[Tensor]]:
        ours, theirs = (
            [tensor for tensor in (*level.parameters(), *level.buffers()) if tensor.is_floating_point()]
            for level in (self.average or self.level, self.level)
        )
        return ours, theirs
