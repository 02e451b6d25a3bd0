"""Score another model's samples: python score_samples.py samples.npy validation.npy test.npy

Each may be any source that `lf.load_images` reads. `lapgan-fast evaluate` gives these scores and more in one report.
"""

import sys

import torch

import lapgan_fast as lf

samples, validation, test = (lf.load_images(path) for path in sys.argv[1:])

score = lf.flat_likelihood(samples, validation, test).summary()
print(f"Parzen log-likelihood {score['mean']:.1f} +/- {score['standard_error']:.1f} nats, for pixels in [0, 1]")
print(f"sigma {score['sigma'][0]:.3f}, chosen on the validation images")

count = min(len(samples), len(test), 2000)
source = torch.Generator().manual_seed(0)  # Files are often sorted by class, so the first images would not do.
subsets = [images[torch.randperm(len(images), generator=source)[:count]] for images in (samples, test)]
for level, distance in lf.sliced_wasserstein(*subsets).items():
    print(f"sliced Wasserstein distance at {level}: {distance:.0f}")
