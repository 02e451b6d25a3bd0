"""`lf.export`: a run as one ONNX model, or as a small run folder for sharing."""

import json
import os
import shutil
import warnings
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
    """Write a run as one ONNX model, or as a small run folder for sharing.

    - `run` is a run folder whose levels are all trained, or None for the shipped model.
    - `out` is a file name that ends in `.onnx`, or else a folder that is new or empty.
    - `weights` is `"best"` or `"last"`, as in `lf.load`.
    - `generator` is the factory of your own generators, if the run has them and `out` is an ONNX file.

    The ONNX model needs the `export` extra. Its inputs are each level's noise, named `noise_0`, `noise_1` and so on,
    and int64 `labels` `[n]` if the run has classes. Its output is `images`, float32 `[n, C, H, W]` in [0, 1].

    The folder is a run that has only the settings and the generators, in float16. `lf.load` reads it, and `init=` can
    start from it.
    """
    source = Run(runs.folder_of(run))
    target = Path(out).expanduser()
    config, _ = source.read()
    outputs.check(target, run_folders=[source.folder])
    by_level = source.sampled_weights(config, weights)
    for level in range(len(config.levels)):
        if level not in by_level:
            raise ValueError(source.not_trained(level))
    is_onnx = target.suffix.lower() == ".onnx"
    if not is_onnx and target.exists() and (target.is_file() or any(target.iterdir())):
        raise FileExistsError(f"{target} is not an empty folder; choose a new one, or a name that ends in .onnx")
    with files.writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    if is_onnx:
        _write_onnx(runs.assemble(source, config, by_level, generator), target)
    else:
        _write_folder(source, config, by_level, target)


def _in_float16(tensor: Tensor) -> Tensor:
    """Return a float tensor in float16, unless it has values beyond that type's range."""
    return tensor.half() if tensor.is_floating_point() and tensor.half().isfinite().all() else tensor


def _write_folder(source: Run, config: Config, by_level: dict[int, Weights], target: Path) -> None:
    """The folder is written under another name and then renamed, so a failure leaves no half of a run."""
    target = target.resolve()
    partial = Run(files.partial_path(target))
    data_source = source.read()[1].get("source")
    # Only the name of a built-in data set is passed on. Any other source is a path on the user's machine.
    origin = {"source": data_source} if data_source in NAMES else {}
    with files.writing(target):
        try:
            partial.folder.mkdir()
            partial.write(config, origin)
            for level, weights in by_level.items():
                trained = source.progress(level)
                tensors = {f"current.{name}": _in_float16(tensor) for name, tensor in weights.items()}
                partial.save(level, tensors, Progress(step=trained.step, seconds=trained.seconds))
            partial.folder.replace(target)
        finally:
            shutil.rmtree(partial.folder, ignore_errors=True)


class _OnnxModel(nn.Module):
    def __init__(self, cascade: Cascade) -> None:
        super().__init__()
        self.cascade = cascade

    def forward(self, inputs: list[Tensor]) -> Tensor:
        noises = inputs[: len(self.cascade.levels)]
        labels = inputs[-1] if self.cascade.classes else None
        return self.cascade(noises, labels)[0].clamp(0, 1)


def _write_onnx(cascade: Cascade, target: Path) -> None:
    import onnx
    import onnxscript  # noqa: F401 (torch's exporter needs it, and this error names the extra)

    inputs, noise_kinds = {}, {}
    for level in range(len(cascade.levels)):
        level_model = cascade.level_model(level)
        inputs[f"noise_{level}"] = torch.zeros(_EXAMPLE_BATCH, *level_model.spec.noise_shape)
        noise_kinds[f"noise_{level}"] = level_model.settings.noise
    if cascade.classes:
        inputs["labels"] = torch.zeros(_EXAMPLE_BATCH, dtype=torch.int64)
    batch = torch.export.Dim("n")
    # The exporter's warnings are about its own internals.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            _OnnxModel(cascade).eval(),
            ([*inputs.values()],),
            input_names=[*inputs],
            output_names=["images"],
            dynamic_shapes=([{0: batch}] * len(inputs),),
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # The exporter notes where each part came from in the source, with the paths of the user's machine.
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.value_info, *model.graph.initializer):
        part.ClearField("metadata_props")
    about = {
        "format": ONNX_FORMAT,
        "noise": noise_kinds,
        "classes": cascade.classes,
        "class_counts": cascade.config.class_counts,
    }
    onnx.helper.set_model_props(model, {"lapgan_fast": json.dumps(about)})
    with files.replacing(target) as partial:
        onnx.save(model, partial, format="protobuf")
