import functools
import hashlib
import http.server
import io
import json
import os
import pickle
import tarfile
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from lapgan_fast.data import standard
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.loader import load_data, load_images
from lapgan_fast.data.sources import ImageFormat

RANDOM = np.random.default_rng(0)
IMAGES, LABELS = RANDOM.integers(0, 256, (24, 32, 32, 3), dtype=np.uint8), np.arange(24) % 10
BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def load(source, hints=None, **options):
    return load_data(source, ImageFormat(), hints or Hints(), **options)


def assert_holds(images, pixels, labels):
    assert np.array_equal(images.pixels, pixels) and np.array_equal(images.labels, labels)


def python_2_pickle(planes, labels):
    """As in the official files: 8-bit strings and numpy.core."""
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x04M\x00\x0c\x86"
    array += b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
    array += b"T" + planes.size.to_bytes(4, "little") + planes.tobytes() + b"tb"
    return b"\x80\x02}(U\x04data" + array + b"U\x06labels](" + b"".join(b"K" + bytes([n]) for n in labels) + b"eu."


def write_cifar(folder, form="binary"):
    folder.mkdir(parents=True)
    for name, images, labels in zip(BATCHES, np.split(IMAGES, 6), np.split(LABELS, 6)):
        planes = images.transpose(0, 3, 1, 2).reshape(4, -1)
        if form == "binary":
            np.column_stack([labels.astype(np.uint8), planes]).tofile(folder / f"{name}.bin")
        elif form == "python 2":
            (folder / name).write_bytes(python_2_pickle(planes, labels))
        else:
            (folder / name).write_bytes(pickle.dumps({b"data": planes, b"labels": labels.tolist()}, protocol=form))
    return folder


def archived(folder, inner="cifar"):
    with tarfile.open(folder.with_suffix(".tar.gz"), "w:gz") as archive:
        archive.add(folder, inner)
    return folder.with_suffix(".tar.gz")


@pytest.mark.parametrize("form", ["binary", "python 2", 2, 3, 5])
def test_cifar10(tmp_path, form):
    folder = write_cifar(tmp_path / "root" / "cifar", form)
    for source in (folder, folder.parent, archived(folder)):
        data = load(source)
        assert_holds(data.train, IMAGES[:20], LABELS[:20])
        assert_holds(data.test, IMAGES[20:], LABELS[20:])
        assert (len(data.train), len(data.validation), data.classes[1]) == (18, 2, "automobile")


def test_an_archive_writes_nothing_and_a_pickle_runs_nothing(tmp_path):
    assert len(load(archived(write_cifar(tmp_path / "a" / "cifar"), "../../escaped")).test) == 4
    assert not list(tmp_path.parent.rglob("escaped"))

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_cifar(tmp_path / "b", 3) / "data_batch_3").write_bytes(pickle.dumps({"data": Payload()}))
    with pytest.raises(ValueError, match=r"data_batch_3.*never runs code"):
        load(tmp_path / "b")
    assert not (tmp_path / "ran").exists()


def test_damaged_cifar10_is_named(tmp_path):
    folder = write_cifar(tmp_path / "cifar")
    archive = archived(folder)
    archive.write_bytes(archive.read_bytes()[:30_000])
    with pytest.raises(ValueError, match=r"cifar.tar.gz is damaged"):
        load(archive)
    (folder / "data_batch_2.bin").write_bytes(bytes(4000))
    with pytest.raises(ValueError, match=r"data_batch_2.bin is cut short"):
        load(folder)


def test_stl10(tmp_path):
    images = RANDOM.integers(0, 256, (30, 96, 96, 3), dtype=np.uint8)
    for name, part in zip(("train", "test", "unlabeled"), np.split(images, 3)):
        (tmp_path / f"{name}_X.bin").write_bytes(
            b"".join(image[..., c].tobytes("F") for image in part for c in range(3))
        )
        (tmp_path / f"{name}_y.bin").write_bytes(bytes(range(1, 11)))
    assert_holds(load(tmp_path).train, images[:10], range(10))
    assert np.array_equal(load(tmp_path, labelled=False).train.pixels, np.concatenate([images[:10], images[20:]]))


def test_download_once_with_a_checksum(tmp_path, monkeypatch):
    archive = archived(write_cifar(tmp_path / "served" / "cifar"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    monkeypatch.setenv("LAPGAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        monkeypatch.setitem(standard.DOWNLOADS, "cifar10", (url, "0" * 32))
        with pytest.raises(OSError, match="checksum is wrong"):
            load("cifar10")
        monkeypatch.setitem(standard.DOWNLOADS, "cifar10", (url, hashlib.md5(archive.read_bytes()).hexdigest()))
        assert_holds(load("cifar10").test, IMAGES[20:], LABELS[20:])
        archive.unlink()
        assert len(load("cifar10").test) == 4
        target = tmp_path / "cache" / "downloads" / archive.name
        target.unlink()
        with pytest.raises(OSError, match=f"save it as {target}"):
            load("cifar10")
        server.shutdown()


def encoded(image, format="png"):
    Image.fromarray(image).save(file := io.BytesIO(), format, lossless=True)
    return file.getvalue()


def test_lsun(tmp_path):
    lmdb = pytest.importorskip("lmdb")
    for name, part in zip(("church_outdoor_train", "tower_train", "tower_val"), np.split(IMAGES, 3)):
        with lmdb.open(str(tmp_path / f"{name}_lmdb"), lock=False) as database, database.begin(write=True) as writer:
            for number, image in enumerate(part):
                writer.put(b"%03d" % number, encoded(image, "webp"))
    data = load_data(tmp_path, ImageFormat((32, 32)), Hints())
    assert data.classes == ["church_outdoor", "tower"] and not list(tmp_path.rglob("lock.mdb"))
    assert_holds(data.train, IMAGES[:16], [0] * 8 + [1] * 8)
    assert_holds(data.test, IMAGES[16:], [1] * 8)
    assert load(tmp_path / "tower_train_lmdb").train.shape == (3, 64, 64)


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": list("jihgfedcba")}}}})}
    for name, rows in {"train-0-of-2": range(10), "train-1-of-2": range(10, 20), "test-0-of-1": range(20, 24)}.items():
        cells = [{"bytes": encoded(IMAGES[row]), "path": None} for row in rows]
        parquet.write_table(
            arrow.table({"img": cells, "label": LABELS[rows]}, metadata=about), tmp_path / f"{name}.parquet"
        )
    data = load(tmp_path)
    assert data.classes == list("jihgfedcba")
    assert_holds(data.train, IMAGES[:20], LABELS[:20])
    assert_holds(data.test, IMAGES[20:], LABELS[20:])


def test_datasets():
    floats = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
    pairs = [(Image.fromarray(image), label) for image, label in zip(IMAGES, LABELS)]
    for dataset in (torch.utils.data.TensorDataset(floats, torch.from_numpy(LABELS)), pairs):
        assert_holds(load(dataset).train, IMAGES, LABELS)
    signed = torch.utils.data.TensorDataset(2 * floats - 1)
    with pytest.raises(ValueError, match=r"item 0.*`pixel_range=\(-1, 1\)`"):
        load(signed)
    assert np.array_equal(load(signed, Hints(pixel_range=(-1, 1))).train.pixels, IMAGES)


def test_arrays_in_any_layout_and_type_give_one_result(tmp_path):
    expected = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
    opaque = np.concatenate([IMAGES, np.full_like(IMAGES[..., :1], 255)], 3)
    for array in (
        IMAGES,
        IMAGES.transpose(0, 3, 1, 2),
        IMAGES / 255,
        IMAGES.astype(">i4"),
        np.asfortranarray(IMAGES),
        opaque,
    ):
        np.save(tmp_path / "a.npy", array)
        np.savez_compressed(tmp_path / "a.npz", samples=array, note=np.arange(3))
        for source in (array, tmp_path / "a.npy", tmp_path / "a.npz"):
            torch.testing.assert_close(load_images(source, ImageFormat(), Hints()).tensor(), expected)
    assert load_images(IMAGES[..., 0], ImageFormat((16, 20)), Hints()).shape == (1, 16, 20)
    np.savez(
        tmp_path / "keras.npz",
        x_train=IMAGES[:20],
        y_train=LABELS[:20, None],
        x_test=IMAGES[20:],
        y_test=LABELS[20:, None],
    )
    assert_holds(load(tmp_path / "keras.npz").test, IMAGES[20:], LABELS[20:])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (IMAGES[:, :3], "`layout=`"),
        (IMAGES[0], "shape"),
        (IMAGES.reshape(24, -1), "shape"),
        (IMAGES.astype(float), "`pixel_range="),
        (IMAGES / 127.5 - 1, "`pixel_range="),
        (IMAGES // 128, "`pixel_range="),
        (IMAGES * np.nan, "not finite"),
        ((IMAGES, LABELS[:5]), "5 labels"),
        ((IMAGES, np.eye(24)), "one integer or name"),
    ],
)
def test_ambiguous_arrays_get_a_message(source, message):
    with pytest.raises(ValueError, match=message):
        load(source)


def test_a_pickled_array_is_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, []], dtype=object))
    with pytest.raises(ValueError, match=r"objects.npy.*pickled"):
        load(tmp_path / "objects.npy")


def test_parquet_splits_follow_hugging_faces_names(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (root := tmp_path / "dev_set" / "data").mkdir(parents=True)
    for name, rows in {
        "train": range(12),
        "dev": range(12, 15),
        "eval": range(15, 19),
        "unlabeled": range(19, 24),
    }.items():
        labels = [-1 if name == "unlabeled" or row == 0 else row % 2 for row in rows]
        table = arrow.table({"image": [{"bytes": encoded(IMAGES[row])} for row in rows], "label": labels})
        parquet.write_table(table, root / f"{name}-00000-of-00001.parquet")
    with pytest.warns(UserWarning) as warned:
        data = load(root.parent)
    assert "unlabeled-00000" in str(warned[0].message) and "1 image(s) with no label" in str(warned[1].message)
    assert data.classes == ["0", "1"] and np.array_equal(data.train.stored(slice(None)), IMAGES[1:12])
    assert_holds(data.validation, IMAGES[12:15], np.arange(12, 15) % 2)
    assert_holds(data.test, IMAGES[15:19], np.arange(15, 19) % 2)
