"""The settings of a run. A preset, a user's TOML file and keyword arguments are layers of the same tables."""

import copy
import importlib.resources
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from lapgan_fast.pyramid import filters

Table = dict[str, Any]
Model = TypeVar("Model", bound=pydantic.BaseModel)

SMALLEST_SIDE, LARGEST_SIDE = 16, 256
_GROUPS = ("all", "coarsest", "refiner", "level")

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
    validate_every: Annotated[int, Field(ge=0)] = 0  # steps between Parzen scores that pick the best G; 0 for the last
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

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "Config":
        if not SMALLEST_SIDE <= min(self.crop) <= max(self.crop) <= LARGEST_SIDE:
            sides = f"{SMALLEST_SIDE} to {LARGEST_SIDE}"
            raise ValueError(f"images are {self.crop[0]}x{self.crop[1]}, but sides must be {sides}; set --size")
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
        self._preset_tables, self._stored = len(self.tables) - 1 - (file is not None), dict[int, LevelSettings]()
        for table in self.tables:
            groups = [table.get(name, {}) for name in _GROUPS]
            if not all(isinstance(group, dict) for group in groups) or not all(
                isinstance(g, dict) for g in groups[3].values()
            ):
                raise ValueError("settings: all, coarsest, refiner and level.K must be tables")
        own = {
            key: v
            for table in self.tables
            for key, v in table.items()
            if key not in (*_GROUPS, *LevelSettings.model_fields)
        }
        self.settings = validated(Settings, own, "settings")
        self.level(0, 2), self.level(1, 2)  # A typo should not wait for the data to load.
        if self.settings.size:  # Nor should a size that no cascade can have.
            self.resolve((3, *self.settings.size), classes=[], class_counts=[], training_images=1, fingerprint="")

    def resuming(self, stored: dict[int, LevelSettings]) -> "Layers":
        """These levels start from their stored settings instead of the preset, which may have changed since."""
        layers = copy.copy(self)
        layers._stored = stored
        return layers

    def level(self, index: int, count: int) -> LevelSettings:
        values = self._stored[index].model_dump() if index in self._stored else {}
        for table in self.tables[self._preset_tables if values else 0 :]:
            values |= {key: value for key, value in table.items() if key in LevelSettings.model_fields}
            values |= table.get("all", {}) | table.get("coarsest" if index == count - 1 else "refiner", {})
            values |= {str(key): level for key, level in table.get("level", {}).items()}.get(str(index), {})
        return validated(LevelSettings, values, "settings")

    def resolve(self, shape: tuple[int, int, int], **facts: Any) -> Config:
        """For images of `shape` (C, H, W). `facts` are the fields of Config that describe the data."""
        crop = self.settings.crop or shape[1:]
        sizes = _halvings(crop) if self.settings.sizes is None else self.settings.sizes
        levels = [self.level(index, len(sizes) + 1) for index in range(len(sizes) + 1)]
        named = {str(key) for table in self.tables for key in table.get("level", {})}
        if unknown := named - set(map(str, range(len(levels)))):
            raise ValueError(f"settings: there is no level {unknown.pop()}, only 0 to {len(sizes)}")
        found = {"size": shape[1:], "channels": shape[0], "crop": crop, "sizes": sizes, "levels": levels}
        values = (
            self.settings.model_dump() | found | facts | {"preset": self.preset, "conditional": bool(facts["classes"])}
        )
        return validated(Config, values, f"preset {self.preset}")


def _halvings(size: tuple[int, int]) -> tuple[tuple[int, int], ...]:
    """At least one, and on until the longer side is at most 16."""
    half = ((size[0] + 1) // 2, (size[1] + 1) // 2)
    return (half, *_halvings(half)) if max(half) > 16 else (half,)
