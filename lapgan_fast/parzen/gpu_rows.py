"""Products, distances and checksums of rows on a GPU. `backend.Backend` describes the functions that it names."""

from typing import NamedTuple

import torch
from torch import Tensor

from lapgan_fast import torch_private
from lapgan_fast.kernels import checksums as checksum_kernels
from lapgan_fast.kernels import distances, launch, products
from lapgan_fast.kernels.launch import cdiv
from lapgan_fast.parzen import reference, soundness
from lapgan_fast.parzen.backend import Product
from lapgan_fast.parzen.soundness import Rounding
from lapgan_fast.parzen.terms import concatenate

# The tile of one program of the product. It must fit in shared memory and spill no registers, as a test checks.
_PRODUCT = {"ROWS": 64, "COLUMNS": 128, "DEPTH": 32, "num_warps": 4, "num_stages": 3}
# In the kernels that walk along rows, one program takes this many values at a time.
_ROW_TILE = 1024
# Rows of up to _SHORT_ROW values are taken _NARROW_TILE values at a time, so that few lanes are idle.
_SHORT_ROW = 64
_NARROW_TILE = 16
# A product splits at most this many values of its left factor at once, which bounds the memory for their halves.
_MOST_SPLIT = 2**28
# Torch's integer product wants over 16 rows and multiples of 8, and cuBLAS is fastest on multiples of 16.
_BYTE_MULTIPLE = 32


def rounding(dtype: torch.dtype, dimensions: int) -> Rounding:
    if dtype == torch.float64:
        return soundness.chained_rounding(dimensions)
    return soundness.tensor_core_rounding(dimensions / _PRODUCT["DEPTH"])


class _Halves(NamedTuple):
    """Centred rows as the sums of two float16 parts. `products.split` describes the fields."""

    halves: Tensor
    scales: Tensor
    norms: Tensor


def _split(rows: Tensor, centre: Tensor | None) -> _Halves:
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    centre = None if centre is None else centre.float()
    count, depth = rows.shape
    padded_depth = cdiv(depth, _PRODUCT["DEPTH"]) * _PRODUCT["DEPTH"]
    out = _Halves(
        halves=rows.new_empty(count, 2, padded_depth, dtype=torch.float16),
        scales=rows.new_empty(count, dtype=torch.float32),
        norms=rows.new_empty(count, dtype=torch.float64),
    )
    height, width = row_tile(depth, widest=1024)
    arguments = (rows, centre, *out, count, depth, padded_depth, rows.stride(0))
    launch.launch(products.split, cdiv(count, height), rows.device, *arguments, ROWS=height, DEPTH=width)
    return out


def product(left: Tensor, centre: Tensor | None, right: Tensor) -> Product:
    if right.dtype == torch.float64:  # No setting of torch changes the rounding of this type.
        return reference.product(left, centre, right)
    dots = right.new_empty(len(left), len(right))
    norms = []
    right_halves, right_scales, _ = _split(right, None)
    piece_rows = max(1, _MOST_SPLIT // left.shape[1])
    for rows, out in zip(left.split(piece_rows), dots.split(piece_rows)):
        halves, scales, piece_norms = _split(rows, centre)
        programs = cdiv(len(rows), _PRODUCT["ROWS"]) * cdiv(len(right), _PRODUCT["COLUMNS"])
        arguments = (halves, scales, right_halves, right_scales, out, *out.shape, halves.shape[2])
        launch.launch(products.product, programs, left.device, *arguments, **_PRODUCT)
        norms.append(piece_norms)
    return Product(dots, concatenate(norms))


def mix(weight: Tensor, rows: Tensor) -> Tensor:
    # The product scales each column of `rows` by its largest value, so one huge row would cost all the others their
    # digits, even at a weight of zero. Each row's size therefore moves into its weights.
    sizes = torch.linalg.vector_norm(rows, torch.inf, 1).clamp_(min=soundness.FLOAT_UNDERFLOW)
    return product(weight * sizes, None, rows.T / sizes).dots


def signed_bytes(rows: Tensor) -> Tensor:
    """Return uint8 rows less BYTE_ZERO, as int8, padded with zeros until cuBLAS takes their shape."""
    padding = (0, -rows.shape[1] % _BYTE_MULTIPLE, 0, -len(rows) % _BYTE_MULTIPLE)
    signed = (rows ^ soundness.BYTE_ZERO).view(torch.int8)
    return torch.nn.functional.pad(signed, padding) if any(padding) else signed


def integer_dots(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right.T in int32, for two results of `signed_bytes`. cuBLAS takes this layout on every GPU."""
    return torch_private.integer_product(left.contiguous(), right.contiguous().T)


def byte_product(left: Tensor, right: Tensor) -> Tensor:
    padded_dots = integer_dots(signed_bytes(left), signed_bytes(right))
    return padded_dots[: len(left), : len(right)].float()


def byte_norms(rows: Tensor) -> Tensor:
    """Return the int64 squared norms [n] of uint8 rows less BYTE_ZERO."""
    zero = rows.new_full((1, rows.shape[1]), soundness.BYTE_ZERO, dtype=torch.float32)
    return refine(zero, rows, None, None).long()


def row_tile(length: int, widest: int = 256) -> tuple[int, int]:
    """Return how many rows of this length one program takes, and how many values of each it takes at a time."""
    width = _NARROW_TILE if length <= _SHORT_ROW else widest
    return _ROW_TILE // width, width


def refine(x: Tensor, y: Tensor, i: Tensor | None, j: Tensor | None) -> Tensor:
    """Return the float64 squared distances [P] from x[i] to y[j].

    Without indices, y is one equal group of rows for each row of x, and each row of y is paired with its group's.
    """
    i, j = (None if index is None else index.contiguous() for index in (i, j))
    count = len(y) if j is None else len(j)
    group = len(y) // len(x) if j is None else 1
    height, width = row_tile(x.shape[1])
    out = x.new_empty(count, dtype=torch.float64)
    sizes = (count, group, x.shape[1], x.stride(0), y.stride(0))
    launch.launch(distances.refine, cdiv(count, height), x.device, x, y, i, j, out, *sizes, PAIRS=height, DEPTH=width)
    return out


def grouped_distances(x: Tensor, y: Tensor) -> Tensor:
    return refine(x, y, None, None).view(len(x), -1)


def weighted_displacement(x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty(len(i), x.shape[1], dtype=torch.float64)
    height, width = row_tile(x.shape[1])
    operands = (x, y, *(values.contiguous() for values in (i, starts, j, weight)), out)
    programs = len(i) * cdiv(x.shape[1], width)
    sizes = (x.shape[1], x.stride(0), y.stride(0))
    launch.launch(distances.weighted_displacement, programs, x.device, *operands, *sizes, PAIRS=height, DEPTH=width)
    return out


def checksums(y: Tensor, keys: Tensor) -> Tensor:
    words = reference.words_of(y)
    out = y.new_empty(len(y), dtype=torch.int64)
    height, width = row_tile(words.shape[1])
    arguments = (words, keys, out, *words.shape, words.stride(0))
    launch.launch(checksum_kernels.checksums, cdiv(len(y), height), y.device, *arguments, ROWS=height, DEPTH=width)
    return out
