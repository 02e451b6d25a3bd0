"""Generators and discriminators, by the names that settings use.

A generator is called as G(noise, low, labels) and returns a band [B, C, H, W]; a discriminator as
D(image, low, labels) and returns logits [B, ...]. `low` is the enlarged coarser image, or None at the coarsest
level, where the band is the image. `labels` is None without classes. Images are standardised.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import nn

from lapgan_fast.nets import dcgan, default, paper
from lapgan_fast.nets.spec import Spec

Factory = Callable[[Spec], nn.Module]


class Factories(NamedTuple):
    """A user's own nets, which the settings call "custom"."""

    generator: Factory | None = None
    discriminator: Factory | None = None


BUILT_IN = Factories()

GENERATORS: dict[str, Factory] = {
    "compact": default.CompactGenerator,
    "detail": default.DetailGenerator,
    "dense": paper.DenseGenerator,
    "goodfellow": paper.GoodfellowGenerator,
    "paper": paper.RefinerGenerator,
    "lsun": paper.LsunGenerator,
    "dcgan": dcgan.Generator,
}
DISCRIMINATORS: dict[str, Factory] = {
    "compact": default.CompactDiscriminator,
    "compact-bare": partial(default.without_norms, default.CompactDiscriminator),
    "patch-bare": partial(default.without_norms, default.PatchDiscriminator),
    "patch": default.PatchDiscriminator,
    "dense": paper.DenseDiscriminator,
    "goodfellow": paper.GoodfellowDiscriminator,
    "paper": paper.RefinerDiscriminator,
    "lsun": paper.LsunDiscriminator,
    "dcgan": dcgan.Discriminator,
}
NATIVE_NAMES = {"compact", "detail", "compact-bare", "patch", "patch-bare"}  # On a CPU, the core runs these.
_COARSEST_ONLY = ("compact", "compact-bare", "dense", "goodfellow", "dcgan")  # All the others are for refiners only.


def find(table: dict[str, Factory], name: str, spec: Spec, custom: Factory | None) -> Factory:
    """Return the factory of that name in GENERATORS or DISCRIMINATORS, and raise if it does not suit the level."""
    kind = "generator" if table is GENERATORS else "discriminator"
    if name == "custom":
        if custom is None:
            raise ValueError(f"this run has its own {kind}: pass its factory as `{kind}=`, since loading runs no code")
        return custom
    fitting = [key for key in table if (key in _COARSEST_ONLY) == spec.coarsest]
    if name not in fitting:
        raise ValueError(f"the {kind} of level {spec.level} must be one of {', '.join(fitting)}, not {name!r}")
    return table[name]
