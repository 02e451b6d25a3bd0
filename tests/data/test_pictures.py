import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from made_folders import fill
from PIL import Image, ImageCms, ImageOps

from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.loader import load_images
from lapgan_fast.data.sources import ImageFormat

COLOUR = np.kron(
    np.array([[[200, 30, 30], [30, 200, 30], [9, 9, 9]], [[30, 30, 200], [255] * 3, [90, 80, 70]]]),
    np.ones((16, 16, 1)),
)
CLEAN = Image.fromarray(COLOUR.astype(np.uint8))
GREY = CLEAN.convert("L")


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    CLEAN.rotate(90, expand=True).save(
        path, exif=exif, **({"quality": 100, "subsampling": 0} if path.suffix == ".jpg" else {})
    )


def with_hole(path):
    white = (COLOUR == 255).all(2, keepdims=True)
    Image.fromarray(np.dstack([COLOUR * ~white, 255 * ~white]).astype(np.uint8)).save(path)


def linear_profile(grey):
    """A minimal ICC profile whose values are proportional to light, with sRGB's primaries."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(65536 * value) for value in values))

    white, curve = xyz(0.9642, 1, 0.8249), b"curv" + bytes(8)
    primaries = [xyz(0.4361, 0.2225, 0.0139), xyz(0.3851, 0.7169, 0.0971), xyz(0.1431, 0.0606, 0.7141)]
    colour = {b"rTRC": curve, b"gTRC": curve, b"bTRC": curve} | dict(zip([b"rXYZ", b"gXYZ", b"bXYZ"], primaries))
    tags = {b"wtpt": white} | ({b"kTRC": curve} if grey else colour)
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table, offset = table + name + struct.pack(">II", offset, len(content)), offset + len(content)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", offset, 0x02100000, b"mntr", b"GRAY" if grey else b"RGB ", b"XYZ ", b"acsp"
    )
    return (header + white[8:]).ljust(128, b"\0") + table + b"".join(tags.values())


def tiff(values, bits, white_is_zero=False):
    """One grey strip, with samples packed as they are in a scanner's files."""
    if bits == 16:
        strip = values.astype("<u2").tobytes()
    else:
        strip = np.packbits((values[..., None] >> np.arange(bits)[::-1] & 1).reshape(len(values), -1), 1).tobytes()
    height, width = values.shape
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: 1 - white_is_zero, 273: 8, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + struct.pack("<H", len(tags)) + entries + bytes(4)


def jpeg(image, **options):
    image.save(file := io.BytesIO(), "jpeg", quality=100, subsampling=0, **options)
    return file.getvalue()


def mistyped_exif(path):
    """Turned, and with a resolution that is text instead of a number."""
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    path.write_bytes(jpeg(CLEAN.rotate(90, expand=True), exif=exif))


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
GREYS, BILEVEL = np.asarray(GREY).astype(int), GREY.convert("1", dither=Image.Dither.NONE)
SAVED = {
    "mistyped tag.jpg": (mistyped_exif, CLEAN),
    "no end marker.jpg": (lambda path: path.write_bytes(jpeg(CLEAN)[:-2]), CLEAN),
    "half an end marker.jpg": (lambda path: path.write_bytes(jpeg(CLEAN, progressive=True)[:-1]), CLEAN),
    "junk profile.jpg": (lambda path: path.write_bytes(jpeg(CLEAN, icc_profile=b"junk" * 99)), CLEAN),
    "large profile.png": (lambda path: CLEAN.save(path, icc_profile=SRGB + bytes(2**21)), CLEAN),
    "stereo.mpo": (
        lambda path: CLEAN.save(path, save_all=True, append_images=[GREY], quality=100, subsampling=0),
        CLEAN,
    ),
    "phone.heic": (lambda path: CLEAN.save(path, quality=-1, chroma=444, matrix_coefficients=0), CLEAN),
    "scan.pbm": (BILEVEL.save, BILEVEL.convert("L")),
    "12-bit.tif": (lambda path: path.write_bytes(tiff(np.rint(GREYS * 4095 / 255).astype(int), 12)), GREY),
    "white is zero.tif": (lambda path: path.write_bytes(tiff(65535 - 257 * GREYS, 16, True)), GREY),
    "float.tif": (Image.fromarray((GREYS / 255).astype(np.float32)).save, GREY),
    "UPPER.PNG": (CLEAN.save, CLEAN),
    "é ü 猫 [b].bmp": (CLEAN.save, CLEAN),
    "lossless.webp": (lambda path: CLEAN.save(path, lossless=True), CLEAN),
    "palette.gif": (lambda path: CLEAN.quantize(6).save(path), CLEAN),
    "misnamed.jpg": (lambda path: CLEAN.save(path, "png"), CLEAN),
    "cmyk.jpeg": (lambda path: CLEAN.convert("CMYK").save(path, quality=100, subsampling=0), CLEAN),
    "alpha.png": (with_hole, CLEAN),
    **{f"rotated.{suffix}": (rotated, CLEAN) for suffix in ("jpg", "png", "tif")},
    "grey.png": (GREY.save, GREY),
    "grey-alpha.png": (GREY.convert("LA").save, GREY),
    **{
        f"16-bit.{suffix}": (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save, GREY)
        for suffix in ("png", "tiff", "pgm")
    },
}


@pytest.mark.parametrize("name", SAVED)
def test_a_picture_as_people_save_it_equals_the_clean_one(tmp_path, name):
    save, clean = SAVED[name]
    save(tmp_path / name)
    pixels = load_images(tmp_path, ImageFormat(), Hints()).pixels
    assert pixels.shape == (1, 32, 48, len(clean.getbands()))
    assert np.abs(pixels[0].astype(int) - np.atleast_3d(clean)).max() <= (2 if ".jp" in name or ".mpo" in name else 0)


def png_claiming(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT\0\0\0\0"


@pytest.mark.parametrize("content", [b"", b"text", png_claiming(20), png_claiming(12_000), png_claiming(10**6)])
def test_a_bad_picture_is_named(tmp_path, cli, content):
    fill(tmp_path / "data", range(9))
    (tmp_path / "data" / "bad one.png").write_bytes(content)
    assert "bad one.png" in cli("train", tmp_path / "data", "--out", tmp_path / "run", fails=True)
    assert not (tmp_path / "run").exists()


def loaded(path, size=None, pixel_range=None):
    return load_images(path, ImageFormat(size), Hints(pixel_range=pixel_range)).pixels[0].astype(int)


@pytest.mark.parametrize("name", ["grey.png", "grey.jpg", "rgb.png", "rgb.jpg", "rgb.tif", "rgb.webp", "rgb.heic"])
def test_a_colour_profile_is_applied(tmp_path, name):
    """sRGB encodes 55/255 of full light as 128."""
    grey = name.startswith("grey")
    image = Image.new("L", (40, 30), 55).convert("L" if grey else "RGB")
    image.save(tmp_path / name, icc_profile=linear_profile(grey), lossless=True)
    pixels = loaded(tmp_path)
    assert pixels.shape == (30, 40, 1 if grey else 3) and np.abs(pixels - 128).max() <= 1


def test_a_large_turned_photo_with_a_profile_is_framed_as_a_plain_one_is(tmp_path):
    stored, exif = CLEAN.resize((1203, 801), Image.Resampling.BICUBIC), Image.Exif()
    light, exif[0x0112] = np.asarray(stored) / 255, 6
    shown = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    plain = Image.fromarray(np.rint(255 * shown).astype(np.uint8))
    (tmp_path / "a.jpg").write_bytes(jpeg(stored.rotate(90, expand=True), icc_profile=linear_profile(False), exif=exif))
    difference = np.abs(loaded(tmp_path, (24, 20)) - np.asarray(ImageOps.fit(plain, (20, 24))))
    assert difference.mean() < 1 and difference.max() < 10  # libvips shrinks before it applies the profile.


def test_an_srgb_profile_changes_no_bit(tmp_path):
    photo = CLEAN.resize((1203, 801), Image.Resampling.BICUBIC)
    (tmp_path / "plain.jpg").write_bytes(jpeg(photo))
    (tmp_path / "tagged.jpg").write_bytes(jpeg(photo, icc_profile=SRGB))
    assert np.array_equal(*(loaded(tmp_path / name, (24, 24)) for name in ("plain.jpg", "tagged.jpg")))


@pytest.mark.parametrize(
    "name", ["grey.png", "grey.tif", "colour.png", "colour.tif", "signed.tif", "mask.png", "mask.bmp"]
)
def test_a_pixel_range_applies_to_files(tmp_path, name):
    expected = (
        COLOUR if name.startswith("colour") else np.atleast_3d(BILEVEL) * 255 if "mask" in name else GREYS[..., None]
    )
    black, white, dtype = (
        (-1000, 1000, np.int16) if "signed" in name else (0, 1, np.uint8) if "mask" in name else (0, 4095, np.uint16)
    )
    cv2.imwrite(str(tmp_path / name), np.rint(black + expected[..., ::-1] / 255 * (white - black)).astype(dtype))
    assert np.array_equal(loaded(tmp_path, pixel_range=(black, white)), expected)
    if "signed" in name:
        with pytest.raises(ValueError, match=r"signed.tif .*values run from -929.*`pixel_range=`"):
            loaded(tmp_path)


def test_all_unreadable_files_are_named_at_once(tmp_path):
    fill(tmp_path, range(40))
    noise = jpeg(Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)))
    drawing = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>'
    bad = {"0 empty.png": b"", "2 half.jpg": noise[: len(noise) // 2], "9 drawing.png": drawing}
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "link.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"4 picture.*0 empty.png.*2 half.jpg.*9 drawing.png.*link.png"):
        loaded(tmp_path)
