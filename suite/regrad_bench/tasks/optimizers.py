"""The optimizers that a recipe can name, and their schedules."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from regrad_bench.records import Recipe

MOMENTUM = 0.9
WARM_UP = 0.1  # of AdamW's steps

Groups = list[dict[str, Any]]


def sgd(groups: Groups) -> Optimizer:
    return torch.optim.SGD(groups, momentum=MOMENTUM)


def adamw(groups: Groups) -> Optimizer:
    """Biases and the scales of norms do not decay."""
    apart = []
    for group in groups:
        matrices = [each for each in group["params"] if each.ndim > 1]
        vectors = [each for each in group["params"] if each.ndim <= 1]
        apart += [group | {"params": matrices}, group | {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(apart, fused=True)


def adam(groups: Groups) -> Optimizer:
    """Adam. A weight with a row-sparse gradient is handed to SparseAdam, which skips the rest."""
    optimizer = torch.optim.Adam(groups, fused=True)
    by_rows: dict[nn.Parameter, Optimizer] = {}

    def step_sparse(*_: object) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    if parameter not in by_rows:
                        by_rows[parameter] = torch.optim.SparseAdam([parameter])
                        # Its constructor refuses 0.
                        by_rows[parameter].param_groups[0]["lr"] = group["lr"]
                    by_rows[parameter].step()
                    parameter.grad = None

    optimizer.register_step_pre_hook(step_sparse)
    return optimizer


def one_cycle(optimizer: Optimizer, steps: int) -> lr_scheduler.LRScheduler:
    peaks = [group["peak_lr"] for group in optimizer.param_groups]
    return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=steps, cycle_momentum=False)


def warm_up_and_decay(optimizer: Optimizer, steps: int) -> lr_scheduler.LRScheduler:
    """Both are linear, and the step after the last would have a rate of 0."""
    rising = math.ceil(WARM_UP * steps)
    return lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / rising, (steps - done) / (steps - rising + 1))
    )


def constant(optimizer: Optimizer, steps: int) -> lr_scheduler.LRScheduler:
    return lr_scheduler.ConstantLR(optimizer, factor=1)


class OptimizerKind(NamedTuple):
    build: Callable[[Groups], Optimizer]
    schedule: Callable[[Optimizer, int], lr_scheduler.LRScheduler]
    weight_decay: float


OPTIMIZERS = {
    "sgd": OptimizerKind(sgd, one_cycle, weight_decay=5e-4),
    "adamw": OptimizerKind(adamw, warm_up_and_decay, weight_decay=0.01),
    "adam": OptimizerKind(adam, constant, weight_decay=0),
}
ADAMW_RATE = 1e-3  # the usual rate of the others would make it diverge


def build_optimizer(
    model: nn.Module, recipe: Recipe, head: Collection[str] = (), rate_factor: float = 1
) -> Optimizer:
    """`head` names the parameters that learn at the recipe's `head_lr`."""
    kind = OPTIMIZERS[recipe.optimizer]
    decay = kind.weight_decay if recipe.weight_decay is None else recipe.weight_decay
    by_rate: dict[float, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        rate = recipe.head_lr if recipe.head_lr and name in head else recipe.lr
        by_rate.setdefault(rate_factor * rate, []).append(parameter)
    return kind.build(
        [
            {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay}
            for rate, parameters in by_rate.items()
        ]
    )
