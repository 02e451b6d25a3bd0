"""Checks of a tensor's values that also work under torch.compile and torch.func, and need not wait for a GPU."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lapgan_fast import dispatch, torch_private


def require(condition: Tensor, message: str, *, wait: bool = True) -> None:
    """Raise a ValueError unless the scalar `condition` is true.

    In a traced graph, and on a GPU unless we `wait` for it, the check is queued with the other work instead. Its
    failure then comes as a RuntimeError, from a later call.
    """
    if dispatch.transforming():
        dispatch.untraced(_require_of_all)(condition, message, wait)
    elif is_compiling() or not dispatch.has_memory([condition]) or not (wait or condition.is_cpu):
        torch_private.assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def _require_of_all(condition: Tensor, message: str, wait: bool) -> None:
    """Do as `require` does under a torch.func transform, where vmap has a condition for each member of its batch."""
    with torch_private.without_func_transforms():
        condition = torch.func.debug_unwrap(condition).all()
        if not (wait or condition.is_cpu):
            torch_private.assert_async(condition, message)
        elif not condition:
            raise ValueError(message)


def require_non_negative(weights: Tensor, name: str) -> None:
    """Require the mask or the weights called `name` to be finite and not negative, without waiting for a GPU."""
    if not weights.dtype.is_signed or not weights.numel():
        return
    values = weights.detach()
    # ONNX cannot take the form that reads the values only once.
    lowest, highest = (values.min(), values.max()) if is_compiling() else torch.aminmax(values)
    message = f"{name} must be finite and not negative"
    if not (values.is_cpu and dispatch.is_plain(values)):
        require((lowest >= 0) & (highest < torch.inf), message, wait=False)
    elif not (lowest.item() >= 0 and highest.item() < torch.inf):  # Comparing numbers is much faster than tensors.
        raise ValueError(message)
