"""Build, test, time and train on a GPU, offline and within eight minutes, and write one results file.

    python benches/gpu_check.py [--cifar10 PATH] [--out FILE] [--wheels FOLDER]

Each stage is a process with its own time limit, so one that fails or hangs costs only itself. With no GPU, the
same stages rehearse on the CPU at small sizes. This file imports nothing that the build has yet to install.
"""

import argparse
import functools
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 4


def stopped(process: subprocess.Popen[str]) -> str:
    """Its output. It is interrupted before it is killed, so that pytest reports the failures so far."""
    os.killpg(process.pid, signal.SIGINT)
    try:
        return process.communicate(timeout=GRACE_SECONDS)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return process.communicate()[0]


def stage(command: list[Any] | None, seconds: float, environment: dict[str, str]) -> dict[str, Any]:
    if not command:
        return {"outcome": "skipped"}
    start = time.monotonic()
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, start_new_session=True, **options)
    try:
        output = process.communicate(timeout=seconds - GRACE_SECONDS)[0]
        outcome = "failed" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        output, outcome = stopped(process), "ran out of time"
    lines = output.replace(str(ROOT), ".").splitlines()
    return {
        "outcome": outcome,
        "seconds": round(time.monotonic() - start),
        "output": lines[-4 if outcome == "passed" else -150 :],
    }


def phases(options: argparse.Namespace, scratch: Path) -> list[tuple[float, dict[str, Any]]]:
    """Each phase's seconds, which add up to 470, and the commands of its stages, which run at once. None skips one."""
    python, cli = [sys.executable, "-m"], [sys.executable, "-m", "lapgan_fast"]
    source = ["--find-links", options.wheels] if options.wheels else ["--no-build-isolation", "--no-deps"]
    install = [*python, "pip", "install", "-q", "--no-index", *source, "-e", "."]
    tests = [
        *python,
        "pytest",
        "--tb=short",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:benchmark",
    ]
    tests += ["-n", str(min(os.cpu_count() or 1, 10)), "--dist=worksteal"] if importlib.util.find_spec("xdist") else []
    on_the_gpu = "(triton or cuda or test_device) and not (property or test_compile.py)"
    chosen = "test_closed_forms" if options.rehearse else on_the_gpu
    sanitizer = shutil.which("compute-sanitizer")
    timings = [sys.executable, ROOT / "benches" / "gpu_timings.py"]
    # The tests run alone: beside other stages they have run out of GPU memory and of time.
    return [
        (60, {"build": None if options.no_build else install}),
        (130, {"tests": [*tests, "tests/gpu", "tests/pyramid", "tests/parzen", "-k", chosen]}),
        (
            100,
            {
                "info": [*cli, "info", "--check"],
                "compute-sanitizer": sanitizer and [sanitizer, "--error-exitcode", "1", *cli, "info", "--check"],
                "compile the rivals": [*timings, "compile"],
                "train": [*timings, "train", scratch / "run"],
            },
        ),
        (40, {"time parzen": [*timings, "parzen"]}),
        (100, {"time pyramids": [*timings, "pyramids"]}),
        (40, {"time models": [*timings, "models"]}),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--cifar10", type=Path, help="without it, smooth random images stand in, and the results say so"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "benches" / "results-gpu.json")
    parser.add_argument("--wheels", type=Path, help="wheels of the build tools and dependencies that are not installed")
    parser.add_argument("--no-build", action="store_true", help="use the package as it is installed")
    options = parser.parse_args()
    options.cifar10, options.wheels = (path and path.resolve() for path in (options.cifar10, options.wheels))
    options.rehearse = (
        subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode != 0
    )

    results: dict[str, Any] = {"rehearsal": options.rehearse, "stages": {}}
    with tempfile.TemporaryDirectory() as folder:
        timings = Path(folder, "timings.json")
        environment = {"LAPGAN_RESULTS": str(timings), "LAPGAN_CIFAR10": str(options.cifar10 or "")}
        deadline = time.monotonic()
        for seconds, commands in phases(options, Path(folder)):
            deadline += seconds * (2 if options.rehearse else 1)  # What a phase leaves goes to the next.
            run = functools.partial(stage, seconds=deadline - time.monotonic(), environment=environment)
            with ThreadPoolExecutor(len(commands)) as pool:
                for name, found in zip(commands, list(pool.map(run, commands.values()))):
                    results["stages"][name] = found
                    print(f"{name}: {found['outcome']}", *found.get("output", []), sep="\n    ", flush=True)
            results |= json.loads(timings.read_text()) if timings.exists() else {}
            options.out.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(any(found["outcome"] not in ("passed", "skipped") for found in results["stages"].values()))


if __name__ == "__main__":
    main()
