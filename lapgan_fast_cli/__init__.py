"""The arguments of `lapgan-fast`. This is a package of its own so that --help need not wait for torch to load."""

import importlib.metadata
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from lapgan_fast_cli import messages

app = typer.Typer(
    help="Train, sample and evaluate Laplacian-pyramid GANs, and score any model's samples.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Run = Annotated[Path | None, Argument(help="A run folder. By default, the shipped CIFAR-10 model.")]
Last = Annotated[bool, Option("--last", help="Take the last weights, not the best by the validation score.")]
Data = Annotated[str | None, Option(help="The real images. By default, those that the first run was trained on.")]
Size = Annotated[str | None, Option(metavar="N|HxW", help="Scale and centre-crop the images to this size.")]
Layout = Annotated[str | None, Option(help="NHWC or NCHW, for an array that could be either.")]
Range = Annotated[
    tuple[float, float] | None, Option(metavar="BLACK WHITE", help="The stored values of black and white.")
]
Device = Annotated[str | None, Option(help="A torch device. By default, the GPU if there is one.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _size(text: str | None, option: str = "--size") -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)(?:[xX](\d+))?", text)):
        raise ValueError(f"{option} must be a number or HEIGHTxWIDTH, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _hints(*given: Any) -> Any:
    from lapgan_fast.data.arrays import Hints

    return Hints(*given)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lapgan-fast {importlib.metadata.version('lapgan_fast')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def train(
    out: Annotated[Path, Option(help="The run folder. The same command resumes it.")],
    data: Annotated[
        str | None, Argument(help="A folder, an archive, an array, or digits, cifar10 or stl10. A run knows its own.")
    ] = None,
    preset: Annotated[
        str | None, Option(help="default, large, fine-tune, cifar10-paper, stl10-paper, lsun-paper, gan or dcgan.")
    ] = None,
    init: Annotated[str | None, Option(metavar="RUN", help="Start from this run's weights, or from `shipped`.")] = None,
    minutes: Annotated[float | None, Option(help="The time for the whole run; 10 by default.")] = None,
    steps: Annotated[int | None, Option(help="The steps for each level, instead of a time.")] = None,
    size: Size = None,
    batch_size: Annotated[int | None, Option(help="Of every level.")] = None,
    learning_rate: Annotated[float | None, Option(help="Of every level.")] = None,
    seed: Annotated[int | None, Option(help="0 by default.")] = None,
    unconditional: Annotated[bool, Option("--unconditional", help="Ignore the labels.")] = False,
    config: Annotated[Path | None, Option(help="A TOML file of settings that override the preset.")] = None,
    level: Annotated[list[int] | None, Option(help="Train only this level; 0 is the finest. Repeatable.")] = None,
    retrain: Annotated[bool, Option("--retrain", help="Start the given levels afresh.")] = False,
    accept_data: Annotated[bool, Option("--accept-data", help="Resume although the data has changed.")] = False,
    checkpoint_seconds: Annotated[float, Option(min=0, help="The time between checkpoints.")] = 30,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write TensorBoard events.")] = False,
    layout: Layout = None,
    pixel_range: Range = None,
    device: Device = None,
) -> None:
    """Train a cascade."""
    settings: dict[str, Any] = {
        "size": _size(size),
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "seed": seed,
    }
    settings = {key: value for key, value in settings.items() if value is not None} | (
        {"conditional": False} if unconditional else {}
    )
    import lapgan_fast
    from lapgan_fast import terminal

    cascade = lapgan_fast.train(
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
        **settings,
    )
    if os.environ.get("RANK", "0") == "0":
        terminal.result(
            f"{out} has levels still to train" if cascade is None else f"Trained {out}; see {out / 'samples.png'}"
        )


@app.command()
def sample(
    run: Run = None,
    out: Annotated[Path, Option(help="A picture for a grid, a .npy, or a new folder.")] = Path("samples.png"),
    n: Annotated[
        int | None, Option("-n", min=1, help="How many: 64 by default, 8 rows, 10 of each class, or all of --from.")
    ] = None,
    label: Annotated[str | None, Option("--class", help="A class's name or number.")] = None,
    by_class: Annotated[bool, Option("--by-class", help="Show a row for each class.")] = False,
    source: Annotated[Path | None, Option("--from", help="Grow these images instead of starting from noise.")] = None,
    start: Annotated[
        str | None, Option(metavar="N|HxW", help="The level that --from starts at. By default, the largest it covers.")
    ] = None,
    draws: Annotated[int, Option(min=1, help="Samples for each image of --from.")] = 1,
    compare: Annotated[
        bool, Option("--compare", help="Show each image of --from and its seed beside its draws.")
    ] = False,
    strip: Annotated[bool, Option("--strip", help="Show every level of each sample, coarse to fine.")] = False,
    interpolate: Annotated[int | None, Option(min=2, help="Show this many steps between pairs of samples.")] = None,
    last: Last = False,
    seed: Annotated[int | None, Option(min=0, help="A fresh one by default.")] = None,
    layout: Layout = None,
    pixel_range: Range = None,
    device: Device = None,
) -> None:
    """Draw images from a run, coarse to fine."""
    from lapgan_fast.commands.sample import Request, sample

    request = Request(
        n=n,
        label=label,
        source=source,
        start=_size(start, "--start"),
        draws=draws,
        strip=strip,
        compare=compare,
        by_class=by_class,
        interpolate=interpolate,
        hints=_hints(layout, pixel_range),
    )
    sample(run, out, request, "last" if last else "best", seed, device)


@app.command()
def export(
    out: Annotated[Path, Option(help="A file that ends in .onnx, or a new folder.")],
    run: Run = None,
    last: Last = False,
) -> None:
    """Write a run as an ONNX model, or as a small run folder for sharing."""
    import lapgan_fast
    from lapgan_fast import terminal

    lapgan_fast.export(run, out, weights="last" if last else "best")
    terminal.result(f"Wrote {out}")


@app.command()
def paper(
    data: Annotated[str, Argument(help="cifar10, which is downloaded, or the path of a copy.")] = "cifar10",
    out: Annotated[Path, Option(help="The folder of the runs and the report. The same command resumes it.")] = Path(
        "paper"
    ),
    minutes: Annotated[float | None, Option(help="The time for training all four models; 60 by default.")] = None,
    steps: Annotated[int | None, Option(help="The steps for each level of each model, instead of a time.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings for all four models.")] = None,
    samples: Annotated[int | None, Option(min=1, help="Of each model, for the likelihoods; 50,000 by default.")] = None,
    test: Annotated[int | None, Option(min=1, help="Test images: 10,000, and 1,000 for the multi-scale score.")] = None,
    encoder: Annotated[str | None, Option(help="Adds the scores on features, as for evaluate.")] = None,
    fid28: Annotated[bool, Option("--fid-28", help="Also give FID-28, which needs the fid extra.")] = False,
    device: Device = None,
) -> None:
    """Train the paper's GAN and LAPGANs and a conditional DCGAN, and write one report of them."""
    from lapgan_fast.commands.paper import paper

    paper(data, out, minutes, steps, config, device, samples=samples, test=test, encoder=encoder, fid28=fid28)


@app.command()
def evaluate(
    sources: Annotated[
        list[str], Argument(help="Runs, `shipped`, and any model's samples: arrays, folders, or [N, D] features.")
    ],
    data: Annotated[
        str | None, Option(help="The real images or features. By default, those that the first run was trained on.")
    ] = None,
    encoder: Annotated[
        str | None,
        Option(
            help="Adds the Fréchet and kernel distances, precision, recall and FLD. It is dinov2, a timm model, "
            "inception for the standard FID network, or a file of that network's weights."
        ),
    ] = None,
    encoder_size: Annotated[
        int | None, Option(min=1, help="The side at which it sees images. By default, its own.")
    ] = None,
    as_json: Json = False,
    html: Annotated[Path | None, Option(help="Also write a report with pictures.")] = None,
    samples: Annotated[int | None, Option(min=1, help="For the likelihoods: 50,000, or fewer of large images.")] = None,
    test: Annotated[int | None, Option(min=1, help="Test images: 10,000, and 1,000 for the multi-scale score.")] = None,
    draws: Annotated[int, Option(min=1, help="Per test image and level in the multi-scale score.")] = 16,
    z_scored: Annotated[bool, Option("--z-scored", help="Standardise each pixel position, as the paper did.")] = False,
    fid: Annotated[bool, Option("--fid", help="Use --fid-weights as the encoder.")] = False,
    fid28: Annotated[bool, Option("--fid-28", help="As --fid, with stretched 28x28 crops for the encoder.")] = False,
    fid_samples: Annotated[
        int | None, Option(min=2, help="Samples and test images to encode: 5,000, or all of given features.")
    ] = None,
    fid_weights: Annotated[str, Option(help="The encoder of --fid and --fid-28.")] = "timm/inception_v3.tv_in1k",
    fld_train: Annotated[int | None, Option(min=4, help="Training images for FLD. By default, --fid-samples.")] = None,
    features: Annotated[bool, Option("--features", help="Also seek copies in a network's feature space.")] = False,
    feature_weights: Annotated[str, Option(help="The timm model of --features.")] = "timm/resnet18.a1_in1k",
    seed: Annotated[int, Option(min=0)] = 0,
    size: Annotated[str | None, Option(metavar="N|HxW", help="Scale and centre-crop the samples to this size.")] = None,
    layout: Layout = None,
    pixel_range: Annotated[tuple[float, float] | None, Option(metavar="BLACK WHITE", help="Of the data.")] = None,
    sample_range: Annotated[tuple[float, float] | None, Option(metavar="BLACK WHITE", help="Of the samples.")] = None,
    device: Device = None,
) -> None:
    """Compare runs and any model's samples with real data, and say what the scores mean."""
    from lapgan_fast.commands.evaluate import evaluate

    evaluate(
        sources,
        data,
        as_json,
        html,
        encoder=encoder,
        encoder_size=encoder_size,
        samples=samples,
        test=test,
        draws=draws,
        z_scored=z_scored,
        fid=fid,
        fid28=fid28,
        fid_samples=fid_samples,
        fid_weights=fid_weights,
        fld_train=fld_train,
        neighbour_weights=feature_weights if features else None,
        seed=seed,
        size=_size(size),
        layout=layout,
        pixel_range=pixel_range,
        sample_range=sample_range,
        device=device,
    )


@app.command()
def parzen(
    samples: Annotated[str, Argument(help="A model's images or [N, D] features: a .npy, a .npz or a folder.")],
    queries: Annotated[str, Argument(help="The held-out images or features to score.")],
    sigma: Annotated[float | None, Option(help="The bandwidth, for pixels in [0, 1] or features as stored.")] = None,
    validation: Annotated[
        str | None, Option(help="Images to choose sigma on. By default, a tenth of the queries.")
    ] = None,
    out: Annotated[Path | None, Option(help="Save each query's log-likelihood in this .npy.")] = None,
    as_json: Json = False,
    size: Size = None,
    layout: Layout = None,
    pixel_range: Annotated[tuple[float, float] | None, Option(metavar="BLACK WHITE", help="Of the samples.")] = None,
    query_range: Annotated[
        tuple[float, float] | None, Option(metavar="BLACK WHITE", help="Of the other images.")
    ] = None,
    device: Device = None,
) -> None:
    """Score any model's samples by the Parzen log-likelihood of held-out images."""
    from lapgan_fast.commands.parzen import parzen

    paths = {"samples": samples, "queries": queries} | ({"validation": validation} if validation else {})
    hints = {role: _hints(layout, query_range, "query_range") for role in paths} | {
        "samples": _hints(layout, pixel_range)
    }
    parzen(paths, sigma, _size(size), hints, as_json, out, device)


@app.command()
def study(
    sources: Annotated[list[str], Argument(help="Runs, `shipped`, and any model's samples: arrays or folders.")],
    data: Data = None,
    out: Annotated[Path, Option(help="The folder that keeps the answers. The same command continues it.")] = Path(
        "study"
    ),
    port: Annotated[int, Option(min=0, max=65535)] = 8015,
    trials: Annotated[int, Option(min=1, max=10_000, help="For each participant.")] = 140,
    size: Annotated[str | None, Option(metavar="N|HxW", help="Scale and centre-crop the samples to this size.")] = None,
    layout: Layout = None,
    pixel_range: Annotated[tuple[float, float] | None, Option(metavar="BLACK WHITE", help="Of the data.")] = None,
    sample_range: Annotated[tuple[float, float] | None, Option(metavar="BLACK WHITE", help="Of the samples.")] = None,
) -> None:
    """Serve the real-or-generated test on 127.0.0.1."""
    from lapgan_fast.commands.study import serve

    hints = _hints(layout, pixel_range), _hints(layout, sample_range, "sample_range")
    serve(sources, data, out, port, trials, _size(size), *hints)


@app.command()
def study_report(folder: Annotated[Path, Argument(help="A study's folder.")] = Path("study")) -> None:
    """Write a study's report and answers, also while it runs."""
    from lapgan_fast.commands.study import report

    report(folder)


@app.command()
def info(check: Annotated[bool, Option("--check", help="Compare each back end with the reference.")] = False) -> None:
    """Show the back ends and the instruction set in use."""
    from lapgan_fast.commands.info import info

    raise typer.Exit(0 if info(check) else 1)


def _one_line(message: object) -> str:
    from lapgan_fast.terminal import printable

    group: Any = typer.main.get_command(app)
    options = {name for command in group.commands.values() for parameter in command.params for name in parameter.opts}
    return printable(messages.with_options(str(message), options).replace("\n", " "))


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {_one_line(message)}\n"
    try:
        app(prog_name="lapgan-fast")
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"Error: {_one_line(error)}")
    except ModuleNotFoundError as error:
        if (extra := messages.EXTRAS.get((error.name or "").split(".")[0])) is None:
            raise
        sys.exit(f'Error: this needs the {extra} extra; in the repository, run: pip install -e ".[{extra}]"')
