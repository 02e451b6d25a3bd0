"""The arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_SIZE = re.compile(r"(?P<height>\d+)(?:[xX](?P<width>\d+))?")


def size_option(help: str) -> Any:
    """Return an option that takes a size, as text for `parse_size`."""
    return Option(metavar="N|HxW", help=help)


def parse_size(text: str | None, option: str = "--size") -> tuple[int, int] | None:
    """Return the height and the width that a text such as "64" or "48x64" gives."""
    if text is None:
        return None
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"{option} must be a number or HEIGHTxWIDTH, not {text!r}")
    return int(match["height"]), int(match["width"] or match["height"])


def range_option(images: str) -> Any:
    """Return an option that takes the values of black and of white in these images."""
    return Option(metavar="BLACK WHITE", help=f"The values that stand for black and white in {images}, such as -1 1.")


PixelRange = tuple[float, float] | None

Run = Annotated[Path | None, Argument(help="The run's folder. By default, the shipped CIFAR-10 model is used.")]
Last = Annotated[bool, Option("--last", help="Use the run's last weights instead of its best by the validation score.")]
Device = Annotated[
    str | None, Option(help="The torch device, such as cpu or cuda:1. By default, the GPU if there is one.")
]
Json = Annotated[bool, Option("--json", help="Print the results as JSON instead of text.")]

Size = Annotated[str | None, size_option("Scale and centre-crop the images to this size.")]
SampleSize = Annotated[str | None, size_option("Scale and centre-crop the samples to this size.")]
Layout = Annotated[str | None, Option(help="The order of an array's axes, NHWC or NCHW, if its shape fits both.")]
DataRange = Annotated[PixelRange, range_option("the real images")]
SampleRange = Annotated[PixelRange, range_option("the samples")]

SampleCount = Annotated[
    int | None,
    Option(
        min=1,
        help="The number of each model's samples that the likelihoods use. By default 50,000, or fewer for images "
        "larger than 32x32.",
    ),
]
TestCount = Annotated[
    int | None,
    Option(
        min=1,
        help="The number of test images that the likelihoods score. By default 10,000 for the flat one and 1,000 for "
        "the multi-scale one, or fewer for images larger than 32x32.",
    ),
]
Encoder = Annotated[
    str | None,
    Option(
        help="Also score the features of this network, by the Fréchet and kernel distances, precision, recall and the "
        "feature likelihood divergence (FLD). Give dinov2, a timm model, inception for the standard FID network, or a "
        "file of that network's weights."
    ),
]
