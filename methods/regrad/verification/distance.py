"""How far a layer's weight gradient is from the dense one. A measurement, not a gate."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Distance(NamedTuple):
    cosine: float | None = None
    relative_error: float | None = None
    added_variance: float | None = None
    batch_variance: float | None = None


def weight_gradient(layer: nn.Module) -> Tensor | None:
    """The gradients of all the layer's parameters but its bias, as one vector."""
    named = layer.named_parameters()
    parts = [p.grad.flatten() for name, p in named if name != "bias" and p.grad is not None]
    return torch.cat(parts) if parts else None


def alternate_signs(output: Tensor) -> Tensor:
    """The same values, with the gradient of every second example negated.

    The batch's mean cancels in the resulting weight gradient, whose squared norm so estimates the
    variance of that gradient between batches.
    """
    if output.dim() == 0 or not output.requires_grad:
        return output
    signs = 1 - 2 * (torch.arange(len(output), device=output.device) % 2)
    output = output.clone()
    output.register_hook(lambda grad: grad * signs.view(-1, *[1] * (grad.dim() - 1)))
    return output


def distance(ours: Tensor | None, dense: Tensor | None, alternating: Tensor | None) -> Distance:
    if ours is None or dense is None or ours.shape != dense.shape:
        return Distance()
    ours, dense = ours.double(), dense.double()
    if not (dense.any() and ours.isfinite().all() and dense.isfinite().all()):
        return Distance()
    error = float((ours - dense).norm())
    return Distance(
        cosine=float(ours @ dense / (ours.norm() * dense.norm())) if ours.any() else 0.0,
        relative_error=error / float(dense.norm()),
        added_variance=error**2,
        batch_variance=None if alternating is None else float(alternating.double().norm()) ** 2,
    )
