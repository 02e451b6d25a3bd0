"""Copy what sampling needs of a run, in float16: python scripts/pack_run.py RUN lapgan_fast/shipped"""

import argparse
import dataclasses

import torch

from lapgan_fast.runs import Run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", type=Run)
parser.add_argument("target", type=Run)
parser.add_argument(
    "--keep", type=float, default=0, help="average with this share of the target's weights, if the run began from those"
)
arguments = parser.parse_args()
source, target = arguments.source, arguments.target

config = source.read()[0]
target.folder.mkdir(parents=True, exist_ok=True)
target.write(config, {})
for index in range(len(config.levels)):
    groups, progress = source.restore(index, only_sampled=True)
    (earlier,) = (target.restore(index, only_sampled=True)[0] if arguments.keep else groups).values()
    weights = {
        f"{progress.sampled}.{name}": (
            torch.lerp(tensor.float(), earlier[name].float(), arguments.keep).half()
            if tensor.is_floating_point()
            else tensor
        )
        for name, tensor in groups[progress.sampled].items()
    }
    target.save(index, weights, dataclasses.replace(progress, log_bytes=0))
