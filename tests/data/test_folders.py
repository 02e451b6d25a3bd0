import os
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from lapgan_fast.data import pictures
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.loader import load_data, load_images
from lapgan_fast.data.sources import Wanted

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


SAVED = {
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
    pixels = load_images(tmp_path, Wanted(), Hints()).pixels
    assert pixels.shape == (1, 32, 48, len(clean.getbands()))
    assert np.abs(pixels[0].astype(int) - np.atleast_3d(clean)).max() <= (2 if ".jp" in name else 0)


def fill(folder, values, size=(20, 20)):
    folder.mkdir(parents=True, exist_ok=True)
    for value in values:
        Image.new("RGB", size, (value, 0, 0)).save(folder / f"{value}.png")


def reds(images):
    return images.tensor()[:, 0, 0, 0].mul(255).round().int().tolist()


def test_classes_splits_and_stray_files(tmp_path):
    root = tmp_path / "unpacked"
    fill(root / "Train" / unicodedata.normalize("NFD", "bébé"), range(10), (30, 50))
    fill(root / "Train" / "cats" / "more", range(100, 110))
    fill(root / "val" / "bébé", [20])
    fill(root / "val" / "cats", [120])
    fill(root / "Train" / ".ipynb_checkpoints", [255])
    fill(tmp_path / "__MACOSX", [255])
    for name in ("Thumbs.db", "notes.txt", "._1.png", ".DS_Store"):
        (root / "Train" / "cats" / name).write_text("not a picture")
    (root / "Train" / "cats" / "loop").symlink_to(root)
    data = load_data(tmp_path, Wanted(), Hints())
    assert data.classes == ["bébé", "cats"] and data.train.shape == (3, 64, 64)
    assert sorted(reds(data.train) + reds(data.validation)) == [*range(10), *range(100, 110)]
    assert reds(data.test) == [20, 120]
    for images in (data.train, data.validation, data.test):
        assert images.label_tensor().tolist() == [value // 100 for value in reds(images)]
    assert load_data(tmp_path, Wanted(), Hints(), labelled=False).train.labels is None


def test_held_out_images_never_reach_training(tmp_path):
    fill(tmp_path, range(50))
    data = load_data(tmp_path, Wanted(), Hints())
    assert not data.classes and (len(data.validation), len(data.test)) == (5, 5)
    assert sorted(reds(data.train) + reds(data.validation) + reds(data.test)) == list(range(50))
    fill(tmp_path / "test", [200])
    assert reds(load_data(tmp_path, Wanted(), Hints()).test) == [200]


def test_a_picture_beside_the_class_folders_is_reported(tmp_path):
    fill(tmp_path / "a", range(10))
    fill(tmp_path / "b", range(10))
    fill(tmp_path, [77])
    with pytest.warns(UserWarning, match="77.png"):
        assert load_data(tmp_path, Wanted(), Hints()).classes == ["a", "b"]


def test_the_cache_is_mapped_and_notices_changes(tmp_path, monkeypatch):
    fill(tmp_path, [1, 2])
    first = load_images(tmp_path, Wanted(), Hints())
    assert not first.pixels.flags.owndata and not first.pixels.flags.writeable
    with monkeypatch.context() as patch:
        patch.setattr(pictures, "decode", None)
        assert torch.equal(load_images(tmp_path, Wanted(), Hints()).tensor(), first.tensor())
    before = (tmp_path / "2.png").stat()
    Image.new("RGB", (20, 20), (3, 0, 0)).save(tmp_path / "2.png")
    os.utime(tmp_path / "2.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reds(load_images(tmp_path, Wanted(), Hints())) == [1, 3]
    (tmp_path / "1.png").unlink()
    assert reds(load_images(tmp_path, Wanted(), Hints())) == [3]
    assert reds(first) == [1, 2]


def png_claiming(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT\0\0\0\0"


@pytest.mark.parametrize("content", [b"", b"text", png_claiming(20), png_claiming(12_000), png_claiming(10**6)])
def test_a_bad_picture_is_named(tmp_path, cli, content):
    fill(tmp_path / "data", range(9))
    (tmp_path / "data" / "bad one.png").write_bytes(content)
    assert "bad one.png" in cli("train", tmp_path / "data", "--out", tmp_path / "run", fails=True)
    assert not (tmp_path / "run").exists()


def test_missing_empty_and_tiny_folders_are_named(tmp_path, cli):
    assert "nowhere does not exist" in cli("train", tmp_path / "nowhere", "--out", tmp_path / "run", fails=True)
    (tmp_path / "empty").mkdir()
    assert "empty holds no images" in cli("train", tmp_path / "empty", "--out", tmp_path / "run", fails=True)
    fill(tmp_path / "few", [1, 2])
    assert "too few" in cli("train", tmp_path / "few", "--out", tmp_path / "run", fails=True)
