"""The optimisers that settings can name, and their state as flat tensors for a checkpoint."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from lapgan_fast.config import LevelSettings

# The schedule of SGD in Denton et al. 2015.
_RATE_DIVISOR_PER_EPOCH = 1 + 4e-5
_FIRST_MOMENTUM, _MOMENTUM_RISE_PER_EPOCH, _HIGHEST_MOMENTUM = 0.5, 0.0008, 0.8

_ADAM_OPTIONS = ("lr", "eps", "weight_decay", "amsgrad", "maximize", "capturable", "fused")


def paper_schedule(epoch: int, initial_rate: float) -> dict[str, float]:
    """Return the options of torch's SGD for an epoch."""
    momentum = min(_FIRST_MOMENTUM + _MOMENTUM_RISE_PER_EPOCH * epoch, _HIGHEST_MOMENTUM)
    # Torch7, which the authors used, damps the gradient by the momentum. Undamped steps go 2 to 5 times too far.
    return {"lr": initial_rate / _RATE_DIVISOR_PER_EPOCH**epoch, "momentum": momentum, "dampening": momentum}


def build(module: nn.Module, settings: LevelSettings, rate: float) -> torch.optim.Optimizer:
    if settings.optimizer == "adam":
        on_gpu = next(module.parameters()).is_cuda
        return torch.optim.Adam(module.parameters(), lr=rate, betas=settings.betas, fused=True, capturable=on_gpu)
    return torch.optim.SGD(module.parameters(), **paper_schedule(0, rate), fused=True)  # type: ignore[arg-type]


def step_and_clear(optimizer: torch.optim.Optimizer) -> None:
    """Do what `optimizer.step()` and `optimizer.zero_grad()` do.

    Their hooks and checks take longer than a small net's update, so Adam goes through its functional form instead.
    """
    (group,) = optimizer.param_groups
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    states = [optimizer.state[parameter] for parameter in parameters]
    if isinstance(optimizer, torch.optim.Adam) and all(states):  # The first step has made each parameter's state.
        with torch.no_grad():
            adam(
                params=parameters,
                grads=[parameter.grad for parameter in parameters],
                exp_avgs=[state["exp_avg"] for state in states],
                exp_avg_sqs=[state["exp_avg_sq"] for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in _ADAM_OPTIONS},
            )
    else:
        optimizer.step()
    for parameter in parameters:
        parameter.grad = None


def state_of(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Return the optimiser's tensors, under names such as "3.exp_avg", where 3 is the parameter's position."""
    state = optimizer.state_dict()["state"]
    return {f"{number}.{field}": value for number, values in state.items() for field, value in values.items()}


def restore(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    """Load what `state_of` returned."""
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        number, field = key.split(".")
        # A fused optimiser walks memory, so its state must have the parameter's strides.
        parameter = optimizer.param_groups[0]["params"][int(number)]
        if value.shape == parameter.shape:
            value = torch.empty_like(parameter).copy_(value)
        state.setdefault(int(number), {})[field] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
