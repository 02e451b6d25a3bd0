"""Every code block of the README and the docs runs.

A page's blocks run in order, in a folder that holds the files of `user_folder`. Python blocks share their names, and a
TOML block becomes settings.toml. The calls are the page's own, but training and sampling are cut short.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import torchrun

import lapgan_fast as lf
from lapgan_fast.commands import paper
from lapgan_fast.data import standard
from lapgan_fast.evaluation import encoders
from lapgan_fast.training import trainer

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
MOST_IMAGES = 100
SMALL_NETS = {"generator_width": 4, "discriminator_width": 4}
# These install packages or take minutes, so only the files that they name are checked. .ci/run runs scripts/test.sh.
NOT_RUN = ("bash", "export", "pip", "python")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.fixture(scope="session")
def user_folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("manual"), np.random.default_rng(0)

    def images(count, side=32):
        return random.integers(0, 256, (count, side, side, 3), np.uint8)

    for name, count, side in [("photos", 60, 32), ("more-photos", 60, 32), ("small", 4, 16), ("other-samples", 60, 32)]:
        for index, image in enumerate(images(count, side)):
            label = folder / name / ("roses", "tulips")[index % 2]
            label.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(label / f"{index}.png")
    Image.fromarray(images(1, 97)[0]).save(folder / "photo.jpg")
    for name in ("samples", "validation", "test"):
        np.save(folder / f"{name}.npy", images(60))
    for name in ("sample-features", "test-features"):
        np.save(folder / f"{name}.npy", random.random((60, 8), np.float32))
    np.savez(folder / "real-features.npz", train=random.random((60, 8)), test=random.random((60, 8)))
    np.savez(folder / "cifar10.npz", x_train=images(100), y_train=np.arange(100) % 10, x_test=images(40))

    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    (folder / "encoder").mkdir()
    timm.models.save_for_hf(network, folder / "encoder", safe_serialization=True)
    return folder


@pytest.fixture
def cut_short(user_folder, tmp_path, monkeypatch):
    """Training takes one step on small nets, and stand-ins replace all downloads."""
    monkeypatch.chdir(shutil.copytree(user_folder, tmp_path / "user"))
    train = trainer.train

    def one_step(*arguments, **options):
        nets = {} if options.get("init") else SMALL_NETS
        return train(*arguments, **options | nets | {"minutes": None, "steps": 1, "batch_size": 4})

    monkeypatch.setattr(trainer, "train", one_step)
    monkeypatch.setattr(paper, "train", one_step)
    monkeypatch.setattr(standard, "download", lambda name: Path(f"{name}.npz").resolve())
    monkeypatch.setitem(encoders.ALIASES, "dinov2", "encoder")
    monkeypatch.setattr("waitress.server.BaseWSGIServer.run", lambda server: server.close())


def with_few_images(words):
    words = [
        str(min(int(word), MOST_IMAGES)) if option in ("-n", "--fid-samples") else word
        for option, word in zip(["", *words], words)
    ]
    if words[0] in ("evaluate", "paper"):
        words += ["--samples", MOST_IMAGES]
    if words[0] == "evaluate":
        words += ["--draws", 1, "--fid-weights", "encoder"]
    if words[0] == "study":
        words += ["--port", 0]
    return words


def run_line(line, cli):
    program, *words = shlex.split(line, comments=True)
    if program == "lapgan-fast":
        cli(*with_few_images(words))
    elif program == "torchrun":
        assert words[0] == "--nproc-per-node"
        torchrun(*words[2:], *(["--steps", 1] if "train" in words else []))
    elif program == "pytest":
        words = [str(ROOT / word) if word.startswith("benches/") else word for word in words]
        # pytest-benchmark turns itself off in a worker of xdist.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        subprocess.run([sys.executable, "-m", "pytest", *words], env=environment, check=True)
    else:
        assert program in NOT_RUN, f"no test knows how to run {line!r}"
        named = [word for word in words if word.startswith(("scripts/", "benches/"))]
        assert all((ROOT / word).exists() for word in named), line


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_code_blocks_run(page, cut_short, cli):
    names = {}
    for language, code in blocks(page):
        assert language in ("python", "sh", "toml", "text"), f"a block of {page} does not say what it holds"
        if language == "toml":
            Path("settings.toml").write_text(code)
        elif language == "sh":
            for line in code.splitlines():
                run_line(line, cli)
        elif language == "python" and "init_process_group" in code:
            Path("script.py").write_text(code)
            torchrun("script.py")
        elif language == "python":
            exec(compile(code, page, "exec"), names)
    tensors = [value for value in names.values() if torch.is_tensor(value)]
    assert all(tensor.isfinite().all() for tensor in tensors)


def test_the_reference_has_every_public_call_as_its_docstring_is_today():
    """If this fails, run scripts/reference.py."""
    script = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    assert {name.partition(".")[0] for name in script["public_names"]()} == set(lf.__all__)
    assert (ROOT / "docs" / "reference.md").read_text() == script["page"]()


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_the_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", (ROOT / page).read_text(), flags=re.S)
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        file, _, anchor = link.partition("#")
        target = Path(os.path.normpath((ROOT / page).parent / file)) if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
