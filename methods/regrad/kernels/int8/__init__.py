"""Kernels for a linear map in 8 bits. For one seed, all of them make the same codes.

Shapes: every operand is seen as (examples, pixels, channels). A weight's examples are its output
channels, its pixels are its taps, and its channels are its input channels. A Linear layer has one
pixel, and so has a 1×1 convolution without stride or padding, whose pixels count as examples.

Scales: each serves a run of values along the sum that the operand goes into.

    product  operand  one scale for                              paired  rounded by
    y        x        GROUP channels of one example and pixel    no      nearest
    y        W        GROUP channels of one example and pixel    yes     nearest
    dL/dx    dL/dy    GROUP channels of one example and pixel    no      seeds.grad
    dL/dx    W        GROUP examples of one pixel and channel    yes     seeds.weight
    dL/dW    dL/dy    a block of examples, of one channel        no      seeds.grad
    dL/dW    x        a block of examples, of one channel        yes     the forward pass's seed

A block has `block_examples` examples with all of their pixels, so it is GROUP rows in a Linear
layer. The last run may be short. A product is an exact integer sum within a run, times the two
scales, and the runs are added in floating point.

Codes: in float32, with each operation rounded once,

    peak  = max(FLOOR, max |v|) over the run
    scale = peak / TOP
    code  = (trunc(v * (TOP * ONE / peak)) + noise) >> 16,  in [-TOP, TOP]

In a paired operand the peak also covers |v[2i] + v[2i + 1]|, for neighbours along the run's
channels or examples. Two such codes then add up to at most 128, so that x86's `vpmaddubsw` cannot
saturate. A peak that is NaN or inf gives the scale NaN, and codes that mean nothing.

Noise: ONE / 2 rounds to nearest. Otherwise it is (mix(2 * row) ^ mix(2 * channel + 1)) >> 16, with
row = example * pixels + pixel, and with the `mix` of `kernels.packing`: h = i * GOLDEN + seed, then
its ROUNDS, in uint32. Any two values have independent noise, which is all that a sum's variance
depends on, and each costs one xor.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from regrad.core.ops import Gradients, LinearOp, Needs, Op

GROUP = 128
TOP = 127
ONE = 2**16
FLOOR = 2.0**-100  # TOP * ONE / peak stays finite


class Rounded(NamedTuple):
    """x as it is saved for dL/dW, in a layout that only the same kernels need to know."""

    codes: Tensor
    scales: Tensor


class BackwardSeeds(NamedTuple):
    grad: int
    weight: int


class Int8Kernels(Protocol):
    """No tensor is empty, and seeds are below 2³¹. A result may have any layout and float dtype."""

    def round_input(self, x: Tensor, weight_shape: torch.Size, op: Op, seed: int) -> Rounded: ...

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, op: Op, seed: int | None
    ) -> tuple[Tensor, Rounded | None]:
        """The output in 8 bits and, given a seed, what `round_input` gives."""

    def backward(
        self,
        grad: Tensor,
        saved: Rounded | None,
        input_shape: torch.Size,
        weight: Tensor,
        op: Op,
        seeds: BackwardSeeds,
        needs: Needs,
    ) -> Gradients:
        """`saved` is read only for dL/dW, and the values of `weight` only for dL/dx."""


def is_pointwise(weight_shape: torch.Size, op: Op) -> bool:
    """Whether the op is a Linear layer, or one on each pixel."""
    if isinstance(op, LinearOp):
        return True
    return weight_shape[2:].numel() == max(op.stride) == 1 and not any(op.padding)


def examples_and_pixels(shape: torch.Size, pointwise: bool) -> tuple[int, int]:
    pixels = shape[2:].numel()
    return (shape[0] * pixels, 1) if pointwise else (shape[0], pixels)


def block_examples(input_pixels: int) -> int:
    """For x and dL/dy alike: a power of two, and about as many as stay in the cache."""
    return max(8, min(GROUP, 2048 >> (input_pixels - 1).bit_length()))
