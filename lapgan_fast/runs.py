"""The run folder: run.json, a safetensors checkpoint per level, and the best weights. None of it can run code."""

import json
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from lapgan_fast import files, nets
from lapgan_fast.cascade import Cascade
from lapgan_fast.config import Config, validated
from lapgan_fast.level_model import Level
from lapgan_fast.pyramid.ops import MAX_LEVELS

FORMAT = 1
SHIPPED_NAME = "shipped"
SHIPPED = Path(__file__).with_name(SHIPPED_NAME)

Weights = dict[str, Tensor]
Choice = Literal["best", "last"]  # which of a run's weights to sample from
Record = TypeVar("Record")


@dataclass
class Progress:
    """What a checkpoint records besides tensors."""

    step: int = 0
    seconds: float = 0.0
    sampled: str = "current"  # the group to sample from: "current", "average", or by the paper's rule "best"
    best_score: float | None = None  # the Parzen score of the group "best"
    log_bytes: int = 0  # the length of the level's log when the checkpoint was written


@dataclass
class Best:
    """The weights that the validation score has picked."""

    weights: dict[int, Weights]  # by level; one that is being retrained is missing
    lowest_score: float  # of any weights so far
    images: str  # the fingerprints of the images behind that score


def folder_of(name: str | os.PathLike[str] | None) -> Path:
    """Return the folder of a run. None means the shipped model, as does "shipped" unless a folder has that name."""
    return SHIPPED if name is None or (str(name) == SHIPPED_NAME and not Path(name).exists()) else Path(name)


def default_device(device: torch.device | str | None = None) -> torch.device:
    """Check the given device, or for None choose the GPU if there is one.

    "cuda" gets no index here, since under torchrun it means each rank's own GPU.
    """
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device} is not available: {str(error).splitlines()[0]}") from error
    return torch.device(device)


def _check_format(version: Any, path: Path) -> None:
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, and this version of lapgan_fast reads format {FORMAT}")


class Run:
    """The files of a run folder. The names of a checkpoint's tensors start with their group, such as "current."."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.record = self.folder / "run.json"
        self.manifest = self.folder / "images.npz"
        self.retraining = self.folder / "retraining.json"  # exists while a retraining is unfinished
        self.best = self.folder / "best.safetensors"
        self.validation = self.folder / "validation.json"

    def checkpoint(self, level: int) -> Path:
        return self.folder / f"level-{level}.safetensors"

    def log(self, level: int) -> Path:
        return self.folder / f"level-{level}.jsonl"

    def trained_levels(self) -> list[int]:
        """Return the levels that have a checkpoint."""
        return [level for level in range(MAX_LEVELS + 1) if self.checkpoint(level).exists()]

    def read(self) -> tuple[Config, dict[str, Any]]:
        """Return the configuration, and the record of the data that `run_data.origin` made."""
        if not self.record.is_file():
            raise FileNotFoundError(f"{self.folder} {'is not a run' if self.folder.exists() else 'does not exist'}")
        try:
            record = json.loads(self.record.read_bytes())
            version, config, data = record["format"], record.get("config"), record.get("data")
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self.record} is damaged, or is not from lapgan_fast") from error
        _check_format(version, self.record)
        return validated(Config, config, str(self.record)), data or {}

    def write(self, config: Config, data: dict[str, Any]) -> None:
        record = {"format": FORMAT, "config": config.model_dump(), "data": data}
        files.write_text(self.record, json.dumps(record, indent=1) + "\n")

    def save(self, level: int, tensors: dict[str, Tensor], progress: Progress) -> None:
        _write_tensors(self.checkpoint(level), tensors, asdict(progress))

    def restore(self, level: int) -> tuple[dict[str, Weights], Progress]:
        """Return a checkpoint's tensors by group, and its progress."""
        return self._read_checkpoint(level, wanted=lambda group, fields: True)

    def progress(self, level: int) -> Progress:
        """Return how far a level has trained, without reading its tensors."""
        if not self.checkpoint(level).exists():
            return Progress()
        return self._read_checkpoint(level, wanted=lambda group, fields: False)[1]

    def last_weights(self, level: int) -> Weights:
        """Return the weights of the level's model that its checkpoint marks for sampling."""
        groups, progress = self._read_checkpoint(level, wanted=lambda group, fields: group == fields["sampled"])
        return groups.get(progress.sampled, {})

    def _read_checkpoint(self, level: int, wanted: Callable[..., bool]) -> tuple[dict[str, Weights], Progress]:
        if not self.checkpoint(level).exists():
            raise FileNotFoundError(self.not_trained(level))
        return _read_tensors(self.checkpoint(level), wanted, record=Progress)

    def save_best(self, best: Best) -> None:
        tensors = {
            f"{level}.{name}": tensor for level, weights in best.weights.items() for name, tensor in weights.items()
        }
        _write_tensors(self.best, tensors, {"lowest_score": best.lowest_score, "images": best.images})

    def read_best(self) -> Best | None:
        """Return the best weights, if any are stored. A level whose checkpoint has been set aside is left out."""
        if not self.best.exists():
            return None
        groups, best = _read_tensors(
            self.best, wanted=lambda group, fields: True, record=lambda **fields: Best(weights={}, **fields)
        )
        for name, weights in groups.items():
            if self.checkpoint(int(name)).exists():
                best.weights[int(name)] = weights
        return best

    def sampled_weights(self, config: Config, choice: Choice = "best") -> dict[int, Weights]:
        """Return the weights to sample from, by trained level. The last weights stand in for best ones not yet kept."""
        if choice not in ("best", "last"):
            raise ValueError(f"weights must be best or last, not {choice!r}")
        best = None if choice == "last" or config.picks_by_parzen else self.read_best()
        kept = {} if best is None else best.weights
        trained = [level for level in range(len(config.levels)) if self.checkpoint(level).exists()]
        return {level: kept[level] if level in kept else self.last_weights(level) for level in trained}

    def not_trained(self, level: int) -> str:
        """Return the message for a level that has no checkpoint."""
        return f"level {level} of {self.folder} is not trained yet; run the training command again"

    def advice_to_use_init(self) -> str:
        """Return the end of a message that refuses to change this run."""
        return f"to build on its weights, train into a new folder with `init={str(self.folder)!r}`"

    def has_only_generator(self, level: int) -> bool:
        """Whether a level's checkpoint has only what sampling needs, as in an exported run."""
        groups, _ = self.restore(level)
        return len(groups) == 1


def _write_tensors(path: Path, tensors: dict[str, Tensor], fields: dict[str, Any]) -> None:
    metadata = json.dumps({"format": FORMAT, **fields})
    contiguous = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()
    }
    try:
        with files.replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(contiguous, {"lapgan_fast": metadata}))
    except OSError as error:
        raise OSError(f"{error}; the last checkpoint is intact") from error


def _read_tensors(
    path: Path, wanted: Callable[[str, dict[str, Any]], bool], record: Callable[..., Record]
) -> tuple[dict[str, Weights], Record]:
    """Return the groups of tensors for which `wanted(group, fields)` holds, and `record(**fields)`.

    `fields` is the file's metadata.
    """
    groups: dict[str, Weights] = {}
    try:
        # The file is named by its descriptor, because safetensors refuses a path that is not UTF-8.
        with path.open("rb") as opened, safetensors.safe_open(f"/dev/fd/{opened.fileno()}", "pt") as file:
            fields = json.loads(file.metadata()["lapgan_fast"])
            _check_format(fields.pop("format"), path)
            for name in file.keys():  # noqa: SIM118 (not a dict)
                group, _, rest = name.partition(".")
                if wanted(group, fields):
                    groups.setdefault(group, {})[rest] = file.get_tensor(name)
        return groups, record(**fields)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def load_weights(module: torch.nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        first_mismatch = str(error).splitlines()[1].strip()
        raise ValueError(f"{path} does not fit this run's nets: {first_mismatch}") from error


class _NoDetail(nn.Module):
    """Stands in for a refiner that has no weights yet."""

    def forward(self, noise: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        return torch.zeros_like(low)


def assemble(run: Run, config: Config, weights: dict[int, Weights], generator: nets.Factory | None) -> Cascade:
    """Build a cascade on the CPU from each level's weights. A level with no weights only enlarges."""
    level_models = []
    for level in range(len(config.levels)):
        with torch.random.fork_rng([]):  # Initialising weights must not disturb the caller's random numbers.
            level_model = Level(config, level, generator)
        if level in weights:
            load_weights(level_model, weights[level], run.checkpoint(level))
        else:
            level_model.generator = _NoDetail()
        # Our convolutions read their weights channels-last. A user's own nets stay as they were built.
        if level_model.settings.generator != "custom":
            level_model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        level_models.append(level_model)
    return Cascade(config, level_models)


def load(
    run: str | os.PathLike[str] | None = None,
    *,
    weights: Choice = "best",
    device: torch.device | str | None = None,
    generator: nets.Factory | None = None,
) -> Cascade:
    """Load a trained `Cascade` from a run folder.

    - `run` is a folder that `lf.train` or `lf.export` wrote. None or `"shipped"` is the CIFAR-10 model that comes with
      the package. A run can be loaded while it trains.
    - `weights` is `"best"` for the weights that the validation score picked, or `"last"` for the latest ones.
    - `device` is where the cascade goes. By default that is the GPU if there is one.
    - `generator` is needed if the run was trained with your own generators, because a run holds no code. Pass the same
      factory that `lf.train` got.

    If a refiner has no checkpoint yet, it only enlarges its images, and there is a warning. If the coarsest level has
    none, that is a `FileNotFoundError`.
    """
    stored = Run(folder_of(run))
    config, _ = stored.read()
    by_level = stored.sampled_weights(config, weights)
    if config.coarsest_level not in by_level:
        raise FileNotFoundError(stored.not_trained(config.coarsest_level))
    missing = " and ".join(str(level) for level in range(config.coarsest_level) if level not in by_level)
    if missing:
        warnings.warn(f"level {missing} of {stored.folder} is not trained yet, and only enlarges", stacklevel=2)
    return assemble(stored, config, by_level, generator).to(default_device(device))
