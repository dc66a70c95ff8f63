"""Sampling by size: the same running sums, in whole numbers of 2⁻²⁴, as the rule's reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.cut import find_cut
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.tensors import (
    empty_channels_last,
    is_channels_last,
    offsets,
    pixels_of,
    positions_of,
    strided,
)
from regrad.kernels.cuda.tiles import cdiv, fitted

_UNIT = tl.constexpr(2**24)
_WHOLE = tl.constexpr(2.0**23)  # from here on, a float32 has no fraction


def sample_entries(
    grad: Tensor, starts: Tensor, run_examples: int, keep: float | None, variance: float | None
) -> Tensor:
    """dL/dy with the sampled entries divided by their probabilities, and zeros for the rest."""
    flat = (grad.movedim(1, -1) if is_channels_last(grad) else grad).contiguous().view(-1)
    out = empty_channels_last(grad)
    _draw(grad, find_cut(flat, keep, variance), starts, run_examples, out, as_chances=False)
    return out


def sample_positions(
    grad: Tensor, starts: Tensor, run_examples: int, keep: float | None, variance: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """All positions with the kept first, how many those are, and each one's probability or 0."""
    rows, channels = positions_of(grad), grad.shape[1]
    norms = grad.new_empty(rows, dtype=torch.float32)
    breadth = fitted(channels, tiles.STREAMED // 16)
    height = fitted(rows, tiles.STREAMED // 2 // breadth)
    launch(_norms, cdiv(rows, height))(
        *strided(grad),
        rows,
        norms,
        CHANNELS=channels,
        PIXELS=pixels_of(grad),
        ROWS=height,
        COLUMNS=breadth,
    )

    chances, cut = torch.empty_like(norms), find_cut(norms, keep, variance)
    _draw(norms.view(len(grad), 1, -1), cut, starts, run_examples, chances, as_chances=True)
    so_far = (chances > 0).cumsum(0, dtype=torch.int32)
    positions, count = torch.empty_like(so_far), so_far.new_empty(1)
    block = tiles.STREAMED // 8
    launch(_kept_first, cdiv(rows, block))(chances, so_far, rows, positions, count, BLOCK=block)
    return positions, count, chances


def _draw(
    units: Tensor, cut: Tensor, starts: Tensor, run_examples: int, out: Tensor, as_chances: bool
) -> None:
    channels, pixels = units.shape[1], pixels_of(units)
    runs = cdiv(len(units), max(run_examples, 1))
    wanted = ((runs, channels), torch.int32, units.device)
    if run_examples < 1 or (starts.shape, starts.dtype, starts.device) != wanted:
        raise ValueError(
            f"starts must be int32 of shape {wanted[0]} on {units.device}, "
            f"for runs of {run_examples}"
        )
    run_length = min(run_examples, len(units)) * pixels
    breadth = fitted(channels, 32)
    launch(_walk, runs * cdiv(channels, breadth))(
        *strided(units),
        positions_of(units),
        run_length,
        cut,
        starts.contiguous(),
        out,
        AS_CHANCES=as_chances,
        CHANNELS=channels,
        PIXELS=pixels,
        ROWS=fitted(run_length, tiles.STREAMED // 4 // breadth),
        COLUMNS=breadth,
    )


@triton.jit(do_not_specialize=["rows"])
def _norms(
    grad: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    squares = tl.full((ROWS, COLUMNS), 0, tl.float64)
    for start in range(0, CHANNELS, COLUMNS):
        channel = start + tl.arange(0, COLUMNS)[None, :]
        where = offsets(strides, row // PIXELS, channel, row % PIXELS)
        entries = tl.load(grad + where, (row < rows) & (channel < CHANNELS), 0).to(tl.float64)
        squares += entries * entries
    tl.store(out + row, tl.sqrt(tl.sum(squares, 1, keep_dims=True)).to(tl.float32), row < rows)


@triton.jit(do_not_specialize=["rows"])
def _walk(
    units: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    run_length: tl.tensor,
    cut_at: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    AS_CHANCES: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Along one run of some channels: keep what carries the running sum past a whole number."""
    across = (CHANNELS + COLUMNS - 1) // COLUMNS
    run = tl.program_id(0) // across
    channel = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cut = tl.load(cut_at)
    # Only the fraction of the sum matters, so it may wrap around.
    reached = tl.load(starts + run.to(tl.int64) * CHANNELS + channel, channel < CHANNELS, 0)
    end = tl.minimum((run + 1) * run_length, rows)
    for start in range(run * run_length, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        inside = (row < end) & (channel < CHANNELS)
        where = offsets(strides, row // PIXELS, channel, row % PIXELS)
        unit = tl.load(units + where, inside, 0).to(tl.float32)
        size = tl.abs(unit)
        below = size < cut  # false for what is not finite
        p = tl.div_rn(tl.where(below, size, 1.0), tl.where(below, cut, 1.0))
        p = tl.where(size == 0, 0.0, p)

        scaled = tl.where(p < 1, p * _UNIT, 0.0)
        step = tl.where(scaled < _WHOLE, scaled + _WHOLE - _WHOLE, scaled).to(tl.int32)  # to even
        step = tl.where(unit < 0, -step, step)
        moved = ((reached + tl.cumsum(step, 0) - step) & (_UNIT - 1)) + step
        reached += tl.sum(step, 0, keep_dims=True)
        kept = (p == 1) | (moved < 0) | (moved >= _UNIT)

        result = p if AS_CHANCES else tl.div_rn(unit, tl.where(kept, p, 1.0))
        tl.store(out + row.to(tl.int64) * CHANNELS + channel, tl.where(kept, result, 0.0), inside)


@triton.jit(do_not_specialize=["rows"])
def _kept_first(
    chances: tl.tensor,
    kept_so_far: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kept = tl.load(chances + row, row < rows, 0) > 0
    so_far, total = tl.load(kept_so_far + row, row < rows, 0), tl.load(kept_so_far + rows - 1)
    tl.store(positions + tl.where(kept, so_far - 1, total + row - so_far), row, row < rows)
    tl.store(count, total, tl.program_id(0) == 0)
