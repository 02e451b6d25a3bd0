"""The scripts that a user would write in place of our commands. Each imports only what it needs, and none compiles:
in one short process, compiling takes longer than it saves."""

import sys


def parzen(samples: str, queries: str) -> None:
    """In NumPy alone. It chooses sigma on a tenth of the queries, from one matrix of distances."""
    import numpy as np

    y, x = (np.load(path) for path in (samples, queries))
    y, x = (images.reshape(len(images), -1) / np.float32(255) - np.float32(0.5) for images in (y, x))
    distances = np.vecdot(x, x)[:, None] + np.vecdot(y, y) - 2 * x @ y.T
    nearest = distances.min(1)
    distances -= nearest[:, None]

    def log_likelihood(rows: slice, sigma: float) -> float:
        scale = np.float32(-0.5 / sigma**2)
        sums = np.exp(np.maximum(distances[rows] * scale, -80)).sum(1)
        return np.mean(nearest[rows] * scale + np.log(sums)) - y.shape[1] * np.log(sigma)

    tenth = slice(len(x) // 10)
    sigma = max(np.geomspace(0.01, 1, 20), key=lambda sigma: log_likelihood(tenth, sigma))
    print(log_likelihood(slice(tenth.stop, None), sigma))


def sample(run: str, count: str, out: str) -> None:
    """The run's own modules, called as any torch model is."""
    import numpy as np
    import torch

    import lapgan_fast as lf

    cascade = lf.load(run).to(memory_format=torch.channels_last)
    blocks = []
    with torch.inference_mode():
        for block in torch.arange(int(count)).split(128):
            noises = [level_model.noise(len(block)) for level_model in cascade.levels]
            images = cascade(noises, None)[0]
            blocks.append(images.clamp_(0, 1).mul_(255).round_().byte().permute(0, 2, 3, 1))
    np.save(out, torch.cat(blocks).numpy())


def train(side: str, steps: str, out: str) -> None:
    """Our nets in a channels-last loop with fused optimisers. It neither scores, draws nor plots, as `train` does."""
    import model_peers
    import torch

    config = model_peers.configured("default", int(side))
    loops = [model_peers.Trainer(trainer, tuned=True, compiled=False) for trainer in model_peers.level_trainers(config)]
    for loop in loops:
        for _ in range(int(steps)):
            loop.step()
    torch.save([loop.average.state_dict() for loop in loops], out)


def evaluate(samples: str, real: str) -> None:
    """The scores on features, by the packages that define them, for the samples and for real training rows."""
    import runpy
    from pathlib import Path

    import numpy as np
    import prdc
    import score_peers
    import torch

    features = torch.from_numpy(np.load(samples))
    train, test = (torch.from_numpy(np.load(real)[split]) for split in ("train", "test"))
    for rows in (features, train):
        print(score_peers.frechet_distance(rows, test), score_peers.kernel_distance(rows, test))
        print(prdc.compute_prdc(test.numpy(), rows.numpy(), 5))
    plain = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "plain_fld.py"))
    print(plain["feature_likelihood"](features[: len(train) // 2], train, test))


def main() -> None:
    name, *arguments = sys.argv[1:]
    {"parzen": parzen, "sample": sample, "train": train, "evaluate": evaluate}[name](*arguments)
