"""Two ways to change the gradient of one use of a tensor: a hook, or an autograd Function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regrad._torch.autograd import retains_graph
from regrad.core.tensors import alias, with_usual_strides

# (gradient, the kept tensor) -> gradient. The caller checks that one for changes in place.
Change = Callable[[Tensor, Tensor | None], Tensor]


def hook_on_alias(tensor: Tensor, change: Change, kept: Tensor | None) -> Tensor:
    # The alias has no other user, so the hook sees this use alone.
    return hook_in_place(alias(tensor), change, kept)


def hook_in_place(tensor: Tensor, change: Change, kept: Tensor | None) -> Tensor:
    def hook(grad: Tensor) -> Tensor:
        nonlocal kept
        given = kept
        if not retains_graph():
            kept = None  # as autograd frees what it saved
        return change(grad, given)

    before_backward(tensor, hook)
    return tensor


def before_backward(tensor: Tensor, change: Callable[[Tensor], Any]) -> None:
    # A hook on the node runs after the user's hooks on the tensor, which so see the true dL/dy.
    if tensor.grad_fn is not None:
        tensor.grad_fn.register_prehook(
            lambda grads: None if grads[0] is None else (_handed_on(change(grads[0])),)
        )


def _handed_on(grad: Tensor | None) -> Tensor | None:
    return grad if grad is None else with_usual_strides(grad)


def hook_by_function(tensor: Tensor, change: Change, kept: Tensor | None) -> Tensor:
    return _GradientHook.apply(tensor, change, kept)


class _GradientHook(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, change: Change, kept: Tensor | None) -> Tensor:
        ctx.change = change
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(kept)  # so checkpointing can drop it
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        try:
            (kept,) = ctx.saved_tensors
        except RuntimeError as error:
            if "inplace operation" not in str(error):
                raise
            kept = None  # an error only if it is read
        return with_usual_strides(ctx.change(grad, kept)), None, None
