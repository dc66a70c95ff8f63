"""A 1×1 convolution's backward pass on contiguous images, on a CPU.

The stock op copies each tensor into a layout of its own and back. On large images that takes as
long as the products do, and the copies are at the step's peak.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regrad.compression.packed import Packed, slice_rows
from regrad.kernels.packing import cpu

_FEWEST_PIXELS = 128  # below that, the stock op is as fast
_SHARED = 2**19  # values, in all the shares of dL/dW


def suits(grad: Tensor, x: Packed, weight: Tensor, settings: Sequence[Any]) -> bool:
    _, _, padding, _, transposed, _, groups = settings
    is_pointwise = weight.shape[2:].numel() == groups == 1 and not (transposed or any(padding))
    return (
        is_pointwise
        and x.kernels is cpu
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and all(type(each) is Tensor and each.dtype == torch.float32 for each in (grad, weight))
        and x.order == tuple(range(grad.dim()))
        and grad.is_contiguous()
        and (len(x.parts) > 1 or slice_rows(grad) < len(grad))
        and grad.shape[2:].numel() >= _FEWEST_PIXELS
    )


def backward(
    grad: Tensor, x: Packed, weight: Tensor, stride: Sequence[int], needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    weight_grad = _weight_grad(grad, x, weight, stride) if needs[1] else None
    bias_grad = grad.sum((0, *range(2, grad.dim()))) if needs[2] else None
    whole = input_grad(grad, weight, stride, x.empty(), False) if needs[0] else None
    return whole, weight_grad, bias_grad


def _weight_grad(grad: Tensor, x: Packed, weight: Tensor, stride: Sequence[int]) -> Tensor:
    shares = min(16, -(-_SHARED // weight.numel()))
    sums, room = weight.new_zeros(shares, *weight.shape), x.empty(x.rows)
    for number, some in enumerate(grad.split(x.rows)):
        x.decode_into(decoded := room[: len(some)], first=number)
        cpu.pointwise_weight_grad(some, _pixels_read(decoded, stride).contiguous(), sums)
    return sums.sum(0)


def input_grad(
    grad: Tensor, weight: Tensor, stride: Sequence[int], out: Tensor, adds: bool
) -> Tensor:
    """Written to `out`, or added to it."""
    transposed, read = weight.flatten(1).T.contiguous(), _pixels_read(out, stride)
    if read.shape == out.shape and out.is_contiguous():
        cpu.pointwise_input_grad(grad, transposed, out, adds)
        return out
    if not adds:
        out.zero_()
    rows = slice_rows(read)
    room = out.new_empty(read[:rows].shape)
    for some, target in zip(grad.split(rows), read.split(rows), strict=True):
        cpu.pointwise_input_grad(some, transposed, piece := room[: len(some)], False)
        target.add_(piece)
    return out


def _pixels_read(images: Tensor, stride: Sequence[int]) -> Tensor:
    """One stride may stand for all dimensions."""
    steps = list(stride) * ((images.dim() - 2) // len(stride))
    return images[tuple(slice(None, None, step) for step in (1, 1, *steps))]
