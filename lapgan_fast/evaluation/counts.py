"""How many images each score takes."""

import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lapgan_fast import limits
from lapgan_fast.evaluation.lineup import Lineup

# The default counts are for images of up to 3x32x32. Larger images get fewer, in proportion.
_USUAL_VALUES, _LEAST_DEFAULT = 3072, 100
_SAMPLES, _TEST, _VALIDATION, _MULTISCALE_TEST, _COMPARED = 50_000, 10_000, 1000, 1000, 2000
ENCODED, MOST_ENCODED = 5000, 1_000_000
# Each draw is a pass through a generator. Two cores take about an hour for ten million small ones.
MOST_DRAWS, MOST_DRAWS_IN_ALL = 10_000, 10_000_000


@dataclass(frozen=True)
class Counts:
    samples: int  # for the likelihoods
    test: int
    validation: int
    multiscale_test: int
    draws: int
    compared: int  # for the sliced Wasserstein distance and memorisation
    encoded_samples: int  # for the scores on features
    encoded_test: int
    encoded_train: int


def choose(
    lineup: Lineup, samples: int | None, test: int | None, draws: int, encoded: int | None, encoded_train: int | None
) -> Counts:
    """Most scores depend on the number of samples, so every subject gets as many as the smallest has."""
    if any(count is not None and count < 1 for count in (samples, test, draws, encoded, encoded_train)):
        raise ValueError("evaluate needs counts of at least one")
    fewest = min((subject.count for subject in lineup.subjects if subject.count), default=math.inf)
    if lineup.images is None:  # Features cost nothing to make, so all are used.
        most = encoded or sys.maxsize
        return Counts(0, 0, 0, 0, 0, 0, min(most, int(fewest)), most, encoded_train or sys.maxsize)

    values = lineup.images.train.shape[0] * math.prod(lineup.crop)

    def default(count: int) -> int:
        return max(count // max(1, values // _USUAL_VALUES), _LEAST_DEFAULT)

    samples, encoded = int(min(samples or default(_SAMPLES), fewest)), encoded or ENCODED
    counts = Counts(
        samples=samples,
        test=test or default(_TEST),
        validation=default(_VALIDATION),
        multiscale_test=test or default(_MULTISCALE_TEST),
        draws=draws,
        compared=default(_COMPARED),
        encoded_samples=int(min(encoded, fewest)),
        encoded_test=encoded,
        encoded_train=encoded_train or encoded,
    )
    scored = min(counts.multiscale_test, len(lineup.images.test))
    if draws > MOST_DRAWS or scored * draws > MOST_DRAWS_IN_ALL:
        raise ValueError(
            f"{draws:,} draws for each of {scored:,} test images are over the limit of {MOST_DRAWS:,} for "
            f"each and {MOST_DRAWS_IN_ALL:,} in all; lower `draws=` or `test=`"
        )
    # The samples are kept as float32, in a temporary file.
    limits.require_disk(4 * samples * values, Path(tempfile.gettempdir()), f"{samples:,} samples")
    if counts.encoded_samples > MOST_ENCODED:
        raise ValueError(f"at most {MOST_ENCODED:,} samples can be encoded; lower `fid_samples=`")
    return counts
