"""The arguments of the commands that judge samples: evaluate, parzen, study and study-report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lapgan_fast_cli import options
from lapgan_fast_cli.options import parse_size


def evaluate(
    sources: Annotated[
        list[str],
        Argument(
            help="What to score: run folders, the model named shipped, and any model's samples, as arrays or folders "
            "of images or as arrays [N, D] of features."
        ),
    ],
    data: Annotated[
        str | None,
        Option(help="The real images or features to compare with. By default, the data of the first run."),
    ] = None,
    encoder: options.Encoder = None,
    encoder_size: Annotated[
        int | None, Option(min=1, help="Scale images to this side, in pixels, for the encoder. By default, its own.")
    ] = None,
    as_json: options.Json = False,
    html: Annotated[Path | None, Option(help="Also write the report, with pictures, to this HTML file.")] = None,
    samples: options.SampleCount = None,
    test: options.TestCount = None,
    draws: Annotated[
        int, Option(min=1, help="The number of samples for each test image and level in the multi-scale likelihood.")
    ] = 16,
    z_scored: Annotated[
        bool, Option("--z-scored", help="Standardise each pixel position for the likelihoods, as the paper did.")
    ] = False,
    fid: Annotated[
        bool, Option("--fid", help="Also give the scores on features, with --fid-weights as the encoder.")
    ] = False,
    fid28: Annotated[
        bool, Option("--fid-28", help="Do as --fid, on 28x28 crops that are stretched to the full contrast.")
    ] = False,
    fid_samples: Annotated[
        int | None,
        Option(
            min=2,
            help="The number of samples, and of test images, for the scores on features. By default 5,000, or all "
            "the rows of features that are given.",
        ),
    ] = None,
    fid_weights: Annotated[
        str, Option(help="The encoder that --fid and --fid-28 use if there is no --encoder.")
    ] = "timm/inception_v3.tv_in1k",
    fld_train: Annotated[
        int | None,
        Option(
            min=4,
            help="The number of training images for the feature likelihood divergence (FLD). By default, the same as "
            "--fid-samples.",
        ),
    ] = None,
    features: Annotated[
        bool, Option("--features", help="Also search a network's feature space for copies of training images.")
    ] = False,
    feature_weights: Annotated[
        str, Option(help="The timm model whose features --features searches.")
    ] = "timm/resnet18.a1_in1k",
    seed: Annotated[int, Option(min=0, help="The random seed for drawing samples.")] = 0,
    size: options.SampleSize = None,
    layout: options.Layout = None,
    pixel_range: options.DataRange = None,
    sample_range: options.SampleRange = None,
    device: options.Device = None,
) -> None:
    """Compare runs or any model's samples with real data.

    The report says what each score means.
    """
    from lapgan_fast.commands.evaluate import evaluate

    evaluate(
        sources,
        data,
        as_json=as_json,
        html=html,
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
        size=parse_size(size),
        layout=layout,
        pixel_range=pixel_range,
        sample_range=sample_range,
        device=device,
    )


def parzen(
    samples: Annotated[
        str, Argument(help="A model's samples, as images or as features [N, D]: a .npy, a .npz or a folder.")
    ],
    queries: Annotated[str, Argument(help="The held-out images or features whose likelihood is computed.")],
    sigma: Annotated[
        float | None,
        Option(
            help="The standard deviation of the Gaussian around each sample, for pixels in [0, 1] or features as they "
            "are stored. By default, the best one is searched for."
        ),
    ] = None,
    validation: Annotated[
        str | None, Option(help="The images or features to choose sigma on. By default, a tenth of the queries.")
    ] = None,
    out: Annotated[Path | None, Option(help="Save each query's log-likelihood in this .npy file.")] = None,
    as_json: options.Json = False,
    size: options.Size = None,
    layout: options.Layout = None,
    pixel_range: options.SampleRange = None,
    query_range: Annotated[options.PixelRange, options.range_option("the queries and the validation images")] = None,
    device: options.Device = None,
) -> None:
    """Score any model's samples by a Parzen log-likelihood.

    This is the likelihood of held-out images or features under a mixture of Gaussians, one around each sample.
    """
    from lapgan_fast.commands.parzen import parzen

    parzen(
        samples,
        queries,
        validation=validation,
        sigma=sigma,
        size=parse_size(size),
        layout=layout,
        pixel_range=pixel_range,
        query_range=query_range,
        as_json=as_json,
        out=out,
        device=device,
    )


def study(
    sources: Annotated[
        list[str],
        Argument(
            help="What to test: run folders, the model named shipped, and any model's samples, as arrays or folders."
        ),
    ],
    data: Annotated[str | None, Option(help="The real images to show. By default, the data of the first run.")] = None,
    out: Annotated[
        Path, Option(help="The folder that keeps the answers. Repeating the command continues the study.")
    ] = Path("study"),
    port: Annotated[int, Option(min=0, max=65535, help="The port to serve on, or 0 for any free one.")] = 8015,
    trials: Annotated[int, Option(min=1, max=10_000, help="The number of images that each participant judges.")] = 140,
    size: options.SampleSize = None,
    layout: options.Layout = None,
    pixel_range: options.DataRange = None,
    sample_range: options.SampleRange = None,
) -> None:
    """Ask people whether images are real or generated.

    The test is a web page, which is served on 127.0.0.1.
    """
    from lapgan_fast.commands.study import serve

    serve(
        sources,
        data=data,
        out=out,
        port=port,
        trials=trials,
        size=parse_size(size),
        layout=layout,
        pixel_range=pixel_range,
        sample_range=sample_range,
    )


def study_report(
    folder: Annotated[Path, Argument(help="The folder that keeps the study's answers.")] = Path("study"),
) -> None:
    """Write a study's report and answers, also while it runs."""
    from lapgan_fast.commands.study import report

    report(folder)
