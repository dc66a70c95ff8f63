"""Top-k selection and the sparse backward pass. Everything is checked before a pointer is taken."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from regrad.kernels.cpu import abi

_SCOPES = ("example", "map", "channel")
_LARGEST_EXAMPLE = 2**31 - 64  # indices are 32-bit, and the last vector may run past the end


class Window(NamedTuple):
    """How a 2-D convolution's filter moves over its input."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


class Entries:
    """The kept, non-zero entries of a dL/dy. Only `top_k` makes them, so they are always valid."""

    def __init__(self, shape: torch.Size, channels_last: bool, capacity: int) -> None:
        self._shape, self._channels_last = shape, channels_last
        self._arrays = (
            torch.empty(shape[0], dtype=torch.int32, device="cpu"),
            torch.empty(shape[0], capacity, dtype=torch.int32, device="cpu"),
            torch.empty(shape[0], capacity, dtype=torch.float32, device="cpu"),
        )
        sizes = (shape[0], shape[1], shape[2:].numel(), channels_last, capacity)
        self._struct = abi.Entries(*sizes, *(array.data_ptr() for array in self._arrays))

    def to_dense(self) -> Tensor:
        """dL/dy with zeros for all that was dropped, in the layout that it came in."""
        dense = _empty(self._shape, self._channels_last)
        abi.call("regrad_to_dense", self._struct, dense)
        return dense


def top_k(grad: Tensor, k: int, scope: str) -> Entries:
    """The k largest magnitudes in each scope of an (examples, channels, *positions) tensor."""
    _check("grad", grad)
    if scope not in _SCOPES:
        raise ValueError(f"scope must be one of {_SCOPES}, not {scope!r}")
    channels, pixels = grad.shape[1], grad.shape[2:].numel()
    candidates = (channels * pixels, pixels, channels)[_SCOPES.index(scope)]
    if not 1 <= k <= candidates:
        raise ValueError(f"k must be between 1 and {candidates}, not {k}")
    grad, channels_last = _dense(grad)
    entries = Entries(grad.shape, channels_last, k * (channels * pixels // candidates))
    abi.call("regrad_top_k", entries._struct, grad, k, _SCOPES.index(scope))
    return entries


def sparse_backward(
    entries: Entries, x: Tensor, weight: Tensor, window: Window | None, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dL/dx, dL/dW and dL/db, as far as `needs` asks, of a Conv2d or (no window) a Linear."""
    _check("x", x)
    _check("weight", weight)
    rows, columns = _axes(entries._shape, x.shape, weight.shape, window)
    need_input, need_weight, need_bias = needs
    # Each tensor is read only for the other's gradient; otherwise just its layout matters.
    x, x_last = _dense(x) if need_weight else (x, _is_channels_last(x))
    weight, weight_last = _dense(weight) if need_input else (weight, _is_channels_last(weight))
    grads = (
        _empty(x.shape, x_last) if need_input else None,
        _empty(weight.shape, weight_last) if need_weight else None,
        _empty(weight.shape[:1], False) if need_bias else None,
    )
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in (x, weight, *grads)]
    convolution = abi.Convolution(x.shape[1], rows, columns, x_last, weight_last, *pointers)
    abi.call("regrad_backward", entries._struct, convolution)
    return grads


def _check(name: str, tensor: Tensor) -> None:
    if tensor.dtype != torch.float32 or tensor.device.type != "cpu":
        raise ValueError(
            f"{name} must be float32 on the CPU, not {tensor.dtype} on {tensor.device}"
        )
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_nested or wrapper:
        raise ValueError(f"{name} must be a plain strided tensor")
    if tensor.dim() < 2 or tensor.numel() == 0 or tensor.shape[1:].numel() > _LARGEST_EXAMPLE:
        raise ValueError(
            f"{name} must have at least two dimensions, and from 1 to {_LARGEST_EXAMPLE} entries "
            f"after the first; its shape is {tuple(tensor.shape)}"
        )


def _axes(
    grad: torch.Size, x: torch.Size, weight: torch.Size, window: Window | None
) -> tuple[abi.Axis, abi.Axis]:
    mismatch = ValueError(
        f"grad {tuple(grad)}, x {tuple(x)} and weight {tuple(weight)} do not fit "
        f"{window or 'a Linear layer'}"
    )
    if not len(grad) == len(x) == len(weight) == (4 if window else 2):
        raise mismatch
    if (grad[0], grad[1], x[1]) != (x[0], weight[0], weight[1]):
        raise mismatch
    if window is None:
        return abi.Axis(1, 1, 1, 1, 0, 1), abi.Axis(1, 1, 1, 1, 0, 1)
    if any(len(setting) != 2 for setting in window):
        raise mismatch
    axes = list(zip(x[2:], grad[2:], weight[2:], *window, strict=True))
    for size, output, kernel, stride, padding, dilation in axes:
        if min(stride, dilation, padding + 1) < 1 or max(stride, dilation, padding) >= 2**24:
            raise mismatch
        if output != (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1:
            raise mismatch
    return abi.Axis(*axes[0]), abi.Axis(*axes[1])


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1 or tensor.shape[2:].numel() == 1


def _dense(tensor: Tensor) -> tuple[Tensor, bool]:
    """The tensor without gaps in one of the two layouts, and whether that is channels-last."""
    tensor = tensor.resolve_neg()
    if _is_channels_last(tensor):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1), True
    return tensor.contiguous(), False


def _empty(shape: torch.Size, channels_last: bool) -> Tensor:
    order = (0, *range(2, len(shape)), 1) if channels_last else range(len(shape))
    return torch.empty_permuted(shape, tuple(order), dtype=torch.float32, device="cpu")
