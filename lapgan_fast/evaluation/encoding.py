"""Turning a subject's images into features, in cached chunks that the ranks share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lapgan_fast import terminal
from lapgan_fast.data.images import Size, centre_crop
from lapgan_fast.evaluation.encoders import INCEPTION, INCEPTION_SIDE, FeatureNetwork, as_fid28
from lapgan_fast.evaluation.subjects import ImageSubject
from lapgan_fast.ranks import World

# Images are encoded, cached and divided among ranks in chunks of this many. An interrupted command loses one chunk,
# and each chunk is a file in the cache.
_CHUNK_IMAGES = 250


@dataclass(frozen=True)
class Encoding:
    """An encoder, and what is done to images before it sees them."""

    network: FeatureNetwork
    crop: Size
    fid28: bool
    world: World

    @property
    def name(self) -> str:
        """The description that is printed beside a score."""
        return f"{self.network.name}, on stretched 28x28 crops" if self.fid28 else self.network.name

    @property
    def fid_name(self) -> str | None:
        """The name of the Fréchet distance under this encoding. Only two encodings give it a name of its own."""
        if not self.fid28:
            return "FID" if self.network.is_standard else None
        return "FID-28" if self.network.weights == INCEPTION and self.network.side == INCEPTION_SIDE else None

    def encode(self, subject: ImageSubject, count: int) -> Tensor:
        """Return the features [n, F] of at most `count` of the subject's samples. Every rank must call this."""
        blocks = (centre_crop(block, self.crop).clamp(0, 1) for block in subject.samples(count))
        total = min(count, subject.count or count)
        own_features = {}
        for number, chunk in enumerate(terminal.track_rows(_in_chunks(blocks), f"Encoding {subject.name}", total)):
            if number % self.world.size == self.world.rank:
                images = as_fid28(chunk) if self.fid28 else chunk
                own_features[number] = self.network(images, cached=True, progress=False)
        features: dict[int, Tensor] = {}
        for rank_features in self.world.gathered(own_features):
            features |= rank_features
        return torch.cat([features[number] for number in sorted(features)])


def _in_chunks(blocks: Iterable[Tensor]) -> Iterator[Tensor]:
    """Regroup blocks of any length into chunks of _CHUNK_IMAGES, of which only the last may be shorter."""
    leftover: list[Tensor] = []
    for block in blocks:
        *full_chunks, rest = torch.cat([*leftover, block]).split(_CHUNK_IMAGES)
        leftover = [rest]
        yield from full_chunks
    yield from leftover
