"""Timing rivals against each other."""

import ctypes
import importlib.metadata
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import results
import torch

from lapgan_fast import backends
from lapgan_fast.pyramid import recycling

Job = Callable[[], Any]

BURST_SECONDS = 0.04
# A call this long averages out the machine's noise by itself, and more turns would add an hour to all benchmarks.
ONE_TURN_SECONDS = 10
PEERS = ("torch", "triton", "numpy", "opencv-python-headless", "kornia", "kornia-rs", "faiss-cpu", "pykeops")


def timed(job: Job, calls: int = 1) -> tuple[float, Any]:
    start = time.perf_counter()
    for _ in range(calls):
        result = job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def turn(job: Job) -> tuple[float, Any]:
    """The median seconds of a burst of calls, and the last result.

    The first third of the burst is left out, so that no job is judged while its rival's threads still spin. On a GPU
    all but the first calls are queued without waiting, as they are in a training loop.
    """
    burst: list[float] = []
    while sum(burst) < BURST_SECONDS or (len(burst) < 3 and burst[0] < 0.1):
        queued = burst and torch.cuda.is_initialized()
        calls = max(1, int(BURST_SECONDS / 4 / burst[0])) if queued else 1
        result = None  # Its memory is freed before the next call.
        seconds, result = timed(job, calls)
        burst += [seconds / calls] * calls
    return statistics.median(burst[len(burst) // 3 :]), result


def race(jobs: Mapping[str, Job], rounds: int = 7, warm_up: bool = True) -> tuple[dict[str, float], dict[str, Any]]:
    """The median seconds and the last result of each job, the jobs taking turns.

    Without `warm_up`, whatever a job compiles must have been compiled before.
    """
    last = {name: job() for name, job in jobs.items()} if warm_up else {}
    turns: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            if turns[name] and min(turns[name]) > ONE_TURN_SECONDS:
                continue
            last[name] = None
            seconds, last[name] = turn(job)
            turns[name].append(seconds)
    return {name: statistics.median(times) for name, times in turns.items()}, last


def _kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(job: Job) -> int:
    """How far the resident memory rises while the job runs, whoever allocates it. Linux only."""
    recycling.release()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _kilobytes("VmRSS")
    job()
    return 1024 * (_kilobytes("VmHWM") - before)


def peak_private_bytes(job: Job) -> int:
    """As `peak_bytes`, without the pages of mapped files, which the system may drop. It looks every millisecond."""
    ctypes.CDLL(None).malloc_trim(0)
    before = most = _kilobytes("RssAnon")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job)
        while not wait([running], timeout=1e-3).done:
            most = max(most, _kilobytes("RssAnon"))
        running.result()
    return 1024 * (most - before)


def machine() -> dict[str, Any]:
    installed = {
        package.name.lower().replace("_", "-"): package.version for package in importlib.metadata.distributions()
    }
    cpu = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    fields = [re.findall(rf"{field}\s*: (.*)", cpu)[:1] for field in ("model name", "cpu family", "model")]
    return {
        "cpu": "{}, family {} model {}".format(*sum(fields, [])) if all(fields) else platform.processor(),  # noqa: RUF017
        "instruction_set": backends.instruction_set(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in PEERS if name in installed},
    } | ({"commit": os.environ["LAPGAN_COMMIT"]} if "LAPGAN_COMMIT" in os.environ else {})


def record(case: str, figures: dict[str, Any]) -> None:
    """Add a case, under this machine, to the file that LAPGAN_RESULTS names, if it names one."""
    if name := os.environ.get("LAPGAN_RESULTS"):
        results.add(Path(name), machine(), case, figures)
