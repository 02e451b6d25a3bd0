"""Rewrite docs/reference.md from the docstrings of the public calls."""

import inspect
import textwrap
from pathlib import Path
from typing import Any

import lapgan_fast as lf

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
INTRODUCTION = """\
# Reference

These are the public calls of `import lapgan_fast as lf`. `python scripts/reference.py` writes this page from their
docstrings, so `help(lf.blend)` says the same."""

# Each section's names, in order. A class's methods are public only if they are listed here.
SECTIONS = {
    "Pyramids": """laplacian_pyramid reconstruct gaussian_pyramid pyr_down pyr_up laplacian_loss LaplacianLoss blend
        Filter""",
    "Parzen windows": """parzen_log_prob parzen_sweep parzen_mean parzen_conditional nearest Parzen Parzen.log_prob
        Parzen.sweep Parzen.mean Parzen.nearest Parzen.leave_one_out Parzen.select_sigma Parzen.sample Parzen.save
        Parzen.load""",
    "Training and sampling": """train load export Cascade Cascade.sample Cascade.refine Cascade.interpolate
        Cascade.stream Cascade.stages Cascade.paths Cascade.pyramid""",
    "Evaluation": """evaluate load_images FeatureNetwork FeatureNetwork.__call__ as_fid28 frechet_distance
        kernel_distance precision_recall feature_likelihood memorisation sliced_wasserstein flat_likelihood
        multiscale_likelihood""",
    "Back ends": "backend",
}


def public_names() -> list[str]:
    return [name for names in SECTIONS.values() for name in names.split()]


def find(name: str) -> Any:
    found = lf
    for part in name.split("."):
        found = getattr(found, part)
    return found


def signature(name: str) -> str:
    """The call with its defaults. The docstrings give types and shapes better than the annotations would."""
    parameters = inspect.signature(find(name)).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return textwrap.fill(f"lf.{name}{inspect.Signature(bare)}", width=100, subsequent_indent="    ")


def page() -> str:
    paragraphs = [INTRODUCTION]
    for title, names in SECTIONS.items():
        paragraphs.append(f"## {title}")
        for name in names.split():
            paragraphs += [f"### `{name}`", f"```text\n{signature(name)}\n```", inspect.cleandoc(find(name).__doc__)]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
