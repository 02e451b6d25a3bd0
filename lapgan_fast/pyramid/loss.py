"""The Laplacian L1 loss and the variants that other projects paste."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lapgan_fast import dispatch
from lapgan_fast.backends import choice
from lapgan_fast.pyramid.autograd import run
from lapgan_fast.pyramid.filters import CROPPING, Filter
from lapgan_fast.pyramid.layout import real_type
from lapgan_fast.pyramid.ops import FLOATS, analysis, shape_of
from lapgan_fast.pyramid.programs import Recipe
from lapgan_fast.sums import ordered_sum

PRESETS = ("rife", "rvm", "fba")


def laplacian_loss(
    pred: Tensor,
    target: Tensor,
    levels: int = 5,
    *,
    weights: Sequence[float] | None = None,
    lowpass: bool = True,
    mask: Tensor | None = None,
    filter: str | Filter = "binomial",
    preset: str | None = None,
) -> Tensor:
    """`sum(w * band.abs().mean() for w, band in zip(weights, laplacian_pyramid(pred - target, levels)))`, fused.

    pred and target are [..., H, W]. `weights` has one value for each band, and one for the low-pass unless
    `lowpass` is false. A non-negative `mask` broadcasts to pred, and turns each mean into one weighted by the
    mask's Gaussian level. A preset fixes the weights and filter and leaves out the low-pass. The result is a
    float32 scalar, or float64 for float64 inputs.
    """
    if shape_of(pred, "pred") != shape_of(target, "target"):
        raise ValueError(f"pred and target must have one shape, not {list(pred.shape)} and {list(target.shape)}")
    if pred.dtype not in FLOATS or target.dtype not in FLOATS:
        raise TypeError(f"pred and target must be floating point, not {pred.dtype} and {target.dtype}")
    dtype = torch.promote_types(pred.dtype, target.dtype)
    recipe = _recipe(pred.shape, dtype, levels, None if weights is None else tuple(weights), lowpass, filter, preset)
    masks = _level_masks(recipe, pred, mask, preset)
    if dispatch.transforming() or dispatch.wants_gradient([mask]):
        return _composed(recipe, pred, target, masks)
    # An exported program may be differentiated, whatever its example inputs were.
    keep_signs = dispatch.wants_gradient([pred, target]) or torch.compiler.is_exporting()
    masked = tuple([mask is not None for mask in masks])
    recipe = Recipe("loss_and_signs" if keep_signs else "loss", *recipe[1:6], masked)
    expanded = [mask.expand(*pred.shape[:-2], -1, -1) for mask in masks if mask is not None]
    return run(recipe, choice.forced, [pred, target, *expanded])[0]


@dispatch.cached_when_eager
def _recipe(
    shape: torch.Size,
    dtype: torch.dtype,
    levels: int,
    weights: tuple[float, ...] | None,
    lowpass: bool,
    filter: str | Filter,
    preset: str | None,
) -> Recipe:
    recipe = analysis("laplacian", shape, dtype, levels, None, filter)
    levels = len(recipe.sizes) // 2 - 1
    if preset is not None:
        if preset not in PRESETS:
            raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
        if weights is not None or filter != "binomial":
            raise ValueError("a preset fixes the weights and the filter")
        lowpass = False
        weights = tuple([1 if preset == "rife" else 2**i / (levels if preset == "rvm" else 1) for i in range(levels)])
    terms = levels + bool(lowpass)
    if terms == 0:
        raise ValueError("with levels=0 and no low-pass, the loss has no terms")
    weights = (1.0,) * terms if weights is None else tuple([float(weight) for weight in weights])
    if len(weights) != terms or not all([math.isfinite(weight) for weight in weights]):
        raise ValueError(f"weights must be {terms} finite values, for {levels} bands and lowpass={lowpass}: {weights}")
    if preset == "rvm":
        if min(shape[-2], shape[-1]) < 2**levels:
            raise ValueError(f"the rvm preset needs sides of at least {2**levels}, not {list(shape[-2:])}")
        sizes = tuple([side // 2**level for level in range(levels + 1) for side in shape[-2:]])
        recipe = recipe._replace(filter=CROPPING, taps=(), sizes=sizes)
    return recipe._replace(weights=weights)


def _level_masks(recipe: Recipe, pred: Tensor, mask: Tensor | None, preset: str | None) -> list[Tensor | None]:
    """For each term, None for a plain mean, or the weight [..., h, w] of each element in its sum."""
    terms, real = len(recipe.weights), real_type(recipe.dtype)
    levels: list[Tensor | None] = [None] * terms
    if mask is None and preset != "rvm":
        return levels
    if mask is not None:
        if mask.ndim > pred.ndim or any(
            [m != 1 and m != p for m, p in zip(reversed(mask.shape), reversed(pred.shape))]
        ):
            raise ValueError(f"mask of shape {list(mask.shape)} does not broadcast to {list(pred.shape)}")
        mask = mask.to(real).expand(*mask.shape[:-2], *pred.shape[-2:])
        if preset == "fba":
            levels = [mask[..., :: 2**level, :: 2**level] for level in range(terms)]
        else:
            reduction = Recipe("gaussian", recipe.filter, recipe.taps, recipe.sizes[: 2 * terms], real)
            coarser = run(reduction, choice.forced, [mask]) if terms > 1 else []
            levels = [mask, *[level.clamp(min=0) for level in coarser]]  # Negative taps can undershoot.
    result: list[Tensor | None] = []
    for level, weight in enumerate(levels):
        height, width = recipe.size(level)
        if preset == "rvm" and (height % 2 or width % 2):
            kept = pred.new_ones((height - height % 2, width - width % 2), dtype=real)
            weight = pad(kept, (0, width % 2, 0, height % 2)) * (1 if weight is None else weight)
        if weight is not None:
            repeats = 1 if preset == "fba" else math.prod(pred.shape[:-2]) // max(math.prod(weight.shape[:-2]), 1)
            total = ordered_sum(weight.flatten(), 0) * repeats
            weight = weight / torch.where(total == 0, 1, total)
        result.append(weight)
    return result


def _composed(recipe: Recipe, pred: Tensor, target: Tensor, masks: list[Tensor | None]) -> Tensor:
    """The same loss from the linear ops, for torch.func and for masks that need gradients."""
    real = real_type(recipe.dtype)
    bands: Sequence[Tensor] = [pred.to(real) - target.to(real)]
    if len(recipe.sizes) > 2:
        bands = run(Recipe("laplacian", recipe.filter, recipe.taps, recipe.sizes, real), choice.forced, bands)
    terms = [
        weight * (band.abs().sum() / max(band.numel(), 1) if mask is None else (mask * band.abs()).sum())
        for weight, band, mask in zip(recipe.weights, bands, masks)
    ]
    return sum(terms[1:], terms[0])
