import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from made_folders import fill, reds
from PIL import Image

from lapgan_fast import files
from lapgan_fast.data import pictures
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.loader import load_data, load_images
from lapgan_fast.data.sources import ImageFormat


@pytest.fixture
def entries(tmp_path_factory, monkeypatch):
    """Lists the decoded sets in a cache of this test's own."""
    monkeypatch.setenv("LAPGAN_CACHE", str(root := tmp_path_factory.mktemp("cache")))
    return lambda: sorted(path for path in root.glob("images/*") if path.is_dir())


def test_the_cache_is_mapped_and_notices_changes(tmp_path, monkeypatch):
    fill(tmp_path, [1, 2])
    first = load_images(tmp_path, ImageFormat(), Hints())
    assert not first.pixels.flags.owndata and not first.pixels.flags.writeable
    with monkeypatch.context() as patch:
        patch.setattr(pictures, "decode", None)
        assert torch.equal(load_images(tmp_path, ImageFormat(), Hints()).tensor(), first.tensor())
    before = (tmp_path / "2.png").stat()
    Image.new("RGB", (20, 20), (3, 0, 0)).save(tmp_path / "2.png")
    os.utime(tmp_path / "2.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reds(load_images(tmp_path, ImageFormat(), Hints())) == [1, 3]
    (tmp_path / "1.png").unlink()
    assert reds(load_images(tmp_path, ImageFormat(), Hints())) == [3]
    assert reds(first) == [1, 2]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 1200)], ids=["missing", "cut"])
@pytest.mark.parametrize("part", ["index.npz", "train.pixels"])
def test_a_damaged_entry_is_made_again(shapes, shapes_file, entries, part, damage):
    expected = load_data(shapes_file, ImageFormat((20, 20)), Hints())
    pixels = expected.train.tensor()
    # A copy takes the entry's place and is damaged, because the file that is still mapped must not be cut short.
    (entry,) = entries()
    copy = shutil.copytree(entry, entry.with_name("copy"))
    shutil.rmtree(entry)
    copy.rename(entry)
    damage(entry / part)
    again = load_data(shapes_file, ImageFormat((20, 20)), Hints())
    assert again.classes == ["red", "wet blue"] and torch.equal(again.train.tensor(), pixels)
    assert np.array_equal(again.train.labels, expected.train.labels)


def test_commands_share_one_entry_and_each_says_what_it_found(tmp_path, entries, cli, capsys):
    fill(tmp_path / "data" / "a", range(10), (16, 16))
    fill(tmp_path / "data" / "b", range(10, 20), (16, 16))
    for _ in range(2):
        load_data(tmp_path / "data", ImageFormat(), Hints())
        assert capsys.readouterr().err == (
            f"{tmp_path / 'data'}: 20 colour images of 16x16; 2 classes (a, b); "
            "16 train, 2 validation (held out), 2 test (held out)\n"
        )
    cli("train", tmp_path / "data", "--out", tmp_path / "run", "--steps", 1, "--unconditional")
    cli("sample", tmp_path / "run", "--from", tmp_path / "data", "--out", tmp_path / "grid.png")
    load_data(tmp_path / "data", ImageFormat((16, 16), 3), Hints())  # as evaluate and study ask for it
    cli("parzen", tmp_path / "data", tmp_path / "data", "--sigma", 1)
    assert len(entries()) == 1


def test_every_path_to_a_source_shares_its_entry(tmp_path, entries, monkeypatch):
    fill(tmp_path / "data", [1, 2])
    (tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path / "data")
    for path in (tmp_path / "data", tmp_path / "link" / "data", "../data", "."):
        assert reds(load_images(path, ImageFormat(), Hints())) == [1, 2]
    assert len(entries()) == 1


def test_the_pictures_own_sizes_are_added_to_an_entry_without_decoding(tmp_path, entries, monkeypatch):
    fill(tmp_path, [1], (30, 20))
    fill(tmp_path, [2], (40, 50))
    load_images(tmp_path, ImageFormat((8, 8), 3), Hints())
    monkeypatch.setattr(pictures, "decode", None)

    def sizes():
        return load_images(tmp_path, ImageFormat((8, 8), 3, with_details=True), Hints()).sizes_in_source()

    assert sizes() == [(20, 30), (50, 40)]
    (entry,) = entries()
    os.truncate(entry / "sizes.npz", 100)
    assert sizes() == [(20, 30), (50, 40)]
    monkeypatch.setattr(pictures, "header", None)
    assert sizes() == [(20, 30), (50, 40)]


def test_the_cache_keeps_two_sizes_of_a_source_and_stays_under_its_limit(tmp_path, entries, monkeypatch):
    for name in "abc":
        fill(tmp_path / name, range(10))
    for side in (30, 40, 30, 50):
        load_images(tmp_path / "a", ImageFormat((side, side)), Hints())
    assert sorted(entry.name[-5:] for entry in entries()) == ["30x30", "50x50"]
    monkeypatch.setenv("LAPGAN_CACHE_GB", "0.0001")  # room for one set of 50x50, and not for two
    load_images(tmp_path / "b", ImageFormat((50, 50)), Hints())
    assert len(entries()) == 1
    assert reds(load_images(tmp_path / "c", ImageFormat((100, 100)), Hints())) == list(range(10))
    assert [entry.name[-7:] for entry in entries()] == ["100x100"]


def test_a_size_that_cannot_be_used_writes_nothing(tmp_path, entries, cli, monkeypatch):
    fill(tmp_path / "data", range(10))
    assert "sides must be" in cli("train", tmp_path / "data", "--out", tmp_path / "run", "--size", 4096, fails=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 10**8))
    assert "0.5 GB" in cli("parzen", tmp_path / "data", tmp_path / "data", "--size", 4096, fails=True)
    assert not entries()


def test_writers_of_one_file_do_not_share_a_temporary_one(tmp_path):
    with files.replacing(tmp_path / "file") as first, ThreadPoolExecutor() as pool:
        first.write_text("first")
        pool.submit(files.write_text, tmp_path / "file", "second").result()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]
