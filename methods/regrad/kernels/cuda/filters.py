"""The last pass over dL/dW: add up the parts of a split sum, and zero the dropped filters."""

import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.tiles import cdiv, fitted


def finish_filters(parts: Tensor | None, order: Tensor | None, kept: int, out: Tensor) -> None:
    """Each of `parts` holds the first `kept` filters of `order`, or they are in place."""
    size, splits = out[0].numel(), 0 if parts is None else len(parts)
    height = fitted(splits or 1, tiles.STREAMED // 256)
    breadth, block = fitted(size, tiles.STREAMED // 2 // height), fitted(size, tiles.STREAMED)
    summing = kept * cdiv(size, breadth) if splits else 0
    blocks = (len(out) - kept) * cdiv(size, block)
    # Zeros are most of a wide Linear's time. Few programs write them, to leave room for products.
    zeroing = min(blocks, tiles.resident_programs(out.device, 1))
    if summing + zeroing:
        launch(_finish, summing + zeroing)(
            parts, splits, order, kept, summing, blocks, out, size, height, breadth, block
        )


@triton.jit(do_not_specialize=["splits", "kept", "summing", "blocks"])
def _finish(
    parts: tl.tensor,
    splits: tl.tensor,
    order: tl.tensor,
    kept: tl.tensor,
    summing: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if tl.program_id(0) < summing:
        if parts is not None:
            _add(parts, splits, order, kept, out, SIZE, ROWS, COLUMNS)
    elif order is not None:
        across = (SIZE + BLOCK - 1) // BLOCK
        for index in range(tl.program_id(0) - summing, blocks, tl.num_programs(0) - summing):
            entry = index % across * BLOCK + tl.arange(0, BLOCK)
            dropped = tl.load(order + kept + index // across).to(tl.int64)
            tl.store(out + dropped * SIZE + entry, 0, entry < SIZE)


@triton.jit
def _add(
    parts: tl.tensor,
    splits: tl.tensor,
    order: tl.tensor,
    kept: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (SIZE + COLUMNS - 1) // COLUMNS
    slot = tl.program_id(0) // across
    entry = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    output = slot if order is None else tl.load(order + slot)
    totals = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, splits, ROWS):
        split = start + tl.arange(0, ROWS)[:, None]
        where = (split.to(tl.int64) * kept + slot) * SIZE + entry[None, :]
        totals += tl.load(parts + where, (split < splits) & (entry < SIZE)[None, :], 0)
    tl.store(out + output.to(tl.int64) * SIZE + entry, tl.sum(totals, 0), entry < SIZE)
