"""Sums over positions: the channels' sizes, dL/db, and the parts of a split dL/dW.

They are in float64, and in one order for all channels, so that equal channels tie.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.tensors import offsets, pixels_of, positions_of, strided
from regrad.kernels.cuda.tiles import cdiv, fitted


def sum_by_channel(
    source: Tensor, out: Tensor, order: Tensor | None = None, width: int = 1, absolute: bool = False
) -> Tensor:
    """Write each channel's sum to `out`; with `order`, the i-th `width` of them to row order[i]."""
    rows, columns = positions_of(source), source.shape[1]
    entries = tiles.STREAMED * 2 // source.element_size()
    # A large tensor is read in whole cache lines; a small one is spread over more programs.
    height = fitted(rows, entries // (64 if source.numel() > 2**21 else 16))
    breadth = fitted(columns, entries // height)
    programs = cdiv(columns, breadth)
    splits = tiles.splits(source.device, programs, cdiv(rows, height))
    target = out if splits == 1 else source.new_empty((splits, columns), dtype=torch.float64)
    _sum[(programs * splits,)](
        *strided(source),
        rows,
        cdiv(cdiv(rows, height), splits) * height,
        columns,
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
    rows_a_split: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    WIDTH: tl.constexpr,
    PIXELS: tl.constexpr,
    ABSOLUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (columns + COLUMNS - 1) // COLUMNS
    split = tl.program_id(0) // across
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    first = split * rows_a_split
    totals = tl.full((ROWS, COLUMNS), 0, tl.float64)
    for start in tl.range(first, tl.minimum(first + rows_a_split, rows), ROWS, num_stages=3):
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
        place = tl.load(order + column // WIDTH, column < columns, 0).to(tl.int64) * WIDTH
        place += column % WIDTH
    tl.store(out + place, total, column < columns)
