"""Pictures with colour profiles, deep samples or small defects, brought to 8 bits of sRGB by libvips."""

import functools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyvips
from PIL import ExifTags, Image, ImageOps

from lapgan_fast.data.images import Size

Range = tuple[float, float]

# libvips also reads SVG and, in some builds, whatever ImageMagick does. A file's name must not lead there.
_LOADERS = ("jpeg", "png", "webp", "gif", "tiff", "heif", "uhdr")
_WHITE = {"uchar": 255, "ushort": 65535, "short": 65535, "int": 65535, "uint": 65535, "float": 1, "double": 1}
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PROFILE = "icc-profile-data"
_THUMBNAIL = {"size": "down", "output_profile": "srgb"}

pyvips.cache_set_max(0)  # Each picture is read once, and the cache of operations would hold on to the last hundred.
logging.getLogger("pyvips").addHandler(logging.NullHandler())  # Its warnings would else be printed, with no file name.


class DecodeError(ValueError):
    pass


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except pyvips.Error as error:
        raise DecodeError("it is damaged, or of a kind that cannot be decoded") from error


def _opened(encoded: bytes, fail_on: str = "error") -> Any:
    found = pyvips.vips_lib.vips_foreign_find_load_buffer(encoded, len(encoded))
    if not found or not any(name.encode() in pyvips.ffi.string(found).lower() for name in _LOADERS):
        raise DecodeError("it is not a picture in a known format")
    return pyvips.Image.new_from_source(pyvips.Source.new_from_memory(encoded), "", fail_on=fail_on)


def header(encoded: bytes) -> tuple[Size, bool]:
    """The upright size, and whether it has colour."""
    with _decoding():
        image = _opened(encoded).autorot()
    return (image.height, image.width), image.bands > 2


def from_bytes(encoded: bytes, least_side: int, pixel_range: Range | None) -> Image.Image:
    """Upright, and shrunk while it loads to a shorter side of no less than `least_side`."""
    try:
        return _decoded(encoded, least_side, pixel_range, fail_on="error")
    except DecodeError:
        if not encoded.startswith(_JPEG_START):
            raise
    # A JPEG that lacks only its end marker is whole. If more is missing, the decoder warns when it meets ours.
    return _decoded(encoded.removesuffix(b"\xff") + _JPEG_END, least_side, pixel_range, fail_on="warning")


def _decoded(encoded: bytes, least_side: int, pixel_range: Range | None, fail_on: str) -> Image.Image:
    with _decoding():
        image = _opened(encoded, fail_on)
        # A profile is applied to all 16 bits, since it may stretch the shadows.
        as_stored = image.format == "uchar" or (image.format == "ushort" and image.get_typeof(_PROFILE))
        if pixel_range is not None or not as_stored:
            return _shown(image, least_side, pixel_range)
        source, side = pyvips.Source.new_from_memory(encoded), _longer_side(image, least_side)
        options = {"option_string": f"fail_on={fail_on}", **_THUMBNAIL}
        return _to_pillow(pyvips.Image.thumbnail_source(source, side, height=side, **options))


def from_pillow(picture: Image.Image, least_side: int, pixel_range: Range | None) -> Image.Image:
    """As `from_bytes`, for pixels that Pillow has unpacked. It leaves deep TIFF samples as they were stored."""
    tags = getattr(picture, "tag_v2", {})
    profile, upright = picture.info.get("icc_profile"), ImageOps.exif_transpose(picture)
    if upright.mode in ("1", "P", "PA") or (upright.mode == "CMYK" and not profile):
        upright = upright.convert("RGBA")
    pixels = np.asarray(upright)
    if upright.mode.startswith("I;16") and tags:
        brightest = 2 ** tags[ExifTags.Base.BitsPerSample][0] - 1
        pixels = brightest - pixels if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else pixels
        pixel_range = pixel_range or (0, brightest)
    with _decoding():
        image = pyvips.Image.new_from_array(pixels.astype(pixels.dtype.newbyteorder("=")))
        image = image.copy(interpretation="cmyk" if upright.mode == "CMYK" else "srgb" if image.bands > 2 else "b-w")
        if profile:
            image.set_type(pyvips.GValue.blob_type, _PROFILE, profile)
        return _shown(image, least_side, pixel_range)


def _shown(image: Any, least_side: int, pixel_range: Range | None) -> Image.Image:
    if pixel_range is not None or image.format != "uchar":
        image = _in_eight_bits(image, pixel_range)
    side = _longer_side(image, least_side)
    return _to_pillow(image.thumbnail_image(side, height=side, **_THUMBNAIL))


def _in_eight_bits(image: Any, pixel_range: Range | None) -> Any:
    opaque = _WHITE.get(image.format, 1)
    if pixel_range is None and image.format != "ushort" and not 0 <= image.min() <= image.max() <= opaque:
        found = f"its values run from {image.min():g} to {image.max():g}"
        raise ValueError(f"{found}; say which are black and white with `pixel_range=`")
    black, white = pixel_range or (0, opaque)
    colours = image.bands - image.hasalpha()
    gains = [255 / (white - black)] * colours + [255 / opaque] * image.hasalpha()
    offsets = [-black * gains[0]] * colours + [0] * image.hasalpha()
    space = "cmyk" if image.interpretation == "cmyk" else "srgb" if colours > 1 else "b-w"
    return image.linear(gains, offsets).rint().cast("uchar").copy(interpretation=space)


def _longer_side(image: Any, shorter_side: int) -> int:
    return math.ceil(shorter_side * max(image.width, image.height) / min(image.width, image.height))


def _to_pillow(image: Any) -> Image.Image:
    return Image.fromarray(image.numpy().reshape(image.height, image.width, image.bands))


@functools.lru_cache(maxsize=64)
def is_srgb(profile: bytes) -> bool:
    """Whether an RGB profile moves no colour by more than rounding. Many pictures carry one of sRGB's many copies."""
    steps = np.arange(0, 256, 15, dtype=np.uint8)
    colours = np.stack(np.meshgrid(steps, steps, steps), -1).reshape(-1, len(steps), 3)
    if profile[16:20] != b"RGB ":  # the colour space, in the profile's header
        return False
    probe = Image.fromarray(colours)
    probe.info["icc_profile"] = profile
    return bool(np.abs(np.asarray(from_pillow(probe, len(colours), None), int) - colours).max() <= 1)
