"""dL/dx and dL/dW from whole positions, as implicit matrix products over those that are kept.

With G the packed dL/dy, and X the window of x under each kept position, dL/dW = Gᵀ @ X, and G @ W
is added to those windows of dL/dx. How many are kept is known only on the device, so the grids are
fixed and each program works out its own share.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.geometry import Axis
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.sums import sum_by_channel
from regrad.kernels.cuda.tensors import empty_channels_last, offsets, strided
from regrad.kernels.cuda.tiles import cdiv


def input_gradient(
    packed: Tensor,
    positions: Tensor,
    count: Tensor,
    weight: Tensor,
    axes: tuple[Axis, Axis],
    tf32: bool,
    out: Tensor,
) -> None:
    y, x = axes
    (rows, pitch), (outputs, inputs) = packed.shape, weight.shape[:2]
    overlap = y.span > y.stride or x.span > x.stride
    sums = empty_channels_last(out, torch.float32) if overlap else out
    sums.zero_()
    # Atomic additions come in any order, but those of one tap never meet.
    tap_by_tap = overlap and torch.are_deterministic_algorithms_enabled()
    all_columns = y.taps * x.taps * inputs
    columns = inputs if tap_by_tap else all_columns
    tile = tiles.product(packed, tf32, rows, columns, pitch, indirect=False)
    most = cdiv(rows, tile["M"]) * cdiv(columns, tile["N"])
    for first in range(0, all_columns, columns):
        launch(_input_gradient, min(most, tiles.resident_programs(out.device)))(
            packed,
            positions,
            count,
            first,
            *strided(weight),
            *strided(sums),
            y,
            x,
            inputs,
            outputs,
            pitch,
            columns,
            overlap,
            **tile,
        )
    if overlap:
        out.copy_(sums)


def weight_gradient(
    packed: Tensor,
    positions: Tensor,
    count: Tensor,
    batch: Tensor,
    axes: tuple[Axis, Axis],
    tf32: bool,
    out: Tensor,
) -> None:
    """`out` is channels-last."""
    (rows, pitch), (outputs, inputs) = packed.shape, out.shape[:2]
    columns = out.shape[1:].numel()
    tile = tiles.product(packed, tf32, outputs, columns, rows, indirect=True)
    programs = cdiv(outputs, tile["M"]) * cdiv(columns, tile["N"])
    splits = tiles.splits(out.device, programs, cdiv(rows, tile["K"]))
    parts = out.new_empty((splits, out.numel()), dtype=torch.float32) if splits > 1 else out
    launch(_weight_gradient, programs, splits)(
        packed, positions, count, *strided(batch), parts, *axes, inputs, outputs, pitch, **tile
    )
    if splits > 1:
        sum_by_channel(parts, out)


@triton.jit
def _windows(
    position: tl.tensor,
    column: tl.tensor,
    strides: tl.tuple,
    Y: tl.constexpr,
    X: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tuple:
    """The offset in x of each position's (tap, input channel), and whether it is no padding."""
    example = position // (Y.outputs * X.outputs)
    top = position // X.outputs % Y.outputs * Y.stride - Y.padding
    left = position % X.outputs * X.stride - X.padding
    down, right = column // INPUTS // X.taps * Y.dilation, column // INPUTS % X.taps * X.dilation
    origin = example.to(tl.int64) * strides[0] + (top.to(tl.int64) * X.size + left) * strides[2]
    shift = (column % INPUTS).to(tl.int64) * strides[1]
    shift += (down.to(tl.int64) * X.size + right) * strides[2]
    y, x = top[:, None] + down[None, :], left[:, None] + right[None, :]
    return origin[:, None] + shift[None, :], (y >= 0) & (y < Y.size) & (x >= 0) & (x < X.size)


@triton.jit
def _input_gradient(
    packed: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    first_column: tl.tensor,
    weight: tl.tensor,
    weight_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    Y: tl.constexpr,
    X: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    rows = tl.load(count)
    across = (COLUMNS + N - 1) // N
    for index in range(tl.program_id(0), (rows + M - 1) // M * across, tl.num_programs(0)):
        row = index // across * M + tl.arange(0, M)
        lane = index % across * N + tl.arange(0, N)
        column = first_column + lane

        total = tl.full((M, N), 0, tl.float32)
        for start in range(0, PITCH, K):
            output = start + tl.arange(0, K)
            grads = packed + row.to(tl.int64)[:, None] * PITCH + output[None, :]
            grads = tl.load(grads, (row < rows)[:, None] & (output < PITCH)[None, :], 0)
            filters = weight + offsets(
                weight_strides,
                output[:, None],
                (column % INPUTS)[None, :],
                (column // INPUTS)[None, :],
            )
            filters = tl.load(filters, (output < OUTPUTS)[:, None] & (lane < COLUMNS)[None, :], 0)
            total = tl.dot(grads, filters, total, input_precision=PRECISION)

        position = tl.load(positions + row, row < rows, 0)
        where, inside = _windows(position, column, out_strides, Y, X, INPUTS)
        inside &= (row < rows)[:, None] & (lane < COLUMNS)[None, :]
        if OVERLAP:
            tl.atomic_add(out + where, total, inside, sem="relaxed")
        else:
            tl.store(out + where, total, inside)


@triton.jit
def _weight_gradient(
    packed: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    batch: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    Y: tl.constexpr,
    X: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = Y.taps * X.taps * INPUTS
    across = (COLUMNS + N - 1) // N
    output = tl.program_id(0) // across * M + tl.arange(0, M)
    column = tl.program_id(0) % across * N + tl.arange(0, N)
    rows, split = tl.load(count), tl.program_id(1)

    total = tl.full((M, N), 0, tl.float32)
    for start in range(split * K, rows, tl.num_programs(1) * K):
        row = start + tl.arange(0, K)
        position = tl.load(positions + row, row < rows, 0)
        where, inside = _windows(position, column, strides, Y, X, INPUTS)
        inside &= (row < rows)[:, None] & (column < COLUMNS)[None, :]
        pixels = tl.load(batch + where, inside, 0)
        grads = packed + row.to(tl.int64)[:, None] * PITCH + output[None, :]
        grads = tl.load(grads, (row < rows)[:, None] & (output < PITCH)[None, :], 0)
        total = tl.dot(tl.trans(grads), pixels, total, input_precision=PRECISION)

    place = (split * OUTPUTS + output).to(tl.int64)[:, None] * COLUMNS + column[None, :]
    tl.store(out + place, total, (output < OUTPUTS)[:, None] & (column < COLUMNS)[None, :])
