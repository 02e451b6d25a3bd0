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

# The sides that a cascade can generate. Coarser levels are added until the longer side is at most SMALLEST_SIDE.
SMALLEST_SIDE, LARGEST_SIDE = 16, 256
# The tables of level settings. Each overrides those before it, and "level" holds a table for each level's number.
_LEVEL_TABLES = ("all", "coarsest", "refiner", "level")
# The settings that each net's weights depend on.
GENERATOR_SETTINGS = {"generator", "generator_width", "depth", "noise", "noise_size"}
DISCRIMINATOR_SETTINGS = {"discriminator", "discriminator_width", "depth"}

# The upper limits in this file are far above any sensible value, and are there to catch typing mistakes.
Side = Annotated[int, Field(ge=1, le=4096)]
Size = Annotated[
    tuple[Side, Side], pydantic.BeforeValidator(lambda size: (size, size) if isinstance(size, int) else size)
]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class _Strict(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class LevelSettings(_Strict, frozen=True):
    """The settings of one level. G is its generator and D its discriminator. docs/models.md explains each one."""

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
    spread: Annotated[float, Field(ge=0, le=0.5)] = 0.0  # the reward, within `l1`, for two draws that differ
    shift: Annotated[int, Field(ge=0, le=64)] = 0  # D sees each image moved at random by up to this many pixels
    coarse_noise: Fraction = 0.0  # the strongest noise that training adds to a refiner's coarse images
    background_noise: Fraction = 0.0  # the deviation of noise on D's input, if the backgrounds are plain
    average: Fraction = 0.0  # the decay of the average of G's weights that is sampled from; 0 for none
    # Above 0, the paper's rule picks the weights to sample from, by a Parzen score after each so many steps.
    validate_every: Annotated[int, Field(ge=0)] = 0
    share: PositiveFloat = 1.0  # this level's weight when the cores and the minutes are divided


class Settings(_Strict, frozen=True):
    """The settings of the whole cascade. Sizes that are not given follow the data."""

    size: Size | None = None  # the size that images are loaded at
    channels: Literal[1, 3] | None = None
    crop: Size | None = None  # the size that the cascade generates
    crops: Literal["corners", "random"] = "random"
    mirror: bool = False
    sizes: tuple[Size, ...] | None = None  # the sizes of levels 1, 2 and so on
    filter: str = "binomial"
    pixels: Literal["centred", "per-channel", "per-position"] = "centred"  # how the nets' inputs are standardised
    conditional: bool = True
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    seed: Annotated[int, Field(ge=0)] = 0

    @pydantic.field_validator("filter")
    @classmethod
    def _is_named(cls, name: str) -> str:
        if name not in filters.NAMED:
            raise ValueError(f"it must be one of {', '.join(filters.NAMED)}, not {name!r}")
        return name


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
    def coarsest_level(self) -> int:
        return len(self.sizes)

    @property
    def picks_by_parzen(self) -> bool:
        """Whether the paper's rule picks the weights to sample from, in place of the validation score."""
        return any(settings.validate_every for settings in self.levels)

    def role(self, level: int) -> Role:
        return Role(self.level_sizes[level], coarsest=level == self.coarsest_level)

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
            for fine_side, coarse_side in zip(fine, coarse):
                filters.check_sizes(filters.describe(self.filter)[0], fine_side, coarse_side)
        return self


def validated(model: type[Model], values: Mapping[str, Any], source: str) -> Model:
    """Build `model` from the values, or raise pydantic's first complaint as one line that starts with `source`."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        message = "there is no such setting" if first["type"] == "extra_forbidden" else first["msg"]
        parts = [source, where, message.removeprefix("Value error, ")]
        raise ValueError(": ".join(part for part in parts if part)) from None


def presets() -> dict[str, Table]:
    return tomllib.loads(importlib.resources.files("lapgan_fast").joinpath("presets.toml").read_text())


class Inheritance(NamedTuple):
    """What a run's settings start from, in place of its preset's: its own stored ones, or its parent's."""

    config: Config
    levels: dict[Role, Table]


class Layers:
    """The tables that a run's settings come from. In rising order of precedence, they are:

    1. the preset, after any that it extends;
    2. the stored settings of the run or of its parent, after `continuing`;
    3. the user's TOML file, and then the keyword arguments.

    A later layer always wins, so a keyword argument for all levels overrides the preset's value for one level.
    """

    def __init__(self, preset: str, file: Path | None, overrides: Table) -> None:
        self.preset = preset
        self._preset_tables = _preset_tables(preset)
        self._user_tables = [overrides] if file is None else [_read_toml(file), overrides]
        self._inherited: Inheritance | None = None
        for table in self._user_tables:
            _require_level_tables(table)
        self.settings = validated(Settings, _cascade_values(self._preset_tables + self._user_tables), "settings")

        # A typing mistake, or a size that no cascade can have, should be reported before the data takes time to load.
        self._level_settings(level=0, coarsest=False, inherited={})
        self._level_settings(level=1, coarsest=True, inherited={})
        if self.settings.size:
            self.resolve((3, *self.settings.size), classes=[], class_counts=[], training_images=1, fingerprint="")

    def continuing(self, inherited: Inheritance) -> "Layers":
        """Return a copy with stored settings between the preset's, which may have changed since, and the user's."""
        given = _cascade_values(self._user_tables)
        stored = inherited.config.model_dump(include=set(Settings.model_fields))
        is_resized = any(key in given and getattr(self.settings, key) != stored[key] for key in ("size", "crop"))
        if is_resized:
            stored["sizes"] = None  # They will follow the new size.
            stored["crop"] = None
            if "size" in given:  # The crop keeps its share of each side.
                sides = zip(self.settings.size or inherited.config.size, inherited.config.crop, inherited.config.size)
                stored["crop"] = tuple(side * old_crop // old_side for side, old_crop, old_side in sides)
        layers = copy.copy(self)
        layers._inherited = inherited
        layers.settings = validated(Settings, stored | given, "settings")
        return layers

    def resolve(self, shape: tuple[int, int, int], **facts: Any) -> Config:
        """Return the whole configuration for images of `shape` (C, H, W).

        `facts` are the fields of Config that describe the data.
        """
        channels, size = shape[0], shape[1:]
        crop = self.settings.crop or size
        sizes = self._coarser_sizes(crop)
        inherited = self._inherited.levels if self._inherited else {}
        levels = []
        for level, level_size in enumerate((crop, *sizes)):
            role = Role(level_size, coarsest=level == len(sizes))
            levels.append(self._level_settings(level, role.coarsest, inherited.get(role, {})))

        named = {str(key) for table in self._preset_tables + self._user_tables for key in table.get("level", {})}
        if unknown := named - {str(level) for level in range(len(levels))}:
            raise ValueError(f"settings: there is no level {unknown.pop()}, only 0 to {len(sizes)}")
        values = self.settings.model_dump()
        values |= {"size": size, "channels": channels, "crop": crop, "sizes": sizes, "levels": levels}
        values |= facts | {"preset": self.preset, "conditional": bool(facts["classes"])}
        return validated(Config, values, f"preset {self.preset}")

    def _level_settings(self, level: int, coarsest: bool, inherited: Table) -> LevelSettings:
        values = _level_values(self._preset_tables, level, coarsest)
        values |= inherited
        values |= _level_values(self._user_tables, level, coarsest)
        return validated(LevelSettings, values, "settings")

    def _coarser_sizes(self, crop: tuple[int, int]) -> tuple[tuple[int, int], ...]:
        if self.settings.sizes is not None:
            return self.settings.sizes
        if self._inherited is None:
            return _halvings(crop)
        any_ratio = self.settings.filter in filters.ANY_RATIO
        return _down_to(crop, self._inherited.config.level_sizes, any_ratio)


def _preset_tables(preset: str) -> list[Table]:
    """Return the preset's table, after those of the presets that it extends."""
    known = presets()
    if preset not in known:
        raise ValueError(f"preset must be one of {', '.join(known)}, not {preset!r}")
    tables = [known[preset]]
    while extended := tables[0].pop("extends", None):
        tables.insert(0, known[extended])
    return tables


def _read_toml(file: Path) -> Table:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file} is not TOML in UTF-8: {error}") from error


def _require_level_tables(table: Table) -> None:
    are_tables = all(isinstance(table.get(name, {}), dict) for name in _LEVEL_TABLES)
    if not are_tables or not all(isinstance(inner, dict) for inner in table.get("level", {}).values()):
        raise ValueError("settings: all, coarsest, refiner and level.K must be tables")


def _cascade_values(tables: list[Table]) -> Table:
    """Merge what the tables say about the whole cascade."""
    level_keys = (*_LEVEL_TABLES, *LevelSettings.model_fields)
    return {key: value for table in tables for key, value in table.items() if key not in level_keys}


def _level_values(tables: list[Table], level: int, coarsest: bool) -> Table:
    """Merge what the tables say about one level. Within a table, the more specific entry wins."""
    values: Table = {}
    for table in tables:
        # A level's number is a string in TOML, and may be an int in a keyword argument.
        by_level = {str(key): inner for key, inner in table.get("level", {}).items()}
        values |= {key: value for key, value in table.items() if key in LevelSettings.model_fields}
        values |= table.get("all", {})
        values |= table.get("coarsest" if coarsest else "refiner", {})
        values |= by_level.get(str(level), {})
    return values


def _down_to(size: tuple[int, int], known: tuple[tuple[int, int], ...], any_ratio: bool) -> tuple[tuple[int, int], ...]:
    """Return coarser sizes that lead from `size` into a trained cascade's `known` sizes, to reuse its levels.

    The size is halved until a known one is a single step away. With `any_ratio`, the filter can also take a step of
    less than a halving.
    """
    smaller = tuple(other for other in known if other != size and _fits_in(other, size))
    if not smaller:
        return () if size in known or len(known) == 1 else _halvings(size)
    half = _half(size)
    if smaller[0] == half or (any_ratio and _fits_in(half, smaller[0])):
        return smaller
    if max(half) <= SMALLEST_SIDE:
        return (half,)
    return half, *_down_to(half, known, any_ratio)


def _fits_in(inner: tuple[int, int], outer: tuple[int, int]) -> bool:
    return inner[0] <= outer[0] and inner[1] <= outer[1]


def _half(size: tuple[int, int]) -> tuple[int, int]:
    return (size[0] + 1) // 2, (size[1] + 1) // 2


def _halvings(size: tuple[int, int]) -> tuple[tuple[int, int], ...]:
    """Halve the size at least once, and then until its longer side is at most SMALLEST_SIDE."""
    half = _half(size)
    return (half, *_halvings(half)) if max(half) > SMALLEST_SIDE else (half,)
