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
from lapgan_fast.cascade import Cascade, Level
from lapgan_fast.config import Config, validated

FORMAT = 1
SHIPPED_NAME = "shipped"
SHIPPED = Path(__file__).with_name(SHIPPED_NAME)

Weights = dict[str, Tensor]
Choice = Literal["best", "last"]  # of weights
Record = TypeVar("Record")


@dataclass
class Progress:
    """What a checkpoint records besides tensors."""

    step: int = 0
    seconds: float = 0.0
    sampled: str = "current"  # its last weights: current, average, or best by the paper's rule
    best_score: float | None = None
    log_bytes: int = 0  # of the level's statistics that belong to this checkpoint


@dataclass
class Best:
    """The weights that the validation score has picked."""

    weights: dict[int, Weights]  # by level; one that is being retrained is missing
    lowest_score: float  # of any weights so far
    images: str  # the fingerprints of the images behind that score


def folder_of(name: str | os.PathLike[str] | None) -> Path:
    """None is the shipped model, and so is its name, unless a folder has that name."""
    return SHIPPED if name is None or (str(name) == SHIPPED_NAME and not Path(name).exists()) else Path(name)


def default_device(device: torch.device | str | None = None) -> torch.device:
    """The GPU if there is one. "cuda" gets no index here, since under torchrun it means each rank's own."""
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
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.record = self.folder / "run.json"
        self.manifest = self.folder / "images.npz"
        self.retraining = self.folder / "retraining.json"  # exists while a retraining is unfinished
        self.best = self.folder / "best.safetensors"
        self.validation = self.folder / "validation.json"

    def checkpoint(self, index: int) -> Path:
        return self.folder / f"level-{index}.safetensors"

    def log(self, index: int) -> Path:
        return self.folder / f"level-{index}.jsonl"

    def read(self) -> tuple[Config, dict[str, Any]]:
        """The configuration, and where the data was: its source (a path or a name, or None), layout and range."""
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

    def save(self, index: int, tensors: dict[str, Tensor], progress: Progress) -> None:
        _write_tensors(self.checkpoint(index), tensors, asdict(progress))

    def restore(self, index: int, only_sampled: bool = False) -> tuple[dict[str, Weights], Progress]:
        """A checkpoint's tensors, grouped by the first part of their names."""
        return self._checkpoint(index, lambda group, fields: group == fields["sampled"] or not only_sampled)

    def progress(self, index: int) -> Progress:
        return self._checkpoint(index, lambda *_: False)[1] if self.checkpoint(index).exists() else Progress()

    def _checkpoint(self, index: int, wanted: Callable[..., bool]) -> tuple[dict[str, Weights], Progress]:
        if not (path := self.checkpoint(index)).exists():
            raise FileNotFoundError(
                f"level {index} of {self.folder} is not trained yet; run the training command again"
            )
        return _read_tensors(path, wanted, Progress)

    def last_weights(self, index: int) -> Weights:
        groups, progress = self.restore(index, only_sampled=True)
        return groups.get(progress.sampled, {})

    def save_best(self, best: Best) -> None:
        tensors = {f"{index}.{key}": value for index, level in best.weights.items() for key, value in level.items()}
        _write_tensors(self.best, tensors, {"lowest_score": best.lowest_score, "images": best.images})

    def read_best(self) -> Best | None:
        """Without the levels whose checkpoints have been set aside."""
        if not self.best.exists():
            return None
        groups, best = _read_tensors(self.best, lambda *_: True, lambda **fields: Best({}, **fields))
        best.weights = {int(index): level for index, level in groups.items() if self.checkpoint(int(index)).exists()}
        return best

    def sampled_weights(self, config: Config, choice: Choice = "best") -> dict[int, Weights]:
        """Of each level that has any. Until the cascade has been scored, its last weights are the best."""
        if choice not in ("best", "last"):
            raise ValueError(f"weights must be best or last, not {choice!r}")
        best = None if choice == "last" or config.picks_by_parzen else self.read_best()
        weights = {} if best is None else best.weights
        trained = [index for index in range(len(config.levels)) if self.checkpoint(index).exists()]
        return {index: weights[index] if index in weights else self.last_weights(index) for index in trained}

    def way_on(self) -> str:
        """For a message that refuses to change this run."""
        return f"to build on its weights, train into a new folder with `init={str(self.folder)!r}`"

    def is_packed(self, index: int) -> bool:
        """Whether a level's checkpoint has only what sampling needs."""
        return len(self.restore(index)[0]) == 1


def _write_tensors(path: Path, tensors: dict[str, Tensor], fields: dict[str, Any]) -> None:
    metadata = json.dumps({"format": FORMAT, **fields})
    packed = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()
    }
    try:
        with files.replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(packed, {"lapgan_fast": metadata}))
    except OSError as error:
        raise OSError(f"{error}; the last checkpoint is intact") from error


def _read_tensors(
    path: Path, wanted: Callable[[str, dict[str, Any]], bool], record: Callable[..., Record]
) -> tuple[dict[str, Weights], Record]:
    """The wanted groups of tensors, by the first part of their names, and the record of the metadata's fields."""
    groups: dict[str, Weights] = {}
    try:
        # By its descriptor, because safetensors refuses a path that is not UTF-8.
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
        raise ValueError(f"{path} does not fit this run's nets: {str(error).splitlines()[1].strip()}") from error


class _NoDetail(nn.Module):
    """In place of a refiner that has no weights yet."""

    def forward(self, noise: Tensor, low: Tensor, labels: Tensor | None) -> Tensor:
        return torch.zeros_like(low)


def assemble(run: Run, config: Config, weights: dict[int, Weights], generator: nets.Factory | None) -> Cascade:
    """On the CPU. A level with no weights only enlarges."""
    levels = []
    for index in range(len(config.levels)):
        with torch.random.fork_rng([]):  # Initialising weights must not disturb the caller's random numbers.
            levels.append(level := Level(config, index, generator))
        if index in weights:
            load_weights(level, weights[index], run.checkpoint(index))
        else:
            level.generator = _NoDetail()
        # The layout in which our convolutions read their weights. A user's own nets stay as they were built.
        if level.settings.generator != "custom":
            level.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Cascade(config, levels)


def load(
    run: str | os.PathLike[str] | None = None,
    *,
    weights: Choice = "best",
    device: torch.device | str | None = None,
    generator: nets.Factory | None = None,
) -> Cascade:
    """The cascade of a run folder, by default the shipped CIFAR-10 model, on the GPU if there is one.

    `weights` are the best by the validation score, or the last. A run with its own generators needs their factory.
    """
    folder = Run(folder_of(run))
    config = folder.read()[0]
    found = folder.sampled_weights(config, weights)
    if (coarsest := len(config.sizes)) not in found:
        raise FileNotFoundError(
            f"level {coarsest} of {folder.folder} is not trained yet; run the training command again"
        )
    if missing := [str(index) for index in range(coarsest) if index not in found]:
        warnings.warn(
            f"level {' and '.join(missing)} of {folder.folder} is not trained yet, and only enlarges", stacklevel=2
        )
    return assemble(folder, config, found, generator).to(default_device(device))
