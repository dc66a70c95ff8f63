"""Packing in stock ops: the reference, for any device and for float32 or float64."""

import math

import torch
from torch import Tensor

from regrad.kernels.packing import GOLDEN, GROUP, ROUNDS


def quantize(values: Tensor, bits: int, seed: int) -> tuple[Tensor, Tensor]:
    rows, top = _rows(values, GROUP, values[-1]).float(), 2**bits - 1
    low = rows.amin(1, keepdim=True)
    low = _to_bfloat16(low, away_from_zero=low < 0)
    step = (rows.amax(1, keepdim=True) - low) / top
    step = _to_bfloat16(step.abs().nan_to_num_(math.inf, math.inf), away_from_zero=True)
    per_step = step.reciprocal().clamp_(max=torch.finfo(step.dtype).max)
    levels = (rows - low).mul_(per_step).add_(_noise(rows, seed))
    codes = levels.nan_to_num_(0).clamp_(0, top).int().view(len(rows), 32 // bits, -1)
    packed = (codes << _shifts(values, bits)[:, None]).sum(1, dtype=torch.int32)
    return packed.flatten(), (low.view(torch.int32) | step.view(torch.int32) >> 16).flatten()


def dequantize(codes: Tensor, ranges: Tensor, bits: int, out: Tensor) -> None:
    low, step = (half.view(torch.float32)[:, None] for half in (ranges & ~0xFFFF, ranges << 16))
    levels = codes.view(len(low), 1, -1) >> _shifts(codes, bits)[:, None] & 2**bits - 1
    out.copy_(torch.addcmul(low, levels.flatten(1).float(), step).flatten()[: len(out)])


def mark(values: Tensor, low: float, high: float) -> Tensor:
    return _bitmap(~((values <= low) | (values >= high)))


def select(bitmap: Tensor, values: Tensor, out: Tensor) -> None:
    torch.where(_flags(bitmap, len(out)), values, values.new_zeros(()), out=out)


def prune(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    sizes = magnitudes(values)
    flags = (sizes >= kth_largest(sizes, k)) & (sizes > 0)
    return _bitmap(flags), values[flags]


def restore(bitmap: Tensor, kept: Tensor, out: Tensor) -> None:
    out.zero_().masked_scatter_(_flags(bitmap, len(out)), kept.to(out.dtype))


def prepare(fresh: Tensor) -> None:
    """Stock ops take memory as the allocator gives it."""


def magnitudes(values: Tensor) -> Tensor:
    return values.abs().nan_to_num_(math.inf, math.inf)


def kth_largest(values: Tensor, k: int) -> Tensor:
    # Unlike kthvalue, topk is allowed on a GPU under torch.use_deterministic_algorithms.
    return values.topk(k, sorted=False).values.min()


def _to_bfloat16(values: Tensor, away_from_zero: Tensor | bool) -> Tensor:
    return (values.view(torch.int32) + 0xFFFF * away_from_zero & ~0xFFFF).int().view(torch.float32)


def mix(counters: Tensor, seed: Tensor | int) -> Tensor:
    """The hash's top 16 bits. int32 wraps as uint32 does; the masks undo the sign's extension."""
    hashed = (counters * _signed(GOLDEN)).add_(seed)
    for shift, factor in ROUNDS:
        hashed.bitwise_xor_(hashed >> shift & 2 ** (32 - shift) - 1).mul_(_signed(factor))
    return hashed >> 16 & 0xFFFF


def _noise(like: Tensor, seed: int) -> Tensor:
    """Uniform in [0, 1)."""
    counters = torch.arange(like.numel(), dtype=torch.int32, device=like.device)
    hashed = mix(counters, like.view(torch.int32).flatten() + seed)
    return hashed.to(like.dtype).mul_(2**-16).view_as(like)


def _signed(number: int) -> int:
    return number - 2**32 if number >= 2**31 else number


def _rows(values: Tensor, width: int, filler: Tensor) -> Tensor:
    if missing := -len(values) % width:
        values = torch.cat([values, filler.expand(missing)])
    return values.view(-1, width)


def _shifts(like: Tensor, bits: int) -> Tensor:
    return torch.arange(0, 32, bits, dtype=torch.int32, device=like.device)


def _bitmap(flags: Tensor) -> Tensor:
    rows = _rows(flags, 32, flags.new_zeros(())).int()
    return (rows << _shifts(flags, 1)).sum(1, dtype=torch.int32)


def _flags(bitmap: Tensor, count: int) -> Tensor:
    return (bitmap[:, None] >> _shifts(bitmap, 1) & 1).bool().flatten()[:count]
