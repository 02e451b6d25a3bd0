"""One level's generator (G) and discriminator (D), and the step that trains them."""

import copy
import functools
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from lapgan_fast import nets, torch_private
from lapgan_fast.config import Config
from lapgan_fast.level_model import Level, net_spec
from lapgan_fast.nets import precision
from lapgan_fast.noise import derived_seed
from lapgan_fast.ranks import RankGroup
from lapgan_fast.training import optimizers
from lapgan_fast.training.batches import Batch, Batches, Store, pixel_statistics, shifted
from lapgan_fast.training.graphs import GraphedStep
from lapgan_fast.training.randomness import LevelRandom, seed_default

# What a step reports: D's loss, G's loss, and the mean probability of being real that D gives to each kind of image.
STATISTICS = ("discriminator", "generator", "real", "generated")

# Early in training the averaged weights must forget quickly, or they would remember the untrained ones. So the decay is
# at most step / (step + this), which averages over about the last tenth of the steps so far.
_AVERAGE_WARMUP_STEPS = 10


class LevelTrainer:
    def __init__(
        self,
        config: Config,
        level: int,
        store: Store,
        group: RankGroup,
        factories: nets.Factories = nets.BUILT_IN,
    ) -> None:
        self.config = config
        self.level = level
        self.settings = settings = config.levels[level]
        self.group = group
        self.device = device = store.device

        seed_default(device, derived_seed(config.seed, level))
        self.level_model = Level(config, level, factories.generator)
        self.level_model.mean[:], self.level_model.deviation[:] = pixel_statistics(store.images, config, level)
        spec = net_spec(config, level, settings.discriminator_width)
        build = nets.find(nets.DISCRIMINATORS, settings.discriminator, spec, custom=factories.discriminator)
        self.discriminator = build(spec)
        for module in (self.level_model, self.discriminator):
            module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average = copy.deepcopy(self.level_model).requires_grad_(False) if settings.average else None

        generator_rate = settings.learning_rate
        discriminator_rate = settings.learning_rate * settings.discriminator_pace
        self._initial_rates = {"generator_optimizer": generator_rate, "discriminator_optimizer": discriminator_rate}
        self.optimizers = {
            "generator_optimizer": optimizers.build(self.level_model, settings, generator_rate),
            "discriminator_optimizer": optimizers.build(self.discriminator, settings, discriminator_rate),
        }
        self._random = LevelRandom(device)
        self.batches = Batches(store, self.level_model, self._random.generator)

        both_nets = (self.level_model.generator, self.discriminator)
        self._bfloat16 = precision.uses_bfloat16(config.precision, device)
        self._is_native = {net: precision.runs_natively(net) for net in both_nets}
        self.native_threads = torch.get_num_threads()  # The scheduler may change this, since no result depends on it.
        self._data_parallel = {net: group.data_parallel(net) for net in both_nets}
        self._discriminator_parameters = [p for p in self.discriminator.parameters() if p.requires_grad]
        # A graph would silently freeze any Python decision in a user's own module.
        built_in = "custom" not in (settings.generator, settings.discriminator)
        use_graph = device.type == "cuda" and built_in and group.size == 1
        self.graphed = GraphedStep(self._train_step, device) if use_graph else None

    def modules(self) -> dict[str, nn.Module]:
        """Return the modules that a checkpoint holds, by the names of their groups."""
        named = {"current": self.level_model, "average": self.average, "discriminator": self.discriminator}
        return {name: module for name, module in named.items() if module is not None}

    def state(self) -> dict[str, Tensor]:
        """Return the tensors of the modules and the optimisers, under the names that a checkpoint gives them."""
        groups = {name: module.state_dict() for name, module in self.modules().items()}
        groups |= {name: optimizers.state_of(optimizer) for name, optimizer in self.optimizers.items()}
        return {f"{name}.{key}": tensor for name, group in groups.items() for key, tensor in group.items()}

    def step(self, step: int) -> Tensor:
        """Update D and then G, and return the STATISTICS without waiting for the device."""
        # The last key keeps this seed apart from those of the shuffles in batches.py, which have one key fewer.
        seed = derived_seed(self.config.seed, self.level, step, self.group.rank, 1)
        self._random.seed(seed)
        epoch = self._follow_paper_schedule(step) if self.settings.optimizer == "sgd" else None
        fetched = self.fetch(step)
        # A graph holds the learning rates as constants, so it is captured again when the epoch changes them.
        statistics = self._train_step(*fetched) if self.graphed is None else self.graphed(seed, epoch, *fetched)
        self.update_average(step)
        return statistics

    def _follow_paper_schedule(self, step: int) -> int:
        """Set SGD's learning rate and momentum for the epoch that this step is in, and return that epoch."""
        epoch = step * self._stream_sizes[0] // self.batches.epoch_size
        for name, optimizer in self.optimizers.items():
            optimizer.param_groups[0].update(optimizers.paper_schedule(epoch, self._initial_rates[name]))
        return epoch

    @property
    def _stream_sizes(self) -> tuple[int, ...]:
        """How many real images a step takes from each of its independently shuffled streams.

        The paper's schedule has three: D's real images, those whose coarse versions condition the generated images that
        D sees, and those that condition G's own update. The other schedule uses one batch for all of that.
        """
        size = self.settings.batch_size
        return (size // 2, size // 2, size) if self.settings.schedule == "paper" else (size,)

    def fetch(self, step: int) -> list[Tensor]:
        """Return this rank's part of the step's images: the pixels and the items of each stream in turn."""
        batch_number = step * self.group.size + self.group.rank
        fetched: list[Tensor] = []
        for stream, size in enumerate(self._stream_sizes):
            count = max(size // self.group.size, 1)
            fetched += self.batches.fetch(stream, start=batch_number * count, count=count)
        return fetched

    def _train_step(self, *fetched: Tensor) -> Tensor:
        """Take one step without waiting for the device, so that all of it can be one CUDA graph."""
        batches = [self.batches.prepare(pixels, items) for pixels, items in zip(fetched[::2], fetched[1::2])]
        if self.settings.schedule == "paper":
            real, for_discriminator, for_generator = batches
            with torch.no_grad():
                generated = for_discriminator._replace(images=self._generate(for_discriminator))
            both = self._augmented(Batch.concatenated(real, generated))
            real_logits, generated_logits = self._discriminate(both).chunk(2)
            discriminator_loss = self._train_discriminator(real_logits, generated_logits)
            target = self._generator_targets(for_generator)
            images = self._generate(target)
        else:
            (real,) = batches
            target = self._generator_targets(real)
            images = self._generate(target)
            real_logits, generated_logits = self._discriminate_each(real, target._replace(images=images.detach()))
            discriminator_loss = self._train_discriminator(real_logits, generated_logits)
        generator_loss = self._train_generator(images, target)

        with torch.no_grad():
            probabilities = real_logits.sigmoid().mean(), generated_logits.sigmoid().mean()
            return torch.stack([discriminator_loss, generator_loss, *probabilities])

    def _train_discriminator(self, real_logits: Tensor, generated_logits: Tensor) -> Tensor:
        """Update D on the binary cross-entropy, and return that loss."""
        loss = (softplus(-real_logits).mean() + softplus(generated_logits).mean()) / 2
        loss.backward()
        optimizers.step_and_clear(self.optimizers["discriminator_optimizer"])
        return loss

    def _train_generator(self, images: Tensor, target: Batch) -> Tensor:
        """Update G, which made `images` for the real ones in `target`, and return its loss."""
        for parameter in self._discriminator_parameters:  # The gradients of D's weights would be wasted work.
            parameter.requires_grad_(False)
        logits = self._discriminate(self._augmented(target._replace(images=images)), sync_gradients=False)
        loss = softplus(-logits).mean()  # the non-saturating GAN loss
        if self.settings.l1 and target.low is not None:
            loss = loss + self.settings.l1 * self._reconstruction_loss(images, target.images)
        loss.backward()
        optimizers.step_and_clear(self.optimizers["generator_optimizer"])
        for parameter in self._discriminator_parameters:
            parameter.requires_grad_(True)
        return loss

    def _draws_twice(self, batch_size: int) -> bool:
        """Whether the reconstruction loss is an energy score, which needs two draws for each real image."""
        return bool(self.settings.l1 and self.settings.spread) and not self.level_model.spec.coarsest and batch_size > 1

    def _generator_targets(self, batch: Batch) -> Batch:
        """Return the real images that G is to imitate. For two draws of each, that is half of the batch, twice over."""
        if not self._draws_twice(len(batch.images)):
            return batch
        half = batch.first(len(batch.images) // 2)
        return Batch.concatenated(half, half)

    def _reconstruction_loss(self, generated: Tensor, real: Tensor) -> Tensor:
        """Return the L1 distance to the real images, less `spread` times that between the two draws of each.

        The distance alone is lowest for a G that ignores its noise. The second term makes it an energy score.
        """
        distance = (generated - real).abs().mean()
        if not self._draws_twice(len(generated)):
            return distance
        first, second = generated.chunk(2)
        return distance - self.settings.spread * (first - second).abs().mean()

    def _generate(self, batch: Batch) -> Tensor:
        """Return standardised images [B, C, H, W] made for the batch's coarser images and labels."""
        noise = self.level_model.noise(len(batch.images), self._random.generator)
        band = self._call(self.level_model.generator, (noise, batch.low, batch.labels))
        if band.shape != batch.images.shape:
            shapes = f"{list(band.shape)}, not {list(batch.images.shape)}"
            raise ValueError(f"the generator of level {self.level} made {shapes}")
        return band if batch.low is None else batch.low + band

    def _augmented(self, batch: Batch) -> Batch:
        """Return the batch as D sees it, with the noise and the shifts that the settings ask for."""
        images, low, labels = batch
        random = self._random.generator
        # G cannot make a background exactly uniform, and a D that sees that looks at nothing else.
        if self.config.plain_backgrounds and self.settings.background_noise:
            noise = torch.empty_like(images).normal_(generator=random)
            images = images.add(noise, alpha=self.settings.background_noise)
        if self.settings.shift:
            if low is None:
                images = shifted(images, self.settings.shift, random)
            else:  # An image and its coarser version must move together.
                stacked = torch.cat([images, low], dim=1)
                images, low = shifted(stacked, self.settings.shift, random).chunk(2, dim=1)
        return Batch(images, low, labels)

    def _discriminate(self, batch: Batch, sync_gradients: bool = True) -> Tensor:
        """Return D's logits. Without `sync_gradients`, the backward pass expects no gradient of D from other ranks."""
        return self._call(self.discriminator, batch, sync_gradients)

    def _discriminate_each(self, real: Batch, generated: Batch) -> Sequence[Tensor]:
        """Return D's logits for each batch, without letting a norm mix the statistics of the two."""
        if self._is_native[self.discriminator] and len(real.images) == len(generated.images):
            # Native layers can keep two batches apart within one call.
            both = Batch.concatenated(self._augmented(real), self._augmented(generated))
            return self._call(self.discriminator, both, batches=2).chunk(2)
        return [self._discriminate(self._augmented(batch)) for batch in (real, generated)]

    def _call(
        self, net: nn.Module, arguments: Sequence[Tensor | None], sync_gradients: bool = True, batches: int = 1
    ) -> Tensor:
        """Call G or D with this level's random numbers and precision, and return the result in float32."""
        native = self._is_native[net]
        module = self._data_parallel[net] if sync_gradients else net
        # Native nets draw no random numbers, so they need not take turns at the default generator.
        randomness = nullcontext() if native else self._random.as_default()
        with randomness, precision.arithmetic(native, self._bfloat16, self.device, self.native_threads, batches):
            return module(*arguments).float()

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        """Move the exponential moving average of G's weights towards the current ones."""
        if self.average is not None:
            decay = min(self.settings.average, step / (step + _AVERAGE_WARMUP_STEPS))
            averaged, current = self._averaged_and_current
            torch_private.lerp_each_(averaged, current, 1 - decay)

    @functools.cached_property
    def _averaged_and_current(self) -> tuple[list[Tensor], list[Tensor]]:
        assert self.average is not None
        return _float_tensors(self.average), _float_tensors(self.level_model)


def _float_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
