"""`lapgan-fast parzen`"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import files, outputs, ranks, runs, terminal
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.features import find_features, preferred_split
from lapgan_fast.data.images import Images, spread_indices
from lapgan_fast.data.loader import load_images
from lapgan_fast.data.sources import Wanted
from lapgan_fast.evaluation.likelihood import Likelihood
from lapgan_fast.parzen import inputs, progress
from lapgan_fast.parzen.estimator import Parzen
from lapgan_fast.parzen.soundness import DEFAULT_TOL

MOST_TUNED_ON = 2000
# Preparing takes a kilobyte for each sample. With more samples than this, each pass makes its own codes and drops them.
_MOST_PREPARED = 2**18
_QUERY_VALUES = 2**25  # in one pass over the samples
_RESIDENT_SHARE = 1 / 4  # Samples that take more of a GPU's free memory stream to it from the host.
_SPLIT_OF_ROLE = {"samples": "train", "queries": "test", "validation": "validation"}


@dataclass(frozen=True)
class _Sets:
    """The samples, the queries and perhaps the validation rows. A row of features is held as an image of 1 x D x 1."""

    by_role: dict[str, Images]
    are_features: bool

    @property
    def white(self) -> int:
        """Bytes are scored as they lie on disk, and the result is then moved to the scale of [0, 1]."""
        are_bytes = all(rows.pixels.dtype == np.uint8 and rows.range == (0, 255) for rows in self.by_role.values())
        return 255 if are_bytes else 1

    def tensor(self, rows: Images, part: slice = slice(None)) -> Tensor:
        """[n, H, W, C]. It is the file's own memory wherever the values can be scored as they are stored."""
        is_unit_float = rows.pixels.dtype.kind == "f" and rows.range == (0, 1) and rows.pixels.flags.c_contiguous
        if self.are_features or self.white == 255 or is_unit_float:
            return inputs.tensor(rows.pixels[rows.rows(part)], "the rows")
        return rows.tensor(part).permute(0, 2, 3, 1)

    def is_mapped(self, rows: Images) -> bool:
        return rows.chosen is None and np.shares_memory(self.tensor(rows, slice(1)).numpy(), rows.pixels[:1])


def _load(paths: dict[str, str], size: tuple[int, int] | None, hints: dict[str, Hints]) -> _Sets:
    features = {role: splits for role, path in paths.items() if (splits := find_features(path))}
    if not features:
        wanted = Wanted(size, exact=True)
        sets = {role: load_images(path, wanted, hints[role], _SPLIT_OF_ROLE[role]) for role, path in paths.items()}
    elif others := [path for role, path in paths.items() if role not in features]:
        load_images(others[0], Wanted(size), hints["queries"])  # If the file is at fault, this says how.
        raise ValueError(f"{paths[next(iter(features))]} holds features, but {others[0]} holds images")
    elif size or any(given.layout or given.pixel_range for given in hints.values()):
        raise ValueError("features are scored as they are stored, so they take no size, layout or range")
    else:
        arrays = {role: preferred_split(features[role], _SPLIT_OF_ROLE[role], paths[role]) for role in paths}
        if len({array.dtype == np.uint8 for array in arrays.values()}) > 1:
            raise ValueError("only some of the features are uint8; convert those, so that all have one scale")
        sets = {role: Images(array[:, None, :, None], range=(0, 1)) for role, array in arrays.items()}

    def shape(role: str) -> str:
        return str(sets[role].shape[2]) if features else "x".join(map(str, sets[role].shape))

    for role in sets:
        if shape(role) != shape("samples"):
            found = f"{paths['samples']} has {shape('samples')} and {paths[role]} has {shape(role)}"
            raise ValueError(f"the {'features' if features else 'images'} differ in shape: {found}")
    return _Sets(sets, are_features=bool(features))


def _estimator(sets: _Sets, world: ranks.World, many_passes: bool) -> Parzen:
    """Of this rank's share of the samples."""
    samples = sets.by_role["samples"]
    if len(samples) < world.size:
        raise ValueError(f"{len(samples)} samples are too few for {world.size} processes")
    share = world.share(len(samples))
    if sets.is_mapped(samples):
        values = sets.tensor(samples, share)
    else:
        ours = samples.subset(np.arange(share.start, share.stop))
        values = inputs.concatenated(sets.tensor(ours, part) for part in terminal.track(list(ours.parts()), "Reading"))
    if world.device.type == "cuda" and values.nbytes < _RESIDENT_SHARE * torch.cuda.mem_get_info(world.device)[0]:
        values = values.to(world.device)
    prepare = many_passes and len(values) <= _MOST_PREPARED
    return Parzen(values, group=world.group, prepare=prepare, device=world.device)


def _tuning_rows(sets: _Sets) -> tuple[Images, np.ndarray, str]:
    """The rows to choose sigma on, the positions of those that are queries, and what to say of them."""
    if "validation" in sets.by_role:
        kind = "features" if sets.are_features else "images"
        return sets.by_role["validation"].spread(MOST_TUNED_ON), np.arange(0), f"the validation {kind}"
    queries = sets.by_role["queries"]
    if len(queries) < 2:
        raise ValueError("one query is too few to choose sigma on; give --sigma or --validation")
    count = min(max(len(queries) // 10, 1), MOST_TUNED_ON // 2)
    held = spread_indices(len(queries), count)
    return queries.subset(held), held, f"{count} of the queries, left out of the mean"


def _log_likelihoods(sets: _Sets, sigma: float | None, tuning: Images | None, world: ranks.World) -> Likelihood:
    queries = sets.by_role["queries"]
    parts = list(queries.parts(_QUERY_VALUES))
    estimator = _estimator(sets, world, many_passes=tuning is not None or len(parts) > 1)
    with terminal.bars() as bars:
        if sigma is None:
            assert tuning is not None
            task = bars.add_task("Choosing sigma", total=None)
            sigma = estimator.select_sigma(sets.tensor(tuning).to(world.device), tol=DEFAULT_TOL) / sets.white
            bars.remove_task(task)
        task = bars.add_task("Scoring", total=len(queries) * len(estimator.samples))
        with progress.reported_to(lambda pairs: bars.advance(task, pairs)):
            rows = (sets.tensor(queries, part).to(world.device) for part in parts)
            values = torch.cat([estimator.log_prob(x, sigma * sets.white, tol=DEFAULT_TOL).cpu() for x in rows])
    return Likelihood(values + math.prod(queries.shape) * math.log(sets.white), (sigma,))


def parzen(
    paths: dict[str, str],
    sigma: float | None,
    size: tuple[int, int] | None,
    hints: dict[str, Hints],
    as_json: bool,
    out: Path | None,
    device_name: str | None,
) -> None:
    """`paths` has the samples, the queries and perhaps the validation rows. Under torchrun, ranks share the samples."""
    if sigma is not None and "validation" in paths:
        raise ValueError("give --sigma or --validation, not both")
    if sigma is not None:
        inputs.bandwidths(sigma, torch.device("cpu"), "sigma")
    if out is not None:
        if out.suffix != ".npy":
            raise ValueError(f"--out must be a .npy, not {out}")
        outputs.check(out, paths.values())
    sets = _load(paths, size, hints)
    tuning, held, chosen_on = _tuning_rows(sets) if sigma is None else (None, np.arange(0), "given")
    with ranks.process_group(runs.default_device(device_name)) as world:
        found = _log_likelihoods(sets, sigma, tuning, world)
    if (spoiled := found.values.isnan().nonzero()).numel():
        raise ValueError(f"row {int(spoiled[0])} of {paths['queries']} has a value that is not finite")
    if world.rank != 0:
        return
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(out) as partial:
            np.save(partial, found.values.numpy())

    summary = Likelihood(torch.from_numpy(np.delete(found.values.numpy(), held)), found.sigmas).summary()
    summary |= {"sigma": found.sigmas[0], "sigma_chosen_on": chosen_on, "samples": len(sets.by_role["samples"])}
    summary["pixel_scale"] = "as stored" if sets.are_features else "[0, 1]"
    print(json.dumps(summary, indent=1) if as_json else _described(summary, sets.are_features))


def _described(summary: dict[str, Any], are_features: bool) -> str:
    spread = ""
    if summary["deviation"] is not None:
        spread = f", deviation {summary['deviation']:.1f}, standard error {summary['standard_error']:.1f}"
    scale = "features as stored" if are_features else "pixels in [0, 1]"
    return (
        f"Log-likelihood {summary['mean']:.3f} nats{spread}\n"
        f"{summary['images']:,} queries, {summary['samples']:,} samples, {scale}, "
        f"sigma {summary['sigma']:.4g} ({summary['sigma_chosen_on']})"
    )
