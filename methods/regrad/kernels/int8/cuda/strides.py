"""A 1×1 convolution with a stride or padding is a pointwise one on the pixels that it reads."""

import torch
import torch.nn.functional as F
from torch import Tensor

from regrad.core.ops import ConvOp, Op
from regrad.kernels.int8 import Rounded
from regrad.kernels.int8.cuda.rounding import SumSteps


def output_shape(x: torch.Size, weight: torch.Size, op: Op) -> torch.Size:
    """Raises as torch's own op would, since the kernels take shapes on trust."""
    windows = [*zip(op.stride, op.padding, strict=True)] if isinstance(op, ConvOp) else []
    if weight[2:].numel() > 1 or (isinstance(op, ConvOp) and (op.transposed or op.groups > 1)):
        raise ValueError("of convolutions, the kernels take only plain 1×1 ones")
    if not len(x) == len(weight) == 2 + len(windows) or x[1] != weight[1]:
        raise RuntimeError(f"a weight {tuple(weight)} does not fit the channels of x {tuple(x)}")
    if any(stride < 1 or padding < 0 for stride, padding in windows):
        raise RuntimeError(f"a stride must be positive and padding cannot be negative, in {op}")
    sides = ((n + 2 * p - 1) // s + 1 for n, (s, p) in zip(x[2:], windows, strict=True))
    return torch.Size((x[0], weight[0], *sides))


def read_pixels(batch: Tensor, op: ConvOp) -> Tensor:
    if any(op.padding):
        batch = F.pad(batch, [side for side in reversed(op.padding) for _ in range(2)])
    return batch[_every_stride(batch, op)]


def spread_pixels(read: Tensor, shape: torch.Size, op: ConvOp) -> Tensor:
    """The transpose of `read_pixels`, in channels-last."""
    sides = [*zip(shape[2:], op.padding, strict=True)]
    padded = read.new_zeros(shape[0], *(n + 2 * p for n, p in sides), shape[1]).movedim(-1, 1)
    padded[_every_stride(padded, op)] = read
    return padded[(slice(None), slice(None), *(slice(p, p + n) for n, p in sides))]


def read_codes(
    saved: Rounded, sides: torch.Size, held: SumSteps, read: SumSteps, op: ConvOp
) -> Rounded:
    """x's codes in the steps of dL/dy. All are saved, as layers of other strides may share them."""
    channels = saved.codes.shape[1]
    codes = saved.codes.view(held.blocks, held.per_block, channels, -1, held.block)
    maps = codes.permute(0, 2, 4, 1, 3).flatten(3)[..., : held.pixels].unflatten(3, sides)
    codes = read_pixels(maps, op).flatten(3)
    codes = F.pad(codes, (0, read.per_block * read.depth // read.block - read.pixels))
    codes = codes.unflatten(3, (read.per_block, -1)).permute(0, 3, 1, 4, 2)
    scales = saved.scales[:: held.per_block, None].expand(-1, read.per_block, -1)
    return Rounded(codes.contiguous().view(read.shape(channels)), scales.contiguous().flatten(0, 1))


def _every_stride(batch: Tensor, op: ConvOp) -> tuple[slice, ...]:
    strides = (1,) * (batch.dim() - len(op.stride)) + op.stride
    return tuple(slice(None, None, stride) for stride in strides)
