"""Score another model's samples: python score_samples.py samples.npy validation.npy test.npy

Each may be any source that `lf.load_images` reads. `lapgan-fast evaluate` gives these scores and more in one report.
"""

import sys

import torch

import lapgan_fast as lf

MAX_COMPARED = 2000  # The sliced Wasserstein distance takes this many images of each set, as in `lapgan-fast evaluate`.

samples, validation, test = (lf.load_images(path) for path in sys.argv[1:])

score = lf.flat_likelihood(samples, validation, test).summary()
print(f"Parzen log-likelihood {score['mean']:.1f} +/- {score['standard_error']:.1f} nats, for pixels in [0, 1]")
print(f"sigma {score['sigma'][0]:.3f}, chosen on the validation images")

# This distance needs two sets of one size. Files are often sorted by class, so take random images and not the first.
count = min(len(samples), len(test), MAX_COMPARED)
generator = torch.Generator().manual_seed(0)
sample_indices = torch.randperm(len(samples), generator=generator)[:count]
test_indices = torch.randperm(len(test), generator=generator)[:count]
for size, distance in lf.sliced_wasserstein(samples[sample_indices], test[test_indices]).items():
    print(f"sliced Wasserstein distance at {size}: {distance:.0f}")
