"""Levels side by side. They are independent, so each takes its own cores on a CPU and its own stream on a GPU."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from rich.progress import Progress as Bars

from lapgan_fast import backends, nets
from lapgan_fast.config import Config
from lapgan_fast.training.graphs import LevelStream
from lapgan_fast.training.loop import LevelLoop
from lapgan_fast.training.signals import Stop

# With this many pixels in a batch, torch's own kernels fill every core, and levels gain nothing by sharing them.
_PIXELS_THAT_FILL_THE_CORES = 2**16
# Where levels outnumber the cores, a core stays with one level this long, which keeps its nets in the cache.
_TURN_SECONDS = 0.5


class Allotment(NamedTuple):
    """Of the machine. It depends only on the settings and the cores, since torch's results depend on its threads."""

    workers: int  # levels that take steps at one time
    threads: dict[int, int]  # of torch, for each level
    time: dict[int, float]  # the share of the run's minutes for which each level has a worker


def allot(config: Config, levels: Sequence[int], device: torch.device, cores: int) -> Allotment:
    shares = {index: config.levels[index].share for index in levels}
    if device.type == "cuda":  # One thread queues the steps of all, and they overlap on the device.
        return Allotment(1, dict.fromkeys(levels, cores), dict.fromkeys(levels, 1.0))
    if device.type != "cpu" or any(_fills_the_cores(config, index) for index in levels):
        return Allotment(1, dict.fromkeys(levels, cores), _time_shares(shares, 1))
    threads = dict.fromkeys(levels, 1)
    for _ in range(cores - len(levels)):
        threads[max(levels, key=lambda index: shares[index] / threads[index])] += 1
    workers = min(cores, len(levels))
    return Allotment(workers, threads, _time_shares(shares, workers))


def _fills_the_cores(config: Config, index: int) -> bool:
    settings, (height, width) = config.levels[index], config.level_sizes[index]
    native = {settings.generator, settings.discriminator} <= nets.NATIVE_NAMES
    return not native and settings.batch_size * height * width >= _PIXELS_THAT_FILL_THE_CORES


def _time_shares(shares: dict[int, float], workers: int) -> dict[int, float]:
    """In proportion to the shares, adding up to the workers, and with none above one."""
    result, rest = dict[int, float](), sum(shares.values())
    for index in sorted(shares, key=shares.__getitem__, reverse=True):
        result[index] = min(1.0, (workers - sum(result.values())) * shares[index] / rest)
        rest -= shares[index]
    return result


@dataclass(eq=False)
class _Job:
    loop: LevelLoop
    steps: Iterator[None]
    stream: LevelStream
    threads: int
    taken: bool = False


class _Queue:
    """The unfinished levels. A free worker takes the one that has used the least of its budget."""

    def __init__(self, jobs: list[_Job], cores: int) -> None:
        self._jobs, self._cores, self._lock = jobs, cores, threading.Lock()

    @contextmanager
    def _turn(self) -> Iterator[_Job | None]:
        with self._lock:
            free = [job for job in self._jobs if not job.taken]
            job = min(free, key=lambda job: (not job.stream.has_room(), job.loop.used), default=None)
            if job is not None:
                job.taken = True
        yield job
        if job is not None:
            job.taken = False

    def work(self) -> None:
        while True:
            with self._turn() as job:
                if job is None:  # Each of the remaining levels has a worker, which will take it again.
                    return
                if not self._advance(job):
                    with self._lock:
                        self._jobs.remove(job)

    def _advance(self, job: _Job) -> bool:
        """Take a turn's steps. Returns whether any are left."""
        trainer = job.loop.trainer
        if torch.get_num_threads() != job.threads:
            torch.set_num_threads(job.threads)  # for this thread alone
        # The cores of finished levels go to the native layers of the others.
        trainer.native_threads = max(job.threads, self._cores // len(self._jobs))
        end = time.monotonic() + (0 if trainer.device.type == "cuda" else _TURN_SECONDS)
        while job.stream.has_room():
            with job.stream.entered():
                if next(job.steps, job) is job:
                    return False
            job.stream.mark_step()
            if time.monotonic() >= end:
                break
        return True


class Scheduler(ExitStack):
    """Holds the levels' logs and streams while it is entered."""

    def __init__(self, loops: Sequence[LevelLoop], allotment: Allotment) -> None:
        super().__init__()
        self._loops, self._allotment = loops, allotment
        self._streams = {loop.index: LevelStream(loop.trainer.device, alone=len(loops) == 1) for loop in loops}

    def __enter__(self) -> "Scheduler":
        with ExitStack() as stack:
            for loop in self._loops:
                stack.enter_context(loop.monitored())
            self._pool = stack.enter_context(ThreadPoolExecutor(max(self._allotment.workers - 1, 1)))
            self.push(stack.pop_all())
        return self

    def train(self, loops: Sequence[LevelLoop], stop: Stop, bars: Bars) -> None:
        """One round of these levels. After a signal, or an error in one level, the others save and stop."""
        cores, backend = torch.get_num_threads(), backends.choice.forced
        threads, streams = self._allotment.threads, self._streams
        queue = _Queue(
            [_Job(loop, loop.steps(stop, bars), streams[loop.index], threads[loop.index]) for loop in loops], cores
        )

        def work() -> None:
            backends.choice.forced = backend
            try:
                queue.work()
            except BaseException as error:
                stop.requested = True
                if isinstance(error, Exception) and len(loops) > 1:
                    queue.work()
                raise

        helpers = [self._pool.submit(work) for _ in range(self._allotment.workers - 1)]
        try:
            work()  # This thread works too: only it receives signals, and a debugger or a profiler is on it.
        finally:
            wait(helpers)
            torch.set_num_threads(cores)
        for helper in helpers:
            helper.result()
