"""How far a layer's weight gradient is from the dense one. A measurement, not a gate."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regrad.core.layers import select_layers
from regrad.verification.operands import widened


class Distance(NamedTuple):
    cosine: float | None = None
    relative_error: float | None = None
    added_variance: float | None = None
    batch_variance: float | None = None


class Step(NamedTuple):
    """What one forward and backward pass gave."""

    outputs: list[Tensor]
    by_layer: dict[str, Tensor | None]
    by_parameter: list[Tensor | None]

    @staticmethod
    def of(model: nn.Module, layers: Iterable[str], outputs: list[Tensor]) -> "Step":
        chosen = select_layers(model, list(layers))
        by_layer = {name: weight_gradient(layer) for name, layer in chosen.items()}
        grads = [
            p.grad if p.grad is None else p.grad.to_dense().clone() for p in model.parameters()
        ]
        return Step(outputs, by_layer, grads)


def whole_cosine(ours: Step, dense: Step) -> float | None:
    """Over all parameters. A gradient that the rule has stopped counts as zero."""
    pairs = [
        (torch.zeros_like(true) if found is None else found, true)
        for found, true in zip(ours.by_parameter, dense.by_parameter, strict=True)
        if true is not None
    ]
    if not pairs:
        return None
    found, true = (
        torch.cat([g.flatten().cpu() for g in side]) for side in zip(*pairs, strict=True)
    )
    return distance(found, true, None).cosine


def weight_gradient(layer: nn.Module) -> Tensor | None:
    """The gradients of all the layer's parameters but its bias, as one vector."""
    named = layer.named_parameters()
    grads = [p.grad for name, p in named if name != "bias" and p.grad is not None]
    parts = [grad.to_dense().flatten() for grad in grads]
    return torch.cat(parts) if parts else None


def distance(ours: Tensor | None, dense: Tensor | None, alternating: Tensor | None) -> Distance:
    if ours is None or dense is None or ours.shape != dense.shape:
        return Distance()
    ours, dense = widened(ours), widened(dense)
    if not (dense.any() and ours.isfinite().all() and dense.isfinite().all()):
        return Distance()
    error = float((ours - dense).norm())
    return Distance(
        cosine=float(ours @ dense / (ours.norm() * dense.norm())) if ours.any() else 0.0,
        relative_error=error / float(dense.norm()),
        added_variance=error**2,
        batch_variance=None if alternating is None else float(widened(alternating).norm()) ** 2,
    )
