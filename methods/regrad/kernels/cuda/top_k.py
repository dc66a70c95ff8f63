"""Each row's k largest magnitudes, by bisection on their bits, which are ordered as they are."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.sums import sum_by_channel
from regrad.kernels.cuda.tiles import cdiv, fitted

# The integer type of each float's size, and the bits of its infinity.
_BITS = {
    torch.float16: (torch.int16, 0x7C00),
    torch.bfloat16: (torch.int16, 0x7F80),
    torch.float32: (torch.int32, 0x7F800000),
    torch.float64: (torch.int64, 0x7FF0000000000000),
}


def top_entries(grad: Tensor, k: int, candidates: int) -> Tensor:
    """dL/dy with zeros for all but the k largest of each `candidates` entries in logical order."""
    out = grad.new_empty(grad.shape)
    _launch(grad.reshape(-1, candidates), k, out.view(_BITS[grad.dtype][0]), as_order=False)
    return out


def top_channels(grad: Tensor, k: int) -> Tensor:
    """All channels: first the k with the largest sums of magnitudes, then the rest."""
    sizes = grad.new_empty((1, grad.shape[1]), dtype=torch.float64)
    order = grad.new_empty(grad.shape[1], dtype=torch.int32)
    _launch(sum_by_channel(grad, sizes, absolute=True), k, order, as_order=True)
    return order


def _launch(matrix: Tensor, k: int, out: Tensor, as_order: bool) -> None:
    rows, columns = matrix.shape
    if not 1 <= k <= columns:
        raise ValueError(f"k must be between 1 and {columns}, not {k}")
    integer, infinity = _BITS[matrix.dtype]
    breadth = fitted(columns, tiles.STREAMED)
    height = fitted(rows, tiles.STREAMED // 4 // breadth)
    launch(_top_k, cdiv(rows, height))(
        matrix.view(integer),
        matrix.stride(),
        rows,
        k,
        out,
        AS_ORDER=as_order,
        MAGNITUDE=torch.iinfo(integer).max,
        INFINITY=infinity,
        LENGTH=columns,
        ROWS=height,
        COLUMNS=breadth,
        num_warps=fitted(height * breadth // 512 or 1, 16),
    )


@triton.jit
def _load(
    starts: tl.tensor,
    stride: tl.tensor,
    column: tl.tensor,
    LENGTH: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    INFINITY: tl.constexpr,
) -> tuple:
    """The bits, and keys to rank them by: NaN ties with infinity, and past the end is lowest."""
    bits = tl.load(starts + column.to(tl.int64) * stride, column < LENGTH, 0)
    keys = tl.minimum(bits & MAGNITUDE, INFINITY)
    return bits, tl.where(column < LENGTH, keys, -1)


@triton.jit(do_not_specialize=["rows", "k"])
def _top_k(
    matrix: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    AS_ORDER: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    INFINITY: tl.constexpr,
    LENGTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    starts = matrix + tl.minimum(row, rows - 1) * strides[0]
    lanes = tl.arange(0, COLUMNS)[None, :]

    # The head of a row stays in registers; of a longer one, the rest is read in each round.
    _, head = _load(starts, strides[1], lanes, LENGTH, MAGNITUDE, INFINITY)
    if LENGTH <= COLUMNS:
        low = tl.min(tl.where(head < 0, INFINITY, head), 1, keep_dims=True).to(head.dtype)
        high = tl.max(head, 1, keep_dims=True).to(head.dtype) + 1
    else:
        low = tl.full((ROWS, 1), 0, head.dtype)
        high = low + INFINITY + 1

    # At least k keys reach `low`. At most k reach `high`: `above` of them.
    above = tl.full((ROWS, 1), 0, tl.int32)
    while tl.max(high - low) > 1:
        middle = high - (high - low) // 2
        reached = (head >= middle).to(tl.int32)
        for start in range(COLUMNS, LENGTH, COLUMNS):
            _, keys = _load(starts, strides[1], start + lanes, LENGTH, MAGNITUDE, INFINITY)
            reached += (keys >= middle).to(tl.int32)
        count = tl.sum(reached, 1, keep_dims=True)
        low = tl.where(count > k, middle, tl.where(count == k, middle - 1, low))
        high = tl.where(count > k, high, middle)
        above = tl.where(count > k, above, count)

    # The keys that equal `low` share the places that are left, from the lowest index up.
    ties = tl.full((ROWS, 1), 0, tl.int32)
    taken = tl.full((ROWS, 1), 0, tl.int32)
    for start in range(0, LENGTH, COLUMNS):
        column = start + lanes
        bits, keys = _load(starts, strides[1], column, LENGTH, MAGNITUDE, INFINITY)
        tied = (keys == low).to(tl.int32)
        kept = (keys > low) | ((keys == low) & (ties + tl.cumsum(tied, 1) <= k - above))
        ties += tl.sum(tied, 1, keep_dims=True)
        inside = (row < rows) & (column < LENGTH)
        if AS_ORDER:
            so_far = taken + tl.cumsum(kept.to(tl.int32), 1)
            place = tl.where(kept, so_far - 1, k + column - so_far)
            tl.store(out + row * LENGTH + place, column, inside)
            taken += tl.sum(kept.to(tl.int32), 1, keep_dims=True)
        else:
            tl.store(out + row * LENGTH + column, tl.where(kept, bits, 0), inside)
