"""The gradients of a Conv2d or a Linear from what is kept: pack it, then multiply."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from regrad.kernels.cuda import by_channel, by_position
from regrad.kernels.cuda.geometry import Axis, Window, axes
from regrad.kernels.cuda.packing import pack_channels, pack_positions
from regrad.kernels.cuda.sums import sum_by_channel
from regrad.kernels.cuda.tensors import (
    check_list,
    empty_channels_last,
    empty_gradient,
    is_channels_last,
    pixels_of,
    positions_of,
)

# (the other operand, axes, whether TF32 is allowed, where the gradient goes)
_Product = Callable[[Tensor, tuple[Axis, Axis], bool, Tensor], None]


def from_channels(
    grad: Tensor,
    order: Tensor | None,
    kept: int,
    x: Tensor,
    weight: Tensor,
    window: Window,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Those of dL/dx, dL/dW and dL/db that `needs` asks for, from the first channels of `order`."""
    geometry, channels = axes(grad.shape, x.shape, weight.shape, window), grad.shape[1]
    if not (channels if order is None else 1) <= kept <= channels:
        raise ValueError(f"cannot keep {kept} of {channels} channels")
    if order is not None:
        check_list("order", order, channels, torch.int32, grad)
    packed = pack_channels(grad, order, kept)
    for_input = partial(by_channel.input_gradient, packed, order, kept)
    for_weight = partial(by_channel.weight_gradient, packed, order, kept)
    found = _products(for_input, for_weight, x, weight, geometry, needs)
    if needs[2]:
        found.append(sum_by_channel(packed[:, :kept], grad.new_empty(channels), order))
    return found


def from_positions(
    grad: Tensor,
    positions: Tensor,
    count: Tensor,
    chances: Tensor,
    x: Tensor,
    weight: Tensor,
    window: Window,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Those of dL/dx and dL/dW that `needs` asks for, from the first `count` positions."""
    geometry = axes(grad.shape, x.shape, weight.shape, window)
    check_list("positions", positions, positions_of(grad), torch.int32, grad)
    check_list("count", count, 1, torch.int32, grad)
    check_list("chances", chances, positions_of(grad), torch.float32, grad)
    packed = pack_positions(grad, positions, count, chances)
    for_input = partial(by_position.input_gradient, packed, positions, count)
    for_weight = partial(by_position.weight_gradient, packed, positions, count)
    return _products(for_input, for_weight, x, weight, geometry, needs)


def _products(
    for_input: _Product,
    for_weight: _Product,
    x: Tensor,
    weight: Tensor,
    geometry: tuple[Axis, Axis],
    needs: Sequence[bool],
) -> list[Tensor]:
    switch = torch.backends.cudnn.conv if x.dim() == 4 else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    tf32 = switch.fp32_precision == "tf32"
    found = []
    if needs[0]:
        found.append(empty_gradient(x))
        # Every tile of pixels reads the filters, so it pays to lay them out for that first.
        rearrange = pixels_of(weight) > 1 and not is_channels_last(weight)
        filters = empty_channels_last(weight).copy_(weight) if rearrange else weight
        for_input(filters, geometry, tf32, found[-1])
    if needs[1]:
        found.append(empty_gradient(weight))
        out = found[-1] if is_channels_last(found[-1]) else empty_channels_last(weight)
        for_weight(x, geometry, tf32, out)
        if out is not found[-1]:
            found[-1].copy_(out)
    return found
