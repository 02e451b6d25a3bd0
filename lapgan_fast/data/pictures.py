"""One picture, as people save them, to uint8 pixels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lapgan_fast.data.images import Size

# Pillow would hand some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# HEIC is here so that such photos are reported, not passed over as stray files.
SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
}
MAX_PIXELS = 120_000_000


class Picture(NamedTuple):
    name: str  # for messages
    content: Path | bytes | Image.Image | np.ndarray  # an array is uint8 [H, W, C]


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    content = picture.content
    try:
        if isinstance(content, np.ndarray):
            yield Image.fromarray(content[..., 0] if content.shape[2] == 1 else content)
        elif isinstance(content, Image.Image):
            yield content
        else:
            with Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"it is {image.width}x{image.height}, over the limit of {MAX_PIXELS:,} pixels")
                yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = "it is not a picture in a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"cannot read {picture.name}: {reason}") from error


def header(picture: Picture) -> tuple[Size, bool]:
    """Its upright size and whether it has colour, without decoding it where the format allows."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), _opened(picture) as image:
        # Pillow's TIFF reader reports the upright size itself.
        turned = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return image.size if turned else image.size[::-1], image.mode == "P" or Image.getmodebase(image.mode) != "L"


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode[0] not in "IF":
        return image
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, outside 0 to {white}")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def decode(picture: Picture, size: Size, channels: int) -> np.ndarray:
    """[H, W, C]: upright, over white where transparent, scaled to cover `size` and cropped at the centre."""
    if isinstance(picture.content, np.ndarray) and picture.content.shape == (*size, channels):
        return picture.content
    with _opened(picture) as image:
        if image is not picture.content:
            image.draft(None, (4 * max(size),) * 2)  # A large JPEG decodes far faster at a fraction of its size.
        image = _eight_bit(ImageOps.exif_transpose(image))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = ImageOps.fit(image.convert("RGB" if channels == 3 else "L"), size[::-1], Image.Resampling.BICUBIC)
        return np.asarray(image).reshape(*size, channels)
