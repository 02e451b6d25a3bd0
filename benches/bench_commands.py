"""Each command as a whole process, start-up included. These also time `lf.train`, `lf.evaluate` and `lf.export`."""

import compileall
import functools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from bench_breadth import SIZES, counted, images

import lapgan_fast as lf
from lapgan_fast import image_output

OURS = "import lapgan_fast_cli; lapgan_fast_cli.main()"
PEER = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import command_peers; command_peers.main()"
# The server returns as soon as it is ready, so that `study` has an end.
OURS_WITHOUT_SERVING = f"import waitress.server as w; w.BaseWSGIServer.run = lambda _: None; {OURS}"
SIDE, FEATURES = 24, 384


def process(peaks: list[int], code: str, *arguments: Any) -> None:
    """Runs Python, and notes its peak memory. The report goes through a file: a child's rusage starts at ours."""
    with tempfile.NamedTemporaryFile("r") as report:
        note = f"open({report.name!r}, 'w').write(open('/proc/self/status').read())"
        command = [sys.executable, "-c", f"import atexit; atexit.register(lambda: {note}); {code}"]
        subprocess.run([*command, *map(str, arguments)], check=True, capture_output=True, cwd=Path(report.name).parent)
        peak_kilobytes = report.read().split("VmHWM:")[1].split()[0]
        peaks.append(1024 * int(peak_kilobytes))


@pytest.fixture(autouse=True)
def _as_users_run_commands(monkeypatch: pytest.MonkeyPatch) -> None:
    """With bytecode, or each process would time Python's compiler, and without the huge pages of our races."""
    torch.empty(1)  # This process reads the setting before it goes.
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    compileall.compile_dir(Path(lf.__file__).parent, quiet=1)


def saved_images(path: Path, count: int, seed: int = 0) -> Path:
    np.save(path, image_output.to_bytes(images(count, seed, SIDE)))
    return path


def trained_run(folder: Path, images: int) -> Path:
    lf.train(saved_images(folder / "images.npy", images), folder / "run", steps=1)
    return folder / "run"


def arguments_of(job: str, size: str, folder: Path) -> tuple[list[Any], list[Any] | None]:
    """Writes a job's inputs, and returns the arguments of our command and of its peer, if it has one."""
    count = counted(size, 100, 1500)
    if job == "train":
        steps = count // 50
        data = saved_images(folder / "images.npy", count)
        return ["train", data, "--steps", steps, "--out", folder / "run"], ["train", SIDE, steps, folder / "weights.pt"]
    if job == "sample":
        run, out = trained_run(folder, 100), folder / "samples.npy"
        return ["sample", run, "-n", count, "--out", out], ["sample", run, count, out]
    if job == "parzen":
        files = [saved_images(folder / "samples.npy", count), saved_images(folder / "queries.npy", count // 5, 1)]
        return ["parzen", *files], ["parzen", *files]
    if job == "evaluate, a run":
        return ["evaluate", trained_run(folder, count), "--samples", count, "--test", count // 100], None
    samples, train, test = torch.randn(3, counted(size, 100, 400), FEATURES).numpy()
    np.save(folder / "samples.npy", samples)
    np.savez(folder / "real.npz", train=train, test=test)
    ours = ["evaluate", folder / "samples.npy", "--data", folder / "real.npz"]
    return ours, ["evaluate", folder / "samples.npy", folder / "real.npz"]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("job", ["train", "sample", "parzen", "evaluate, features", "evaluate, a run"])
def test_command(compare: Any, benchmark: Any, job: str, size: str, tmp_path: Path) -> None:
    ours, peers = arguments_of(job, size, tmp_path)
    peaks: list[int] = []

    def run_ours() -> None:
        afresh = ["--retrain", "--level=0", "--level=1"] if job == "train" else []  # It would otherwise resume.
        process(peaks, OURS, *ours, *afresh)

    jobs = {"ours": run_ours}
    if peers is not None:
        jobs["a NumPy script" if job == "parzen" else "a torch script"] = lambda: process([], PEER, *peers)
    compare(jobs, rounds=1, warm_up=False)
    benchmark.extra_info["peak_bytes"] = {"ours": max(peaks)}


def answer_a_study(folder: Path, participants: int = 20, trials: int = 140) -> None:
    from lapgan_fast.study.server import application
    from lapgan_fast.study.store import Store

    client = application(Store(folder), trials).test_client()
    for number in range(participants):
        token = client.post("/participants", json={"name": f"participant {number}"}).json["token"]
        state = client.get(f"/participants/{token}").json
        while trial := state["trial"]:
            answer = {"real": trial["number"] % 2 == 0, "shown_ms": float(trial["planned_ms"]), "response_ms": 500.0}
            state = client.post(f"/participants/{token}/{trial['number']}", json=answer).json


@pytest.mark.parametrize("job", ["export, a folder", "export, ONNX", "paper", "study", "study-report"])
def test_once(compare: Any, job: str, tmp_path: Path) -> None:
    """Commands that have no peer, and whose time hardly depends on a size or is that of `train` and `evaluate`."""
    data = saved_images(tmp_path / "real.npy", 2000)
    np.savez(tmp_path / "labelled.npz", images=np.load(data)[:200], labels=np.arange(200) % 2)
    study = ["study", saved_images(tmp_path / "samples.npy", 1000, 1), "--data", data, "--port", 0]
    if job == "study-report":
        process([], OURS_WITHOUT_SERVING, *study, "--out", tmp_path / "answered")
        answer_a_study(tmp_path / "answered")

    def run() -> None:
        out = Path(tempfile.mkdtemp(dir=tmp_path)) / "out"
        arguments = {
            "export, a folder": ["export", "--out", out],
            "export, ONNX": ["export", "--out", out.with_suffix(".onnx")],
            "paper": ["paper", tmp_path / "labelled.npz", "--steps", 1, "--samples", 100, "--out", out],
            "study": [*study, "--out", out],
            "study-report": ["study-report", tmp_path / "answered"],
        }[job]
        process([], OURS_WITHOUT_SERVING if job == "study" else OURS, *arguments)

    compare({"ours": run}, rounds=1, warm_up=False)


def test_start(compare: Any, benchmark: Any) -> None:
    """Our import is timed inside its process, since torch's own varies by more than ours takes."""
    code = "import time, torch; t = time.perf_counter(); import lapgan_fast; print(time.perf_counter() - t)"
    added = [float(subprocess.check_output([sys.executable, "-P", "-c", code])) for _ in range(3)]
    jobs = {
        "ours": functools.partial(process, [], OURS, "--help"),
        "info": functools.partial(process, [], OURS, "info"),
        "import torch": functools.partial(process, [], "import torch"),
    }
    compare(jobs, rounds=3, warm_up=False)
    benchmark.extra_info["import_seconds"] = float(np.median(added))
