"""The optimizers that a recipe can name, and their schedules."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4


def sgd(model: nn.Module, lr: float) -> Optimizer:
    return torch.optim.SGD(model.parameters(), lr, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY)


def adam(model: nn.Module, lr: float) -> Optimizer:
    """Adam. A weight with a row-sparse gradient is handed to SparseAdam, which skips the rest."""
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    by_rows: dict[nn.Parameter, Optimizer] = {}

    def step_sparse(*_: object) -> None:
        for parameter in optimizer.param_groups[0]["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                if parameter not in by_rows:
                    by_rows[parameter] = torch.optim.SparseAdam([parameter])
                    by_rows[parameter].param_groups[0]["lr"] = lr  # its constructor refuses 0
                by_rows[parameter].step()
                parameter.grad = None

    optimizer.register_step_pre_hook(step_sparse)
    return optimizer


OPTIMIZERS: dict[str, Callable[[nn.Module, float], Optimizer]] = {"sgd": sgd, "adam": adam}


def rate_schedule(optimizer: Optimizer, lr: float, steps: int) -> lr_scheduler.LRScheduler:
    if isinstance(optimizer, torch.optim.SGD):
        return lr_scheduler.OneCycleLR(optimizer, lr, total_steps=steps, cycle_momentum=False)
    return lr_scheduler.ConstantLR(optimizer, factor=1)
