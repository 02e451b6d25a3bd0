"""Build, test, time and train on a GPU, with no network, and record it all in one results file.

    python benches/gpu_check.py [--minutes 5] [--only STAGE ...] [--cifar10 PATH] [--out FILE]

It installs the checkout, and any wheels that gpu_pack.py has put in wheels/, into the running Python. The stages come
in order of value, and the file is saved after each: five minutes give the tests and the headline figures. Each stage
is a process with its own time limit, so one that fails or hangs costs only itself. With no GPU, the same stages
rehearse on the CPU at small sizes. This file imports nothing that the build has yet to install.
"""

import argparse
import functools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gpu_record
from gpu_record import ROOT

GRACE_SECONDS = 4
SHORTEST_STAGE_SECONDS = 8  # With less left, it would hardly have imported torch.
REHEARSAL_SLOWNESS = 5
MOST_TEST_WORKERS = 10


class Phase(NamedTuple):
    seconds: float  # What it leaves goes to the next.
    commands: dict[str, list[Any] | None]  # of its stages, which run at once; None skips one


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
    lines = output.replace(str(ROOT), ".").replace(sys.prefix, "...").splitlines()
    return {
        "outcome": outcome,
        "seconds": round(time.monotonic() - start),
        "output": lines[-4 if outcome == "passed" else -150 :],
    }


def phases(rehearsal: bool, scratch: Path) -> list[Phase]:
    python, cli = [sys.executable, "-m"], [sys.executable, "-m", "lapgan_fast"]
    install, wheels = [*python, "pip", "install", "-q", "--no-index", "--no-deps"], [*gpu_record.WHEELS.glob("*.whl")]
    tests = [*python, "pytest", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "-p", "no:benchmark"]
    tests += ["-n", str(min(os.cpu_count() or 1, MOST_TEST_WORKERS)), "--dist=worksteal"]
    on_the_gpu = "(triton or cuda or test_device) and not (property or test_compile.py)"
    chosen = "test_closed_forms or test_host_work or test_guessing" if rehearsal else on_the_gpu
    sanitizer = None if rehearsal else shutil.which("compute-sanitizer")
    timings = [sys.executable, ROOT / "benches" / "gpu_timings.py"]
    # Tests and timings run alone: beside other stages, the tests have run out of GPU memory and of time.
    return [
        Phase(20, {"wheels": [*install, "--no-compile", *wheels] if wheels else None}),
        Phase(60, {"build": [*install, "--no-build-isolation", "-e", "."]}),
        Phase(
            60, {"info": [*cli, "info", "--check"], "compile the headline's rivals": [*timings, "compile", "headline"]}
        ),
        Phase(115, {"tests": [*tests, "tests/gpu", "tests/pyramid", "tests/parzen", "-k", chosen]}),
        Phase(45, {"time the headline": [*timings, "time", "headline"]}),
        Phase(
            100,
            {
                "compute-sanitizer": sanitizer and [sanitizer, "--error-exitcode", "1", *cli, "info", "--check"],
                "compile the other rivals": [*timings, "compile", "pyramids", "parzen"],
                "train": [*timings, "train", scratch / "run"],
            },
        ),
        Phase(60, {"time Parzen": [*timings, "time", "parzen"]}),
        Phase(100, {"time pyramids": [*timings, "time", "pyramids"]}),
        Phase(400, {"time models": [*timings, "time", "models"]}),
    ]


def gpu_name() -> str:
    """Empty if there is none."""
    program = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop by then; all stages take up to sixteen")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="run these, and keep the others' results in --out")
    parser.add_argument("--cifar10", type=Path, help="without it, the shipped model draws the data")
    parser.add_argument("--out", type=Path, help="by default benches/results-gpu.json, or build/rehearsal.json")
    options, start, gpu = parser.parse_args(), time.monotonic(), gpu_name()
    out = options.out or (gpu_record.RESULTS if gpu else ROOT / "build" / "rehearsal.json")
    out.parent.mkdir(parents=True, exist_ok=True)
    before = json.loads((out if out.exists() else gpu_record.RESULTS).read_text())
    check = {"gpu": gpu or "no GPU", "commit": gpu_record.commit(), "digests": gpu_record.digests()}
    is_same_check = all(before["check"][key] == value for key, value in check.items())
    stages: dict[str, Any] = before["check"]["stages"] if is_same_check else {}

    with tempfile.TemporaryDirectory() as folder:
        planned, timings = phases(not gpu, Path(folder)), Path(folder, "timings.json")
        names = [name for phase in planned for name in phase.commands]
        if unknown := set(options.only or ()) - set(names):
            parser.error(f"no stage is called {unknown.pop()!r}; choose from {names}")
        stages = {name: stages.get(name, {"outcome": "not run"}) for name in names}
        timings.write_text(json.dumps({"machines": before["machines"]}))
        environment = {"LAPGAN_RESULTS": str(timings), "LAPGAN_COMMIT": check["commit"]}
        environment["LAPGAN_CIFAR10"] = str(options.cifar10.resolve()) if options.cifar10 else ""
        # The build must find the cmake and ninja of this Python, whether or not its environment is activated.
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        deadline = start
        for seconds, commands in planned:
            deadline = min(deadline + seconds * (1 if gpu else REHEARSAL_SLOWNESS), start + 60 * options.minutes)
            commands = {name: command for name, command in commands.items() if name in (options.only or names)}
            if not commands or (left := deadline - time.monotonic()) < SHORTEST_STAGE_SECONDS:
                continue
            run = functools.partial(stage, seconds=left, environment=environment)
            with ThreadPoolExecutor(len(commands)) as pool:
                for name, found in zip(commands, list(pool.map(run, commands.values()))):
                    stages[name] = found
                    print(f"{name}: {found['outcome']}", *found.get("output", []), sep="\n    ", flush=True)
            saved = {"check": check | {"stages": stages}} | json.loads(timings.read_text())
            out.write_text(json.dumps(saved, indent=1) + "\n")
    sys.exit(any(found["outcome"] in ("failed", "ran out of time") for found in stages.values()))


if __name__ == "__main__":
    main()
