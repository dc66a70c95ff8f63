"""Copies of a call's tensors, and a gradient for one that lies behind frozen layers."""

from typing import Any

import torch
from torch import Tensor

from regrad._torch.dispatch import without_dispatch_modes
from regrad.core.containers import swapped


def copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Later ops may write to the tensors themselves."""
    with without_dispatch_modes():  # a selective checkpoint counts ops, and repeats no copy
        return {path: tensor.detach().clone() for path, tensor in tensors.items()}


def with_gradient(structure: Any, tensors: dict[str, Tensor]) -> Any:
    """The structure, in which the first of its `tensors` requires grad if it can."""
    first = next(iter(tensors.values()), None)
    if (
        first is None
        or first.requires_grad
        or not (first.is_floating_point() or first.is_complex())
    ):
        return structure
    anchor = torch.zeros((), device="cpu", requires_grad=True)
    return swapped(structure, first, _Tracked.apply(anchor, first))


class _Tracked(torch.autograd.Function):
    """An alias that requires grad. Unlike a leaf, it takes in-place ops and keeps no `.grad`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor.is_inference() else tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None
