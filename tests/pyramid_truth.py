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


def _apply(x, matrices, dims):
    x = x.double()
    for matrix, dim in zip(matrices, dims, strict=True):
        x = (x.movedim(dim, -1) @ torch.tensor(matrix, device=x.device).T).movedim(-1, dim)
    return x


def down(x, size=None, filter="binomial", dims=(-2, -1)):
    size = size or [(x.shape[dim] + 1) // 2 for dim in dims]
    return _apply(x, [reduce_matrix(filter, x.shape[dim], coarse) for dim, coarse in zip(dims, size)], dims)


def up(x, size, filter="binomial", dims=(-2, -1)):
    return _apply(x, [expand_matrix(filter, fine, x.shape[dim]) for dim, fine in zip(dims, size)], dims)


def laplacian(x, levels, filter="binomial", dims=(-2, -1)):
    bands = []
    for _ in range(levels):
        coarse = down(x, filter=filter, dims=dims)
        bands.append(x.double() - up(coarse, [x.shape[dim] for dim in dims], filter, dims))
        x = coarse
    return [*bands, x.double()]


def loss(pred, target, levels, weights=None, mask=None, filter="binomial", dims=(-2, -1), penalty=torch.abs):
    total, difference = 0, pred.double() - target.double()
    difference = difference if mask is None else torch.where(mask != 0, difference, 0)
    mask = None if mask is None else mask.expand_as(difference)
    for weight, band in zip(
        [1] * (levels + 1) if weights is None else weights, laplacian(difference, levels, filter, dims)
    ):
        share = torch.ones_like(band) if mask is None else mask
        total = total + weight * (share * penalty(band)).sum() / share.sum()
        mask = None if mask is None else down(mask, filter=filter, dims=dims)
    return total


FILTERS = [
    "binomial",
    "box",
    "linear",
    "lapgan",
    *[lf.Filter([1, 4, 6, 4, 1], border) for border in ("symmetric", "replicate", "zero")],
    lf.Filter([1, 3, 2]),
    lf.Filter([-1, 0, 9, 16, 9, 0, -1], "symmetric"),
    lf.Filter(np.hanning(21)[1:-1]),
]
