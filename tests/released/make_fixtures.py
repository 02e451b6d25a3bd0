"""Stores what a release writes, so that test_released.py can hold every later version to it.

    python make_fixtures.py ARCHIVE.tar.xz

Run it with the released commit installed, not with this checkout. format-1.tar.xz is from d445882.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import lapgan_fast as lf
from lapgan_fast.data.arrays import Hints
from lapgan_fast.runs import Run
from lapgan_fast.study import results, stimuli

STEPS, RESUMED_STEPS = 30, 33
TINY = {"generator_width": 4, "discriminator_width": 4, "batch_size": 4, "noise_size": 8, "precision": "float32"}
PAPER = TINY | {"validate_every": 10}
# name: the data, and the arguments of lf.train
RUNS = {
    "default": ("colour.npz", TINY | {"precision": "auto"}),
    "grey": ("grey.npy", TINY),
    "plain": ("plain.npz", TINY),
    "photos": ("photos", TINY | {"size": 16}),
    "photos-split": ("photos-split", TINY | {"size": 16}),
    "large": ("colour.npz", TINY | {"preset": "large"}),
    "cifar10-paper": ("colour.npz", PAPER | {"preset": "cifar10-paper"}),
    "stl10-paper": ("colour.npz", PAPER | {"preset": "stl10-paper", "size": 24, "crop": 24, "sizes": [16, 8]}),
    "lsun-paper": ("colour.npz", PAPER | {"preset": "lsun-paper", "size": 18, "crop": 16, "sizes": [8]}),
    "gan": ("colour.npz", TINY | {"preset": "gan"}),
    "dcgan": ("colour.npz", TINY | {"preset": "dcgan"}),
}
LARGE_TENSOR, PERIOD = 20_000, 251


def texture(random, height, width):
    return np.asarray(Image.fromarray(random.integers(0, 256, (5, 5, 3), dtype=np.uint8)).resize((width, height)))


def write_data():
    random, labels = np.random.default_rng(0), np.arange(100) % 2
    colour = np.stack([texture(random, 16, 16) for _ in labels])
    np.savez("colour.npz", images=colour, labels=np.array(["cat", "dog"])[labels])
    np.save("grey.npy", colour[:40, :, :, 0])
    plain = np.full_like(colour[:40], 255)
    plain[:, 4:12, 4:12] = colour[:40, 4:12, 4:12]
    np.savez("plain.npz", images=plain, labels=labels[:40] + 1)
    for number in range(130):
        split = "photos" if number < 100 else "photos-split/train" if number < 120 else "photos-split/test"
        path = Path(split, ("rose", "tulip")[number % 2], f"{number}.{'jpg' if number % 5 else 'png'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(texture(random, *random.integers(20, 40, 2))).save(path)


def make_compressible(run, levels):
    """The LSUN nets have fixed widths and take 20 MB, so their large tensors are made to repeat their first values."""
    for index in range(levels):
        groups, progress = run.restore(index)
        tensors = {f"{group}.{name}": tensor for group in groups for name, tensor in groups[group].items()}
        for tensor in tensors.values():
            if tensor.numel() > LARGE_TENSOR:
                tensor.numpy().flat = tensor.flatten()[:PERIOD].clone().numpy()
        run.save(index, tensors, progress)


def write_runs():
    samples = {}
    for name, (data, options) in RUNS.items():
        cascade = lf.train(data, name + ".run", steps=STEPS, device="cpu", **options)
        if name == "lsun-paper":
            make_compressible(Run(name + ".run"), len(cascade.levels))
        samples[name] = lf.load(name + ".run", device="cpu").sample(4, seed=0).numpy()
        shutil.copytree(name + ".run", "resumed")
        resumed = lf.train(data, "resumed", steps=RESUMED_STEPS, device="cpu", **options)
        samples[name + " resumed"] = resumed.sample(4, seed=0).numpy()
        shutil.rmtree("resumed")
    np.savez("samples.npz", **samples)
    Path("runs.json").write_text(json.dumps({"steps": STEPS, "resumed_steps": RESUMED_STEPS, "runs": RUNS}))
    scores = lf.evaluate(["plain.run"], samples=200, draws=2, device="cpu").scores
    Path("evaluate.json").write_text(json.dumps(scores))


def write_study():
    """The answers are made up by a rule. The second participant stops halfway."""
    store = stimuli.prepare(Path("study"), [Path("photos.run")], None, Hints())
    for name, answered in (("first", 14), ("=second", 9)):
        token = store.enrol(name, 10)
        for trial in store.trials(token)[:answered]:
            store.answer(trial, trial["number"] % 3 == 0, trial["planned_ms"] + 3.5, 400.0 + trial["number"])
    results.write(Path("study"))


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data()
        write_runs()
        write_study()
        for record in Path().glob("*.run/run.json"):
            record.write_text(record.read_text().replace(folder, "/moved"))
        for picture in Path().glob("*.run/**/*.png"):  # Training draws them again, and they do not compress.
            picture.unlink()
        with tarfile.open(archive, "w:xz") as file:
            file.add(".", filter=anonymous)
