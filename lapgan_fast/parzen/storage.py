"""A prepared `Parzen` in a file. It is a safetensors file, so loading it runs no code.

Format 1 has the tensor `samples`. If they were prepared it also has `centre`, `basis`, and the codes `head`, `tail` and
`norm`. Each tensor NAME comes with `NAME.keys` and `NAME.checksums`. The metadata holds a JSON header with `format`,
`axes` and `columns`, and for prepared samples `spread` and `code_rounding`.
"""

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
    samples: Tensor  # [N, ...]: the user's samples, permuted by `axes`
    axes: list[int]
    columns: list[str] | None  # their names, if the samples came as a DataFrame
    prepared: Prepared | None


def _as_rows(values: Tensor) -> Tensor:
    return values.reshape(len(values), values.shape[1:].numel())


def save(path: Path, stored: Stored) -> None:
    """Write the file, which replaces any earlier one only once it is complete."""
    import safetensors.torch

    tensors = {"samples": stored.samples}
    header: dict[str, object] = {"format": FORMAT, "axes": stored.axes, "columns": stored.columns}
    if stored.prepared is not None:
        statistics = stored.prepared.statistics
        bound, codes = stored.prepared.index
        assert isinstance(bound, ProjectionBound) and codes is not None
        tensors |= {"centre": statistics.centre, "basis": bound.basis, **codes._asdict()}
        header |= {"spread": statistics.spread, "code_rounding": bound.backend.traits().code_rounding}
    tensors = {name: values.detach().cpu().contiguous() for name, values in tensors.items()}
    # Damaged codes would silently rule out the wrong pairs.
    for name, values in list(tensors.items()):
        keys = checksum_keys(_as_rows(values))
        tensors[f"{name}.keys"] = keys
        tensors[f"{name}.checksums"] = cpu.checksums(_as_rows(values), keys)
    with files.replacing(path) as partial:
        # safetensors makes a file that only its owner can read. This finds the mode that the user's umask asks for.
        partial.touch()
        mode = partial.stat().st_mode
        try:
            safetensors.torch.save_file(tensors, partial, {_HEADER: json.dumps(header)})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(mode)


def load(path: Path, device: torch.device, backend: Backend) -> Stored:
    """Read and check a file. The samples stay in it, mapped into memory, and their index moves to the device."""
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            if header["format"] != FORMAT:
                raise ValueError(f"{path} has format {header['format']}, and this lapgan_fast reads format {FORMAT}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        _require_checksums(path, tensors)
        prepared = None
        # Codes cover the rounding of the back end that made them, so one that rounds more must make its own.
        if "basis" in tensors and header["code_rounding"] >= backend.traits().code_rounding:
            centre = tensors["centre"].to(device)
            bound = ProjectionBound(backend, centre, tensors["basis"].to(device))
            codes = ProjectedCodes._make(tensors[name].to(device) for name in ProjectedCodes._fields)
            prepared = Prepared(Statistics(centre, header["spread"], fits_float32=True), Index(bound, codes))
        return Stored(tensors["samples"], header["axes"], header["columns"], prepared)
    except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved Parzen") from error


def _require_checksums(path: Path, tensors: dict[str, Tensor]) -> None:
    for name, values in tensors.items():
        if name.endswith((".keys", ".checksums")):
            continue
        checksums = cpu.checksums(_as_rows(values), tensors[f"{name}.keys"])
        if not torch.equal(checksums, tensors[f"{name}.checksums"]):
            raise ValueError(f"{path} is damaged: its {name} have changed since they were saved")
