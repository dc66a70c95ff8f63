"""How far a layer's weight gradient is from the dense one. A measurement, not a gate."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regrad.core.layers import bias_parameters, select_layers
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
    sums = torch.zeros(3, dtype=torch.float64)
    for pair in pairs:  # one at a time, since two whole models in float64 are slow to allocate
        found, true = (widened(_flat(grad)) for grad in pair)
        sums += torch.stack([found @ true, found @ found, true @ true]).cpu()
    product, our_square, true_square = sums.tolist()
    if not (true_square and sums.isfinite().all()):
        return None
    return product / math.sqrt(our_square) / math.sqrt(true_square) if our_square else 0.0


def weight_gradient(layer: nn.Module) -> Tensor | None:
    """The gradients of all the layer's parameters but its bias, as one vector."""
    biases = bias_parameters(layer)
    parts = [_flat(p.grad) for p in layer.parameters() if p not in biases and p.grad is not None]
    return torch.cat(parts) if parts else None


def _flat(grad: Tensor) -> Tensor:
    """A complex number counts as two real ones."""
    grad = grad.to_dense()
    return (torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad).flatten()


def distance(ours: Tensor | None, dense: Tensor | None, alternating: Tensor | None) -> Distance:
    if ours is None or dense is None or ours.shape != dense.shape:
        return Distance()
    ours, dense = widened(ours), widened(dense)
    our_size, size, error = (float(each.norm()) for each in (ours, dense, ours - dense))
    if not (size and math.isfinite(error)):
        return Distance()
    return Distance(
        cosine=float(ours @ dense / (our_size * size)) if our_size else 0.0,
        relative_error=error / size,
        added_variance=error**2,
        batch_variance=None if alternating is None else float(widened(alternating).norm()) ** 2,
    )
