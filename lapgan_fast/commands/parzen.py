"""`lapgan-fast parzen`"""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lapgan_fast import files, outputs, runs, terminal
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import Images, spread_indices
from lapgan_fast.data.loader import load_images
from lapgan_fast.data.sources import Wanted
from lapgan_fast.evaluation.likelihood import Likelihood
from lapgan_fast.parzen import inputs
from lapgan_fast.parzen.estimator import Parzen

MOST_TUNED_ON = 2000


def _rows(images: Images, part: slice, device: torch.device, as_bytes: bool) -> Tensor:
    if as_bytes:
        return inputs.tensor(images.pixels[images.rows(part)], "images").to(device)
    return images.tensor(part, device).permute(0, 2, 3, 1)


def parzen(
    paths: dict[str, str],
    sigma: float | None,
    size: tuple[int, int] | None,
    hints: dict[str, Hints],
    as_json: bool,
    out: Path | None,
    device_name: str | None,
) -> None:
    """`paths` has the samples, the queries and perhaps the validation images."""
    if sigma is not None and "validation" in paths:
        raise ValueError("give --sigma or --validation, not both")
    if out is not None:
        if out.suffix != ".npy":
            raise ValueError(f"--out must be a .npy, not {out}")
        outputs.check(out, paths.values())
    device, splits = (
        runs.default_device(device_name),
        {"samples": "train", "queries": "test", "validation": "validation"},
    )
    if sigma is not None:
        inputs.bandwidths(sigma, device, "sigma")
    sets = {
        role: load_images(path, Wanted(size, exact=True), hints[role], splits[role]) for role, path in paths.items()
    }
    for role, images in sets.items():
        if images.shape != sets["samples"].shape:
            found = [f"{paths[name]} has " + "x".join(map(str, sets[name].shape)) for name in ("samples", role)]
            raise ValueError(f"the images differ in shape: {found[0]} and {found[1]}")

    # Bytes are scored as they lie on disk, and the result is moved to the scale of [0, 1].
    as_bytes = all(images.pixels.dtype == np.uint8 and images.range == (0, 255) for images in sets.values())
    white, samples, queries = 255 if as_bytes else 1, sets["samples"], sets["queries"]
    as_floats = samples.pixels.dtype.kind == "f" and samples.range == (0, 1) and samples.pixels.flags.c_contiguous
    if (as_bytes or as_floats) and samples.chosen is None:
        estimator = Parzen(inputs.tensor(samples.pixels, "samples").to(device))
    else:
        estimator = Parzen(
            _rows(samples, part, device, as_bytes) for part in terminal.track(list(samples.parts()), "Reading")
        )

    chosen_on, held_rows = "given", np.arange(0)
    if sigma is None:
        if "validation" in sets:
            tuning, chosen_on = sets["validation"].spread(MOST_TUNED_ON), "the validation images"
        elif len(queries) < 2:
            raise ValueError("one query is too few to choose sigma on; give --sigma or --validation")
        else:
            held = min(max(len(queries) // 10, 1), MOST_TUNED_ON // 2)
            held_rows = spread_indices(len(queries), held)
            tuning, chosen_on = queries.subset(held_rows), f"{held} of the queries, left out of the mean"
        sigma = estimator.select_sigma(_rows(tuning, slice(None), device, as_bytes), tol=1e-4) / white
    parts = terminal.track(list(queries.parts(2**23)), "Scoring")
    values = torch.cat(
        [estimator.log_prob(_rows(queries, part, device, as_bytes), sigma * white, tol=1e-4) for part in parts]
    )
    values = values.cpu() + np.prod(samples.shape) * np.log(white)
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(out) as partial:
            np.save(partial, values.numpy())

    values = torch.from_numpy(np.delete(values.numpy(), held_rows))
    summary = Likelihood(values, (sigma,)).summary()
    summary |= {"sigma": sigma, "sigma_chosen_on": chosen_on, "samples": len(samples), "pixel_scale": "[0, 1]"}
    if as_json:
        print(json.dumps(summary, indent=1))
        return
    spread = (
        f", deviation {summary['deviation']:.1f}, standard error {summary['standard_error']:.1f}"
        if len(values) > 1
        else ""
    )
    print(f"Log-likelihood {summary['mean']:.3f} nats{spread}")
    print(f"{len(values):,} queries, {len(samples):,} samples, pixels in [0, 1], sigma {sigma:.4g} ({chosen_on})")
