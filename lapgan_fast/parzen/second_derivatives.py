"""The backward pass of `moments.gradients`, which gives second and higher derivatives of the Parzen sum.

It lists the pairs that matter, writes their gradients as a plain formula, and lets torch.func differentiate that.
"""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lapgan_fast import torch_private
from lapgan_fast.parzen import moments
from lapgan_fast.parzen.engine import Sums

# The tensors that the gradients depend on, in the order of `backward`. Each has the dimension along which a pair
# indexes it, and says whether the index is the pair's query or its sample.
_OPERANDS = {
    "grad_total": (1, "query"),
    "grad_displacement": (0, "query"),
    "x": (0, "query"),
    "y": (0, "sample"),
    "query_precision": (1, "query"),
    "sample_precision": (0, "sample"),
    "log_weight": (0, "sample"),
}


def backward(
    sums: Sums, operands: Sequence[Tensor | None], grad_outputs: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Return a gradient for each of `_OPERANDS` that is needed, given one for each field of `moments.Inputs`."""
    inputs = _by_name(_OPERANDS, operands)
    cotangents = _by_name(moments.Inputs._fields, grad_outputs)
    needed_names = [name for name, need in zip(_OPERANDS, needed) if need]
    results = {name: torch.zeros_like(inputs[name], dtype=torch.float64) for name in needed_names}
    with torch_private.without_func_transforms(), torch.no_grad():
        pieces = list(moments.listed_pairs(sums))
    for i, j in pieces:
        indices = {"query": i, "sample": j}
        formula = functools.partial(_pair_gradients, sums.peak[:, i], list(cotangents))
        _, pull_back, *_ = torch.func.vjp(formula, _gathered(inputs, indices))
        (per_pair,) = pull_back(_gathered(cotangents, indices))
        for name, result in results.items():
            dimension, side = _OPERANDS[name]
            index = indices[side].to(result.device)
            added = per_pair[name].movedim(dimension, 0).to(result.device)
            # On a GPU, index_add_ would use atomics, and its bits would vary between runs.
            result.movedim(dimension, 0).index_put_((index,), added, accumulate=True)
    return [results[name].to(inputs[name].dtype) if name in results else None for name in _OPERANDS]


def _pair_gradients(peak: Tensor, wanted: Sequence[str], gathered: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return each pair's own part of the first derivatives that are wanted."""

    def loss(variables: dict[str, Tensor]) -> Tensor:
        values = gathered | variables
        difference = values["y"] - values["x"]
        scaled_distance = values.get("sample_precision", 1) * difference.square().sum(1)
        terms = values.get("log_weight", 0) - values["query_precision"] * scaled_distance
        grad_shares = values["grad_total"]
        if "grad_displacement" in values:
            grad_shares = grad_shares + (values["grad_displacement"] * difference).sum(1)
        return ((terms - peak).exp() * grad_shares).sum()

    return torch.func.grad(loss)({name: gathered[name] for name in wanted})


def _gathered(tensors: dict[str, Tensor], indices: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return each tensor's entries for each pair, in float64 on the queries' device."""
    gathered = {}
    for name, tensor in tensors.items():
        dimension, side = _OPERANDS[name]
        entries = tensor.index_select(dimension, indices[side].to(tensor.device))
        gathered[name] = entries.to(indices[side].device, torch.float64)
    return gathered


def _by_name(names: Iterable[str], tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in zip(names, tensors) if tensor is not None}
