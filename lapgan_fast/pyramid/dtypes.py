"""The types that pyramids take and give."""

from collections.abc import Sequence

import torch

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGER_IMAGES = (torch.uint8, torch.uint16, torch.int16)
# The type that holds every difference between two values of an image. Only `reconstruct` gives images of int32.
BAND_DTYPES = {torch.uint8: torch.int16, torch.uint16: torch.int32, torch.int16: torch.int32, torch.int32: torch.int32}
# A float32 cannot hold the largest int32, so the kernels saturate that type here, far beyond any 16-bit image.
_LARGEST_INT32 = 2**30 - 1


def compute_dtype_for(dtype: torch.dtype) -> torch.dtype:
    """Return the floating-point type in which images of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def limits(dtype: torch.dtype) -> tuple[int, int]:
    """Return the lowest and the highest value at which a result of this integer type saturates."""
    if dtype == torch.int32:
        return -_LARGEST_INT32 - 1, _LARGEST_INT32
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def common_type(dtypes: Sequence[torch.dtype], name: str) -> torch.dtype:
    """Return the type of a result from these images, which must all be floating point or all of one integer type."""
    common = dtypes[0]
    if common in INTEGER_IMAGES and all([dtype == common for dtype in dtypes]):
        return common
    if not all([dtype in FLOATS for dtype in dtypes]):
        raise TypeError(f"{name} must be floating point, uint8, uint16 or int16, unmixed, not {list(dtypes)}")
    for dtype in dtypes[1:]:
        common = torch.promote_types(common, dtype)
    return common


def rebuilt_type(bands: Sequence[torch.dtype], wanted: torch.dtype | None) -> torch.dtype:
    """Return the type of the image that bands of these types rebuild, given the type that the caller wants, if any.

    Bands of int32 do not tell whether their image was uint16 or int16, so by default they give int32.
    """
    if not all([dtype in BAND_DTYPES for dtype in bands]):
        common = common_type(bands, "bands")
        if wanted is not None and wanted not in FLOATS:
            raise TypeError(f"floating-point bands cannot make an image of {wanted}")
        return common if wanted is None else wanted
    if wanted is not None and wanted not in BAND_DTYPES:
        raise TypeError(f"integer bands make an image of uint8, uint16, int16 or int32, not of {wanted}")
    if wanted is not None:
        return wanted
    return torch.uint8 if all([dtype in (torch.uint8, torch.int16) for dtype in bands]) else torch.int32
