import json
import shutil
import unicodedata
import zipfile

import numpy as np
import pytest
from made_folders import fill, reds

import lapgan_fast as lf
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.loader import load_data, load_images
from lapgan_fast.data.sources import ImageFormat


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
    data = load_data(tmp_path, ImageFormat(), Hints())
    assert data.classes == ["bébé", "cats"] and data.train.shape == (3, 64, 64)
    assert sorted(reds(data.train) + reds(data.validation)) == [*range(10), *range(100, 110)]
    assert reds(data.test) == [20, 120]
    for images in (data.train, data.validation, data.test):
        assert images.label_tensor().tolist() == [value // 100 for value in reds(images)]
    assert load_data(tmp_path, ImageFormat(), Hints(), labelled=False).train.labels is None


def test_held_out_images_never_reach_training(tmp_path):
    fill(tmp_path, range(50))
    data = load_data(tmp_path, ImageFormat(), Hints())
    assert not data.classes and (len(data.validation), len(data.test)) == (5, 5)
    assert sorted(reds(data.train) + reds(data.validation) + reds(data.test)) == list(range(50))
    fill(tmp_path / "test", [200])
    assert reds(load_data(tmp_path, ImageFormat(), Hints()).test) == [200]


def test_a_picture_beside_the_class_folders_is_reported(tmp_path):
    fill(tmp_path / "a", range(10))
    fill(tmp_path / "b", range(10, 20))
    fill(tmp_path, [77])
    with pytest.warns(UserWarning, match="77.png"):
        assert load_data(tmp_path, ImageFormat(), Hints()).classes == ["a", "b"]


def test_missing_empty_and_tiny_folders_are_named(tmp_path, cli):
    assert "nowhere does not exist" in cli("train", tmp_path / "nowhere", "--out", tmp_path / "run", fails=True)
    (tmp_path / "empty").mkdir()
    assert "empty holds no images" in cli("train", tmp_path / "empty", "--out", tmp_path / "run", fails=True)
    fill(tmp_path / "few", [1, 2])
    assert "too few" in cli("train", tmp_path / "few", "--out", tmp_path / "run", fails=True)


def test_the_folder_with_mixed_sizes_is_named(tmp_path, cli):
    fill(tmp_path / "even", [1, 2])
    fill(tmp_path / "mixed", [1])
    fill(tmp_path / "mixed", [2], (30, 20))
    error = cli("parzen", tmp_path / "even", tmp_path / "mixed", fails=True)
    assert error.endswith("mixed have different sizes; give one with --size")


def laid_out(root, folders):
    """Five pictures in each folder. Their reds are 10 times the folder's position, and the next four."""
    for position, folder in enumerate(folders.split(",")):
        fill(root / folder, range(10 * position, 10 * position + 5))
    return root


def folders_of(*splits):
    return sorted({red // 10 for images in splits for red in reds(images)})


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize(
    ("folders", "classes", "trained", "tested"),
    [
        ("bus,car,train", "bus,car,train", [0, 1, 2], None),
        ("valid,invalid", "invalid,valid", [0, 1], None),
        ("negative,positive,testing", "negative,positive,testing", [0, 1, 2], None),
        ("bullet train,test tube,cat,dog,eel", "bullet train,cat,dog,eel,test tube", [0, 1, 2, 3, 4], None),
        ("bus/photos,car/photos,train/photos", "bus,car,train", [0, 1, 2], None),
        ("all/test_shots", "", [0], None),
        ("train,test", "", [0], [1]),
        ("train/bus,train/train,test/bus,test/train", "bus,train", [0, 1], [2, 3]),
        ("training_set/cats,training_set/dogs,test_set/cats,test_set/dogs", "cats,dogs", [0, 1], [2, 3]),
        ("train2017,val2017,unlabeled2017", "", [0], [1]),
        ("seg_train/seg_train/a,seg_train/seg_train/b,seg_test/seg_test/a,seg_pred/seg_pred", "a,b", [0, 1], [2]),
        ("trainA,trainB,testA,testB", "trainA,trainB", [0, 1], [2, 3]),
        ("cats/train,dogs/train,cats/test,dogs/test", "cats,dogs", [0, 1], [2, 3]),
        ("cats,dogs,test/cats,test/dogs", "cats,dogs", [0, 1], [2, 3]),
        ("train/a,train/b,eval/unknown,plots,notes", "a,b", [0, 1], [2]),
    ],
)
def test_folders_are_classes_or_splits_as_they_were_meant(tmp_path, folders, classes, trained, tested):
    data = load_data(laid_out(tmp_path, folders), ImageFormat(), Hints())
    assert ",".join(data.classes) == classes and folders_of(data.train) == trained
    assert "test" in data.held_out_by_us if tested is None else folders_of(data.test) == tested
    for images in (data.train, data.test) if classes else ():
        for red, label in zip(reds(images), [] if images.labels is None else images.label_tensor().tolist()):
            assert data.classes[label] in folders.split(",")[red // 10].split("/")


@pytest.mark.parametrize(
    "folders", ["bus,car,train,test", "train/a,train/b,holdout/a,holdout/b", "bus,train/a,train/b"]
)
def test_a_doubt_is_named(tmp_path, folders):
    with pytest.raises(ValueError, match=r"train could be splits, or classes like (bus|holdout)"):
        load_data(laid_out(tmp_path, folders), ImageFormat(), Hints())


@pytest.mark.parametrize("held_out", ["test", "val"])
def test_parzen_takes_samples_and_queries_from_their_splits(tmp_path, cli, held_out):
    data = laid_out(tmp_path, f"train/a,train/b,{held_out}/a")
    summary = json.loads(cli("parzen", data, data, "--sigma", 1, "--json"))
    assert (summary["samples"], summary["images"]) == (10, 5)
    assert "none for validation" in cli("parzen", data, data, "--validation", data, fails=True)


def test_copies_never_straddle_a_split(tmp_path):
    fill(tmp_path / "pictures", range(50))
    for value in range(50):
        shutil.copy(tmp_path / "pictures" / f"{value}.png", tmp_path / "pictures" / f"{value} copy.png")
    data = load_data(tmp_path, ImageFormat(), Hints())
    splits = [set(reds(images)) for images in (data.train, data.validation, data.test)]
    assert list(map(len, splits)) == [40, 5, 5] and set.union(*splits) == set(range(50))
    fill(tmp_path / "own" / "train", range(20))
    fill(tmp_path / "own" / "test", [18, 19, 20, 21, 22])
    with pytest.warns(UserWarning, match="2 test image.* equal training images: test/18.png, test/19.png"):
        assert reds(load_data(tmp_path / "own", ImageFormat(), Hints()).test) == [20, 21, 22]


def test_every_class_keeps_a_picture_to_train_on():
    images = np.random.default_rng(0).integers(0, 256, (20, 4, 4, 3), dtype=np.uint8)
    for lone in range(20):
        data = load_data((images, np.arange(20) == lone), ImageFormat(), Hints(layout="NHWC"))
        assert data.train.label_tensor().bincount().tolist() == [15, 1]


def test_a_number_means_the_class_of_that_name(tmp_path, cli):
    run = tmp_path / "run"
    data = laid_out(tmp_path / "data", ",".join(map(str, range(1, 13))))
    cascade = lf.train(data, run, steps=1, generator_width=4, discriminator_width=4)
    for number in (1, 2, 12):
        assert (cascade.sample(2, number, seed=0) == cascade.sample(2, str(number), seed=0)).all()
    assert (cascade.sample(2, 1, seed=0) != cascade.sample(2, 2, seed=0)).any()
    assert "no class 0" in cli("sample", run, "--class", 0, "--out", tmp_path / "grid.png", fails=True)


def test_a_class_that_only_the_test_split_has_cannot_be_sampled(shapes, tmp_path):
    images = shapes[0]
    np.savez(tmp_path / "a.npz", x_train=images[:99], y_train=np.arange(99) % 2, x_test=images[99:], y_test=[2] * 21)
    cascade = lf.train(tmp_path / "a.npz", tmp_path / "run", steps=1, generator_width=4, discriminator_width=4)
    with pytest.raises(ValueError, match="no image of 2"):
        cascade.sample(1, 2)


def zipped(folder):
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w") as archive:
        for path in folder.rglob("*"):
            archive.write(path, path.relative_to(folder))
        archive.writestr("__MACOSX/._0.png", "not a picture")
    return folder.with_suffix(".zip")


def parquet_table(rows):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = arrow.table({"file_name": [name for name, _ in rows], "label": [label for _, label in rows]})
    parquet.write_table(table, buffer := arrow.BufferOutputStream())
    return buffer.getvalue().to_pybytes()


LABEL_FILES = {
    "metadata.csv": lambda rows: "".join(f"{a},{b}\n" for a, b in [("file_name", "label"), *rows]).encode(),
    "Metadata.csv": lambda rows: "".join(
        f"{b}; {a}\r\n".replace("/", "\\") for a, b in [("", "Our photos"), ("File name", "Label"), ("", ""), *rows]
    ).encode("utf-16"),
    "metadata.jsonl": lambda rows: "".join(json.dumps({"file_name": a, "label": b}) + "\n" for a, b in rows).encode(),
    "metadata.parquet": parquet_table,
    "Metadata.parquet": parquet_table,
    "dataset.json": lambda rows: json.dumps({"labels": rows}).encode(),
}


@pytest.mark.parametrize("pack", [lambda folder: folder, zipped], ids=["folder", "zip"])
@pytest.mark.parametrize("name", LABEL_FILES)
def test_a_file_of_labels_outranks_the_folders(tmp_path, name, pack):
    root = laid_out(tmp_path / "data", "00000,00001")
    rows = [(f"0000{red // 10}/{red}.png", [2, 10][red % 2]) for red in [*range(5), *range(10, 15)]]
    (root / name).write_bytes(LABEL_FILES[name](rows[::-1]))
    data = load_data(pack(root), ImageFormat(), Hints())
    assert data.classes == ["2", "10"] and len(data.train) == 8
    assert data.train.label_tensor().tolist() == [red % 2 for red in reds(data.train)]

    (root / name).write_bytes(LABEL_FILES[name](rows[1:]))
    with pytest.warns(UserWarning, match="1 image.* no label.*00000/0.png"):
        assert len(load_data(pack(root), ImageFormat(), Hints()).train) == 7
    (root / name).write_bytes(LABEL_FILES[name]([*rows, ("gone.png", 2)]))
    with pytest.raises(ValueError, match=rf"{name} lists pictures that are not there: gone\.png"):
        load_data(pack(root), ImageFormat(), Hints())


def test_stylegans_shards_are_never_classes_and_a_zips_folders_are(tmp_path):
    root = laid_out(tmp_path / "data", "00000,00001")
    assert load_data(zipped(root), ImageFormat(), Hints()).classes == ["00000", "00001"]
    (root / "dataset.json").write_text('{"labels": null}')
    assert (
        not load_data(root, ImageFormat(), Hints()).classes
        and not load_data(zipped(root), ImageFormat(), Hints()).classes
    )
    assert reds(load_images(zipped(root), ImageFormat(), Hints())) == [*range(5), *range(10, 15)]
    zipped(root).write_bytes(b"PK cut")
    with pytest.raises(ValueError, match=r"cannot read .*data\.zip"):
        load_data(root.with_suffix(".zip"), ImageFormat(), Hints())


def test_control_characters_in_names_are_written_out(tmp_path, cli, capsys):
    data = laid_out(tmp_path / "data", "a\x1b[2J,b\u202e")
    lf.train(data, tmp_path / "run", steps=1, generator_width=4, discriminator_width=4)
    texts = [capsys.readouterr().err, cli("sample", tmp_path / "run", "--class", "c", fails=True)]
    assert all("a\\x1b[2J, b\\u202e" in text and "\x1b" not in text for text in texts)
