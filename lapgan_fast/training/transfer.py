"""Starting a new run, the child, from the settings and weights of another, its parent."""

import os
from collections.abc import Sequence
from dataclasses import replace

import torch

from lapgan_fast import nets, runs, terminal
from lapgan_fast.config import DISCRIMINATOR_SETTINGS, GENERATOR_SETTINGS, Config, Inheritance, Layers
from lapgan_fast.level_model import net_spec
from lapgan_fast.nets.spec import Spec
from lapgan_fast.noise import derived_seed
from lapgan_fast.runs import Progress, Run, Weights
from lapgan_fast.training.class_weights import with_classes
from lapgan_fast.training.randomness import seed_default

_GENERATOR_PREFIX = "generator."  # of the generator's tensors, among the weights of a Level


def name_of(run: str | os.PathLike[str]) -> str:
    """Return the name under which a child's run.json records this parent."""
    folder = runs.folder_of(run)
    return runs.SHIPPED_NAME if folder == runs.SHIPPED else str(folder.expanduser().resolve())


class Parent:
    """The run that a new one starts from."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.run = Run(runs.folder_of(name))
        self.config, _ = self.run.read()
        self.name = name_of(name)
        self._trained_levels = [level for level in self.run.trained_levels() if level < len(self.config.levels)]
        if not self._trained_levels:
            raise ValueError(f"{self.run.folder} has no weights yet to start from")

    def child_preset(self) -> str:
        """Return the preset for a child that names none.

        An exported run has no discriminators, and new ones need the settings of "fine-tune" to catch up.
        """
        has_default_nets = self.config.preset in ("default", "large")
        if has_default_nets and any(self.run.has_only_generator(level) for level in self._trained_levels):
            return "fine-tune"
        return self.config.preset

    def inherited(self, layers: Layers) -> Layers:
        """Return the child's layers of settings, with the parent's among them.

        Under the parent's own preset a level keeps all its settings, and under another only its generator's.
        """
        kept = None if layers.preset == self.config.preset else GENERATOR_SETTINGS
        by_role = {
            self.config.role(level): self.config.levels[level].model_dump(include=kept)
            for level in self._trained_levels
        }
        config = self.config.model_copy(update={"conditional": True})  # The child has classes if its own data does.
        return layers.continuing(Inheritance(config, by_role))

    def matching_levels(self, child: Config) -> dict[int, int]:
        """Map the child's levels to the parent's levels of the same role. Raise if the child cannot start from them."""
        if child.channels != self.config.channels or child.pixels != self.config.pixels:
            raise ValueError(f"a run that starts from {self.name} must keep its channels and pixels settings")
        by_role = {self.config.role(level): level for level in self._trained_levels}
        child_roles = [child.role(level) for level in range(len(child.levels))]
        matches = {level: by_role[role] for level, role in enumerate(child_roles) if role in by_role}
        if not matches:
            raise ValueError(
                f"no level of {self.name} ({_sizes_text(self.config.level_sizes)}) fits the new run "
                f"({_sizes_text(child.level_sizes)}); change `size=`"
            )
        for level, parent_level in matches.items():
            for key, old_value in self.config.levels[parent_level].model_dump(include=GENERATOR_SETTINGS).items():
                if getattr(child.levels[level], key) != old_value:
                    raise ValueError(
                        f"level {level} must keep its generator's shape to start from {self.name}: "
                        f"{key} was {old_value}"
                    )
        return matches

    def write_first_checkpoints(
        self, run: Run, child: Config, factories: nets.Factories, afresh: Sequence[int]
    ) -> None:
        """Write the parent's weights as step 0 of each level that matches, has no checkpoint and is not in `afresh`."""
        sampled = self.run.sampled_weights(self.config)
        matches = {level: old for level, old in self.matching_levels(child).items() if level not in afresh}
        for level, parent_level in matches.items():
            if run.checkpoint(level).exists():
                continue
            seed_default(torch.device("cpu"), derived_seed(child.seed, level))  # for any weights that are new
            tensors = self._generator_tensors(sampled[parent_level], parent_level, child, level, factories.generator)
            tensors |= self._discriminator_tensors(parent_level, child, level, factories.discriminator)
            run.save(level, tensors, Progress())

        kept_sizes = [child.level_sizes[level] for level in matches]
        new_sizes = [size for level, size in enumerate(child.level_sizes) if level not in matches]
        note = f"From {self.name}: the levels of {_sizes_text(kept_sizes)}"
        terminal.note(f"{note}. New: {_sizes_text(new_sizes)}" if new_sizes else note)

    def _generator_tensors(
        self, weights: Weights, parent_level: int, child: Config, level: int, custom: nets.Factory | None
    ) -> Weights:
        """Return the group "current" of the child's checkpoint, from the `weights` of the parent's Level."""
        settings = child.levels[level]
        spec = net_spec(child, level, settings.generator_width)
        build = nets.find(nets.GENERATORS, settings.generator, spec, custom)
        generator = {
            name.removeprefix(_GENERATOR_PREFIX): tensor
            for name, tensor in weights.items()
            if name.startswith(_GENERATOR_PREFIX)
        }
        adapted = self._adapted(generator, parent_level, build, spec, child)
        tensors = {f"current.{_GENERATOR_PREFIX}{name}": tensor for name, tensor in adapted.items()}
        return tensors | {f"current.{name}": weights[name].float() for name in ("mean", "deviation")}

    def _discriminator_tensors(
        self, parent_level: int, child: Config, level: int, custom: nets.Factory | None
    ) -> Weights:
        """Return the group "discriminator" of the child's checkpoint, or nothing if the parent has none that fits."""
        settings = child.levels[level]
        groups, _ = self.run.restore(parent_level)
        old_shape = self.config.levels[parent_level].model_dump(include=DISCRIMINATOR_SETTINGS)
        if "discriminator" not in groups or settings.model_dump(include=DISCRIMINATOR_SETTINGS) != old_shape:
            return {}
        spec = net_spec(child, level, settings.discriminator_width)
        build = nets.find(nets.DISCRIMINATORS, settings.discriminator, spec, custom)
        adapted = self._adapted(groups["discriminator"], parent_level, build, spec, child)
        return {f"discriminator.{name}": tensor for name, tensor in adapted.items()}

    def _adapted(self, weights: Weights, parent_level: int, build: nets.Factory, spec: Spec, child: Config) -> Weights:
        """Return the weights of one of the parent's nets, adapted to the child's classes."""
        # A user's own net may have changed since the parent was trained. Loading the weights checks that they fit it.
        parents_net = build(replace(spec, classes=len(self.config.classes)))
        runs.load_weights(parents_net, weights, self.run.checkpoint(parent_level))
        return with_classes(weights, build, spec, self.config.classes, child.classes)


def _sizes_text(sizes: Sequence[tuple[int, int]]) -> str:
    return ", ".join(f"{height}x{width}" for height, width in sizes)
