"""The product of two rounded operands, on 8-bit tensor cores."""

# Triton reads annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.tiles import cdiv, fitted
from regrad.kernels.int8 import Rounded


class ProductTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# Tensor cores rest while a program scales a step's sums, unless another program shares the
# multiprocessor. Two of these fit. Not tuned: tests/benchmarks/int8_gpu_speed.py tries others.
TILE = ProductTile(rows=128, columns=128, warps=4, stages=3)
BAND = tl.constexpr(8)  # rows of tiles that run together, and share their operands in the cache


def multiply(
    left: Rounded, right: Rounded, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """A matrix of the left's lines by the right's."""
    (steps, rows, depth), columns = left.codes.shape, right.codes.shape[1]
    breadth = fitted(columns, TILE.columns, tiles.SMALLEST)
    programs = cdiv(rows, TILE.rows) * cdiv(columns, breadth)
    splits = tiles.splits(left.codes.device, programs, steps)
    out = left.scales.new_empty((splits, rows, columns), dtype=dtype if splits == 1 else None)
    launch(_multiply, programs, splits)(
        *left,
        *right,
        bias,
        out,
        rows,
        columns,
        steps,
        HALF=TILE.rows // 2,
        COLUMNS=breadth,
        DEPTH=depth,
        RAGGED=bool(rows % TILE.rows or columns % breadth),
        STAGES=TILE.stages,
        num_warps=TILE.warps,
    )
    return out[0] if splits == 1 else out.sum(0).to(dtype)


@triton.jit
def _lines(codes, scales, start, present, DEPTH: tl.constexpr):
    line = tl.arange(0, present.shape[0])
    place = line[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    tile = tl.load(codes + start * DEPTH + place, present[:, None], 0)
    return tile, tl.load(scales + start + line, present, 0)


@triton.jit
def _add_step(totals, left, left_scales, right, right_scales):
    sums = tl.dot(left, tl.trans(right), out_dtype=tl.int32)
    return totals + sums.to(tl.float32) * left_scales[:, None] * right_scales[None, :]


@triton.jit
def _store(out, totals, bias, row, column, rows, columns):
    if bias is not None:
        mine = (column < columns) & (tl.program_id(1) == 0)
        totals += tl.load(bias + column, mine, 0).to(tl.float32)[None, :]
    place = (tl.program_id(1).to(tl.int64) * rows + row[:, None]) * columns + column[None, :]
    tl.store(out + place, totals, (row < rows)[:, None] & (column < columns)[None, :])


@triton.jit(do_not_specialize=["steps"])
def _multiply(
    left_codes,
    left_scales,
    right_codes,
    right_scales,
    bias,
    out,
    rows,
    columns,
    steps,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The tile is in two halves, so that only one's integer sums take registers at a time."""
    down, across = (rows + 2 * HALF - 1) // (2 * HALF), (columns + COLUMNS - 1) // COLUMNS
    band, place = tl.program_id(0) // (BAND * across), tl.program_id(0) % (BAND * across)
    height = tl.minimum(down - band * BAND, BAND)
    top, first = (band * BAND + place % height) * 2 * HALF, place // height * COLUMNS
    row, column = top + tl.arange(0, HALF), first + tl.arange(0, COLUMNS)
    whole: tl.constexpr = not RAGGED
    upper = tl.zeros((HALF, COLUMNS), tl.float32)
    lower = tl.zeros((HALF, COLUMNS), tl.float32)
    for step in tl.range(tl.program_id(1), steps, tl.num_programs(1), num_stages=STAGES):
        wide = tl.cast(step, tl.int64)
        start = wide * columns + first
        b, of_b = _lines(right_codes, right_scales, start, (column < columns) | whole, DEPTH)
        start = wide * rows + top
        a, of_a = _lines(left_codes, left_scales, start, (row < rows) | whole, DEPTH)
        upper = _add_step(upper, a, of_a, b, of_b)
        a, of_a = _lines(left_codes, left_scales, start + HALF, (row + HALF < rows) | whole, DEPTH)
        lower = _add_step(lower, a, of_a, b, of_b)
    _store(out, upper, bias, row, column, rows, columns)
    _store(out, lower, bias, row + HALF, column, rows, columns)
