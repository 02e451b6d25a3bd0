"""The Laplacian L1 loss and the variants that other projects paste."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from lapgan_fast import checks, dispatch
from lapgan_fast.backends import choice
from lapgan_fast.pyramid.autograd import run
from lapgan_fast.pyramid.filters import CROPPING, Filter
from lapgan_fast.pyramid.layout import real_type
from lapgan_fast.pyramid.ops import FLOATS, analysis, shape_of
from lapgan_fast.pyramid.programs import Recipe
from lapgan_fast.sums import ordered_total

PRESETS = ("rife", "rvm", "fba")

Weights = Sequence[Tensor | float] | Tensor


def laplacian_loss(
    pred: Tensor,
    target: Tensor,
    levels: int = 5,
    *,
    weights: Weights | None = None,
    lowpass: bool = True,
    mask: Tensor | None = None,
    filter: str | Filter = "binomial",
    preset: str | None = None,
) -> Tensor:
    """`sum(w * band.abs().mean() for w, band in zip(weights, laplacian_pyramid(pred - target, levels)))`, fused.

    pred and target are [..., H, W]. `weights` has one value for each band, and one for the low-pass unless
    `lowpass` is false; tensors among them get gradients. A non-negative `mask` broadcasts to pred. The difference
    counts as zero where the mask is zero, and each mean is weighted by the mask's Gaussian level. A preset fixes
    the weights and filter and leaves out the low-pass. The result is a float32 scalar, or float64 for float64 inputs.
    """
    if shape_of(pred, "pred") != shape_of(target, "target"):
        raise ValueError(f"pred and target must have one shape, not {list(pred.shape)} and {list(target.shape)}")
    if pred.dtype not in FLOATS or target.dtype not in FLOATS:
        raise TypeError(f"pred and target must be floating point, not {pred.dtype} and {target.dtype}")
    dtype = torch.promote_types(pred.dtype, target.dtype)
    constants, variables = _split_weights(weights)
    recipe = _recipe(pred.shape, dtype, levels, constants, lowpass, filter, preset)
    masks = _level_masks(recipe, pred, mask, preset)
    holes = mask is not None and preset != "fba"  # FBA Matting masks only the finished bands.
    if variables or not _can_fuse([mask]):
        return _composed(recipe, pred, target, variables or recipe.weights, masks, holes)
    return _fused(recipe, pred, target, masks, holes)


def _can_fuse(masks: Sequence[Tensor | None]) -> bool:
    return not (dispatch.transforming() or dispatch.wants_gradient(masks))


def _fused(recipe: Recipe, pred: Tensor, target: Tensor, masks: Sequence[Tensor | None], holes: bool) -> Tensor:
    # An exported program may be differentiated, whatever its example inputs were.
    keep_signs = dispatch.wants_gradient([pred, target]) or torch.compiler.is_exporting()
    masked = tuple([mask is not None for mask in masks])
    recipe = Recipe("loss_and_signs" if keep_signs else "loss", *recipe[1:6], masked, holes=holes)
    expanded = [mask.expand(*pred.shape[:-2], -1, -1) for mask in masks if mask is not None]
    return run(recipe, choice.forced, [pred, target, *expanded])[0]


def _split_weights(weights: Weights | None) -> tuple[tuple[float, ...] | None, list[Tensor | float]]:
    """The weights as constants of the fused kernel, or else ones in their place and the weights as variables."""
    if weights is None:
        return None, []
    values = list(weights)
    if any([isinstance(value, Tensor) and value.numel() != 1 for value in values]):
        raise ValueError("weights must be one number for each term")
    if all([_is_constant(value) for value in values]):
        return tuple([float(value) for value in values]), []
    return (1.0,) * len(values), [value.reshape(()) if isinstance(value, Tensor) else value for value in values]


def _is_constant(weight: Tensor | float) -> bool:
    """Whether we can read its value now, without losing a gradient, waiting for a GPU or freezing it into a graph."""
    if is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value  # Too slow to import for eager calls.

        return isinstance(weight, (int, float)) and has_static_value(weight)
    if not isinstance(weight, Tensor):
        return True
    return weight.is_cpu and not (weight.requires_grad or dispatch.transforming()) and dispatch.has_memory([weight])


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
        checks.require_non_negative(mask, "mask")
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
            total = ordered_total(weight) * repeats
            weight = weight / torch.where(total == 0, 1, total)
        result.append(weight)
    return result


def _composed(
    recipe: Recipe, pred: Tensor, target: Tensor, weights: Weights, masks: list[Tensor | None], holes: bool
) -> Tensor:
    """The same loss from the linear ops: for torch.func, and for weights and masks that the kernel cannot take."""
    real = real_type(recipe.dtype)
    difference = pred.to(real) - target.to(real)
    if holes and masks[0] is not None:
        difference = torch.where(masks[0] != 0, difference, 0)
    bands: Sequence[Tensor] = [difference]
    if len(recipe.sizes) > 2:
        bands = run(Recipe("laplacian", recipe.filter, recipe.taps, recipe.sizes, real), choice.forced, bands)
    terms = [(weight * _mean_magnitude(band, mask)).to(real) for weight, band, mask in zip(weights, bands, masks)]
    return sum(terms[1:], terms[0])


def _mean_magnitude(band: Tensor, mask: Tensor | None) -> Tensor:
    """One term of the loss. A mask comes divided by its total."""
    if is_compiling() or not _can_fuse([mask]):
        return ordered_total(band.abs()) / max(band.numel(), 1) if mask is None else ordered_total(mask * band.abs())
    # This is the loss of no levels against zeros, whose kernel makes none of the temporaries that torch would.
    zeros = torch.zeros_like(band[:1]).expand_as(band)
    recipe = _recipe(band.shape, band.dtype, 0, None, True, "binomial", None)
    return _fused(recipe, band, zeros, [mask], holes=False)
