"""What a user can watch while a run trains: each level's log, its TensorBoard events, and grids of samples."""

import json
import os
from typing import Any

import torch

from lapgan_fast import files, image_output
from lapgan_fast.cascade import Cascade, real_pyramid
from lapgan_fast.data.images import Images
from lapgan_fast.level_model import Level, LevelSampler
from lapgan_fast.runs import Progress, Run

# The sizes of the grids, which are meant to fit on a screen.
_OVERVIEW_COLUMNS = 10
_MOST_OVERVIEW_CLASSES = 10
_OVERVIEW_ROWS_WITHOUT_CLASSES = 8
_SAMPLES_OF_A_SMALL_LEVEL, _SAMPLES_OF_A_LARGE_LEVEL = 24, 8
_LONGEST_SMALL_SIDE = 64
_COARSEST_COLUMNS = 6
_REFINER_COLUMNS = 12  # four samples, each between its coarse image and the real one


def overview(cascade: Cascade) -> Any:
    """Return a grid of samples from the whole cascade, with a row for each of its first classes."""
    classes = cascade.trained_classes[:_MOST_OVERVIEW_CLASSES]
    rows = len(classes) or _OVERVIEW_ROWS_WITHOUT_CLASSES
    labels = [name for name in classes for _ in range(_OVERVIEW_COLUMNS)] if classes else None
    samples = cascade.sample(rows * _OVERVIEW_COLUMNS, labels, seed=0)
    return image_output.grid(samples, _OVERVIEW_COLUMNS)


class Monitor:
    """Writes one level's log and grids, from the checkpoint that `progress` describes on."""

    def __init__(self, run: Run, level: int, progress: Progress, tensorboard: bool) -> None:
        self._run = run
        self._level = level
        self._board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(run.folder / "tensorboard" / f"level-{level}", purge_step=progress.step + 1)
        self._log_path = run.log(level)
        with files.writing(self._log_path):
            self._log = self._log_path.open("ab", buffering=0)
            # Lines past the checkpoint describe steps that will now be taken again, and a power cut may tear a line.
            up_to_checkpoint = self._log_path.read_bytes()[: progress.log_bytes]
            progress.log_bytes = up_to_checkpoint.rfind(b"\n") + 1
            self._log.truncate(progress.log_bytes)

    def record(self, progress: Progress, values: dict[str, float]) -> None:
        """Append a line to the log, and note the log's new length in `progress`."""
        line = {"step": progress.step, "seconds": round(progress.seconds, 2)}
        line |= {name: round(value, 5) for name, value in values.items()}
        with files.writing(self._log_path):
            self._log.write(json.dumps(line).encode() + b"\n")
        progress.log_bytes = os.fstat(self._log.fileno()).st_size
        if self._board is not None:
            for name, value in values.items():
                self._board.add_scalar(name, value, progress.step)

    def flush(self) -> None:
        """Put the log on the disk. This must come before a checkpoint, which records the log's length."""
        with files.writing(self._log_path):
            os.fsync(self._log.fileno())

    def save_grid(self, level_model: Level, validation: Images, step: int) -> None:
        """Save samples from fixed noise. A refiner's stand between the real coarse image and the real fine one."""
        device = level_model.mean.device
        classes = level_model.config.classes
        is_small = max(level_model.spec.size) <= _LONGEST_SMALL_SIDE
        shown = validation.spread(_SAMPLES_OF_A_SMALL_LEVEL if is_small else _SAMPLES_OF_A_LARGE_LEVEL)
        labels = shown.label_tensor(device=device)
        if labels is None and classes:
            labels = torch.arange(len(shown), device=device) % len(classes)
        noise = level_model.noise(len(shown), torch.Generator().manual_seed(0))
        sampler = LevelSampler(level_model)

        if level_model.spec.coarsest:
            picture = image_output.grid(sampler(noise, None, labels), _COARSEST_COLUMNS)
        else:
            pyramid = real_pyramid(level_model.config, shown.tensor(device=device))
            real, coarse = pyramid[self._level : self._level + 2]
            triples = image_output.side_by_side([coarse, sampler(noise, coarse, labels), real])
            picture = image_output.grid(triples.flatten(0, 1), _REFINER_COLUMNS)
        folder = self._run.folder / "grids"
        folder.mkdir(exist_ok=True)
        image_output.save_picture(picture, folder / f"level-{self._level}-step-{step:07}.png")

    def close(self) -> None:
        self._log.close()
        if self._board is not None:
            self._board.close()
