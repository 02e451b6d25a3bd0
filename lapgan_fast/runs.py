"""The run folder: run.json, and one safetensors checkpoint per level. Neither can run code."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lapgan_fast import files, nets
from lapgan_fast.cascade import Cascade, Level
from lapgan_fast.config import Config, validated

FORMAT = 1
SHIPPED = Path(__file__).with_name("shipped")


@dataclass
class Progress:
    """What a checkpoint records besides tensors."""

    step: int = 0
    seconds: float = 0.0
    sampled: str = "current"  # the copy of the level that sampling uses: current, average or best
    best_score: float | None = None
    log_bytes: int = 0  # of the level's statistics that belong to this checkpoint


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
        path, metadata = self.checkpoint(index), json.dumps({"format": FORMAT, **asdict(progress)})
        packed = {
            name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        try:
            with files.replacing(path) as partial:
                partial.write_bytes(safetensors.torch.save(packed, {"lapgan_fast": metadata}))
        except OSError as error:
            raise OSError(f"{error}; the last checkpoint is intact") from error

    def restore(self, index: int, only_sampled: bool = False) -> tuple[dict[str, dict[str, Tensor]], Progress]:
        """A checkpoint's tensors, grouped by the first part of their names."""
        path, groups = self.checkpoint(index), {}  # type: ignore[var-annotated]
        if not path.exists():
            raise FileNotFoundError(
                f"level {index} of {self.folder} is not trained yet; run the training command again"
            )
        try:
            # By its descriptor, because safetensors refuses a path that is not UTF-8.
            with path.open("rb") as opened, safetensors.safe_open(f"/dev/fd/{opened.fileno()}", "pt") as file:
                fields = json.loads(file.metadata()["lapgan_fast"])
                _check_format(fields.pop("format"), path)
                progress = Progress(**fields)
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    group, _, rest = name.partition(".")
                    if group == progress.sampled or not only_sampled:
                        groups.setdefault(group, {})[rest] = file.get_tensor(name)
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        return groups, progress

    def is_packed(self, index: int) -> bool:
        """Whether a level's checkpoint has only what sampling needs."""
        return len(self.restore(index)[0]) == 1


def load_weights(module: torch.nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit this run's nets: {str(error).splitlines()[1].strip()}") from error


def load(
    run: str | os.PathLike[str] | None = None,
    *,
    device: torch.device | str | None = None,
    generator: nets.Factory | None = None,
) -> Cascade:
    """The cascade of a run folder, by default the shipped CIFAR-10 model, on the GPU if there is one.

    A run with its own generators needs their factory.
    """
    folder = Run(SHIPPED if run is None else run)
    config, levels = folder.read()[0], []
    for index in range(len(config.levels)):
        groups, progress = folder.restore(index, only_sampled=True)
        with torch.random.fork_rng([]):  # Initialising weights must not disturb the caller's random numbers.
            levels.append(Level(config, index, generator))
        load_weights(levels[-1], groups.get(progress.sampled, {}), folder.checkpoint(index))
    # The layout in which our convolutions read their weights. A user's own nets stay as they were built.
    for level in levels:
        if level.settings.generator != "custom":
            level.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Cascade(config, levels).to(default_device(device))
