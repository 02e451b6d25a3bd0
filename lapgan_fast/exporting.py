"""`lf.export`: a run as one ONNX model, or as a small run folder for sharing."""

import json
import os
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from lapgan_fast import files, nets, outputs, runs
from lapgan_fast.cascade import Cascade
from lapgan_fast.config import Config
from lapgan_fast.data.loader import NAMES
from lapgan_fast.runs import Progress, Run, Weights

ONNX_FORMAT = 1
_EXAMPLE_BATCH = 2  # The exporter would take a batch of one for a fixed size.


def export(
    run: str | os.PathLike[str] | None,
    out: str | os.PathLike[str],
    *,
    weights: runs.Choice = "best",
    generator: nets.Factory | None = None,
) -> None:
    """Write a run, or with None the shipped model, to a file that ends in .onnx or else to a new folder.

    The ONNX model takes each level's noise, and int64 `labels` [n] if the run has classes. It gives `images`
    [n, C, H, W] in [0, 1]. The folder is a run with only what sampling needs, in float16.
    """
    source, target = Run(runs.folder_of(run)), Path(out).expanduser()
    config = source.read()[0]
    outputs.check(target, run_folders=[source.folder])
    chosen = source.sampled_weights(config, weights)
    if untrained := [index for index in range(len(config.levels)) if index not in chosen]:
        raise ValueError(f"level {untrained[0]} of {source.folder} is not trained yet; run the training command again")
    if target.suffix.lower() != ".onnx" and target.exists() and (target.is_file() or any(target.iterdir())):
        raise FileExistsError(f"{target} is not an empty folder; choose a new one, or a name that ends in .onnx")
    with files.writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    if target.suffix.lower() == ".onnx":
        _write_onnx(runs.assemble(source, config, chosen, generator), target)
    else:
        _write_folder(source, config, chosen, target)


def _halved(tensor: Tensor) -> Tensor:
    """In float16, unless it has values beyond that type's range."""
    return tensor.half() if tensor.is_floating_point() and tensor.half().isfinite().all() else tensor


def _write_folder(source: Run, config: Config, weights: dict[int, Weights], target: Path) -> None:
    target = target.resolve()
    packed, origin = Run(files.partial_path(target)), source.read()[1].get("source")
    with files.writing(target):
        try:
            packed.folder.mkdir()
            packed.write(config, {"source": origin} if origin in NAMES else {})  # Any other is a path on this machine.
            for index, level in weights.items():
                trained = source.progress(index)
                tensors = {f"current.{name}": _halved(tensor) for name, tensor in level.items()}
                packed.save(index, tensors, replace(Progress(), step=trained.step, seconds=trained.seconds))
            packed.folder.replace(target)
        finally:
            shutil.rmtree(packed.folder, ignore_errors=True)


class _Sampler(nn.Module):
    def __init__(self, cascade: Cascade) -> None:
        super().__init__()
        self.cascade = cascade

    def forward(self, inputs: list[Tensor]) -> Tensor:
        noises, labels = inputs[: len(self.cascade.levels)], inputs[-1] if self.cascade.classes else None
        return self.cascade(noises, labels)[0].clamp(0, 1)


def _write_onnx(cascade: Cascade, target: Path) -> None:
    import onnx
    import onnxscript  # noqa: F401 (torch's exporter needs it, and this error names the extra)

    levels = [cascade.level(index) for index in range(len(cascade.levels))]
    inputs = {
        f"noise_{index}": torch.zeros(_EXAMPLE_BATCH, *level.spec.noise_shape) for index, level in enumerate(levels)
    }
    noises = {name: level.settings.noise for name, level in zip(inputs, levels)}
    if cascade.classes:
        inputs["labels"] = torch.zeros(_EXAMPLE_BATCH, dtype=torch.int64)
    batch = torch.export.Dim("n")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # They are about the exporter's own internals.
        program = torch.onnx.export(
            _Sampler(cascade).eval(),
            ([*inputs.values()],),
            input_names=[*inputs],
            output_names=["images"],
            dynamic_shapes=([{0: batch}] * len(inputs),),
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # The exporter notes where each part came from in the source, with the paths of this machine.
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.value_info, *model.graph.initializer):
        part.ClearField("metadata_props")
    about = {
        "format": ONNX_FORMAT,
        "noise": noises,
        "classes": cascade.classes,
        "class_counts": cascade.config.class_counts,
    }
    onnx.helper.set_model_props(model, {"lapgan_fast": json.dumps(about)})
    with files.replacing(target) as partial:
        onnx.save(model, partial, format="protobuf")
