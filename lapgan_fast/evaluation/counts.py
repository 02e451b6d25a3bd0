"""How many images each score takes."""

import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lapgan_fast import limits
from lapgan_fast.evaluation.lineup import Lineup

# The default counts are for images of up to 3x32x32. Larger images get fewer in proportion, which keeps time and
# memory about the same, but never fewer than _MIN_DEFAULT.
_CIFAR_VALUES = 3 * 32 * 32
_MIN_DEFAULT = 100
# The likelihoods take as many samples and test images as CIFAR-10 has training and test images.
_DEFAULT_SAMPLES = 50_000
_DEFAULT_TEST = 10_000
# The other defaults accept a little more noise in return for time.
_DEFAULT_VALIDATION = 1000
_DEFAULT_MULTISCALE_TEST = 1000
_DEFAULT_COMPARED = 2000
# An encoder resizes every image to one size, so this default does not depend on theirs.
_DEFAULT_ENCODED = 5000

# These limits catch a mistyped count before it costs hours. Each draw is a pass through a generator, and two cores
# take about an hour for ten million small ones.
_MAX_ENCODED = 1_000_000
_MAX_DRAWS_PER_IMAGE = 10_000
_MAX_TOTAL_DRAWS = 10_000_000

_ALL = sys.maxsize
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Counts:
    """Upper limits. A set that has fewer images is used whole."""

    encoded_samples: int  # These three are for the scores on features.
    encoded_test: int
    encoded_train: int
    samples: int = 0  # These five are for the likelihoods.
    test: int = 0
    validation: int = 0
    multiscale_test: int = 0
    draws: int = 0
    compared: int = 0  # This is for the sliced Wasserstein distance and the memorisation check.


def choose(
    lineup: Lineup, *, samples: int | None, test: int | None, draws: int, fid_samples: int | None, fld_train: int | None
) -> Counts:
    """Return the counts for these arguments of `evaluate`, where None asks for the default."""
    given = {"samples": samples, "test": test, "draws": draws, "fid_samples": fid_samples, "fld_train": fld_train}
    for name, count in given.items():
        if count is not None and count < 1:
            raise ValueError(f"evaluate needs counts of at least one, but `{name}=` is {count}")
    # Most scores depend on the number of samples, so every subject gets as many as the smallest has.
    fewest_samples = min((subject.count for subject in lineup.subjects if subject.count), default=_ALL)

    if lineup.images is None:  # Given features cost nothing to make, so by default all are used.
        encoded = fid_samples or _ALL
        return Counts(
            encoded_samples=min(encoded, fewest_samples), encoded_test=encoded, encoded_train=fld_train or _ALL
        )

    image_values = lineup.images.train.shape[0] * math.prod(lineup.crop)

    def scaled(default: int) -> int:
        return max(default // max(1, image_values // _CIFAR_VALUES), _MIN_DEFAULT)

    encoded = fid_samples or _DEFAULT_ENCODED
    counts = Counts(
        encoded_samples=int(min(encoded, fewest_samples)),
        encoded_test=encoded,
        encoded_train=fld_train or encoded,
        samples=int(min(samples or scaled(_DEFAULT_SAMPLES), fewest_samples)),
        test=test or scaled(_DEFAULT_TEST),
        validation=scaled(_DEFAULT_VALIDATION),
        multiscale_test=test or scaled(_DEFAULT_MULTISCALE_TEST),
        draws=draws,
        compared=scaled(_DEFAULT_COMPARED),
    )
    _check_limits(counts, image_values, test_images=len(lineup.images.test))
    return counts


def _check_limits(counts: Counts, image_values: int, test_images: int) -> None:
    scored_images = min(counts.multiscale_test, test_images)
    if counts.draws > _MAX_DRAWS_PER_IMAGE or scored_images * counts.draws > _MAX_TOTAL_DRAWS:
        raise ValueError(
            f"{counts.draws:,} draws for each of {scored_images:,} test images are over the limit of "
            f"{_MAX_DRAWS_PER_IMAGE:,} for each and {_MAX_TOTAL_DRAWS:,} in all; lower `draws=` or `test=`"
        )
    # The flat likelihood keeps its samples in a temporary file.
    sample_bytes = _FLOAT32_BYTES * counts.samples * image_values
    limits.require_disk(sample_bytes, Path(tempfile.gettempdir()), f"{counts.samples:,} samples")
    if counts.encoded_samples > _MAX_ENCODED:
        raise ValueError(f"at most {_MAX_ENCODED:,} samples can be encoded; lower `fid_samples=`")
