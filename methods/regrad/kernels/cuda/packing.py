"""What is kept of dL/dy, as a matrix of positions × channels that the products read in vectors."""

import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.tensors import is_channels_last, offsets, pixels_of, positions_of, strided
from regrad.kernels.cuda.tiles import cdiv, fitted

_VECTOR = 8  # entries: 16 bytes in half precision


def pack_channels(grad: Tensor, order: Tensor | None, kept: int) -> Tensor:
    """The first `kept` channels of `order`, or else all; zeros fill up the last vector of a row."""
    if order is None and kept % _VECTOR == 0 and is_channels_last(grad):
        return grad.movedim(1, -1).view(-1, kept)
    return _launch(grad, kept, tiles.STREAMED // 4, order, None, None, None)


def pack_positions(grad: Tensor, positions: Tensor, count: Tensor, chances: Tensor) -> Tensor:
    """The first `count` positions, divided by their chances. The other rows are never written."""
    return _launch(grad, grad.shape[1], tiles.STREAMED, None, positions, count, chances)


def _launch(grad: Tensor, channels: int, entries: int, *lists: Tensor | None) -> Tensor:
    rows, pitch = positions_of(grad), cdiv(channels, _VECTOR) * _VECTOR
    out = grad.new_empty((rows, pitch))
    breadth = fitted(pitch, entries // 16)
    height = fitted(rows, entries // breadth)
    launch(_pack, cdiv(rows, height) * cdiv(pitch, breadth))(
        *strided(grad),
        rows,
        channels,
        *lists,
        out,
        PIXELS=pixels_of(grad),
        PITCH=pitch,
        ROWS=height,
        COLUMNS=breadth,
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _pack(
    grad: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    channels: tl.tensor,
    order: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    chances: tl.tensor,
    out: tl.tensor,
    PIXELS: tl.constexpr,
    PITCH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (PITCH + COLUMNS - 1) // COLUMNS
    # From the end, which selection has read last.
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) // across * ROWS
    if count is not None:
        rows = tl.load(count)
    if first < rows:
        row = first + tl.arange(0, ROWS)
        slot = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
        channel = slot if order is None else tl.load(order + slot, slot < channels, 0)
        position = row if positions is None else tl.load(positions + row, row < rows, 0)
        where = offsets(strides, position[:, None] // PIXELS, channel, position[:, None] % PIXELS)
        entries = tl.load(grad + where, (row < rows)[:, None] & (slot < channels), 0)
        if chances is not None:
            entries = entries.to(tl.float32) / tl.load(chances + position, row < rows, 1)[:, None]
        place = row.to(tl.int64)[:, None] * PITCH + slot
        tl.store(out + place, entries, (row < rows)[:, None] & (slot < PITCH))
