"""An index of the samples: a bound, and the samples' codes under it."""

from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast.parzen import soundness, tuning
from lapgan_fast.parzen.bounds import Bound, ByteProjectionBound, ProjectionBound
from lapgan_fast.parzen.jobs import Codes, codes_of_rows, slices
from lapgan_fast.parzen.samples import SampleSet


class Index(NamedTuple):
    bound: Bound
    codes: Codes | None  # of all samples, or None if they are made chunk by chunk and dropped

    @staticmethod
    def for_one_call(bound: Bound, samples: SampleSet) -> "Index":
        """Return an index that keeps the samples' codes for the backward pass, unless they are large."""
        is_small = samples.count * bound.code_bytes() <= tuning.MOST_KEPT_CODE_BYTES
        return Index(bound, encode(bound, samples.values, samples.device) if is_small else None)

    def codes_of(self, which: slice | Tensor, rows: Tensor) -> Codes:
        """Return the codes of the samples at `which`, whose values are `rows`."""
        return encode(self.bound, rows, rows.device) if self.codes is None else codes_of_rows(self.codes, which)


def encode(bound: Bound, rows: Tensor, device: torch.device) -> Codes:
    """Return the codes of rows [n, D], where n is at least one. They are made on `device` a piece at a time."""
    # A GPU is idle between small launches, so its pieces are as large as copies to it may be.
    piece_values = tuning.ENCODED_VALUES if device.type == "cpu" else tuning.MOST_COPIED_VALUES
    parts = slices(len(rows), piece_values // rows.shape[1])
    piece = bound.encode(rows[parts[0]].to(device))
    if len(parts) == 1:
        return piece
    codes = piece._make(values.new_empty(len(rows), *values.shape[1:]) for values in piece)
    for part in parts:
        if part.start > 0:
            piece = bound.encode(rows[part].to(device))
        for target, values in zip(codes, piece):
            target[part] = values
    return codes


def integer_speedup(samples: SampleSet) -> int:
    """Return how many times faster byte products are than float32's, or zero if these samples cannot use them."""
    return samples.traits.integer_speedup if samples.dimensions <= soundness.MOST_BYTE_DIMENSIONS else 0


def code_width(samples: SampleSet, queries: float) -> int:
    """Return the width of projected codes for so many queries, or zero where no width can repay its fitting."""
    if queries < tuning.LEAST_PROJECTED_QUERIES or samples.count < tuning.LEAST_PROJECTED_SAMPLES:
        return 0
    if samples.dimensions < tuning.LEAST_PROJECTED_DIMENSIONS or samples.traits.only_streams:
        return 0
    rows = min(queries, samples.count)
    affordable = max(width for width, least_rows in tuning.CODE_WIDTHS.items() if rows >= least_rows)
    useful = samples.dimensions // tuning.DIMENSIONS_PER_CODE_ENTRY
    useful -= useful % tuning.HEAD  # The loops take codes HEAD entries at a time.
    return min(affordable, max(useful, min(tuning.CODE_WIDTHS)))


def fit_projection(samples: SampleSet, centre: Tensor, width: int) -> ProjectionBound:
    """Fit a projection for codes of this width to some of the samples."""
    rows = samples.spaced(tuning.FITTED_PER_DIRECTION * width)
    return ProjectionBound.fit(samples.backend, rows, centre, width, samples.traits.fit_iterations)


def quick_to_encode(bound: ProjectionBound) -> ProjectionBound:
    """Return the form of a bound that suits a single call, where making the codes takes much of the time.

    For long rows that is the integer form, which is quicker to encode and a little looser.
    """
    dimensions = len(bound.centre)
    in_range = tuning.LEAST_BYTE_PROJECTED_DIMENSIONS <= dimensions <= soundness.MOST_BYTE_DIMENSIONS
    return ByteProjectionBound.rounded(bound) if in_range and bound.backend.traits().integer_speedup else bound
