"""Starting a new run from another's weights."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from lapgan_fast import nets, runs, terminal
from lapgan_fast.cascade import derived_seed, net_spec
from lapgan_fast.config import DISCRIMINATOR_SETTINGS, GENERATOR_SETTINGS, Config, Inheritance, Layers
from lapgan_fast.nets.spec import Spec
from lapgan_fast.runs import Progress, Run, Weights
from lapgan_fast.training.randomness import seed_default

_IN_A_LEVEL = "generator."  # what comes before the names of a generator's tensors


def name_of(run: str | os.PathLike[str]) -> str:
    """As a child's run.json records it."""
    folder = runs.folder_of(run)
    return runs.SHIPPED_NAME if folder == runs.SHIPPED else str(folder.expanduser().resolve())


class Parent:
    """The run that a new one starts from."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.run = Run(runs.folder_of(name))
        self.config = self.run.read()[0]
        self.name = name_of(name)
        self._trained = [index for index in range(len(self.config.levels)) if self.run.checkpoint(index).exists()]
        if not self._trained:
            raise ValueError(f"{self.run.folder} has no weights yet to start from")

    @functools.cached_property
    def _is_packed(self) -> bool:
        return any(self.run.is_packed(index) for index in self._trained)

    @property
    def preset(self) -> str:
        """A packed run has no discriminators, and new ones need settings that let them catch up."""
        return "fine-tune" if self.config.preset in ("default", "large") and self._is_packed else self.config.preset

    def inherited(self, layers: Layers) -> Layers:
        """Under the parent's own preset a level keeps all its settings, and under another only its generator's."""
        kept = None if layers.preset == self.config.preset else GENERATOR_SETTINGS
        levels = {
            self.config.role(index): self.config.levels[index].model_dump(include=kept) for index in self._trained
        }
        # Whether there are classes follows the new data.
        return layers.continuing(Inheritance(self.config.model_copy(update={"conditional": True}), levels))

    def matches(self, config: Config) -> dict[int, int]:
        """For each level of the new run that fits one of ours, that level."""
        ours = {self.config.role(index): index for index in self._trained}
        found = {index: ours[config.role(index)] for index in range(len(config.levels)) if config.role(index) in ours}
        if config.channels != self.config.channels or config.pixels != self.config.pixels:
            raise ValueError(f"a run that starts from {self.name} must keep its channels and pixels settings")
        if not found:
            theirs, our_sizes = (_sizes(some.level_sizes) for some in (config, self.config))
            raise ValueError(f"no level of {self.name} ({our_sizes}) fits the new run ({theirs}); change `size=`")
        for index, old in found.items():
            before, after = (
                level.model_dump(include=GENERATOR_SETTINGS)
                for level in (self.config.levels[old], config.levels[index])
            )
            if changed := [key for key in before if before[key] != after[key]]:
                was = f"{changed[0]} was {before[changed[0]]}"
                raise ValueError(f"level {index} must keep its generator's shape to start from {self.name}: {was}")
        return found

    def _adapted(self, weights: Weights, index: int, build: nets.Factory, spec: Spec, config: Config) -> Weights:
        """A net of our level `index` for the new run. A user's own net may have changed since, so it is checked."""
        as_it_was = build(replace(spec, classes=len(self.config.classes)))
        runs.load_weights(as_it_was, weights, self.run.checkpoint(index))
        return _with_classes(weights, build, spec, self.config.classes, config.classes)

    def seed_checkpoints(
        self,
        run: Run,
        config: Config,
        factories: tuple[nets.Factory | None, nets.Factory | None],
        afresh: Sequence[int],
    ) -> None:
        """Write our weights as step 0 of each level that fits, has no checkpoint yet, and is not to start afresh."""
        generators = self.run.sampled_weights(self.config)
        matches = {index: old for index, old in self.matches(config).items() if index not in afresh}
        for index, old in matches.items():
            if run.checkpoint(index).exists():
                continue
            seed_default(torch.device("cpu"), derived_seed(config.seed, index))
            settings = config.levels[index]
            spec = net_spec(config, index, settings.generator_width)
            build = nets.find(nets.GENERATORS, settings.generator, spec, factories[0])
            own = {
                key.removeprefix(_IN_A_LEVEL): value
                for key, value in generators[old].items()
                if key.startswith(_IN_A_LEVEL)
            }
            moved = self._adapted(own, old, build, spec, config)
            tensors = {f"current.{_IN_A_LEVEL}{key}": value for key, value in moved.items()}
            tensors |= {f"current.{key}": generators[old][key].float() for key in ("mean", "deviation")}

            discriminator = self.run.restore(old)[0].get("discriminator")
            shapes = [some.model_dump(include=DISCRIMINATOR_SETTINGS) for some in (settings, self.config.levels[old])]
            if discriminator and shapes[0] == shapes[1]:
                spec = net_spec(config, index, settings.discriminator_width)
                build = nets.find(nets.DISCRIMINATORS, settings.discriminator, spec, factories[1])
                moved = self._adapted(discriminator, old, build, spec, config)
                tensors |= {f"discriminator.{key}": value for key, value in moved.items()}
            run.save(index, tensors, Progress())
        new = [size for index, size in enumerate(config.level_sizes) if index not in matches]
        kept = _sizes([config.level_sizes[index] for index in matches])
        terminal.note(f"From {self.name}: the levels of {kept}" + (f". New: {_sizes(new)}" if new else ""))


def _sizes(sizes: Sequence[tuple[int, int]]) -> str:
    return ", ".join(f"{height}x{width}" for height, width in sizes)


def _with_classes(
    weights: Weights, build: Callable[[Spec], nn.Module], spec: Spec, old: Sequence[str], new: Sequence[str]
) -> Weights:
    """A net's weights for the classes `new`, from those for the classes `old`.

    A class keeps its weights by name, and a new one starts as the mean of the old ones. Nets have their classes last
    along whichever axis of a tensor grows with them.
    """
    fresh = build(spec).state_dict()
    if tuple(old) == tuple(new):
        return {key: weights[key].to(value.dtype) for key, value in fresh.items()}
    with_one_more = build(replace(spec, classes=len(new) + 1)).state_dict()
    moved = {}
    for key, value in fresh.items():
        if key not in weights:  # Only nets with classes have it.
            moved[key] = value
            continue
        source = weights[key].to(value.dtype)
        grows = [axis for axis, sides in enumerate(zip(value.shape, with_one_more[key].shape)) if sides[0] != sides[1]]
        if old and new and grows:
            source = _reordered(source, grows[0], old, new)
        moved[key] = _fitted(source, value.shape)
    return moved


def _reordered(weights: Tensor, axis: int, old: Sequence[str], new: Sequence[str]) -> Tensor:
    others, classes = weights.movedim(axis, 0).tensor_split([weights.shape[axis] - len(old)])
    rows = [classes[old.index(name)] if name in old else classes.mean(0) for name in new]
    return torch.cat([others, torch.stack(rows)]).movedim(0, axis)


def _fitted(weights: Tensor, shape: torch.Size) -> Tensor:
    """Inputs that came with having classes are cut off, or start at zero."""
    common = tuple(slice(min(sides)) for sides in zip(weights.shape, shape))
    fitted = weights.new_zeros(shape)
    fitted[common] = weights[common]
    return fitted
