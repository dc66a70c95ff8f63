"""The kernel as `torch.library` ops, so that `torch.compile` can put it in a graph.

The list of kept entries has a length that depends on the data, so it never leaves an op.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regrad.kernels.cpu import selection
from regrad.kernels.cpu.backward import ConvSettings, empty_gradients, sparse_backward
from regrad.kernels.cpu.tensors import empty, is_channels_last


class SelectionArgs(NamedTuple):
    """The arguments of `top_k` or, with `starts`, of `sample`."""

    scope: str
    k: int = 0
    starts: Tensor | None = None
    run_examples: int = 0
    keep: float | None = None
    variance: float | None = None


def select(grad: Tensor, selector: SelectionArgs) -> Tensor:
    """dL/dy with zeros for all that is dropped."""
    return torch.ops.regrad.cpu_select(grad, *selector)


def select_and_backward(
    grad: Tensor,
    selector: SelectionArgs,
    x: Tensor,
    weight: Tensor,
    window: ConvSettings | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """dL/dx, dL/dW and dL/db from the kept entries, as far as `needs` asks."""
    found = torch.ops.regrad.cpu_backward(
        grad, x, weight, list(needs), *(window or ConvSettings((), (), ())), *selector
    )
    return [gradient if needed else None for gradient, needed in zip(found, needs, strict=True)]


def _entries(grad: Tensor, selector: SelectionArgs) -> selection.Entries:
    scope, k, starts, run_examples, keep, variance = selector
    if starts is None:
        return selection.top_k(grad, k, scope)
    return selection.sample(grad, starts, run_examples, keep, variance, scope == "position")


def _select(grad: Tensor, *selector: Any) -> Tensor:
    return _entries(grad, SelectionArgs(*selector)).to_dense()


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, needs: list[bool], *rest: Any
) -> tuple[Tensor, ...]:
    window, selector = ConvSettings(*rest[:4]), SelectionArgs(*rest[4:])
    entries = _entries(grad, selector)
    return _tensors(sparse_backward(entries, x, weight, window if window.stride else None, needs))


def _tensors(gradients: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(empty(torch.Size([0]), False) if g is None else g for g in gradients)


_SELECTOR = "str scope, SymInt k, Tensor? starts, SymInt run_examples, float? keep, float? variance"
_WINDOW = "int[] stride, int[] padding, int[] dilation, int groups"
# `Library` costs less for each call than `custom_op`, whose first call also imports the compiler.
_LIBRARY = torch.library.Library("regrad", "FRAGMENT")
_LIBRARY.define(f"cpu_select(Tensor grad, {_SELECTOR}) -> Tensor")
_LIBRARY.define(
    f"cpu_backward(Tensor grad, Tensor x, Tensor weight, bool[] needs, {_WINDOW}, {_SELECTOR})"
    " -> (Tensor, Tensor, Tensor)"
)
_LIBRARY.impl("cpu_select", _select, "CPU")
_LIBRARY.impl("cpu_backward", _backward, "CPU")


@torch.library.register_fake("regrad::cpu_select", lib=_LIBRARY)
def _fake_select(grad: Tensor, *_: Any) -> Tensor:
    return empty(grad.shape, is_channels_last(grad))


@torch.library.register_fake("regrad::cpu_backward", lib=_LIBRARY)
def _fake_backward(
    grad: Tensor, x: Tensor, weight: Tensor, needs: list[bool], *_: Any
) -> tuple[Tensor, ...]:
    return _tensors(empty_gradients(x, weight, needs))
