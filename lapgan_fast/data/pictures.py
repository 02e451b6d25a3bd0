"""One picture, as people save them, to the uint8 pixels that a viewer shows.

Most pictures are plain: 8 bits of sRGB or grey. Pillow reads a small one of those several times faster than libvips
can start. Everything else, and whatever Pillow stumbles on, is libvips's job. Both end in the same resizing.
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
from lapgan_fast.data.images import Size

pillow_heif.register_heif_opener(thumbnails=False)

# Pillow would hand some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    *(".png", ".apng", ".webp", ".gif", ".bmp", ".dib", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    *(".avif", ".heic", ".heif", ".hif"),
}
MAX_PIXELS = 120_000_000
# A decoder may shrink a picture while it loads, down to this many times the wanted size. That costs no sharpness.
_OVERSAMPLING = 4
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


class Picture(NamedTuple):
    name: str  # for messages
    content: Path | bytes | Image.Image | np.ndarray  # an array is uint8 [H, W, C]
    pixel_range: tuple[float, float] | None = None  # the stored values of black and white, if not the format's


class UnreadableError(ValueError):
    def __init__(self, name: str, reason: object) -> None:
        super().__init__(f"{name} ({reason})")


class _TooLargeError(ValueError):
    def __init__(self, height: int, width: int) -> None:
        super().__init__(f"it is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels")


@contextmanager
def quietly() -> Iterator[None]:
    """Pillow warns of large pictures and odd tags that we handle. Enter this before starting threads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@contextmanager
def _in_pillow(picture: Picture) -> Iterator[Image.Image]:
    content = picture.content
    if isinstance(content, np.ndarray):
        yield Image.fromarray(content[..., 0] if content.shape[2] == 1 else content)
    elif isinstance(content, Image.Image):
        yield content
    else:
        with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _TooLargeError(image.height, image.width)
            yield image


def _encoded(picture: Picture) -> bytes:
    content = picture.content
    return content.read_bytes() if isinstance(content, Path) else content if isinstance(content, bytes) else b""


def header(picture: Picture) -> tuple[Size, bool] | None:
    """Its upright size and whether it has colour, or None if it is unreadable, which `decode` will explain."""
    try:
        with _in_pillow(picture) as image:
            # Pillow's TIFF reader reports the upright size itself.
            sideways = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _SIDEWAYS
            has_colour = image.mode == "P" or Image.getmodebase(image.mode) != "L"
            return image.size if sideways else image.size[::-1], has_colour
    except Exception:  # On odd files, Pillow's parsers raise errors of any kind.
        try:
            return libvips.header(_encoded(picture))
        except (OSError, ValueError):
            return None


def _is_plain(image: Image.Image) -> bool:
    profile = image.info.get("icc_profile")
    return image.mode[0] not in "IF" and (not profile or libvips.is_srgb(profile))


def _as_shown(picture: Picture, least_side: int) -> Image.Image:
    """Upright, in 8 bits of sRGB, and perhaps shrunk to a shorter side of at least `least_side`."""
    pillow_error = None
    try:
        with _in_pillow(picture) as image:
            if picture.pixel_range is None and _is_plain(image):
                if image is not picture.content:
                    image.draft(None, (least_side, least_side))
                return ImageOps.exif_transpose(image)
    except (_TooLargeError, Image.DecompressionBombError):
        raise
    except Exception as error:
        pillow_error = error
    try:
        encoded = _encoded(picture)
        (height, width), _ = libvips.header(encoded)
        if height * width > MAX_PIXELS:
            raise _TooLargeError(height, width)
        return libvips.from_bytes(encoded, least_side, picture.pixel_range)
    except libvips.DecodeError:
        if pillow_error is not None:
            raise pillow_error from None
    # libvips's wheels lack HEIC, BMP, PPM and some kinds of TIFF. Pillow unpacks those, and libvips does the rest.
    with _in_pillow(picture) as image:
        return libvips.from_pillow(image, least_side, picture.pixel_range)


def decode(picture: Picture, size: Size, channels: int) -> np.ndarray:
    """[H, W, C]: as a viewer shows it over white, scaled to cover `size` and cropped at the centre."""
    content = picture.content
    if isinstance(content, np.ndarray) and content.shape == (*size, channels) and picture.pixel_range is None:
        return content
    try:
        image = _as_shown(picture, _OVERSAMPLING * max(size))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = ImageOps.fit(image.convert("RGB" if channels == 3 else "L"), size[::-1], Image.Resampling.BICUBIC)
    except Image.UnidentifiedImageError:
        raise UnreadableError(picture.name, "it is not a picture in a known format") from None
    except Exception as error:
        raise UnreadableError(picture.name, getattr(error, "strerror", None) or error) from error
    return np.asarray(image).reshape(*size, channels)
