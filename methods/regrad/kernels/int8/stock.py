"""8-bit products in stock float ops on the rounded values: the reference, for any device."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from regrad.core.ops import Gradients, Needs, Op, sum_by_channel
from regrad.kernels.int8 import (
    FLOOR,
    GROUP,
    ONE,
    TOP,
    BackwardSeeds,
    Rounded,
    block_examples,
    examples_and_pixels,
    is_pointwise,
)
from regrad.kernels.packing.stock import mix

_EXAMPLES, _PIXELS, _CHANNELS = range(3)


@dataclass(frozen=True)
class Scaling:
    """A row of the table of scales. Its tensors are (examples, channels, *positions)."""

    pointwise: bool
    along: int
    run: int
    paired: bool
    all_pixels: bool = False

    def quantize(self, tensor: Tensor, seed: int | None) -> Rounded:
        """Without a seed, to nearest."""
        values = self._arranged(tensor.detach().float())
        runs = _padded(values.movedim(self.along, -1), self.run).unflatten(-1, (-1, self.run))
        peaks = runs.abs().amax(-1)
        if self.paired:
            peaks = peaks.maximum((runs[..., ::2] + runs[..., 1::2]).abs().amax(-1))
        peaks = peaks.movedim(-1, self.along).clamp(min=FLOOR)
        if self.all_pixels:
            peaks = peaks.amax(_PIXELS, keepdim=True)
        peaks = peaks.where(peaks.isfinite(), torch.nan)
        # Dividing by a number, or a number by a tensor, may go through a reciprocal.
        factors = self._spread(torch.full_like(peaks, TOP * ONE) / peaks, values)
        fixed = (values * factors).nan_to_num_(0).int()
        fixed += ONE // 2 if seed is None else _noise(values, seed)
        return Rounded((fixed >> 16).to(torch.int8), peaks / torch.full_like(peaks, TOP))

    def dequantize(self, rounded: Rounded, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        values = rounded.codes.to(dtype) * self._spread(rounded.scales, rounded.codes).to(dtype)
        return values.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)

    def round(self, tensor: Tensor, seed: int | None) -> Tensor:
        return self.dequantize(self.quantize(tensor, seed), tensor.shape, _product_dtype(tensor))

    def _arranged(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(1, -1).reshape(*examples_and_pixels(tensor.shape, self.pointwise), -1)

    def _spread(self, by_run: Tensor, like: Tensor) -> Tensor:
        length = like.shape[self.along]
        spread = by_run.repeat_interleave(min(self.run, length), self.along)
        return spread.narrow(self.along, 0, length)


class Scalings:
    """The table of scales for one call."""

    def __init__(self, input_shape: torch.Size, weight_shape: torch.Size, op: Op) -> None:
        pointwise = is_pointwise(weight_shape, op)
        block = block_examples(examples_and_pixels(input_shape, pointwise)[1])
        self.input_for_output = self.grad_for_input = Scaling(pointwise, _CHANNELS, GROUP, False)
        self.weight_for_output = Scaling(False, _CHANNELS, GROUP, True)
        self.weight_for_input = Scaling(False, _EXAMPLES, GROUP, True)
        self.grad_for_weight = Scaling(pointwise, _EXAMPLES, block, False, all_pixels=True)
        self.input_for_weight = Scaling(pointwise, _EXAMPLES, block, True, all_pixels=True)


def round_input(x: Tensor, weight_shape: torch.Size, op: Op, seed: int) -> Rounded:
    return Scalings(x.shape, weight_shape, op).input_for_weight.quantize(x, seed)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, op: Op, seed: int | None
) -> tuple[Tensor, Rounded | None]:
    scalings = Scalings(x.shape, weight.shape, op)
    output = op.forward(
        scalings.input_for_output.round(x, None),
        scalings.weight_for_output.round(weight, None),
        None if bias is None else bias.to(_product_dtype(x)),
    )
    return output, None if seed is None else round_input(x, weight.shape, op, seed)


def backward(
    grad: Tensor,
    saved: Rounded | None,
    input_shape: torch.Size,
    weight: Tensor,
    op: Op,
    seeds: BackwardSeeds,
    needs: Needs,
) -> Gradients:
    scalings, dtype = Scalings(input_shape, weight.shape, op), _product_dtype(grad)
    unread = grad.new_zeros((), dtype=dtype)
    dx = dw = None
    if needs.input:
        dx = op.backward(
            scalings.grad_for_input.round(grad, seeds.grad),
            unread.expand(input_shape),
            scalings.weight_for_input.round(weight, seeds.weight),
            Needs(input=True),
        ).input
    if needs.weight:
        assert saved is not None
        dw = op.backward(
            scalings.grad_for_weight.round(grad, seeds.grad),
            scalings.input_for_weight.dequantize(saved, input_shape, dtype),
            unread.expand(weight.shape),
            Needs(weight=True),
        ).weight
    return Gradients(dx, dw, sum_by_channel(grad.to(dtype)) if needs.bias else None)


def _product_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _padded(values: Tensor, multiple: int) -> Tensor:
    return F.pad(values, (0, -values.shape[-1] % multiple))


def _noise(like: Tensor, seed: int) -> Tensor:
    examples, pixels, channels = like.shape
    rows, columns = (
        torch.arange(count, dtype=torch.int32, device=like.device)
        for count in (examples * pixels, channels)
    )
    return mix(2 * rows, seed).view(examples, pixels, 1) ^ mix(2 * columns + 1, seed)
