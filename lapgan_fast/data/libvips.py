"""Pictures with colour profiles, more than 8 bits or small defects, which libvips brings to 8 bits of sRGB.

pyvips has no type annotations, so its images are `Any` here. It calls channels "bands".
"""

import functools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyvips
from PIL import ExifTags, Image, ImageOps

from lapgan_fast.data.images import PixelRange, Size

# libvips also reads SVG and, in some builds, whatever ImageMagick does. It goes by a file's content, so a file with a
# picture's name could reach those loaders unless they are ruled out.
_LOADERS = (b"jpeg", b"png", b"webp", b"gif", b"tiff", b"heif", b"uhdr")
# The value of white, and of opaque, in each of libvips's types.
_WHITE = {"uchar": 255, "ushort": 65535, "short": 65535, "int": 65535, "uint": 65535, "float": 1, "double": 1}
_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_TIFF_WHITE_IS_ZERO = 0  # a value of the tag PhotometricInterpretation
_PROFILE_FIELD = "icc-profile-data"
_PROFILE_COLOUR_SPACE = slice(16, 20)  # within an ICC profile's header
# A profile is tried on a grid of colours with this spacing, which divides 255 and so includes black and white.
_PROBE_SPACING = 15
# A set seldom has more than a few profiles. The limit only bounds the memory if each picture has its own.
_REMEMBERED_PROFILES = 64
# libvips's thumbnail operation turns a picture upright, applies its profile and shrinks it. It must never enlarge.
_THUMBNAIL_OPTIONS = {"size": "down", "output_profile": "srgb"}

# Each picture is read once, and libvips's cache of operations would hold on to the last hundred.
pyvips.cache_set_max(0)
# Without a handler, libvips's warnings would be printed, and they name no file.
logging.getLogger("pyvips").addHandler(logging.NullHandler())


class Header(NamedTuple):
    size: Size  # once the picture is upright
    has_colour: bool


class DecodeError(ValueError):
    """libvips cannot read the picture. Pillow may still be able to."""


def header(encoded: bytes) -> Header:
    """Return what a file's header says, without decoding its pixels."""
    with _decoding():
        image = _open(encoded).autorot()
    return Header((image.height, image.width), has_colour=image.bands > 2)


def from_bytes(encoded: bytes, least_side: int, pixel_range: PixelRange | None) -> Image.Image:
    """Return the picture upright and in 8 bits of sRGB, shrunk to a shorter side of no less than `least_side`."""
    try:
        return _decode(encoded, least_side, pixel_range, fail_on="error")
    except DecodeError:
        if not encoded.startswith(_JPEG_START):
            raise
    # A JPEG that lacks only its end marker is whole. If more is missing, the decoder warns when it meets our marker.
    repaired = encoded.removesuffix(_JPEG_END[:1]) + _JPEG_END
    return _decode(repaired, least_side, pixel_range, fail_on="warning")


def from_pillow(picture: Image.Image, least_side: int, pixel_range: PixelRange | None) -> Image.Image:
    """Do as `from_bytes`, for pixels that Pillow has unpacked."""
    tiff_tags = getattr(picture, "tag_v2", {})
    profile = picture.info.get("icc_profile")
    upright = ImageOps.exif_transpose(picture)
    if upright.mode in ("1", "P", "PA") or (upright.mode == "CMYK" and not profile):
        upright = upright.convert("RGBA")
    pixels = np.asarray(upright)
    if upright.mode.startswith("I;16") and tiff_tags:
        # Pillow leaves a TIFF's samples of over 8 bits as they were stored, so they may have 12 bits or be inverted.
        brightest = 2 ** tiff_tags[ExifTags.Base.BitsPerSample][0] - 1
        if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
            pixels = brightest - pixels
        pixel_range = pixel_range or (0, brightest)
    native_order = pixels.dtype.newbyteorder("=")
    with _decoding():
        image = pyvips.Image.new_from_array(pixels.astype(native_order))
        image = image.copy(interpretation=_colour_space(is_cmyk=upright.mode == "CMYK", has_colour=image.bands > 2))
        if profile:
            image.set_type(pyvips.GValue.blob_type, _PROFILE_FIELD, profile)
        return _as_shown(image, least_side, pixel_range)


@functools.lru_cache(maxsize=_REMEMBERED_PROFILES)
def is_srgb(profile: bytes) -> bool:
    """Return whether a profile moves no colour by more than rounding. Many pictures carry one of sRGB's many copies."""
    if profile[_PROFILE_COLOUR_SPACE] != b"RGB ":
        return False
    steps = np.arange(0, 256, _PROBE_SPACING, dtype=np.uint8)
    colours = np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(-1, len(steps), 3)
    probe = Image.fromarray(colours)
    probe.info["icc_profile"] = profile
    converted = np.asarray(from_pillow(probe, least_side=len(colours), pixel_range=None), int)
    return bool(np.abs(converted - colours).max() <= 1)


@contextmanager
def _decoding() -> Iterator[None]:
    """Turn libvips's errors into DecodeError."""
    try:
        yield
    except pyvips.Error as error:
        raise DecodeError("it is damaged, or of a kind that cannot be decoded") from error


def _open(encoded: bytes, fail_on: str = "error") -> Any:
    """Return a libvips image, whose pixels are decoded only when they are used."""
    loader = pyvips.vips_lib.vips_foreign_find_load_buffer(encoded, len(encoded))
    loader_name = pyvips.ffi.string(loader).lower() if loader else b""
    if not any(name in loader_name for name in _LOADERS):
        raise DecodeError("it is not a picture in a known format")
    return pyvips.Image.new_from_source(pyvips.Source.new_from_memory(encoded), "", fail_on=fail_on)


def _decode(encoded: bytes, least_side: int, pixel_range: PixelRange | None, fail_on: str) -> Image.Image:
    with _decoding():
        image = _open(encoded, fail_on)
        # A profile must be applied to all 16 bits, before they are cut to 8, since it may stretch the shadows.
        has_deep_profile = image.format == "ushort" and image.get_typeof(_PROFILE_FIELD)
        if pixel_range is not None or not (image.format == "uchar" or has_deep_profile):
            return _as_shown(image, least_side, pixel_range)
        # Given the file instead of the image, libvips can shrink the picture while it decodes it.
        source = pyvips.Source.new_from_memory(encoded)
        side = _longer_side(image, least_side)
        options = {"option_string": f"fail_on={fail_on}", **_THUMBNAIL_OPTIONS}
        return _to_pillow(pyvips.Image.thumbnail_source(source, side, height=side, **options))


def _as_shown(image: Any, least_side: int, pixel_range: PixelRange | None) -> Image.Image:
    """Do as `from_bytes`, for a libvips image."""
    if pixel_range is not None or image.format != "uchar":
        image = _in_eight_bits(image, pixel_range)
    side = _longer_side(image, least_side)
    return _to_pillow(image.thumbnail_image(side, height=side, **_THUMBNAIL_OPTIONS))


def _in_eight_bits(image: Any, pixel_range: PixelRange | None) -> Any:
    """Map black to 0 and white to 255. An alpha channel always has the range of its type."""
    full_scale = _WHITE.get(image.format, 1)
    # A ushort cannot leave its range, so it is spared the pass that finds the extremes.
    if pixel_range is None and image.format != "ushort" and not 0 <= image.min() <= image.max() <= full_scale:
        raise ValueError(
            f"its values run from {image.min():g} to {image.max():g}; say which are black and white with `pixel_range=`"
        )
    black, white = pixel_range or (0, full_scale)
    alpha_bands = int(image.hasalpha())
    colour_bands = image.bands - alpha_bands
    gain = 255 / (white - black)
    gains = [gain] * colour_bands + [255 / full_scale] * alpha_bands
    offsets = [-black * gain] * colour_bands + [0] * alpha_bands
    space = _colour_space(is_cmyk=image.interpretation == "cmyk", has_colour=colour_bands > 1)
    return image.linear(gains, offsets).rint().cast("uchar").copy(interpretation=space)


def _colour_space(is_cmyk: bool, has_colour: bool) -> str:
    if is_cmyk:
        return "cmyk"
    return "srgb" if has_colour else "b-w"


def _longer_side(image: Any, shorter_side: int) -> int:
    """Return the longer side that the image would have if it were scaled to this shorter one."""
    return math.ceil(shorter_side * max(image.width, image.height) / min(image.width, image.height))


def _to_pillow(image: Any) -> Image.Image:
    return Image.fromarray(image.numpy().reshape(image.height, image.width, image.bands))
