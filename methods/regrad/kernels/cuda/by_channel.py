"""dL/dx and dL/dW from whole channels, as implicit matrix products over the input's pixels.

With A as in `phases`, dL/dx = A @ W and dL/dW = Aᵀ @ x. The taps unfold the narrow dL/dy and not
the wide x, so x is read once, and a few kept channels still fill a tensor core's tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.geometry import Axis
from regrad.kernels.cuda.phases import load_tile, phase_of, pixel_of, tap_of
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.sums import sum_by_channel
from regrad.kernels.cuda.tensors import offsets, strided
from regrad.kernels.cuda.tiles import cdiv


def input_gradient(
    packed: Tensor,
    order: Tensor | None,
    kept: int,
    weight: Tensor,
    axes: tuple[Axis, Axis],
    tf32: bool,
    out: Tensor,
) -> None:
    y, x = axes
    pitch, inputs = packed.shape[1], out.shape[1]
    rows, columns = len(out) * y.phase_size * x.phase_size, y.phase_taps * x.phase_taps * pitch
    tile = tiles.product(packed, tf32, rows, inputs, columns, indirect=order is not None)
    launch(_input_gradient, cdiv(rows, tile["M"]) * y.stride * x.stride * cdiv(inputs, tile["N"]))(
        packed, order, kept, rows, *strided(weight), *strided(out), y, x, inputs, pitch, **tile
    )


def weight_gradient(
    packed: Tensor,
    order: Tensor | None,
    kept: int,
    batch: Tensor,
    axes: tuple[Axis, Axis],
    tf32: bool,
    out: Tensor,
) -> None:
    """`out` is channels-last."""
    y, x = axes
    pitch, inputs, taps = packed.shape[1], out.shape[1], y.taps * x.taps
    rows, columns = len(batch) * y.phase_size * x.phase_size, y.phase_taps * x.phase_taps * pitch
    tile = tiles.product(packed, tf32, columns, inputs, rows, indirect=False)
    down, across = cdiv(columns, tile["M"]) * y.stride * x.stride, cdiv(inputs, tile["N"])
    steps = cdiv(rows, tile["K"])
    splits = tiles.splits(out.device, down * across, steps)
    parts = (
        out.new_empty((splits, kept * taps * inputs), dtype=torch.float32) if splits > 1 else None
    )
    dropped = (len(out) - kept) * taps
    launch(_weight_gradient, (down * splits + cdiv(dropped, tile["M"])) * across)(
        packed,
        order,
        kept,
        dropped,
        rows,
        cdiv(steps, splits) * tile["K"],
        down * splits,
        *strided(batch),
        parts,
        out,
        y,
        x,
        inputs,
        pitch,
        **tile,
    )
    if parts is not None:
        sum_by_channel(parts, out, order, width=taps * inputs)


@triton.jit(do_not_specialize=["kept", "rows"])
def _input_gradient(
    packed: tl.tensor,
    order: tl.tensor,
    kept: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    weight_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    Y: tl.constexpr,
    X: tl.constexpr,
    INPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    across = (INPUTS + N - 1) // N
    channel = tl.program_id(0) % across * N + tl.arange(0, N)[None, :]
    index = tl.program_id(0) // across
    phase, columns = phase_of(index, Y, X, PITCH)
    row = index // (Y.stride * X.stride) * M + tl.arange(0, M)

    total = tl.full((M, N), 0, tl.float32)
    for start in range(0, columns, K):
        column = start + tl.arange(0, K)
        tap_y, tap_x, slot, exists = tap_of(column, phase, Y, X, PITCH)
        exists &= slot < kept
        output = slot if order is None else tl.load(order + slot, exists, 0)
        where = offsets(weight_strides, output[:, None], channel, (tap_y * X.taps + tap_x)[:, None])
        filters = tl.load(weight + where, exists[:, None] & (channel < INPUTS), 0)
        grads = load_tile(packed, row, rows, column, phase, Y, X, PITCH)
        total = tl.dot(grads, filters, total, input_precision=PRECISION)

    example, y, x, pixel = pixel_of(row, phase, Y, X)
    inside = (row < rows) & (y < Y.size) & (x < X.size)
    where = offsets(out_strides, example[:, None], channel, pixel[:, None])
    tl.store(out + where, total, inside[:, None] & (channel < INPUTS))


@triton.jit(do_not_specialize=["kept", "dropped", "rows", "products"])
def _weight_gradient(
    packed: tl.tensor,
    order: tl.tensor,
    kept: tl.tensor,
    dropped: tl.tensor,
    rows: tl.tensor,
    rows_a_split: tl.tensor,
    products: tl.tensor,
    batch: tl.tensor,
    strides: tl.tuple,
    parts: tl.tensor,
    out: tl.tensor,
    Y: tl.constexpr,
    X: tl.constexpr,
    INPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    # For each tile of input channels, `products` programs multiply and the others zero the dropped
    # filters. That is most of a wide Linear's time, and mixing the two hides one behind the other.
    TAPS: tl.constexpr = Y.taps * X.taps
    programs = products + (dropped + M - 1) // M
    index = tl.program_id(0) % programs
    channel = tl.program_id(0) // programs * N + tl.arange(0, N)[None, :]

    if index < products:
        down = (Y.phase_taps * X.phase_taps * PITCH + M - 1) // M
        column = index % down * M + tl.arange(0, M)
        phase, columns = phase_of(index // down, Y, X, PITCH)
        split = index // (down * Y.stride * X.stride)
        first = split * rows_a_split
        end = tl.where(index % down * M < columns, tl.minimum(first + rows_a_split, rows), first)

        total = tl.full((M, N), 0, tl.float32)
        for start in range(first, end, K):
            row = start + tl.arange(0, K)
            example, y, x, pixel = pixel_of(row, phase, Y, X)
            read = (row < rows) & (y < Y.reach) & (x < X.reach)
            where = offsets(strides, example[:, None], channel, pixel[:, None])
            pixels = tl.load(batch + where, read[:, None] & (channel < INPUTS), 0)
            grads = load_tile(packed, row, rows, column, phase, Y, X, PITCH)
            total = tl.dot(tl.trans(grads), pixels, total, input_precision=PRECISION)

        tap_y, tap_x, slot, exists = tap_of(column, phase, Y, X, PITCH)
        exists &= slot < kept
        if parts is None:
            target = out
            output = slot if order is None else tl.load(order + slot, exists, 0)
        else:
            target = parts
            output = split * kept + slot
        place = (output.to(tl.int64) * TAPS + tap_y * X.taps + tap_x) * INPUTS
        tl.store(target + place[:, None] + channel, total, exists[:, None] & (channel < INPUTS))
    elif order is not None:
        tap = (index - products) * M + tl.arange(0, M)
        zeroed = tl.load(order + kept + tap // TAPS, tap < dropped, 0)
        zeros = out + (zeroed.to(tl.int64) * TAPS + tap % TAPS) * INPUTS
        tl.store(zeros[:, None] + channel, 0, (tap < dropped)[:, None] & (channel < INPUTS))
