"""How the kernels see a tensor: as (examples, channels, pixels), with any strides.

A position is one pixel of one example. Indices are 32-bit, and offsets are 64-bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import refusal

LARGEST_INDEX = 2**30  # leaves room for a tile, or a split, to run past the end


def check(**tensors: Tensor) -> None:
    first = next(iter(tensors.values()))
    if reason := refusal(first.device, first.dtype):
        raise ValueError(reason)
    for name, tensor in tensors.items():
        if (tensor.device, tensor.dtype) != (first.device, first.dtype):
            raise ValueError(
                f"{name} must be {first.dtype} on {first.device}, "
                f"not {tensor.dtype} on {tensor.device}"
            )
        shape = tensor.shape
        if len(shape) < 2 or not shape.numel():
            raise ValueError(f"{name} must have two dimensions and an entry, not {tuple(shape)}")
        if max(shape[1:].numel(), positions_of(tensor)) > LARGEST_INDEX:
            raise ValueError(
                f"the GPU kernels take up to {LARGEST_INDEX} positions, and as many entries in one "
                f"example or filter; {name} has the shape {tuple(shape)}"
            )


def check_list(name: str, tensor: Tensor, length: int, dtype: torch.dtype, beside: Tensor) -> None:
    wanted = ((length,), dtype, beside.device, True)
    if (tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()) != wanted:
        raise ValueError(f"{name} must be {length} of {dtype} in a row, on {beside.device}")


def pixels_of(tensor: Tensor) -> int:
    return tensor.shape[2:].numel()


def positions_of(tensor: Tensor) -> int:
    return tensor.shape[0] * pixels_of(tensor)


def strided(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor and its three strides. It is copied only if its pixels are unevenly spaced."""
    flat = tensor.reshape(*tensor.shape[:2], -1)
    # Triton compiles anew when a stride stops being a multiple of 16, even one that is never used.
    return flat, tuple(s if n > 1 else 0 for n, s in zip(flat.shape, flat.stride(), strict=True))


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.movedim(1, -1).is_contiguous()


def empty_channels_last(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    order = (0, *range(2, like.dim()), 1)
    return torch.empty_permuted(like.shape, order, dtype=dtype or like.dtype, device=like.device)


def empty_gradient(like: Tensor) -> Tensor:
    """In whichever of the two usual layouts is nearer to the tensor's own."""
    last = like.stride(1) == 1 and not like.is_contiguous()
    return empty_channels_last(like) if last else like.new_empty(like.shape)


@triton.jit
def offsets(
    strides: tl.tuple, example: tl.tensor, channel: tl.tensor, pixel: tl.tensor
) -> tl.tensor:
    position = example.to(tl.int64) * strides[0] + pixel.to(tl.int64) * strides[2]
    return position + channel.to(tl.int64) * strides[1]
