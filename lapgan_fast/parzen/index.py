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
        """It keeps the codes for the backward pass, unless they are large."""
        small = samples.count * bound.code_bytes() <= tuning.MOST_KEPT_CODE_BYTES
        return Index(bound, encode(bound, samples.values, samples.device) if small else None)

    def codes_of(self, which: slice | Tensor, rows: Tensor) -> Codes:
        """The codes of these samples, whose values are `rows`."""
        return encode(self.bound, rows, rows.device) if self.codes is None else codes_of_rows(self.codes, which)


def encode(bound: Bound, rows: Tensor, device: torch.device) -> Codes:
    """The codes of at least one row, made on `device` a piece at a time."""
    # A GPU is idle between small launches, so its pieces are as large as copies to it may be.
    step = (tuning.ENCODED_VALUES if device.type == "cpu" else tuning.MOST_COPIED_VALUES) // rows.shape[1]
    first, *others = slices(len(rows), step)
    piece = bound.encode(rows[first].to(device))
    if not others:
        return piece
    codes = piece._make(values.new_empty(len(rows), *values.shape[1:]) for values in piece)
    for part in (first, *others):
        piece = piece if part is first else bound.encode(rows[part].to(device))
        for target, values in zip(codes, piece):
            target[part] = values
    return codes


def code_width(samples: SampleSet, queries: float) -> int:
    """The width of projected codes for so many queries, or zero where no width can repay its fitting."""
    if queries < tuning.LEAST_PROJECTED_QUERIES or samples.count < tuning.LEAST_PROJECTED_SAMPLES:
        return 0
    if samples.dimensions < tuning.LEAST_PROJECTED_DIMENSIONS or samples.backend.traits().only_streams:
        return 0
    affordable = max(width for width, least in tuning.CODE_WIDTHS.items() if min(queries, samples.count) >= least)
    useful = samples.dimensions // tuning.DIMENSIONS_PER_CODE_ENTRY // tuning.HEAD * tuning.HEAD
    return min(affordable, max(useful, min(tuning.CODE_WIDTHS)))


def fit_projection(samples: SampleSet, centre: Tensor, width: int) -> ProjectionBound:
    rows = samples.spaced(tuning.FITTED_PER_DIRECTION * width)
    return ProjectionBound.fit(samples.backend, rows, centre, width, samples.backend.traits().fit_iterations)


def quick_to_encode(bound: ProjectionBound) -> ProjectionBound:
    """For one call, where making codes takes much of the time. With integer products they are a little looser."""
    dimensions = len(bound.centre)
    in_range = tuning.LEAST_BYTE_PROJECTED_DIMENSIONS <= dimensions <= soundness.MOST_BYTE_DIMENSIONS
    return ByteProjectionBound.rounded(bound) if in_range and bound.backend.traits().integer_speedup else bound
