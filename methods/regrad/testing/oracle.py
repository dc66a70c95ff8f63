"""The rules written again, by sorting and bisection, with gradients by float64 autograd.

Nothing here uses regrad.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

ByName = dict[str, Tensor]


def top_k_mask(grad: Tensor, scope: str, keep: Any = None, k: int | None = None) -> Tensor:
    """For a tensor of (examples, channels, *positions)."""
    size = np.abs(grad.detach().double().numpy())
    size[np.isnan(size)] = np.inf
    size = size.reshape(len(grad), grad.shape[1], -1)
    contests = {
        "example": lambda: size.reshape(len(grad), -1),
        "map": lambda: size.reshape(-1, size.shape[2]),
        "channel": lambda: size.sum((0, 2))[None],
    }[scope]()
    k = k or max(1, round(keep * contests.shape[1]))
    mask = np.zeros(contests.shape, bool)
    np.put_along_axis(mask, np.argsort(-contests, axis=1, kind="stable")[:, :k], True, axis=1)
    if scope == "channel":
        mask = np.broadcast_to(mask[:, :, None], size.shape)
    return torch.tensor(mask.reshape(grad.shape))


def as_batch(layer: Any, grad: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        return grad.reshape(-1, grad.shape[-1])
    return grad[None] if grad.dim() < layer.weight.dim() else grad


def top_k(layer: nn.Module, grad: Tensor, scope: str = "example", **count: Any) -> Tensor:
    """The layer's dL/dy with all but the kept entries zeroed."""
    return grad.where(top_k_mask(as_batch(layer, grad), scope, **count).reshape(grad.shape), 0)


def sample_probabilities(
    grad: Tensor, scope: str, keep: Any = None, variance: Any = None
) -> Tensor:
    size = grad.double().abs() if scope == "element" else grad.double().norm(dim=1, keepdim=True)
    low, high = 1e-60, 1e60
    for _ in range(70):
        cut = (low * high) ** 0.5
        if keep:
            too_many = (size / cut).clamp(max=1).sum() > keep * size.numel()
        else:
            too_many = (size * (cut - size).relu()).sum() < variance * size.square().sum()
        low, high = (cut, high) if too_many else (low, cut)
    return (size / cut).clamp(max=1)


def weights_that_stay(weight: Tensor, ratio: float) -> Tensor:
    order = np.argsort(np.abs(weight.detach().numpy()).ravel(), kind="stable")
    mask = np.ones(weight.numel(), bool)
    mask[order[: round(ratio * weight.numel())]] = False
    return torch.tensor(mask).view(weight.shape)


def gradients(layer: nn.Module, x: Tensor, grad: Tensor) -> ByName:
    """{"input": dL/dx, parameter name: gradient}, for all that need one."""
    x = x.detach().requires_grad_()
    wanted = {"input": x} | {n: p for n, p in layer.named_parameters() if p.requires_grad}
    found = torch.autograd.grad(layer(x), list(wanted.values()), grad)
    return dict(zip(wanted, found, strict=True))


def dense_gradients(
    layer: Any, x: Tensor, grad: Tensor, weight_mask: Tensor | None = None
) -> ByName:
    twin = copy.deepcopy(layer).double()
    if weight_mask is not None:
        twin.weight.data *= weight_mask
    return gradients(twin, x.double(), grad.double())


def assert_gradients(
    found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], tolerance: float = 1e-5
) -> None:
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert found[name].shape == wanted[name].shape, name
        error = (found[name].double() - wanted[name]).norm()
        assert error <= tolerance * wanted[name].norm(), f"{name} is off by {error}"
