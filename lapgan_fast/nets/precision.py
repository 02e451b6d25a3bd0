"""What the nets compute in, and on which kernels. Training and sampling both ask here."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from lapgan_fast import torch_private
from lapgan_fast.nets import default, native

NATIVE_NETS = (
    default.CompactGenerator,
    default.DetailGenerator,
    default.CompactDiscriminator,
    default.PatchDiscriminator,
)


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    """Resolve the setting. "auto" takes bfloat16 only where the hardware has it, since it is slow elsewhere."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch answers for the current GPU.
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch_private.cpu_has_bfloat16()


def runs_natively(net: nn.Module) -> bool:
    """Whether the net's layers can run on the native core."""
    if type(net) not in NATIVE_NETS:
        return False
    weight = next(net.parameters())
    return weight.is_cpu and weight.dtype == torch.float32


def arithmetic(
    natively: bool, bfloat16: bool, device: torch.device, threads: int, batches: int = 1
) -> AbstractContextManager[Any]:
    """Return the context to call a net in. Only native layers can take several `batches` in one call."""
    if natively:
        return native.enabled(native.Options(bfloat16, threads, batches))
    return torch.autocast(device.type, torch.bfloat16, enabled=bfloat16)
