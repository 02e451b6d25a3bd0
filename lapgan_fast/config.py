"""The settings of a run. A preset, a user's TOML file and keyword arguments are layers of the same tables."""

import copy
import importlib.resources
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from lapgan_fast.pyramid import filters

Table = dict[str, Any]
Model = TypeVar("Model", bound=pydantic.BaseModel)

SMALLEST_SIDE, LARGEST_SIDE = 16, 256
_GROUPS = ("all", "coarsest", "refiner", "level")
# The settings that each net's weights depend on.
GENERATOR_SETTINGS = {"generator", "generator_width", "depth", "noise", "noise_size"}
DISCRIMINATOR_SETTINGS = {"discriminator", "discriminator_width", "depth"}

Side = Annotated[int, Field(ge=1, le=4096)]
Size = Annotated[
    tuple[Side, Side], pydantic.BeforeValidator(lambda size: (size, size) if isinstance(size, int) else size)
]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class _Strict(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class LevelSettings(_Strict, frozen=True):
    generator: str  # a name in nets.GENERATORS, or "custom"
    discriminator: str
    generator_width: Annotated[int, Field(ge=1, le=16384)] = 64
    discriminator_width: Annotated[int, Field(ge=1, le=16384)] = 64
    depth: Annotated[int, Field(ge=0, le=3)] = 0  # extra layers in the default preset's nets
    noise: Literal["normal", "uniform"] = "normal"
    noise_size: Annotated[int, Field(ge=1, le=16384)] = 100  # of the coarsest level; refiners take planes
    batch_size: Annotated[int, Field(ge=2, le=65536)] = 128
    # "paper": D sees half a batch of real and half of generated images together, then G a fresh batch.
    # "separate": D sees a real and a generated batch in separate passes, and G learns from that generated batch.
    schedule: Literal["separate", "paper"] = "separate"
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = 2e-4
    discriminator_pace: PositiveFloat = 1.0  # D's learning rate over G's
    betas: tuple[Fraction, Fraction] = (0.5, 0.999)
    l1: Annotated[float, Field(ge=0)] = 0.0  # the weight of a refiner's distance to the real band
    spread: Annotated[float, Field(ge=0, le=0.5)] = 0.0  # within that, the reward for two draws differing
    shift: Annotated[int, Field(ge=0, le=64)] = 0  # D sees each image moved at random by up to this many pixels
    coarse_noise: Fraction = 0.0  # the most noise on a refiner's coarse images, which readies it for generated ones
    background_noise: Fraction = 0.0  # on all that D sees, if the images have plain backgrounds
    average: Fraction = 0.0  # the decay of the average of G's weights that is sampled from; 0 for none
    # Above 0, the paper's rule picks the weights to sample from, by a Parzen score after each so many steps.
    validate_every: Annotated[int, Field(ge=0)] = 0
    share: PositiveFloat = 1.0  # of a budget in minutes


class Settings(_Strict, frozen=True):
    """The settings of the whole cascade. Sizes that are not given follow the data."""

    size: Size | None = None  # that images are loaded at
    channels: Literal[1, 3] | None = None
    crop: Size | None = None  # that the cascade makes
    crops: Literal["corners", "random"] = "random"
    mirror: bool = False
    sizes: tuple[Size, ...] | None = None  # of the coarser levels
    filter: Literal["binomial", "box", "linear", "lapgan"] = "binomial"
    pixels: Literal["centred", "per-channel", "per-position"] = "centred"  # how the nets' inputs are standardised
    conditional: bool = True
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    seed: Annotated[int, Field(ge=0)] = 0


class Role(NamedTuple):
    """What a level does. Its weights can serve a level of another cascade that has the same role."""

    size: tuple[int, int]
    coarsest: bool


class Config(Settings, frozen=True):
    """Everything that defines a run, with nothing left to follow the data."""

    size: Size
    channels: Literal[1, 3]
    crop: Size
    sizes: tuple[Size, ...]
    preset: str
    classes: tuple[str, ...]
    class_counts: tuple[Annotated[int, Field(ge=0)], ...]
    training_images: PositiveInt
    fingerprint: str  # of the training images
    plain_backgrounds: bool = False  # whether much of them is exactly uniform, as in digits, icons and product shots
    levels: tuple[LevelSettings, ...]  # fine to coarse

    @property
    def level_sizes(self) -> tuple[tuple[int, int], ...]:
        return self.crop, *self.sizes

    @property
    def picks_by_parzen(self) -> bool:
        return any(level.validate_every for level in self.levels)

    def role(self, index: int) -> Role:
        return Role(self.level_sizes[index], index == len(self.sizes))

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "Config":
        if not SMALLEST_SIDE <= min(self.crop) <= max(self.crop) <= LARGEST_SIDE:
            sides = f"{SMALLEST_SIDE} to {LARGEST_SIDE}"
            raise ValueError(f"images are {self.crop[0]}x{self.crop[1]}, but sides must be {sides}; set `size=`")
        if self.crop[0] > self.size[0] or self.crop[1] > self.size[1]:
            raise ValueError(f"a crop of {self.crop} does not fit in a size of {self.size}")
        if len(self.levels) != len(self.level_sizes) or len(self.classes) != len(self.class_counts):
            raise ValueError("the levels do not match the sizes, or the class counts the classes")
        for fine, coarse in zip(self.level_sizes, self.sizes):
            for pair in zip(fine, coarse):
                filters.check_sizes(filters.describe(self.filter)[0], *pair)
        return self


def validated(model: type[Model], values: Mapping[str, Any], source: str) -> Model:
    """pydantic's first complaint, in one line."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        message = "there is no such setting" if first["type"] == "extra_forbidden" else first["msg"]
        raise ValueError(": ".join(filter(None, [source, where, message.removeprefix("Value error, ")]))) from None


def presets() -> dict[str, Table]:
    return tomllib.loads(importlib.resources.files("lapgan_fast").joinpath("presets.toml").read_text())


class Inheritance(NamedTuple):
    """What a run's settings start from, in place of its preset's: its own stored ones, or its parent's."""

    config: Config
    levels: dict[Role, Table]


class Layers:
    """A preset under overrides. A later layer wins, even with a wider table than an earlier one's."""

    def __init__(self, preset: str, file: Path | None, overrides: Table) -> None:
        known = presets()
        if preset not in known:
            raise ValueError(f"preset must be one of {', '.join(known)}, not {preset!r}")
        self.preset, tables = preset, [known[preset]]
        while parent := tables[0].pop("extends", None):
            tables.insert(0, known[parent])
        try:
            tables += [] if file is None else [tomllib.loads(file.read_text(encoding="utf-8-sig"))]
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"{file} is not TOML in UTF-8: {error}") from error
        self.tables = [*tables, overrides]
        self._preset_tables = len(self.tables) - 1 - (file is not None)
        self._inherited: Inheritance | None = None
        for table in self.tables:
            groups = [table.get(name, {}) for name in _GROUPS]
            if not all(isinstance(group, dict) for group in groups) or not all(
                isinstance(g, dict) for g in groups[3].values()
            ):
                raise ValueError("settings: all, coarsest, refiner and level.K must be tables")
        self.settings = validated(Settings, _of_the_cascade(self.tables), "settings")
        self._level(0, 2, {}), self._level(1, 2, {})  # A typo should not wait for the data to load.
        if self.settings.size:  # Nor should a size that no cascade can have.
            self.resolve((3, *self.settings.size), classes=[], class_counts=[], training_images=1, fingerprint="")

    def continuing(self, inherited: Inheritance) -> "Layers":
        """With these settings between the preset's, which may have changed since, and the user's."""
        layers, given = copy.copy(self), _of_the_cascade(self.tables[self._preset_tables :])
        values = inherited.config.model_dump(include=set(Settings.model_fields))
        if any(key in given and getattr(self.settings, key) != values[key] for key in ("size", "crop")):
            # The other sizes follow the new one. A margin for crops stays in proportion.
            sides = zip(self.settings.size or values["size"], values["crop"], values["size"]) if "size" in given else []
            values |= {"crop": tuple(side * kept // old for side, kept, old in sides) or None, "sizes": None}
        layers._inherited, layers.settings = inherited, validated(Settings, values | given, "settings")
        return layers

    def _level(self, index: int, count: int, inherited: Table) -> LevelSettings:
        values: Table = {}
        for position, table in enumerate(self.tables):
            values |= inherited if position == self._preset_tables else {}
            values |= {key: value for key, value in table.items() if key in LevelSettings.model_fields}
            values |= table.get("all", {}) | table.get("coarsest" if index == count - 1 else "refiner", {})
            values |= {str(key): level for key, level in table.get("level", {}).items()}.get(str(index), {})
        return validated(LevelSettings, values, "settings")

    def _coarser_sizes(self, crop: tuple[int, int]) -> tuple[tuple[int, int], ...]:
        if self.settings.sizes is not None:
            return self.settings.sizes
        if self._inherited is None:
            return _halvings(crop)
        return _down_to(crop, self._inherited.config.level_sizes, self.settings.filter in filters.ANY_RATIO)

    def resolve(self, shape: tuple[int, int, int], **facts: Any) -> Config:
        """For images of `shape` (C, H, W). `facts` are the fields of Config that describe the data."""
        crop = self.settings.crop or shape[1:]
        sizes, stored = self._coarser_sizes(crop), self._inherited.levels if self._inherited else {}
        roles = [Role(size, index == len(sizes)) for index, size in enumerate((crop, *sizes))]
        levels = [self._level(index, len(roles), stored.get(role, {})) for index, role in enumerate(roles)]
        named = {str(key) for table in self.tables for key in table.get("level", {})}
        if unknown := named - set(map(str, range(len(levels)))):
            raise ValueError(f"settings: there is no level {unknown.pop()}, only 0 to {len(sizes)}")
        found = {"size": shape[1:], "channels": shape[0], "crop": crop, "sizes": sizes, "levels": levels}
        values = (
            self.settings.model_dump() | found | facts | {"preset": self.preset, "conditional": bool(facts["classes"])}
        )
        return validated(Config, values, f"preset {self.preset}")


def _of_the_cascade(tables: list[Table]) -> Table:
    of_levels = (*_GROUPS, *LevelSettings.model_fields)
    return {key: value for table in tables for key, value in table.items() if key not in of_levels}


def _down_to(size: tuple[int, int], known: tuple[tuple[int, int], ...], any_ratio: bool) -> tuple[tuple[int, int], ...]:
    """Coarser sizes that lead from `size` to as many of the known ones as can be, halving until one is in reach."""
    smaller = tuple(other for other in known if other != size and other[0] <= size[0] and other[1] <= size[1])
    if not smaller:
        return () if size in known or len(known) == 1 else _halvings(size)
    half = _half(size)
    if smaller[0] == half or (any_ratio and smaller[0][0] >= half[0] and smaller[0][1] >= half[1]):
        return smaller
    return (half, *_down_to(half, known, any_ratio)) if max(half) > SMALLEST_SIDE else (half,)


def _half(size: tuple[int, int]) -> tuple[int, int]:
    return (size[0] + 1) // 2, (size[1] + 1) // 2


def _halvings(size: tuple[int, int]) -> tuple[tuple[int, int], ...]:
    """At least one, and on until the longer side is at most 16."""
    half = _half(size)
    return (half, *_halvings(half)) if max(half) > SMALLEST_SIDE else (half,)
