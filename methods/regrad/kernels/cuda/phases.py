"""The matrix that both gradients of kept channels multiply by, read straight from packed dL/dy.

It has a row for each input pixel of one phase, and a column for each tap of that phase and kept
channel. An entry is the dL/dy of the window that lays that tap on that pixel, or 0 if none does.
"""

import triton
import triton.language as tl


@triton.jit
def _first_tap(phase: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`AXIS.taps` if the phase has none."""
    first = tl.full((), AXIS.taps, tl.int32)
    # Not `min`, whose result is no constant in Triton 3.5.
    TAPS: tl.constexpr = AXIS.period if AXIS.period < AXIS.taps else AXIS.taps
    for tap in tl.static_range(TAPS):
        meets = (phase + AXIS.padding - tap * AXIS.dilation) % AXIS.stride == 0
        first = tl.where(meets, tap, first)
    return first


@triton.jit
def phase_of(index: tl.tensor, Y: tl.constexpr, X: tl.constexpr, PITCH: tl.constexpr) -> tuple:
    """A phase as (first row, first column, first tap down, first tap across), and its width."""
    y, x = index // X.stride % Y.stride, index % X.stride
    tap_y, tap_x = _first_tap(y, Y), _first_tap(x, X)
    columns = (Y.taps - tap_y + Y.period - 1) // Y.period * (X.phase_taps * PITCH)
    return (y, x, tap_y, tap_x), tl.where(tap_x < X.taps, columns, 0)


@triton.jit
def pixel_of(row: tl.tensor, phase: tl.tuple, Y: tl.constexpr, X: tl.constexpr) -> tuple:
    """A row's example, its y and x in the input, and its index among the example's pixels."""
    within = row % (Y.phase_size * X.phase_size)
    y = within // X.phase_size * Y.stride + phase[0]
    x = within % X.phase_size * X.stride + phase[1]
    # The first form lets the compiler see that neighbouring rows are neighbours in memory.
    pixel = within if Y.stride * X.stride == 1 else y * X.size + x
    return row // (Y.phase_size * X.phase_size), y, x, pixel


@triton.jit
def tap_of(
    column: tl.tensor, phase: tl.tuple, Y: tl.constexpr, X: tl.constexpr, PITCH: tl.constexpr
) -> tuple:
    """A column's tap down and across, its place among the kept channels, and if the tap exists."""
    tap_y = phase[2] + column // PITCH // X.phase_taps * Y.period
    tap_x = phase[3] + column // PITCH % X.phase_taps * X.period
    return tap_y, tap_x, column % PITCH, (tap_y < Y.taps) & (tap_x < X.taps)


@triton.jit
def load_tile(
    packed: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    phase: tl.tuple,
    Y: tl.constexpr,
    X: tl.constexpr,
    PITCH: tl.constexpr,
) -> tl.tensor:
    tap_y, tap_x, slot, exists = tap_of(column, phase, Y, X, PITCH)
    # Rows and columns each get their own part of the offset, so a tile costs only additions.
    down = (phase[0] + Y.padding - tap_y * Y.dilation) // Y.stride
    right = (phase[1] + X.padding - tap_x * X.dilation) // X.stride
    shift = (down * X.outputs + right).to(tl.int64) * PITCH + slot
    y, x = row // X.phase_size % Y.phase_size, row % X.phase_size
    example = row // (Y.phase_size * X.phase_size)
    origin = ((example.to(tl.int64) * Y.outputs + y) * X.outputs + x) * PITCH
    y, x = y[:, None] + down[None, :], x[:, None] + right[None, :]
    inside = (y >= 0) & (y < Y.outputs) & (x >= 0) & (x < X.outputs)
    mask = inside & (row < rows)[:, None] & exists[None, :]
    return tl.load(packed + origin[:, None] + shift[None, :], mask, 0)
