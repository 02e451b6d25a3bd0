"""Copy what sampling needs of a run, in float16: python scripts/pack_run.py RUN lapgan_fast/shipped"""

import dataclasses
import sys

from lapgan_fast.runs import Run

source, target = map(Run, sys.argv[1:])
config = source.read()[0]
target.folder.mkdir(parents=True, exist_ok=True)
target.write(config, {})
for index in range(len(config.levels)):
    groups, progress = source.restore(index, only_sampled=True)
    weights = {
        f"{progress.sampled}.{name}": tensor.half() if tensor.is_floating_point() else tensor
        for name, tensor in groups[progress.sampled].items()
    }
    target.save(index, weights, dataclasses.replace(progress, log_bytes=0))
