"""Pyramid steps in float64 from padding, convolution and resizing, with none of the library's tables."""

import numpy as np
import torch
from torch.nn.functional import interpolate

import lapgan_fast as lf

PAD_MODES = {"mirror": "reflect", "symmetric": "symmetric", "replicate": "edge", "zero": "constant"}
BINOMIAL = lf.Filter([1, 4, 6, 4, 1])


def _padded(x, reach, border):
    return np.pad(x, [(reach, reach), (0, 0)], PAD_MODES[border])


def _area(inputs, outputs):
    return np.eye(inputs).repeat(outputs, 0).reshape(outputs, inputs, inputs).mean(1)


def reduce_matrix(filter, fine, coarse):
    filter = BINOMIAL if filter == "binomial" else filter
    if isinstance(filter, str):
        return _area(fine, coarse)
    taps = np.array(filter.taps) / sum(filter.taps)
    padded = _padded(np.eye(fine), len(taps) // 2, filter.border)
    return np.stack([np.correlate(column, taps)[::2] for column in padded.T], 1)


def expand_matrix(filter, fine, coarse):
    filter = BINOMIAL if filter == "binomial" else filter
    if filter == "box":
        return _area(coarse, fine)
    if isinstance(filter, str):
        eye = torch.eye(coarse, dtype=torch.float64, device="cpu")[None]
        return interpolate(eye, fine, mode="linear", align_corners=filter == "lapgan")[0].T.numpy()
    taps, reach = np.array(filter.taps), len(filter.taps) // 2
    taps[0::2] /= taps[0::2].sum()
    taps[1::2] /= taps[1::2].sum()
    if filter.border == "mirror":
        stuffed = _padded(np.kron(np.eye(coarse), [[1], [0]]), reach, "mirror")
    else:
        stuffed = np.kron(_padded(np.eye(coarse), reach, filter.border), [[1], [0]])[reach:]
    return np.stack([np.convolve(column, taps, "valid")[:fine] for column in stuffed.T], 1)


def _apply(x, rows, columns):
    return torch.tensor(rows, device=x.device) @ x.double() @ torch.tensor(columns, device=x.device).T


def down(x, size=None, filter="binomial"):
    size = size or [(side + 1) // 2 for side in x.shape[-2:]]
    return _apply(x, *[reduce_matrix(filter, fine, coarse) for fine, coarse in zip(x.shape[-2:], size)])


def up(x, size, filter="binomial"):
    return _apply(x, *[expand_matrix(filter, fine, coarse) for fine, coarse in zip(size, x.shape[-2:])])


def laplacian(x, levels, filter="binomial"):
    bands = []
    for _ in range(levels):
        coarse = down(x, filter=filter)
        bands.append(x - up(coarse, x.shape[-2:], filter))
        x = coarse
    return [*bands, x.double()]
