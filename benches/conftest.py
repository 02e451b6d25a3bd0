import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# Our large outputs ask for huge pages, so torch's must too. It reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import pytest
import torch
from race import Job, race, record

PLUGIN_SECONDS, MOST_PLUGIN_ROUNDS = 0.05, 100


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
