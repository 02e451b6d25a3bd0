"""Products, distances and checksums of rows on a GPU. `backend.Backend` describes the functions that it names."""

import torch
from torch import Tensor

from lapgan_fast import torch_private
from lapgan_fast.kernels import checksums as checksum_kernels
from lapgan_fast.kernels import distances, launch, products
from lapgan_fast.kernels.launch import cdiv
from lapgan_fast.parzen import reference, soundness
from lapgan_fast.parzen.backend import Product
from lapgan_fast.parzen.soundness import Rounding

_PRODUCT = {"ROWS": 64, "COLUMNS": 128, "DEPTH": 32, "num_warps": 4, "num_stages": 3}
_ROW_TILE = 1024  # values that one program takes at a time, in the kernels that walk along rows
_MOST_SPLIT = 2**28  # values whose halves are held at once
# Torch's integer product wants over 16 rows and multiples of 8, and cuBLAS is fastest on multiples of 16.
_BYTE_MULTIPLE = 32


def rounding(dtype: torch.dtype, dimensions: int) -> Rounding:
    if dtype == torch.float64:
        return soundness.chained_rounding(dimensions)
    return soundness.tensor_core_rounding(dimensions / _PRODUCT["DEPTH"])


def _split(rows: Tensor, centre: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The halves, the scales and the squared norms."""
    rows, (count, depth) = rows if rows.stride(1) == 1 else rows.contiguous(), rows.shape
    padded, (height, width) = cdiv(depth, _PRODUCT["DEPTH"]) * _PRODUCT["DEPTH"], row_tile(depth, 1024)
    shapes = {torch.float16: (count, 2, padded), torch.float32: (count,), torch.float64: (count,)}
    halves, scales, norms = (rows.new_empty(shape, dtype=dtype) for dtype, shape in shapes.items())
    arguments = (rows, None if centre is None else centre.float(), halves, scales, norms, count, depth, padded)
    launch.launch(
        products.split, cdiv(count, height), rows.device, *arguments, rows.stride(0), ROWS=height, DEPTH=width
    )
    return halves, scales, norms


def product(left: Tensor, centre: Tensor | None, right: Tensor) -> Product:
    if right.dtype == torch.float64:  # No setting of torch changes the rounding of this type.
        return reference.product(left, centre, right)
    out, norms = right.new_empty(len(left), len(right)), []
    right_halves, right_scales, _ = _split(right, None)
    height = max(1, _MOST_SPLIT // left.shape[1])
    for rows, part in zip(left.split(height), out.split(height)):
        halves, scales, squares = _split(rows, centre)
        programs = cdiv(len(rows), _PRODUCT["ROWS"]) * cdiv(len(right), _PRODUCT["COLUMNS"])
        arguments = (halves, scales, right_halves, right_scales, part, *part.shape, halves.shape[2])
        launch.launch(products.product, programs, left.device, *arguments, **_PRODUCT)
        norms.append(squares)
    return Product(out, norms[0] if len(norms) == 1 else torch.cat(norms))


def mix(weight: Tensor, rows: Tensor) -> Tensor:
    # A product keeps the digits near each column's largest value, so the rows' sizes move into their weights.
    sizes = torch.linalg.vector_norm(rows, torch.inf, 1).clamp_(min=soundness.FLOAT_UNDERFLOW)
    return product(weight * sizes, None, rows.T / sizes).dots


def signed_bytes(rows: Tensor) -> Tensor:
    """Rows of uint8 less BYTE_ZERO, in int8, with zeros added until cuBLAS takes their shape."""
    padding = (0, -rows.shape[1] % _BYTE_MULTIPLE, 0, -len(rows) % _BYTE_MULTIPLE)
    signed = (rows ^ soundness.BYTE_ZERO).view(torch.int8)
    return torch.nn.functional.pad(signed, padding) if any(padding) else signed


def integer_dots(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T in int32, for `signed_bytes`. Of all layouts, cuBLAS takes this one on every GPU."""
    return torch_private.integer_product(left.contiguous(), right.contiguous().T)


def byte_product(left: Tensor, right: Tensor) -> Tensor:
    return integer_dots(signed_bytes(left), signed_bytes(right))[: len(left), : len(right)].float()


def byte_norms(rows: Tensor) -> Tensor:
    """[n], int64: the squared norms of uint8 rows less BYTE_ZERO."""
    zero = rows.new_full((1, rows.shape[1]), soundness.BYTE_ZERO, dtype=torch.float32)
    return refine(zero, rows, None, None).long()


def row_tile(length: int, widest: int = 256) -> tuple[int, int]:
    """The rows of a program, and the values of each that it takes at a time."""
    width = 16 if length <= 64 else widest
    return _ROW_TILE // width, width


def refine(x: Tensor, y: Tensor, i: Tensor | None, j: Tensor | None) -> Tensor:
    i, j = (None if index is None else index.contiguous() for index in (i, j))
    count, (height, width) = len(y) if j is None else len(j), row_tile(x.shape[1])
    out = x.new_empty(count, dtype=torch.float64)
    sizes = (count, len(y) // len(x) if j is None else 1, x.shape[1], x.stride(0), y.stride(0))
    launch.launch(distances.refine, cdiv(count, height), x.device, x, y, i, j, out, *sizes, PAIRS=height, DEPTH=width)
    return out


def grouped_distances(x: Tensor, y: Tensor) -> Tensor:
    return refine(x, y, None, None).view(len(x), -1)


def weighted_displacement(x: Tensor, y: Tensor, i: Tensor, starts: Tensor, j: Tensor, weight: Tensor) -> Tensor:
    out, (height, width) = x.new_empty(len(i), x.shape[1], dtype=torch.float64), row_tile(x.shape[1])
    operands = (x, y, *(values.contiguous() for values in (i, starts, j, weight)), out)
    programs, sizes = len(i) * cdiv(x.shape[1], width), (x.shape[1], x.stride(0), y.stride(0))
    launch.launch(distances.weighted_displacement, programs, x.device, *operands, *sizes, PAIRS=height, DEPTH=width)
    return out


def checksums(y: Tensor, keys: Tensor) -> Tensor:
    words = reference.words_of(y)
    out, (height, width) = y.new_empty(len(y), dtype=torch.int64), row_tile(words.shape[1])
    arguments = (words, keys, out, *words.shape, words.stride(0))
    launch.launch(checksum_kernels.checksums, cdiv(len(y), height), y.device, *arguments, ROWS=height, DEPTH=width)
    return out
