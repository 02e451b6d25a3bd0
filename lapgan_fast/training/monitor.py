"""What a user can watch while a run trains: statistics, loss curves and fixed-seed grids."""

import json
import os
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from lapgan_fast import export, files
from lapgan_fast.cascade import Cascade, Level
from lapgan_fast.data.images import Images
from lapgan_fast.runs import Progress, Run


def overview(cascade: Cascade) -> Any:
    """A grid of samples with a row for each of the first ten classes."""
    rows = min(len(cascade.classes), 10) or 8
    labels = [row for row in range(rows) for _ in range(10)] if cascade.classes else None
    return export.grid(cascade.sample(rows * 10, labels, seed=0), 10)


class Monitor:
    def __init__(self, run: Run, index: int, progress: Progress, tensorboard: bool) -> None:
        self.run, self.index, self.board = run, index, None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(run.folder / "tensorboard" / f"level-{index}", purge_step=progress.step + 1)
        self.file = run.log(index).open("ab", buffering=0)
        # Lines past the checkpoint describe steps that will now be taken again.
        self.file.truncate(min(progress.log_bytes, run.log(index).stat().st_size))

    def record(self, progress: Progress, values: dict[str, float]) -> None:
        line = {"step": progress.step, "seconds": round(progress.seconds, 2)} | {
            k: round(v, 5) for k, v in values.items()
        }
        self.file.write(json.dumps(line).encode() + b"\n")
        progress.log_bytes = os.fstat(self.file.fileno()).st_size
        if self.board is not None:
            for name, value in values.items():
                self.board.add_scalar(name, value, progress.step)

    def draw(self, level: Level, validation: Images, step: int) -> None:
        """The level from fixed noise; for a refiner, as columns of real coarse, generated and real."""
        cascade, some = Cascade(level.config, [level]), validation.spread(24 if max(level.spec.size) <= 64 else 8)
        real, labels = cascade.pyramid(some.tensor(device=cascade.device)), some.label_tensor(device=cascade.device)
        if labels is None and cascade.classes:
            labels = torch.arange(len(some), device=cascade.device) % len(cascade.classes)
        coarse: Tensor | None = None if level.spec.coarsest else real[self.index + 1]
        with torch.no_grad():
            made = level(level.noise(len(some), torch.Generator().manual_seed(0)), coarse, labels)
        shown = made if coarse is None else export.side_by_side([coarse, made, real[self.index]]).flatten(0, 1)
        (self.run.folder / "grids").mkdir(exist_ok=True)
        picture = export.grid(shown, 6 if coarse is None else 12)
        export.save_picture(picture, self.run.folder / "grids" / f"level-{self.index}-step-{step:07}.png")

    def close(self) -> None:
        self.file.close()
        if self.board is not None:
            self.board.close()


def plot_losses(run: Run, sizes: tuple[tuple[int, int], ...]) -> None:
    figure = Figure(figsize=(4 * len(sizes), 3), layout="constrained")
    for index, (axes, size) in enumerate(zip(figure.subplots(1, len(sizes), squeeze=False)[0], sizes)):
        text = run.log(index).read_text() if run.log(index).exists() else ""
        lines = [json.loads(line) for line in text.split("\n")[:-1]]  # Another rank may be in mid-line.
        lines = [line for line in lines if "generator" in line]
        for name in ("discriminator", "generator"):
            axes.plot([line["step"] for line in lines], [line[name] for line in lines], label=name)
        axes.set(title=f"level {index}: {size[0]}x{size[1]}", xlabel="step", ylabel="loss")
        axes.legend()
    with files.replacing(run.folder / "losses.png") as partial:
        figure.savefig(partial)
