"""The Laplacian loss and presets for the variants of it that other projects use."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import checks, dispatch
from lapgan_fast.backends import choice
from lapgan_fast.pyramid import arrays, dtypes, plain_loss
from lapgan_fast.pyramid.arrays import Array
from lapgan_fast.pyramid.autograd import can_fuse, composed_loss, run
from lapgan_fast.pyramid.axes import Dims
from lapgan_fast.pyramid.execute import cache_of_executables
from lapgan_fast.pyramid.filters import CROPPING, Filter
from lapgan_fast.pyramid.layout import Spec
from lapgan_fast.pyramid.ops import pyramid_recipe
from lapgan_fast.pyramid.programs import NORMS, Recipe
from lapgan_fast.sums import ordered_total

Weights = Sequence[Tensor | float] | Tensor

REDUCTIONS = ("mean", "none")
# Below this, the square of Charbonnier's epsilon is not a normal float32, and the slope at zero could be 0 / 0.
_SMALLEST_EPSILON = 1e-18


class Preset(NamedTuple):
    """How another project's loss differs from ours. All use the binomial filter and leave out the low-pass."""

    doubles: bool = False  # Each band has twice the weight of the next finer one.
    averaged: bool = False  # The bands' terms are averaged, not summed.
    crops: bool = False  # An odd level loses its last row or column.
    # The mask applies only to the finished bands, keeps every second pixel per level, and is counted once, however
    # many channels it serves.
    masks_bands: bool = False


PRESETS = {
    "rife": Preset(),
    "rvm": Preset(doubles=True, averaged=True, crops=True),
    "fba": Preset(doubles=True, masks_bands=True),
}


@dispatch.profiled
def laplacian_loss(
    pred: Array,
    target: Array,
    levels: int = 5,
    *,
    weights: Weights | None = None,
    lowpass: bool = True,
    mask: Array | None = None,
    norm: str = "l1",
    epsilon: float = 1e-3,
    reduction: str = "mean",
    dims: Dims = None,
    filter: str | Filter = "binomial",
    preset: str | None = None,
) -> Array:
    """Return the difference between two images, summed over the levels of a Laplacian pyramid.

    By default it is `sum(band.abs().mean() for band in laplacian_pyramid(pred - target, levels))`, computed without
    storing the bands. Both `pred` and `target` get gradients.

    - `pred`, `target`: floating-point tensors or NumPy arrays `[..., H, W]` of one shape.
    - `levels`: the number of bands.
    - `weights`: a factor for each band, from fine to coarse, and one for the low-pass if it counts. The default is all
      ones. They may be numbers, tensors or one tensor, and tensors get gradients.
    - `lowpass`: whether the low-pass is a term too. Without it, a constant offset costs nothing.
    - `mask`: finite, non-negative weights that broadcast to `pred`. The difference counts as zero where the mask is
      zero, and each mean is weighted by the same level of the mask's Gaussian pyramid.
    - `norm`: what is averaged. `"l1"` is `abs(band)`, `"l2"` is `band**2`, and `"charbonnier"` is
      `sqrt(band**2 + epsilon**2)`.
    - `epsilon`: the constant of `"charbonnier"`, at least 1e-18.
    - `reduction`: `"mean"` for one loss, or `"none"` for the loss of each item along the first dimension.
    - `dims`, `filter`: as for `pyr_down`.
    - `preset`: `"rife"`, `"rvm"` or `"fba"`, for the loss of RIFE, of Robust Video Matting or of MGMatting. A preset
      fixes the weights and the filter, and leaves out the low-pass.

    Returns a scalar, or `[B]` with `reduction="none"`. It is float32, or float64 if an image is float64.
    """
    constant_weights, variable_weights = (None, []) if weights is None else _split_weights(weights)
    options = (levels, constant_weights, lowpass, norm, epsilon, reduction, dims, filter, preset)
    if (
        mask is None
        and not variable_weights
        and dispatch.is_plain(pred, target)
        and dispatch.wants_gradient((pred, target))
    ):
        pred_spec = (pred.shape, pred.stride(), pred.dtype, pred.device)
        target_spec = (target.shape, target.stride(), target.dtype, target.device)
        if plain := _plain_loss(choice.override, pred_spec, target_spec, *options):
            return plain_loss.apply(plain, pred, target)

    returns_tensor = isinstance(pred, Tensor)
    pred = arrays.image(pred, dims, "pred")
    target = arrays.tensor(target, "target")
    if pred.shape != target.shape:
        raise ValueError(f"pred and target must have one shape, not {list(pred.shape)} and {list(target.shape)}")
    recipe = _loss_recipe(pred.shape, pred.dtype, target.dtype, *options)
    masks: list[Tensor] = []
    if mask is not None or recipe.filter == CROPPING:
        recipe, masks = _with_masks(recipe, pred, mask, Preset() if preset is None else PRESETS[preset])
    if variable_weights or not can_fuse(masks):
        loss = composed_loss(recipe, choice.override, [pred, target, *masks], variable_weights or recipe.weights)
    else:
        # Slopes are kept only for a gradient. An exported program may be asked for one, whatever its examples were.
        if not (dispatch.wants_gradient([pred, target]) or torch.compiler.is_exporting()):
            recipe = recipe.changed(kind="loss")
        loss = run(recipe, choice.override, [pred, target, *masks])[0]
    return loss if returns_tensor else loss.numpy()[()]


class LaplacianLoss(torch.nn.Module):
    """`laplacian_loss` as a module, which keeps its options and is called as `loss(pred, target)`.

    The arguments are those of `laplacian_loss`. `weights` are numbers, one tensor or one `nn.Parameter`, which the
    module then learns. A plain tensor given as `weights` or `mask` becomes a buffer, and so moves with the module.
    """

    def __init__(
        self,
        levels: int = 5,
        *,
        weights: Weights | None = None,
        lowpass: bool = True,
        mask: Tensor | None = None,
        norm: str = "l1",
        epsilon: float = 1e-3,
        reduction: str = "mean",
        dims: Dims = None,
        filter: str | Filter = "binomial",
        preset: str | None = None,
    ) -> None:
        super().__init__()
        self.levels = levels
        self.lowpass = lowpass
        self.norm = norm
        self.epsilon = epsilon
        self.reduction = reduction
        self.dims = dims
        self.filter = filter
        self.preset = preset
        if isinstance(weights, (list, tuple)) and any(isinstance(weight, Tensor) for weight in weights):
            raise TypeError("a module's weights are numbers, one tensor or one Parameter; stack them into one")
        self.weights = _as_state(weights)
        self.mask = _as_state(mask)

    def forward(self, pred: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the loss between `pred` and `target`, both `[..., H, W]`, as `laplacian_loss` does.

        A `mask` given here replaces the module's own for this call.
        """
        return laplacian_loss(
            pred,
            target,
            self.levels,
            weights=self.weights,
            lowpass=self.lowpass,
            mask=self.mask if mask is None else mask,
            norm=self.norm,
            epsilon=self.epsilon,
            reduction=self.reduction,
            dims=self.dims,
            filter=self.filter,
            preset=self.preset,
        )

    def extra_repr(self) -> str:
        return f"levels={self.levels}, norm={self.norm!r}, reduction={self.reduction!r}, preset={self.preset!r}"


def _as_state(value: Any) -> Any:
    """Wrap a plain tensor as a buffer, so that it moves with its module. Return anything else as it is."""
    return torch.nn.Buffer(value) if isinstance(value, Tensor) and not value.requires_grad else value


def _split_weights(weights: Weights) -> tuple[tuple[float, ...] | None, list[Tensor | float]]:
    """Return the weights for the recipe, and the weights that torch must apply.

    If all are constants, they go in the recipe and the second result is empty. Otherwise the recipe gets ones.
    """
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


@cache_of_executables
def _plain_loss(
    backend_override: str, pred_spec: tuple[Any, ...], target_spec: tuple[Any, ...], *options: Any
) -> plain_loss.PlainLoss | None:
    pred, target = Spec(*pred_spec), Spec(*target_spec)
    if pred.shape != target.shape or not dispatch.is_value(options):  # What cannot be cached is not worth preparing.
        return None
    recipe = _loss_recipe(pred.shape, pred.dtype, target.dtype, *options)
    return None if recipe.filter == CROPPING else plain_loss.prepare(recipe, backend_override, [pred, target])


@dispatch.cached_when_eager
def _loss_recipe(
    shape: tuple[int, ...],
    pred_type: torch.dtype,
    target_type: torch.dtype,
    levels: int,
    weights: tuple[float, ...] | None,
    lowpass: bool,
    norm: str,
    epsilon: float,
    reduction: str,
    dims: Dims,
    filter: str | Filter,
    preset: str | None,
) -> Recipe:
    """Check the loss's arguments, and return the recipe that keeps its slopes and has no masks."""
    if pred_type not in dtypes.FLOATS or target_type not in dtypes.FLOATS:
        raise TypeError(f"pred and target must be floating point, not {pred_type} and {target_type}")
    _check_choice("norm", norm, list(NORMS))
    _check_choice("reduction", reduction, REDUCTIONS)
    if norm == "charbonnier" and not _SMALLEST_EPSILON <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and at least {_SMALLEST_EPSILON}, not {epsilon}")
    recipe = pyramid_recipe("laplacian", shape, torch.promote_types(pred_type, target_type), levels, None, dims, filter)
    if reduction == "none" and -len(shape) in recipe.dims:
        raise ValueError(
            f'`reduction="none"` needs a batch as the first dimension, but that of {list(shape)} is filtered'
        )
    if preset is not None:
        _check_choice("preset", preset, list(PRESETS))
        if weights is not None or filter != "binomial":
            raise ValueError("a preset fixes the weights and the filter")
        recipe = _with_preset(recipe, preset)
        lowpass = False
        weights = recipe.weights
    terms = recipe.depth + bool(lowpass)
    if terms == 0:
        raise ValueError("with levels=0 and no low-pass, the loss has no terms")
    weights = (1.0,) * terms if weights is None else tuple([float(weight) for weight in weights])
    if len(weights) != terms or not all([math.isfinite(weight) for weight in weights]):
        raise ValueError(f"weights must be {terms} finite values, for {levels} bands and lowpass={lowpass}: {weights}")
    return recipe.changed(
        kind="loss_and_signs",
        weights=weights,
        masked=(False,) * terms,
        norm=norm,
        epsilon=float(epsilon) if norm == "charbonnier" else 0.0,
        per_item=reduction == "none",
    )


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _with_preset(recipe: Recipe, name: str) -> Recipe:
    preset = PRESETS[name]
    bands = recipe.depth
    size = recipe.size(0)
    growth = 2 if preset.doubles else 1
    divisor = bands if preset.averaged else 1
    weights = tuple([growth**level / divisor for level in range(bands)])
    if not preset.crops:
        return recipe.changed(weights=weights)
    if any([side < 2**bands for side in size]):
        raise ValueError(f"the {name} preset needs sides of at least {2**bands}, not {list(size)}")
    sizes = tuple([side // 2**level for level in range(bands + 1) for side in size])
    return recipe.changed(weights=weights, filter=CROPPING, taps=(), sizes=sizes)


def _with_masks(recipe: Recipe, pred: Tensor, mask: Array | None, preset: Preset) -> tuple[Recipe, list[Tensor]]:
    """Return the recipe with its masks noted, and a mask for each term that is not a plain mean.

    Each mask has its band's shape and is divided by its total, so that a masked sum is a weighted mean.
    """
    level_masks: Sequence[Tensor | None] = [None] * len(recipe.weights)
    if mask is not None:
        finest = _checked_mask(recipe, arrays.tensor(mask, "mask"), pred)
        level_masks = _mask_levels(recipe, finest, preset)
    masked = []
    masks = []
    for level, level_mask in enumerate(level_masks):
        if preset.crops:
            level_mask = _without_odd_ends(recipe, level, level_mask, pred)
        masked.append(level_mask is not None)
        if level_mask is not None:
            masks.append(_normalised(recipe, level_mask, recipe.shape(pred.shape, level), preset))
    holes = mask is not None and not preset.masks_bands
    return recipe.changed(masked=tuple(masked), holes=holes), masks


def _normalised(recipe: Recipe, mask: Tensor, shape: Sequence[int], preset: Preset) -> Tensor:
    """Divide a mask by its total, or by each item's, and expand it to its band's shape. A mask of zeros stays zero."""
    total = ordered_total(mask, recipe.per_item)
    if not preset.masks_bands:  # Each value counts once for each element that it is broadcast to.
        first_summed = int(recipe.per_item)
        copies = math.prod(shape[first_summed:]) // max(math.prod(mask.shape[first_summed:]), 1)
        total = total * copies
    total = torch.where(total == 0, 1, total).view(-1, *[1] * (len(shape) - 1))
    return (mask / total).expand(shape)


def _checked_mask(recipe: Recipe, mask: Tensor, pred: Tensor) -> Tensor:
    """Check the user's mask, and return it with as many dimensions as pred and pred's sides along the filtered axes."""
    if mask.ndim > pred.ndim or any([m != 1 and m != p for m, p in zip(reversed(mask.shape), reversed(pred.shape))]):
        raise ValueError(f"mask of shape {list(mask.shape)} does not broadcast to {list(pred.shape)}")
    checks.require_non_negative(mask, "mask")
    shape = [1] * (pred.ndim - mask.ndim) + list(mask.shape)
    return mask.to(dtypes.compute_dtype_for(recipe.dtype)).expand(recipe.shape(shape, 0))


def _mask_levels(recipe: Recipe, mask: Tensor, preset: Preset) -> list[Tensor]:
    """Return the mask at the level of each term of the loss."""
    depth = len(recipe.weights) - 1
    levels = [mask]
    if preset.masks_bands:
        every_second = tuple([slice(None, None, 2 if dim in recipe.dims else 1) for dim in range(-mask.ndim, 0)])
        for _ in range(depth):
            levels.append(levels[-1][every_second])
    elif depth:
        coarser = run(recipe.linear("gaussian", mask.dtype, depth), choice.override, levels)
        levels += [level.clamp(min=0) for level in coarser]  # Negative taps can undershoot.
    return levels


def _without_odd_ends(recipe: Recipe, level: int, mask: Tensor | None, pred: Tensor) -> Tensor | None:
    """Return the mask of a level with zeros in an odd last row or column. None stands for a mask of ones."""
    size = recipe.size(level)
    if not any([side % 2 for side in size]):
        return mask
    if mask is None:
        mask = pred.new_ones(recipe.shape([1] * pred.ndim, level), dtype=dtypes.compute_dtype_for(recipe.dtype))
    for dim, side in zip(recipe.dims, size):
        kept = torch.arange(side, device=pred.device) < side - side % 2
        mask = mask * kept.view(-1, *[1] * (-1 - dim))
    return mask
