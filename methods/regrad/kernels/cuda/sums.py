"""Sums over positions: the channels' sizes, dL/db, and the parts of a split dL/dW.

They are in float64, and in one order for all channels, so that equal channels tie.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.tensors import offsets, pixels_of, positions_of, strided
from regrad.kernels.cuda.tiles import cdiv, fitted


def sum_by_channel(
    source: Tensor, out: Tensor, order: Tensor | None = None, width: int = 1, absolute: bool = False
) -> Tensor:
    """Write each channel's sum to `out`; with `order`, the i-th `width` of them to row order[i].

    With a `width` of 1, the rest of `order` gets zeros.
    """
    rows, columns = positions_of(source), source.shape[1]
    entries = tiles.STREAMED * 2 // source.element_size()
    # A large tensor is read in whole cache lines; a small one is spread over more programs.
    height = fitted(rows, entries // (64 if source.numel() > 2**21 else 16))
    breadth = fitted(columns, entries // height)
    programs = cdiv(columns, breadth)
    splits = tiles.splits(source.device, programs, cdiv(rows, height))
    target = out if splits == 1 else source.new_empty((splits, columns), dtype=torch.float64)
    written = out.numel() if splits == width == 1 else columns
    launch(_sum, cdiv(written, breadth), splits)(
        *strided(source),
        rows,
        columns,
        written,
        target,
        order if splits == 1 else None,
        WIDTH=width,
        PIXELS=pixels_of(source),
        ABSOLUTE=absolute,
        ROWS=height,
        COLUMNS=breadth,
        num_warps=8,
    )
    return out if splits == 1 else sum_by_channel(target, out, order, width)


@triton.jit(do_not_specialize=["rows"])
def _sum(
    source: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    written: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    WIDTH: tl.constexpr,
    PIXELS: tl.constexpr,
    ABSOLUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    split, first = tl.program_id(1), tl.program_id(0) * COLUMNS
    column = first + tl.arange(0, COLUMNS)
    end = tl.where(first < columns, rows, 0)
    totals = tl.full((ROWS, COLUMNS), 0, tl.float64)
    # The splits take turns, so that the tensor's end is still in the cache when it is packed.
    for start in tl.range(split * ROWS, end, tl.num_programs(1) * ROWS, num_stages=3):
        row = start + tl.arange(0, ROWS)[:, None]
        where = offsets(strides, row // PIXELS, column[None, :], row % PIXELS)
        terms = tl.load(source + where, (row < rows) & (column < columns)[None, :], 0)
        terms = terms.to(tl.float64)
        totals += tl.abs(terms) if ABSOLUTE else terms
    total = tl.sum(totals, 0)
    if out.dtype.element_ty != tl.float64:
        total = total.to(tl.float32)
    if order is None:
        place = split * columns + column
    else:
        place = tl.load(order + column // WIDTH, column < written, 0).to(tl.int64) * WIDTH
        place += column % WIDTH
    tl.store(out + place, total, column < written)
