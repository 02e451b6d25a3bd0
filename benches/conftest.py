import ctypes
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# Our large outputs ask for huge pages, so torch's must too. It reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import pytest
import torch
from race import Job, race, record

PLUGIN_SECONDS, MOST_PLUGIN_ROUNDS = 0.05, 100
# glibc's numbers for some settings of malloc. Once set, its thresholds no longer adapt, so afterwards they get the
# values that they would have risen to.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
MALLOC_DEFAULTS = {M_TRIM_THRESHOLD: 64 << 20, M_MMAP_THRESHOLD: 32 << 20, M_MMAP_MAX: 65536}


@pytest.fixture
def recycled_memory() -> Iterator[None]:
    """Our large pyramids reuse their memory, so malloc must keep that of the rivals too, as a tuned allocator would."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    yield
    for setting, value in MALLOC_DEFAULTS.items():
        libc.mallopt(setting, value)


@pytest.fixture
def compare(benchmark: Any, request: pytest.FixtureRequest) -> Iterator[Callable[..., dict[str, Any]]]:
    """Race "ours" against rivals and floors. Figures added to `benchmark.extra_info` are recorded with the times."""
    torch.manual_seed(0)
    torch.compiler.reset()

    def run(jobs: Mapping[str, Job], **options: Any) -> dict[str, Any]:
        seconds, results = race(jobs, **options)
        benchmark.extra_info["seconds"] = seconds
        # Our tables use the race. pytest-benchmark times calls of its own, which it can then save and compare.
        rounds = max(1, min(MOST_PLUGIN_ROUNDS, int(PLUGIN_SECONDS / seconds["ours"])))
        benchmark.pedantic(jobs["ours"], rounds=rounds)
        return results

    yield run
    if seconds := benchmark.extra_info.get("seconds"):
        record(request.node.name.removeprefix("test_"), benchmark.extra_info)
        ours = seconds["ours"]
        ratios = ", ".join(f"{name} {time / ours:.2f}x" for name, time in sorted(seconds.items(), key=lambda x: x[1]))
        others = {key: value for key, value in benchmark.extra_info.items() if key != "seconds"}
        print(f"\n{request.node.name}: {ours * 1e3:.3f} ms; {ratios}; {others}")
