"""What torch is doing around a call, which decides how much of torch's machinery the call must go through."""

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any, TypeVar, cast

import torch
from torch.autograd import profiler
from torch.compiler import is_compiling

from lapgan_fast import torch_private

F = TypeVar("F", bound=Callable[..., Any])

# Other subclasses, such as FakeTensor and DTensor, may not keep their values at their data pointer.
_ORDINARY = (torch.Tensor, torch.nn.Parameter)

_library = torch.library.Library("lapgan_fast", "DEF")


def register(
    schema: str,
    compute: Callable[..., Any],
    shapes: Callable[..., Any],
    setup_context: Callable[..., Any] | None = None,
    backward: Callable[..., Any] | None = None,
    *,
    synchronises: bool = False,
) -> None:
    """Define torch.ops.lapgan_fast.NAME. `custom_op` would take seconds to import the compiler at the first call.

    `compute` runs the op, and `shapes` returns empty results for the compiler. The next two give it a derivative.
    torch.compile keeps an op that `synchronises` with the GPU out of its CUDA graphs.
    """
    name = _library.define(schema, tags=(torch.Tag.cudagraph_unsafe,) if synchronises else ())
    _library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lapgan_fast::{name}", shapes, lib=_library)
    if backward is not None:
        torch.library.register_autograd(f"lapgan_fast::{name}", backward, setup_context=setup_context, lib=_library)


def transforming() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return torch_private.are_func_transforms_active() or torch_private.is_forward_mode_active()


def untraced(function: F) -> F:
    """Under a transform, keep torch.compile out of the function: it can trace neither its rules nor its kernels."""
    return torch.compiler.disable(function) if transforming() else function


def is_plain(*tensors: Any) -> bool:
    """Whether these are tensors that our kernels can read, with torch neither compiling nor transforming the call."""
    return not (is_compiling() or transforming()) and has_memory(tensors)


def has_memory(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the tensors' memory holds their values, with nothing tracing the call."""
    if torch_private.dispatch_mode_count() or torch_private.is_jit_tracing():
        return False
    for tensor in tensors:
        if type(tensor) not in _ORDINARY or tensor.is_meta or tensor.is_neg() or torch_private.is_zero_tensor(tensor):
            return False
    return True


def wants_gradient(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether autograd would record a call on these tensors."""
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def refuse_forward_mode() -> None:
    """Raise in forward mode. A registered op has no forward derivative, and torch would silently take it for zero."""
    if torch_private.is_forward_mode_active():
        raise NotImplementedError("forward-mode differentiation cannot pass through this lapgan_fast op")


def without_autocast(function: F) -> F:
    """Run a function that chooses its own precision with autocast off, which would round or refuse its operands."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not torch_private.is_any_autocast_enabled():
            return function(*arguments, **keywords)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return function(*arguments, **keywords)

    return cast(F, call)


def profiled(function: F, name: str | None = None) -> F:
    """Show the call in torch.profiler as lapgan_fast::NAME, by default under its own name."""
    name = f"lapgan_fast::{name or function.__qualname__}"

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if is_compiling() or not torch_private.is_profiling():
            return function(*arguments, **keywords)
        with profiler.record_function(name):
            return function(*arguments, **keywords)

    # torch.compile limits the compilations of each code object, so each op gets its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return cast(F, call)


def profiled_as(name: str) -> Callable[[F], F]:
    """Return a decorator that does as `profiled` does, under another name."""
    return functools.partial(profiled, name=name)


def is_value(argument: Any) -> bool:
    """Whether a hashable argument is safe as a cache key. A tensor is not: it can change while its hash stays."""
    if isinstance(argument, tuple):
        return all(map(is_value, argument))
    return (
        argument is None
        or isinstance(argument, (numbers.Real, str, torch.dtype, torch.device))
        or is_dataclass(argument)
    )


def cached_when_eager(function: F) -> F:
    """Cache by the arguments' values, except under torch.compile and torch.export, whose sizes may be symbols."""

    @functools.lru_cache(maxsize=1024, typed=True)
    def cached(*arguments: Any) -> Any:
        if not is_value(arguments):
            raise TypeError  # The cache keeps nothing of a call that raises, and `call` then goes round it.
        return function(*arguments)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if is_compiling():
            return function(*arguments)
        try:
            return cached(*arguments)
        except TypeError:  # Lists and symbolic sizes have no hash. A TypeError of the function's own comes again.
            pass
        return function(*arguments)

    call.cache_clear = cached.cache_clear  # type: ignore[attr-defined]
    return cast(F, call)
