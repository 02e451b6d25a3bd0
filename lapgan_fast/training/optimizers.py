"""The optimisers that settings can name, and their state as flat tensors for a checkpoint."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from lapgan_fast.config import LevelSettings


def paper_schedule(epoch: int, learning_rate: float) -> dict[str, float]:
    """SGD's settings in an epoch. Torch7 damps the gradient by the momentum; undamped steps go 2 to 5 times too far."""
    momentum = min(0.5 + 0.0008 * epoch, 0.8)
    return {"lr": learning_rate / (1 + 4e-5) ** epoch, "momentum": momentum, "dampening": momentum}


def build(module: nn.Module, settings: LevelSettings, rate: float) -> torch.optim.Optimizer:
    if settings.optimizer == "adam":
        on_gpu = next(module.parameters()).is_cuda
        return torch.optim.Adam(module.parameters(), rate, settings.betas, fused=True, capturable=on_gpu)
    return torch.optim.SGD(module.parameters(), **paper_schedule(0, rate), fused=True)  # type: ignore[arg-type]


def step_and_clear(optimizer: torch.optim.Optimizer) -> None:
    """`step()` and `zero_grad()`. Their hooks and checks take longer than a small net's update, so Adam's skip them."""
    (group,) = optimizer.param_groups
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    states = [optimizer.state[parameter] for parameter in parameters]
    if isinstance(optimizer, torch.optim.Adam) and all(states):  # The first step has made each parameter's state.
        means, squares, steps = ([state[field] for state in states] for field in ("exp_avg", "exp_avg_sq", "step"))
        options = {
            key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "capturable", "fused")
        }
        gradients, (beta1, beta2) = [parameter.grad for parameter in parameters], group["betas"]
        with torch.no_grad():
            adam(parameters, gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, **options)
    else:
        optimizer.step()
    for parameter in parameters:
        parameter.grad = None


def state_of(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """By names such as "3.exp_avg", where 3 is the parameter's position."""
    state = optimizer.state_dict()["state"]
    return {f"{number}.{field}": value for number, values in state.items() for field, value in values.items()}


def restore(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        number, field = key.split(".")
        # A fused optimiser walks memory, so its state must have the parameter's strides.
        parameter = optimizer.param_groups[0]["params"][int(number)]
        like = torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value
        state.setdefault(int(number), {})[field] = like
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
