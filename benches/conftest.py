from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pytest
import torch
from race import Job, race, record


@pytest.fixture
def compare(benchmark: Any, request: pytest.FixtureRequest) -> Iterator[Callable[..., dict[str, Any]]]:
    """Race "ours" against rivals and floors. Figures added to `benchmark.extra_info` are recorded with the times."""
    torch.manual_seed(0)
    torch.compiler.reset()

    def run(jobs: Mapping[str, Job], **options: Any) -> dict[str, Any]:
        seconds, results = race(jobs, **options)
        benchmark.extra_info["seconds"] = seconds
        # pytest-benchmark gets its own calls only where they are cheap. The figures are those of the race.
        if seconds["ours"] < 0.5:
            benchmark.pedantic(jobs["ours"], rounds=max(1, min(100, int(0.05 / seconds["ours"]))))
        else:
            benchmark.disabled = True
            benchmark(lambda: None)
        return results

    yield run
    if seconds := benchmark.extra_info.get("seconds"):
        record(request.node.name.removeprefix("test_"), benchmark.extra_info)
        ours = seconds["ours"]
        ratios = ", ".join(f"{name} {time / ours:.2f}x" for name, time in sorted(seconds.items(), key=lambda x: x[1]))
        others = {key: value for key, value in benchmark.extra_info.items() if key != "seconds"}
        print(f"\n{request.node.name}: {ours * 1e3:.3f} ms; {ratios}; {others}")
