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
from lapgan_fast.training.loop import LevelLoop
from lapgan_fast.training.signals import Stop
from lapgan_fast.training.streams import LevelStream

# With this many pixels in a batch, torch's own kernels fill every core, and levels gain nothing by sharing them.
_PIXELS_THAT_FILL_THE_CORES = 2**16
# Where levels outnumber the cores, a core stays with one level this long, which keeps its nets in the cache.
_TURN_SECONDS = 0.5


class Allotment(NamedTuple):
    """How the levels divide the machine.

    It depends only on the settings and the number of cores, because torch's results depend on its number of threads.
    """

    workers: int  # the number of levels that take steps at one time
    threads: dict[int, int]  # torch's number of threads, by level
    time_shares: dict[int, float]  # the share of the run's minutes for which a level has a worker, by level


def allot(config: Config, levels: Sequence[int], device: torch.device, cores: int) -> Allotment:
    """Divide the cores and the time among these levels, in proportion to their setting `share`."""
    shares = {level: config.levels[level].share for level in levels}
    all_cores = dict.fromkeys(levels, cores)
    if device.type == "cuda":  # One thread queues the steps of all levels, and they overlap on the device.
        return Allotment(workers=1, threads=all_cores, time_shares=dict.fromkeys(levels, 1.0))
    if device.type != "cpu" or any(_fills_the_cores(config, level) for level in levels):
        return Allotment(workers=1, threads=all_cores, time_shares=_time_shares(shares, workers=1))
    threads = dict.fromkeys(levels, 1)
    for _ in range(cores - len(levels)):
        neediest = max(levels, key=lambda level: shares[level] / threads[level])
        threads[neediest] += 1
    workers = min(cores, len(levels))
    return Allotment(workers, threads, _time_shares(shares, workers))


def _fills_the_cores(config: Config, level: int) -> bool:
    settings = config.levels[level]
    height, width = config.level_sizes[level]
    native = {settings.generator, settings.discriminator} <= nets.NATIVE_NAMES
    return not native and settings.batch_size * height * width >= _PIXELS_THAT_FILL_THE_CORES


def _time_shares(shares: dict[int, float], workers: int) -> dict[int, float]:
    """Divide the workers' time in proportion to the shares. No level can use more than all of one worker's time."""
    time_shares: dict[int, float] = {}
    shares_left = sum(shares.values())
    for level in sorted(shares, key=lambda level: shares[level], reverse=True):
        time_left = workers - sum(time_shares.values())
        time_shares[level] = min(1.0, time_left * shares[level] / shares_left)
        shares_left -= shares[level]
    return time_shares


@dataclass(eq=False)
class _Job:
    """One level's part of a round."""

    loop: LevelLoop
    steps: Iterator[None]
    stream: LevelStream
    threads: int
    taken: bool = False


class _Queue:
    """The unfinished levels. A free worker takes the one that has used the least of its budget."""

    def __init__(self, jobs: list[_Job], cores: int) -> None:
        self._jobs = jobs
        self._cores = cores
        self._lock = threading.Lock()

    @contextmanager
    def _turn(self) -> Iterator[_Job | None]:
        """Hold the next job, or give None if all are taken. A job that raises stays taken, so it is not run again."""
        with self._lock:
            free = [job for job in self._jobs if not job.taken]
            job = min(free, key=lambda job: (not job.stream.has_room(), job.loop.used), default=None)
            if job is not None:
                job.taken = True
        yield job
        if job is not None:
            job.taken = False

    def work(self) -> None:
        """Take turns at the levels until none is left for this worker."""
        while True:
            with self._turn() as job:
                if job is None:  # Each of the remaining levels has a worker, which will take it again.
                    return
                if not self._advance(job):
                    with self._lock:
                        self._jobs.remove(job)

    def _advance(self, job: _Job) -> bool:
        """Take one turn's steps, and return whether the level has more to take in this round."""
        trainer = job.loop.trainer
        if torch.get_num_threads() != job.threads:
            torch.set_num_threads(job.threads)  # for this thread alone
        # The cores of finished levels go to the native layers of the others.
        trainer.native_threads = max(job.threads, self._cores // len(self._jobs))
        # On a GPU a turn is one step, so that every level's stream stays supplied.
        end = time.monotonic() + (0 if trainer.device.type == "cuda" else _TURN_SECONDS)
        while job.stream.has_room():
            with job.stream.entered():
                try:
                    next(job.steps)
                except StopIteration:
                    return False
            job.stream.mark_step()
            if time.monotonic() >= end:
                break
        return True


class Scheduler(ExitStack):
    """Runs rounds of the levels. While it is entered, it holds their logs and streams and the worker threads."""

    def __init__(self, loops: Sequence[LevelLoop], allotment: Allotment) -> None:
        super().__init__()
        self._loops = loops
        self._allotment = allotment
        self._streams = {loop.level: LevelStream(loop.trainer.device, alone=len(loops) == 1) for loop in loops}

    def __enter__(self) -> "Scheduler":
        with ExitStack() as stack:
            for loop in self._loops:
                stack.enter_context(loop.monitored())
            self._pool = stack.enter_context(ThreadPoolExecutor(max(self._allotment.workers - 1, 1)))
            self.push(stack.pop_all())
        return self

    def train(self, loops: Sequence[LevelLoop], stop: Stop, bars: Bars) -> None:
        """Train these levels for one round. After a signal, or an error in one level, the others save and stop."""
        cores = torch.get_num_threads()
        backend = backends.choice.override
        jobs = [
            _Job(loop, loop.steps(stop, bars), self._streams[loop.level], self._allotment.threads[loop.level])
            for loop in loops
        ]
        queue = _Queue(jobs, cores)

        def work() -> None:
            backends.choice.override = backend  # `lf.backend` holds only in the caller's thread.
            try:
                queue.work()
            except BaseException as error:
                stop.requested = True
                if isinstance(error, Exception) and len(loops) > 1:
                    queue.work()  # The other levels see the request at their next step, and save.
                raise

        helpers = [self._pool.submit(work) for _ in range(self._allotment.workers - 1)]
        try:
            work()  # This thread works too: only it receives signals, and a debugger or a profiler is on it.
        finally:
            wait(helpers)
            torch.set_num_threads(cores)
        for helper in helpers:
            helper.result()
