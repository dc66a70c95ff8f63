"""Packing in stock ops: the reference, for any device and for float32 or float64."""

import math

import torch
from torch import Tensor

from regrad.kernels.packing import (
    GOLDEN,
    GROUP,
    PLAIN,
    ROUNDS,
    ROWS,
    Affine,
    Finish,
    column_sizes,
    fields,
)


def quantize(
    values: Tensor, bits: int, seed: int, affine: Affine | None = None
) -> tuple[Tensor, Tensor]:
    values = before(values, affine)
    codes, ranges = _round(_rows(values, GROUP, values[-1]), bits, seed)
    return _join(codes.view(len(codes), 32 // bits, -1), bits), ranges


def dequantize(
    codes: Tensor, ranges: Tensor, bits: int, out: Tensor, finish: Finish = PLAIN
) -> None:
    levels = _split(codes.view(len(ranges), 1, -1), bits, 32 // bits).flatten(1)
    after(_values(levels, ranges[:, None]).flatten()[: len(out)], finish, out)


def quantize_columns(
    values: Tensor, width: int, bits: int, seed: int, affine: Affine | None = None
) -> tuple[Tensor, Tensor]:
    length, _ = column_sizes(len(values), width, bits)
    matrix = before(values, affine).view(-1, width)
    codes, ranges = _round(_rows(matrix, ROWS, matrix[-1]), bits, seed)
    return _join(codes.view(-1, fields(bits), width)[: length // width], bits), ranges


def dequantize_columns(
    codes: Tensor, ranges: Tensor, width: int, bits: int, out: Tensor, finish: Finish = PLAIN
) -> None:
    levels = _split(codes.view(-1, 1, width), bits, fields(bits)).view(-1, width)
    found = _values(_rows(levels, ROWS, levels[-1]), ranges.view(-1, 1, width))
    after(found.flatten()[: len(out)], finish, out)


def before(values: Tensor, affine: Affine | None) -> Tensor:
    if affine is None:
        return values
    scale, shift = affine.scale.view(-1, 1), affine.shift.view(-1, 1)
    return (values.view(-1, len(scale), affine.run) - shift).mul_(scale).view(-1)


def after(values: Tensor, finish: Finish, out: Tensor) -> None:
    """It may overwrite the values, which may be `out` unless the addend is."""
    values, (affine, addend, gain, bitmap) = values.to(out.dtype), finish
    if affine:
        runs = values.view(-1, affine.scale.numel(), affine.run)
        torch.addcmul(affine.shift.view(-1, 1), runs, affine.scale.view(-1, 1), out=runs)
    if addend is not None and gain is not None:
        runs.addcmul_(addend.view_as(runs), gain.view(-1, 1))
    elif addend is not None:
        values.add_(addend)
    if bitmap is not None:
        select(bitmap, values, out)
    elif values is not out:
        out.copy_(values)


def _round(groups: Tensor, bits: int, seed: int) -> tuple[Tensor, Tensor]:
    """The codes and the ranges. A group runs along dimension 1."""
    groups, top = groups.float(), 2**bits - 1
    low = groups.amin(1, keepdim=True)
    low = _to_bfloat16(low, away_from_zero=low < 0)
    step = (groups.amax(1, keepdim=True) - low) / top
    step = _to_bfloat16(step.abs().nan_to_num_(math.inf, math.inf), away_from_zero=True)
    per_step = step.reciprocal().clamp_(max=torch.finfo(step.dtype).max)
    levels = (groups - low).mul_(per_step).add_(_noise(groups, seed))
    ranges = low.view(torch.int32) | step.view(torch.int32) >> 16
    return levels.nan_to_num_(0).clamp_(0, top).int(), ranges.flatten()


def _values(levels: Tensor, ranges: Tensor) -> Tensor:
    low, step = (half.view(torch.float32) for half in (ranges & ~0xFFFF, ranges << 16))
    return torch.addcmul(low, levels.float(), step)


def _join(codes: Tensor, bits: int) -> Tensor:
    """The codes along dimension 1 share a word."""
    shifts = _shifts(codes, bits)[: codes.shape[1], None]
    return (codes << shifts).sum(1, dtype=torch.int32).flatten()


def _split(words: Tensor, bits: int, count: int) -> Tensor:
    return words >> _shifts(words, bits)[:count, None] & 2**bits - 1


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
        values = torch.cat([values, filler.expand(missing, *values.shape[1:])])
    return values.unflatten(0, (-1, width))


def _shifts(like: Tensor, bits: int) -> Tensor:
    return torch.arange(0, 32, bits, dtype=torch.int32, device=like.device)


def _bitmap(flags: Tensor) -> Tensor:
    rows = _rows(flags, 32, flags.new_zeros(())).int()
    return (rows << _shifts(flags, 1)).sum(1, dtype=torch.int32)


def _flags(bitmap: Tensor, count: int) -> Tensor:
    return (bitmap[:, None] >> _shifts(bitmap, 1) & 1).bool().flatten()[:count]
