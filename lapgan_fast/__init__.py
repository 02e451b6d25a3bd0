"""Fast, exact, differentiable image pyramids and Parzen likelihoods, and LAPGAN on top of them."""

import importlib
from typing import TYPE_CHECKING, Any

from lapgan_fast.backends import backend
from lapgan_fast.parzen.conditional import parzen_conditional
from lapgan_fast.parzen.estimator import Parzen
from lapgan_fast.parzen.functions import nearest, parzen_log_prob, parzen_mean, parzen_sweep
from lapgan_fast.pyramid.blending import blend
from lapgan_fast.pyramid.filters import Filter
from lapgan_fast.pyramid.loss import LaplacianLoss, laplacian_loss
from lapgan_fast.pyramid.ops import gaussian_pyramid, laplacian_pyramid, pyr_down, pyr_up, reconstruct

if TYPE_CHECKING:
    from lapgan_fast.cascade import Cascade
    from lapgan_fast.data.public import load_images
    from lapgan_fast.evaluation.comparison import evaluate
    from lapgan_fast.evaluation.distances import frechet_distance, kernel_distance
    from lapgan_fast.evaluation.encoders import FeatureNetwork, as_fid28
    from lapgan_fast.evaluation.feature_likelihood import feature_likelihood
    from lapgan_fast.evaluation.likelihood import flat_likelihood, multiscale_likelihood
    from lapgan_fast.evaluation.memorisation import memorisation
    from lapgan_fast.evaluation.precision_recall import precision_recall
    from lapgan_fast.evaluation.wasserstein import sliced_wasserstein
    from lapgan_fast.exporting import export
    from lapgan_fast.runs import load
    from lapgan_fast.training.trainer import train

# The ops above need only torch and NumPy. These load on first use.
_LAZY = {
    "Cascade": "cascade",
    "evaluate": "evaluation.comparison",
    **dict.fromkeys(["FeatureNetwork", "as_fid28"], "evaluation.encoders"),
    **dict.fromkeys(["frechet_distance", "kernel_distance"], "evaluation.distances"),
    "feature_likelihood": "evaluation.feature_likelihood",
    "precision_recall": "evaluation.precision_recall",
    "load_images": "data.public",
    **dict.fromkeys(["flat_likelihood", "multiscale_likelihood"], "evaluation.likelihood"),
    "memorisation": "evaluation.memorisation",
    "sliced_wasserstein": "evaluation.wasserstein",
    "export": "exporting",
    "load": "runs",
    "train": "training.trainer",
}

__all__ = [
    "Cascade", "FeatureNetwork", "Filter", "LaplacianLoss", "Parzen", "as_fid28", "backend", "blend", "evaluate",
    "export", "feature_likelihood", "flat_likelihood", "frechet_distance", "gaussian_pyramid", "kernel_distance",
    "laplacian_loss", "laplacian_pyramid", "load", "load_images", "memorisation", "multiscale_likelihood", "nearest",
    "parzen_conditional", "parzen_log_prob", "parzen_mean", "parzen_sweep", "precision_recall", "pyr_down", "pyr_up",
    "reconstruct", "sliced_wasserstein", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("lapgan_fast")
    if name not in _LAZY:
        raise AttributeError(f"module 'lapgan_fast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lapgan_fast.{_LAZY[name]}"), name)
