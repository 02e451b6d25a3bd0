"""The arguments of the commands that make and use a model: train, sample, export and paper."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lapgan_fast_cli import options
from lapgan_fast_cli.options import parse_size


def train(
    out: Annotated[Path, Option(help="The folder that keeps the run. Repeating the command resumes it.")],
    data: Annotated[
        str | None,
        Argument(
            help="The images to train on: a folder, an archive, a .npy or .npz, or one of the names digits, cifar10 "
            "and stl10. A run that is resumed uses its own data by default."
        ),
    ] = None,
    preset: Annotated[
        str | None,
        Option(
            help="The nets and settings to start from: default, large, fine-tune, cifar10-paper, stl10-paper, "
            "lsun-paper, gan or dcgan."
        ),
    ] = None,
    init: Annotated[
        str | None, Option(metavar="RUN", help="Start from the weights of this run, or of the model named shipped.")
    ] = None,
    minutes: Annotated[
        float | None, Option(help="The minutes of training for the whole run, counting earlier ones. By default 10.")
    ] = None,
    steps: Annotated[int | None, Option(help="Train each level for this many steps in all, not for a time.")] = None,
    size: options.Size = None,
    batch_size: Annotated[
        int | None, Option(help="The number of images in a batch, at every level. By default, the preset's.")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="The learning rate, at every level. By default, the preset's.")
    ] = None,
    seed: Annotated[int | None, Option(help="The random seed of the run. By default 0.")] = None,
    unconditional: Annotated[
        bool, Option("--unconditional", help="Ignore the images' labels, and train a model without classes.")
    ] = False,
    config: Annotated[Path | None, Option(help="A TOML file of settings that override the preset.")] = None,
    level: Annotated[
        list[int] | None, Option(help="Train only this level, where 0 is the finest. Repeat the option for several.")
    ] = None,
    retrain: Annotated[bool, Option("--retrain", help="Start the levels that --level names afresh.")] = False,
    accept_data: Annotated[
        bool, Option("--accept-data", help="Resume the run although its training images have changed.")
    ] = False,
    checkpoint_seconds: Annotated[float, Option(min=0, help="The seconds between two checkpoints.")] = 30,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log the training for TensorBoard.")] = False,
    layout: options.Layout = None,
    pixel_range: options.DataRange = None,
    device: options.Device = None,
) -> None:
    """Train a model on a set of images, or resume a run."""
    settings: dict[str, Any] = {
        "size": parse_size(size),
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "seed": seed,
        "conditional": False if unconditional else None,
    }
    # A setting that is not given is left to the preset, or to the run that is resumed.
    given_settings = {name: value for name, value in settings.items() if value is not None}

    from lapgan_fast.commands.train import train

    train(
        data,
        out,
        preset,
        init=init,
        minutes=minutes,
        steps=steps,
        levels=level or None,
        retrain=retrain,
        accept_data=accept_data,
        config=config,
        layout=layout,
        pixel_range=pixel_range,
        device=device,
        checkpoint_seconds=checkpoint_seconds,
        tensorboard=tensorboard,
        **given_settings,
    )


def sample(
    run: options.Run = None,
    out: Annotated[
        Path, Option(help="Where to write the images: a .png, .jpg or .webp for a grid, a .npy, or a new folder.")
    ] = Path("samples.png"),
    n: Annotated[
        int | None,
        Option(
            "-n",
            min=1,
            help="The number of images; by default 64. With --from, the number of given images to use (all); "
            "otherwise with --strip or --interpolate, of rows (8), and with --by-class, of images in each class (10).",
        ),
    ] = None,
    label: Annotated[str | None, Option("--class", help="Draw only this class, given by name or number.")] = None,
    by_class: Annotated[bool, Option("--by-class", help="Draw a row of images for each class.")] = False,
    source: Annotated[
        Path | None,
        Option("--from", help="Reduce these images to a coarser level and grow them again, not starting from noise."),
    ] = None,
    start: Annotated[
        str | None,
        options.size_option(
            "The size of the level that the images of --from start at. By default, each starts at the largest coarser "
            "level that it has enough pixels for."
        ),
    ] = None,
    draws: Annotated[int, Option(min=1, help="The number of samples to grow from each image of --from.")] = 1,
    compare: Annotated[
        bool, Option("--compare", help="Show each image of --from, and its reduced version, beside its draws.")
    ] = False,
    strip: Annotated[bool, Option("--strip", help="Show every level of each sample, from coarse to fine.")] = False,
    interpolate: Annotated[
        int | None, Option(min=2, help="Draw rows of this many images that go from one sample to another.")
    ] = None,
    last: options.Last = False,
    seed: Annotated[
        int | None, Option(min=0, help="The random seed. By default, a fresh one is chosen and printed.")
    ] = None,
    layout: options.Layout = None,
    pixel_range: Annotated[options.PixelRange, options.range_option("the images of --from")] = None,
    device: options.Device = None,
) -> None:
    """Draw images from a trained model."""
    from lapgan_fast.commands.sample import Request, sample

    request = Request(
        n=n,
        label=label,
        source=source,
        start=parse_size(start, "--start"),
        draws=draws,
        strip=strip,
        compare=compare,
        by_class=by_class,
        interpolate=interpolate,
        layout=layout,
        pixel_range=pixel_range,
    )
    sample(run, out, request, weights="last" if last else "best", seed=seed, device=device)


def export(
    out: Annotated[Path, Option(help="Where to write the model: a file that ends in .onnx, or a new folder.")],
    run: options.Run = None,
    last: options.Last = False,
) -> None:
    """Write a run as an ONNX model, or as a small folder to share."""
    from lapgan_fast.commands.export import export

    export(run, out, weights="last" if last else "best")


def paper(
    data: Annotated[
        str, Argument(help="The images to train on: cifar10, which is downloaded, or the path of a copy.")
    ] = "cifar10",
    out: Annotated[
        Path, Option(help="The folder that keeps the four runs and the report. Repeating the command resumes it.")
    ] = Path("paper"),
    minutes: Annotated[
        float | None, Option(help="The minutes of training for all four models together. By default 60.")
    ] = None,
    steps: Annotated[
        int | None, Option(help="Train each level of each model for this many steps, not for a time.")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings for all four models.")] = None,
    samples: options.SampleCount = None,
    test: options.TestCount = None,
    encoder: options.Encoder = None,
    fid28: Annotated[
        bool, Option("--fid-28", help="Also give FID-28, the FID of 28x28 crops. This needs the fid extra.")
    ] = False,
    device: options.Device = None,
) -> None:
    """Train and compare the models of the LAPGAN paper.

    These are its GAN, its LAPGAN with and without classes, and a conditional DCGAN. One report covers all four.
    """
    from lapgan_fast.commands.paper import paper

    paper(
        data,
        out,
        minutes=minutes,
        steps=steps,
        config=config,
        device=device,
        samples=samples,
        test=test,
        encoder=encoder,
        fid28=fid28,
    )
