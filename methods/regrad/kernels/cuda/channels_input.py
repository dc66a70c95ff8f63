"""dL/dx from whole channels: A @ W, with A as in `phases`."""

import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels.cuda import tiles
from regrad.kernels.cuda.geometry import Axis
from regrad.kernels.cuda.phases import load_tile, phase_of, pixels_at, tap_of
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.tensors import is_even, offsets, strided
from regrad.kernels.cuda.tiles import cdiv
from regrad.kernels.cuda.timed_tiles import INPUT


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
    at_once = 0
    if found := tiles.timed(INPUT, packed, y.phase_taps * x.phase_taps, rows, inputs):
        tile, at_once = found[0], found[1].at_once
    kinds, down = y.stride * x.stride * cdiv(inputs, tile["N"]), cdiv(rows, tile["M"])
    if at_once:  # few programs, which each load their filters once
        down = min(down, cdiv(tiles.resident_programs(out.device, at_once), kinds))
    out, strides = strided(out)
    launch(_input_gradient, kinds * down)(
        packed,
        order,
        kept,
        rows,
        *strided(weight),
        out,
        strides,
        y,
        x,
        inputs,
        pitch,
        is_even(strides, y.size * x.size),
        at_once > 0,
        **tile,
    )


@triton.jit
def _load_filters(
    weight: tl.tensor,
    strides: tl.tuple,
    order: tl.tensor,
    kept: tl.tensor,
    column: tl.tensor,
    channel: tl.tensor,
    phase: tl.tuple,
    Y: tl.constexpr,
    X: tl.constexpr,
    INPUTS: tl.constexpr,
    PITCH: tl.constexpr,
) -> tl.tensor:
    tap_y, tap_x, slot, exists = tap_of(column, phase, Y, X, PITCH)
    exists &= slot < kept
    output = slot if order is None else tl.load(order + slot, exists, 0)
    where = offsets(strides, output[:, None], channel[None, :], (tap_y * X.taps + tap_x)[:, None])
    return tl.load(weight + where, exists[:, None] & (channel < INPUTS)[None, :], 0)


@triton.jit(do_not_specialize=["kept", "rows"])
def _input_gradient(
    packed: tl.tensor,
    order: tl.tensor,
    kept: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    Y: tl.constexpr,
    X: tl.constexpr,
    INPUTS: tl.constexpr,
    PITCH: tl.constexpr,
    EVEN: tl.constexpr,
    RESIDENT: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    across = (INPUTS + N - 1) // N
    kinds = across * Y.stride * X.stride
    channel = tl.program_id(0) % across * N + tl.arange(0, N)
    phase, columns = phase_of(tl.program_id(0) // across, Y, X, PITCH)
    first = tl.program_id(0) // kinds * M

    if RESIDENT:
        STEPS: tl.constexpr = (Y.phase_taps * X.phase_taps * PITCH + K - 1) // K
        held = ()
        for step in tl.static_range(STEPS):
            column = step * K + tl.arange(0, K)
            held += (
                _load_filters(
                    weight, strides, order, kept, column, channel, phase, Y, X, INPUTS, PITCH
                ),
            )
        for start in range(first, rows, tl.num_programs(0) // kinds * M):
            row = start + tl.arange(0, M)
            total = tl.full((M, N), 0, tl.float32)
            for step in tl.static_range(STEPS):
                grads = load_tile(packed, row, rows, step * K + tl.arange(0, K), phase, Y, X, PITCH)
                total = tl.dot(grads, held[step], total, input_precision=PRECISION)
            where, inside = pixels_at(row, rows, channel, out_strides, phase, Y, X, EVEN, False)
            tl.store(out + where, total, inside & (channel < INPUTS)[None, :])
    else:
        row = first + tl.arange(0, M)
        total = tl.full((M, N), 0, tl.float32)
        for start in range(0, columns, K):
            column = start + tl.arange(0, K)
            filters = _load_filters(
                weight, strides, order, kept, column, channel, phase, Y, X, INPUTS, PITCH
            )
            grads = load_tile(packed, row, rows, column, phase, Y, X, PITCH)
            total = tl.dot(grads, filters, total, input_precision=PRECISION)
        where, inside = pixels_at(row, rows, channel, out_strides, phase, Y, X, EVEN, False)
        tl.store(out + where, total, inside & (channel < INPUTS)[None, :])
