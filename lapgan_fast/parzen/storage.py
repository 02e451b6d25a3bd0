"""A prepared `Parzen` in a file. It is a safetensors file, so loading it runs no code."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import files
from lapgan_fast.parzen import cpu
from lapgan_fast.parzen.backend import Backend
from lapgan_fast.parzen.bounds import ProjectionBound
from lapgan_fast.parzen.index import Index
from lapgan_fast.parzen.jobs import ProjectedCodes
from lapgan_fast.parzen.planner import Prepared
from lapgan_fast.parzen.preparation import checksum_keys
from lapgan_fast.parzen.samples import Statistics

FORMAT = 1
_HEADER = "lapgan_fast.Parzen"


class Stored(NamedTuple):
    samples: Tensor  # [N, ...], contiguous
    axes: list[int]  # The order in which these hold the axes of the user's samples.
    columns: list[str] | None  # if they came as a DataFrame
    prepared: Prepared | None


def _as_rows(values: Tensor) -> Tensor:
    return values.reshape(len(values), values.shape[1:].numel())


def save(path: Path, stored: Stored) -> None:
    import safetensors.torch

    tensors = {"samples": stored.samples}
    header: dict[str, object] = {"format": FORMAT, "axes": stored.axes, "columns": stored.columns}
    if stored.prepared is not None:
        statistics, (bound, codes) = stored.prepared
        assert isinstance(bound, ProjectionBound) and codes is not None
        tensors |= {"centre": statistics.centre, "basis": bound.basis, **codes._asdict()}
        header |= {"spread": statistics.spread, "code_rounding": bound.backend.traits().code_rounding}
    tensors = {name: values.detach().cpu().contiguous() for name, values in tensors.items()}
    # Damaged codes would silently rule out the wrong pairs.
    for name, values in list(tensors.items()):
        tensors[f"{name}.keys"] = keys = checksum_keys(_as_rows(values))
        tensors[f"{name}.checksums"] = cpu.checksums(_as_rows(values), keys)
    with files.replacing(path) as partial:
        try:
            safetensors.torch.save_file(tensors, partial, {_HEADER: json.dumps(header)})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def load(path: Path, device: torch.device, backend: Backend) -> Stored:
    """The samples stay in the file, which is mapped into memory. What is prepared of them moves to the device."""
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            if header["format"] != FORMAT:
                raise ValueError(f"{path} has format {header['format']}, and this lapgan_fast reads format {FORMAT}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        for name in [name for name in tensors if "." not in name]:
            found = cpu.checksums(_as_rows(tensors[name]), tensors[f"{name}.keys"])
            if not torch.equal(found, tensors[f"{name}.checksums"]):
                raise ValueError(f"{path} is damaged: its {name} have changed since they were saved")
        prepared = None
        # Codes cover the rounding of the back end that made them, so a coarser one makes its own.
        if "basis" in tensors and header["code_rounding"] >= backend.traits().code_rounding:
            centre, basis = tensors["centre"].to(device), tensors["basis"].to(device)
            codes = ProjectedCodes._make(tensors[name].to(device) for name in ProjectedCodes._fields)
            statistics = Statistics(centre, header["spread"], fits_float32=True)
            prepared = Prepared(statistics, Index(ProjectionBound(backend, centre, basis), codes))
        return Stored(tensors["samples"], header["axes"], header["columns"], prepared)
    except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved Parzen") from error
