"""The backward pass from kept entries. Everything is checked before a pointer is taken."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from regrad.kernels.cpu import abi
from regrad.kernels.cpu.selection import Entries
from regrad.kernels.cpu.tensors import check, empty, is_channels_last, without_gaps


class ConvSettings(NamedTuple):
    """How a 2-D convolution's filter moves over its input."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int = 1


def sparse_backward(
    entries: Entries, x: Tensor, weight: Tensor, window: ConvSettings | None, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dL/dx, dL/dW and dL/db, as far as `needs` asks, of a Conv2d or (no window) a Linear."""
    check("x", x)
    check("weight", weight)
    rows, columns = _axes(entries.shape, x.shape, weight.shape, window)
    grads = empty_gradients(x, weight, needs)
    x_last, weight_last = is_channels_last(x), is_channels_last(weight)
    # Each tensor is read only for the other's gradient; otherwise just its layout matters.
    x = without_gaps(x)[0] if needs[1] else x
    weight = without_gaps(weight)[0] if needs[0] else weight
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in (x, weight, *grads)]
    convolution = abi.CConvolution(
        x.shape[1], window.groups if window else 1, rows, columns, x_last, weight_last, *pointers
    )
    abi.call("regrad_backward", entries.struct, convolution)
    return grads


def empty_gradients(
    x: Tensor, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Each in its tensor's layout."""
    return (
        empty(x.shape, is_channels_last(x)) if needs[0] else None,
        empty(weight.shape, is_channels_last(weight)) if needs[1] else None,
        empty(weight.shape[:1], False) if needs[2] else None,
    )


def _axes(
    grad: torch.Size, x: torch.Size, weight: torch.Size, window: ConvSettings | None
) -> tuple[abi.CAxis, abi.CAxis]:
    mismatch = ValueError(
        f"grad {tuple(grad)}, x {tuple(x)} and weight {tuple(weight)} do not fit "
        f"{window or 'a Linear layer'}"
    )
    if not len(grad) == len(x) == len(weight) == (4 if window else 2):
        raise mismatch
    groups = window.groups if window else 1
    if (grad[0], grad[1], x[1]) != (x[0], weight[0], weight[1] * groups) or grad[1] % groups:
        raise mismatch
    if window is None:
        return abi.CAxis(1, 1, 1, 1, 0, 1), abi.CAxis(1, 1, 1, 1, 0, 1)
    if any(len(setting) != 2 for setting in window[:3]):
        raise mismatch
    axes = list(zip(x[2:], grad[2:], weight[2:], *window[:3], strict=True))
    for size, output, kernel, stride, padding, dilation in axes:
        if min(stride, dilation, padding + 1) < 1 or max(stride, dilation, padding) >= 2**24:
            raise mismatch
        if output != (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1:
            raise mismatch
    return abi.CAxis(*axes[0]), abi.CAxis(*axes[1])
