"""`lapgan-fast parzen`: the log-likelihood of held-out images or features under any model's samples.

Each input has a role, which is "samples", "queries" or "validation".
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import files, outputs, ranks, runs, terminal
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.features import find_features, preferred_split
from lapgan_fast.data.images import Images, PixelRange, Size, spread_indices
from lapgan_fast.data.loader import load_images
from lapgan_fast.data.sources import ImageFormat
from lapgan_fast.evaluation.likelihood import Likelihood
from lapgan_fast.parzen import inputs, progress
from lapgan_fast.parzen.estimator import Parzen
from lapgan_fast.parzen.soundness import DEFAULT_TOL

# Sigma is chosen on at most this many validation rows. More would steady the choice and slow the search.
_MOST_VALIDATION_ROWS = 2000
# With no validation rows, it is chosen on one query in ten. Those are lost to the mean, so their limit is lower.
_TUNING_ONE_IN = 10
_MOST_TUNING_QUERIES = 1000
# Preparing takes a kilobyte for each sample. With more samples than this, each pass makes its own codes and drops them.
_MOST_PREPARED_SAMPLES = 2**18
# The values of the queries that share one pass over the samples. More need fewer passes and more memory.
_QUERY_CHUNK_VALUES = 2**25
# Samples that would take more than this share of a GPU's free memory stream to it from the host instead.
_MOST_GPU_SHARE = 1 / 4
# The split that each role takes from a source that has several.
_SPLIT_OF_ROLE = {"samples": "train", "queries": "test", "validation": "validation"}


@dataclass(frozen=True)
class _Inputs:
    """The rows of each role. A row of D features is held as an image of 1 x D x 1."""

    by_role: dict[str, Images]
    are_features: bool

    @property
    def white(self) -> int:
        """The value of white while scoring. Bytes are scored as they are, and the result is then moved to [0, 1]."""
        return 255 if all(rows.is_bytes for rows in self.by_role.values()) else 1

    def tensor(self, rows: Images, part: slice = slice(None)) -> Tensor:
        """Return some rows as [n, H, W, C], in the file's own memory if they can be scored as they are stored."""
        is_unit_float = rows.pixels.dtype.kind == "f" and rows.range == (0, 1) and rows.pixels.flags.c_contiguous
        if self.are_features or self.white == 255 or is_unit_float:
            return inputs.tensor(rows.pixels[rows.rows(part)], "the rows")
        return rows.tensor(part).permute(0, 2, 3, 1)

    def needs_no_copy(self, rows: Images) -> bool:
        """Return whether `tensor` gives a view of these rows, so that all of them can be taken at once."""
        return rows.chosen is None and np.shares_memory(self.tensor(rows, slice(1)).numpy(), rows.pixels[:1])


class _Tuning(NamedTuple):
    """What sigma is chosen on."""

    rows: Images | None  # None if sigma is given
    query_indices: np.ndarray  # the queries among those rows, which are left out of the mean
    description: str


def parzen(
    samples: str,
    queries: str,
    *,
    validation: str | None,
    sigma: float | None,
    size: Size | None,
    layout: str | None,
    pixel_range: PixelRange | None,
    query_range: PixelRange | None,
    as_json: bool,
    out: Path | None,
    device: str | None,
) -> None:
    """Print the mean log-likelihood of the queries, and save each one's in `out`.

    Under torchrun, each rank takes a share of the samples.
    """
    paths = {"samples": samples, "queries": queries}
    if validation:
        paths["validation"] = validation
    hints = dict.fromkeys(paths, Hints(layout, query_range, range_argument="query_range"))
    hints["samples"] = Hints(layout, pixel_range)
    _check_options(paths, sigma, out)

    data = _load(paths, size, hints)
    tuning = _choose_tuning_rows(data) if sigma is None else _Tuning(None, np.arange(0), "given")
    with ranks.process_group(runs.default_device(device)) as world:
        values, sigma = _log_likelihoods(data, sigma, tuning.rows, world)
    nan_rows = np.flatnonzero(np.isnan(values))
    if len(nan_rows):
        raise ValueError(f"row {nan_rows[0]} of {queries} has a value that is not finite")
    if world.rank != 0:
        return
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(out) as partial:
            np.save(partial, values)

    scored = torch.from_numpy(np.delete(values, tuning.query_indices))
    summary = Likelihood(scored, (sigma,)).summary() | {
        "sigma": sigma,
        "sigma_chosen_on": tuning.description,
        "samples": len(data.by_role["samples"]),
        "pixel_scale": "as stored" if data.are_features else "[0, 1]",
    }
    print(json.dumps(summary, indent=1) if as_json else _describe(summary, data, tuning))


def _check_options(paths: dict[str, str], sigma: float | None, out: Path | None) -> None:
    """Refuse bad options before any data is read."""
    if sigma is not None:
        if "validation" in paths:
            raise ValueError("give --sigma or --validation, not both")
        inputs.bandwidths(sigma, torch.device("cpu"), "sigma")
    if out is not None:
        if out.suffix != ".npy":
            raise ValueError(f"--out must be a .npy, not {out}")
        outputs.check(out, inputs=paths.values())


def _load(paths: dict[str, str], size: Size | None, hints: dict[str, Hints]) -> _Inputs:
    """Return the rows of each role. They must be all images or all features, and of one shape."""
    features = {role: splits for role, path in paths.items() if (splits := find_features(path))}
    if features:
        by_role = _feature_rows(paths, features, size, hints)
        shapes = {role: str(rows.shape[2]) for role, rows in by_role.items()}
    else:
        image_format = ImageFormat(size, exact=True)
        by_role = {
            role: load_images(paths[role], image_format, hints[role], prefer=_SPLIT_OF_ROLE[role]) for role in paths
        }
        shapes = {role: "x".join(map(str, rows.shape)) for role, rows in by_role.items()}
    for role, shape in shapes.items():
        if shape != shapes["samples"]:
            raise ValueError(
                f"the {'features' if features else 'images'} differ in shape: "
                f"{paths['samples']} has {shapes['samples']} and {paths[role]} has {shape}"
            )
    return _Inputs(by_role, are_features=bool(features))


def _feature_rows(
    paths: dict[str, str], features: dict[str, dict[str, np.ndarray]], size: Size | None, hints: dict[str, Hints]
) -> dict[str, Images]:
    """Return the rows of each role, given the splits of those roles that turned out to hold `features`."""
    for role, path in paths.items():
        if role not in features:
            load_images(path, ImageFormat(size), hints["queries"])  # If the file holds no images either, this says why.
            feature_path = paths[next(iter(features))]
            raise ValueError(f"{feature_path} holds features, but {path} holds images")
    if size or any(hint.layout or hint.pixel_range for hint in hints.values()):
        raise ValueError("features are scored as they are stored, so they take no size, layout or range")
    arrays = {role: preferred_split(features[role], _SPLIT_OF_ROLE[role], paths[role]) for role in paths}
    are_uint8 = [array.dtype == np.uint8 for array in arrays.values()]
    if any(are_uint8) and not all(are_uint8):
        raise ValueError("only some of the features are uint8; convert those, so that all have one scale")
    return {role: Images(array[:, None, :, None], range=(0, 1)) for role, array in arrays.items()}


def _choose_tuning_rows(data: _Inputs) -> _Tuning:
    if "validation" in data.by_role:
        rows = data.by_role["validation"].spread(_MOST_VALIDATION_ROWS)
        return _Tuning(rows, np.arange(0), f"the validation {'features' if data.are_features else 'images'}")
    queries = data.by_role["queries"]
    if len(queries) < 2:
        raise ValueError("one query is too few to choose sigma on; give --sigma or --validation")
    count = min(max(len(queries) // _TUNING_ONE_IN, 1), _MOST_TUNING_QUERIES)
    indices = spread_indices(len(queries), count)
    return _Tuning(queries.subset(indices), indices, f"{count} of the queries, left out of the mean")


def _estimator(data: _Inputs, world: ranks.World, many_passes: bool) -> Parzen:
    """Return the estimator over this rank's share of the samples. It is prepared if `many_passes` can repay that."""
    samples = data.by_role["samples"]
    if len(samples) < world.size:
        raise ValueError(f"{len(samples)} samples are too few for {world.size} processes")
    share = world.share(len(samples))
    if data.needs_no_copy(samples):
        values = data.tensor(samples, share)
    else:
        own_samples = samples.subset(np.arange(share.start, share.stop))
        parts = terminal.track(list(own_samples.parts()), "Reading")
        values = inputs.concatenated(data.tensor(own_samples, part) for part in parts)
    if world.device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(world.device)
        if values.nbytes < _MOST_GPU_SHARE * free_bytes:
            values = values.to(world.device)
    prepare = many_passes and len(values) <= _MOST_PREPARED_SAMPLES
    return Parzen(values, group=world.group, prepare=prepare, device=world.device)


def _log_likelihoods(
    data: _Inputs, sigma: float | None, tuning_rows: Images | None, world: ranks.World
) -> tuple[np.ndarray, float]:
    """Return each query's log-likelihood [M] and sigma, which is chosen on `tuning_rows` if it is None.

    Both are for pixels in [0, 1], whatever scale they were computed on.
    """
    queries = data.by_role["queries"]
    parts = list(queries.parts(_QUERY_CHUNK_VALUES))
    estimator = _estimator(data, world, many_passes=sigma is None or len(parts) > 1)
    with terminal.bars() as bars:
        if sigma is None:
            assert tuning_rows is not None
            task = bars.add_task("Choosing sigma", total=None)
            validation = data.tensor(tuning_rows).to(world.device)
            sigma = estimator.select_sigma(validation, tol=DEFAULT_TOL) / data.white
            bars.remove_task(task)
        task = bars.add_task("Scoring", total=len(queries) * len(estimator.samples))
        with progress.reported_to(lambda pairs: bars.advance(task, pairs)):
            chunks = (data.tensor(queries, part).to(world.device) for part in parts)
            values = [estimator.log_prob(chunk, sigma * data.white, tol=DEFAULT_TOL).cpu() for chunk in chunks]
    # Dividing each of D values by `white` multiplies a density by white^D.
    change_of_scale = math.prod(queries.shape) * math.log(data.white)
    return (torch.cat(values) + change_of_scale).numpy(), sigma


def _describe(summary: dict[str, Any], data: _Inputs, tuning: _Tuning) -> str:
    lines = [f"Mean log-likelihood {summary['mean']:.3f} nats (higher is better)"]
    if summary["deviation"] is not None:
        lines.append(
            f"Standard error {summary['standard_error']:.1f}; "
            f"standard deviation over the queries {summary['deviation']:.1f}"
        )
    scale = "features as stored" if data.are_features else "pixels in [0, 1]"
    lines.append(f"{summary['images']:,} queries, {summary['samples']:,} samples, {scale}")
    origin = "as given" if tuning.rows is None else f"chosen on {tuning.description}"
    lines.append(f"Sigma {summary['sigma']:.4g} ({origin})")
    return "\n".join(lines)
