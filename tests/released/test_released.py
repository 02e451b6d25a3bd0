"""What users stored with a released version opens, whole, in this one. make_fixtures.py made the archive."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import lapgan_fast as lf
from lapgan_fast.data.arrays import Hints
from lapgan_fast.runs import Run
from lapgan_fast.study import stimuli

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")
RUNS = ["default", "grey", "plain", "photos", "photos-split", "large"]
RUNS += ["cifar10-paper", "stl10-paper", "lsun-paper", "gan", "dcgan"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(unpacked, tmp_path, monkeypatch):
    """Copies the named parts of the archive to the working folder."""
    monkeypatch.chdir(tmp_path)

    def take(*names):
        for name in names:
            (shutil.copytree if (unpacked / name).is_dir() else shutil.copy)(unpacked / name, name)

    return take


def assert_same_images(cascade, expected, tolerance):
    assert np.abs(expected - expected.mean()).max() > 2 * tolerance, "the tolerance would pass a flat image"
    np.testing.assert_allclose(cascade.sample(4, seed=0), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_samples_as_it_did_and_resumes(name, unpacked, released):
    recipe, samples = json.loads((unpacked / "runs.json").read_text()), np.load(unpacked / "samples.npz")
    data, options = recipe["runs"][name]
    released(data, run := f"{name}.run")
    # That run left the precision to the hardware, and its samples were drawn in bfloat16.
    rounding = 0.02 if options["precision"] == "auto" else 1e-4
    assert_same_images(lf.load(run, device="cpu"), samples[name], rounding)

    log = Run(run).log(0).read_text()
    resumed = lf.train(data, run, steps=recipe["resumed_steps"], device="cpu", **options)
    if name != "lsun-paper":  # Its weights were edited to compress, so the release chose among them by a stale score.
        assert_same_images(resumed, samples[f"{name} resumed"], max(rounding, 2e-3))
    assert Run(run).restore(0)[1].step == recipe["resumed_steps"]
    assert Run(run).log(0).read_text().startswith(log)


def test_a_run_reports_what_it_did(unpacked, released, cli):
    released("plain.run", "plain.npz")

    def leaves(tree, path=()):
        if not isinstance(tree, (dict, list)):
            return {path: tree}
        branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {key: leaf for name, branch in branches for key, leaf in leaves(branch, (*path, name)).items()}

    options = ["--data", "plain.npz", "--samples", 200, "--draws", 2, "--device", "cpu", "--json"]
    now = leaves(json.loads(cli("evaluate", "plain.run", *options)))
    before = leaves(json.loads((unpacked / "evaluate.json").read_text()))
    assert now.keys() >= before.keys()
    for path, value in before.items():
        if not isinstance(value, float):
            assert now[path] == value, path
        elif "flat" in path:  # The other scores are of random subsets.
            assert now[path] == pytest.approx(value, rel=1e-3), path


def test_a_study_keeps_its_answers_and_goes_on(unpacked, released, cli):
    released("study", "photos.run", "photos")
    Path("study/answers.csv").unlink()
    assert "15 answers" in cli("study-report", "study")
    before, now = ((folder / "study/answers.csv").read_text().splitlines() for folder in (unpacked, Path()))
    assert len(now) == len(before) and all(line.startswith(f"{old},") for old, line in zip(before, now))

    store = stimuli.prepare(Path("study"), [Path("photos.run")], "photos", Hints())
    store.answer(store.trials(store.enrol("third", 2))[-1], True, 50.0, 400.0)
    assert "16 answers" in cli("study-report", "study")
    with Path("study/answers.csv").open(encoding="utf-8-sig") as file:
        assert len({row["name"] for row in csv.DictReader(file)}) == 3
