"""dL/dW from whole channels: xᵀ @ A, with A as in `phases`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.filters import finish_filters
from regrad.kernels.cuda.geometry import Axis
from regrad.kernels.cuda.phases import load_tile, phase_of, pixels_at, tap_of
from regrad.kernels.cuda.replay import aside, launch
from regrad.kernels.cuda.tensors import is_even, strided
from regrad.kernels.cuda.tiles import cdiv
from regrad.kernels.cuda.timed_tiles import WEIGHT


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
    pitch, inputs = packed.shape[1], out.shape[1]
    rows, columns = len(batch) * y.phase_size * x.phase_size, y.phase_taps * x.phase_taps * pitch
    tile = tiles.product(packed, tf32, inputs, columns, rows, indirect=False) | {"TAIL": 0}
    at_once = 2
    if found := tiles.timed(WEIGHT, packed, y.phase_taps * x.phase_taps, inputs, columns):
        tile, at_once = found[0] | {"TAIL": found[1].tail}, found[1].at_once
    programs = (
        cdiv(inputs, tile["M"]) * cdiv(columns, tile["N"] + tile["TAIL"]) * y.stride * x.stride
    )
    splits = tiles.splits(out.device, programs, cdiv(rows, tile["K"]), at_once)
    batch, strides = strided(batch)
    layer = y, x, inputs, pitch, is_even(strides, y.size * x.size)

    def multiply(target: Tensor, places: Tensor | None) -> None:
        launch(_weight_gradient, programs, splits)(
            packed, places, kept, rows, batch, strides, target, *layer, **tile
        )

    if splits > 1:
        parts = out.new_empty((splits, kept * out[0].numel()), dtype=torch.float32)
        with aside():
            multiply(parts, None)
            finish_filters(parts, order, kept, out)
    else:
        with aside():
            finish_filters(None, order, kept, out)
        multiply(out, order)


@triton.jit
def _store(
    total: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    kept: tl.tensor,
    channel: tl.tensor,
    column: tl.tensor,
    phase: tl.tuple,
    Y: tl.constexpr,
    X: tl.constexpr,
    INPUTS: tl.constexpr,
    PITCH: tl.constexpr,
) -> None:
    tap_y, tap_x, slot, exists = tap_of(column, phase, Y, X, PITCH)
    exists &= slot < kept
    output = tl.program_id(1) * kept + slot if order is None else tl.load(order + slot, exists, 0)
    place = (output.to(tl.int64) * (Y.taps * X.taps) + tap_y * X.taps + tap_x) * INPUTS
    mask = (channel < INPUTS)[:, None] & exists[None, :]
    tl.store(out + channel[:, None] + place[None, :], total, mask)


@triton.jit(do_not_specialize=["kept", "rows"])
def _weight_gradient(
    packed: tl.tensor,
    order: tl.tensor,
    kept: tl.tensor,
    rows: tl.tensor,
    batch: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    Y: tl.constexpr,
    X: tl.constexpr,
    INPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    EVEN: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    TAIL: tl.constexpr,
    K: tl.constexpr,
) -> None:
    across = (Y.phase_taps * X.phase_taps * PITCH + N + TAIL - 1) // (N + TAIL)
    first = tl.program_id(0) % across * (N + TAIL)
    phase, columns = phase_of(tl.program_id(0) // across, Y, X, PITCH)
    channel = tl.program_id(0) // (across * Y.stride * X.stride) * M + tl.arange(0, M)
    column = first + tl.arange(0, N)
    total = tl.full((M, N), 0, tl.float32)
    if TAIL:
        tail = first + N + tl.arange(0, TAIL)
        tail_total = tl.full((M, TAIL), 0, tl.float32)

    if first < columns:
        for start in range(tl.program_id(1) * K, rows, tl.num_programs(1) * K):
            row = start + tl.arange(0, K)
            where, read = pixels_at(row, rows, channel, strides, phase, Y, X, EVEN, True)
            pixels = tl.trans(tl.load(batch + where, read & (channel < INPUTS)[None, :], 0))
            grads = load_tile(packed, row, rows, column, phase, Y, X, PITCH)
            total = tl.dot(pixels, grads, total, input_precision=PRECISION)
            if TAIL:
                rest = load_tile(packed, row, rows, tail, phase, Y, X, PITCH)
                tail_total = tl.dot(pixels, rest, tail_total, input_precision=PRECISION)

        _store(total, out, order, kept, channel, column, phase, Y, X, INPUTS, PITCH)
        if TAIL:
            _store(tail_total, out, order, kept, channel, tail, phase, Y, X, INPUTS, PITCH)
