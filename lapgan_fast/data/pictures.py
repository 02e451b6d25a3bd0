"""Decoding one picture, as people save them, to the uint8 pixels that a viewer shows.

In this package a picture is something still to be decoded, of any size and format, and an image is the result.

Most pictures are plain, which means 8 bits of sRGB or of grey. Pillow reads a small one of those several times faster
than libvips can start. Everything else, and whatever Pillow stumbles on, goes to libvips. Both end in one resizing.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps

from lapgan_fast.data import libvips
from lapgan_fast.data.images import PixelRange, Size
from lapgan_fast.data.libvips import Header

pillow_heif.register_heif_opener(thumbnails=False)

# Pillow may open only these formats, since it would hand some others to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    *(".png", ".apng", ".webp", ".gif", ".bmp", ".dib", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    *(".avif", ".heic", ".heif", ".hif"),
}
# Each thread may hold a whole picture, and a small file can claim any size. A higher limit admits larger photographs,
# and lets such files take more memory.
MAX_PIXELS = 120_000_000
# A decoder may shrink a picture while it loads, down to this many times the final size. That costs no sharpness.
_OVERSAMPLING = 4
# The EXIF orientations that swap a picture's height and width.
_SIDEWAYS = (5, 6, 7, 8)


class Picture(NamedTuple):
    name: str  # for messages
    content: Path | bytes | Image.Image | np.ndarray  # An array is uint8 [H, W, C].
    pixel_range: PixelRange | None = None  # None means the black and white of the file's format.


class UnreadableError(ValueError):
    def __init__(self, name: str, reason: object) -> None:
        super().__init__(f"{name} ({reason})")


class _TooLargeError(ValueError):
    pass


@contextmanager
def without_pillow_warnings() -> Iterator[None]:
    """Silence Pillow's warnings of large pictures and odd tags, which we handle.

    Filters of warnings are shared by all threads, so enter this before starting any.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def header(picture: Picture) -> Header | None:
    """Return what the picture's header says, or None if it is unreadable, which `decode` will explain."""
    try:
        with _open_with_pillow(picture) as image:
            return _pillow_header(image)
    except Exception:  # On odd files, Pillow's parsers raise errors of any kind.
        try:
            return libvips.header(_file_bytes(picture))
        except (OSError, ValueError):
            return None


def decode(picture: Picture, size: Size, channels: int) -> np.ndarray:
    """Return uint8 [H, W, C]: what a viewer shows over white, scaled to cover `size` and centre-cropped."""
    content = picture.content
    if isinstance(content, np.ndarray) and content.shape == (*size, channels) and picture.pixel_range is None:
        return content
    height, width = size
    try:
        image = _as_shown(picture, least_side=_OVERSAMPLING * max(size))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    except Image.UnidentifiedImageError:
        raise UnreadableError(picture.name, "it is not a picture in a known format") from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or error  # An OSError's full text would repeat the file's name.
        raise UnreadableError(picture.name, reason) from error
    return np.asarray(image).reshape(height, width, channels)


def _as_shown(picture: Picture, least_side: int) -> Image.Image:
    """Return the picture upright and in 8 bits of sRGB, perhaps shrunk to a shorter side of at least `least_side`."""
    pillow_error = None
    try:
        with _open_with_pillow(picture) as image:
            if picture.pixel_range is None and _is_plain(image):
                # `draft` lets a JPEG shrink while it loads. It works in place, so a caller's own image is spared.
                if image is not picture.content:
                    image.draft(None, (least_side, least_side))
                return ImageOps.exif_transpose(image)
    except (_TooLargeError, Image.DecompressionBombError):
        raise
    except Exception as error:
        pillow_error = error
    try:
        encoded = _file_bytes(picture)
        _check_size(*libvips.header(encoded).size)
        return libvips.from_bytes(encoded, least_side, picture.pixel_range)
    except libvips.DecodeError:
        if pillow_error is not None:
            raise pillow_error from None
    # libvips's wheels lack HEIC, BMP, PPM and some kinds of TIFF. Pillow unpacks those, and libvips does the rest.
    with _open_with_pillow(picture) as image:
        return libvips.from_pillow(image, least_side, picture.pixel_range)


@contextmanager
def _open_with_pillow(picture: Picture) -> Iterator[Image.Image]:
    content = picture.content
    if isinstance(content, np.ndarray):
        yield Image.fromarray(content[..., 0] if content.shape[2] == 1 else content)
    elif isinstance(content, Image.Image):
        yield content
    else:
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        with Image.open(file, formats=FORMATS) as image:
            _check_size(image.height, image.width)
            yield image


def _pillow_header(image: Image.Image) -> Header:
    has_colour = image.mode == "P" or Image.getmodebase(image.mode) != "L"
    # Pillow's TIFF reader reports the upright size itself. The base class's `getexif` reads only what the header has,
    # while a PNG's own would decode all its pixels.
    if image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _SIDEWAYS:
        return Header((image.width, image.height), has_colour)
    return Header((image.height, image.width), has_colour)


def _is_plain(image: Image.Image) -> bool:
    has_over_eight_bits = image.mode.startswith(("I", "F"))
    profile = image.info.get("icc_profile")
    return not has_over_eight_bits and (not profile or libvips.is_srgb(profile))


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _TooLargeError(f"it is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels")


def _file_bytes(picture: Picture) -> bytes:
    """Return the encoded file. Pixels that are already in memory have none, and libvips refuses the empty result."""
    content = picture.content
    if isinstance(content, Path):
        return content.read_bytes()
    return content if isinstance(content, bytes) else b""
