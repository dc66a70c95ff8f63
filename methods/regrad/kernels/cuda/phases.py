"""The matrix that both gradients of kept channels multiply by, read straight from packed dL/dy.

It has a row for each input pixel of one phase, and a column for each tap of that phase and kept
channel. An entry is the dL/dy of the window that lays that tap on that pixel, or 0 if none does.
"""

import triton
import triton.language as tl

from regrad.kernels.cuda.tensors import offsets


@triton.jit
def _first_tap(phase: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`AXIS.taps` if the phase has none."""
    first = tl.full((), AXIS.taps, tl.int32)
    for tap in tl.static_range(min(AXIS.period, AXIS.taps)):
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
def _place_of(row: tl.tensor, Y: tl.constexpr, X: tl.constexpr) -> tuple:
    """A row's example, and its y and x among the pixels of the phase."""
    unsigned = row.to(tl.uint32)  # which divides in fewer instructions
    line = unsigned // X.phase_size
    example = line // Y.phase_size
    y, x = line - example * Y.phase_size, unsigned - line * X.phase_size
    return example.to(tl.int32), y.to(tl.int32), x.to(tl.int32)


@triton.jit
def pixels_at(
    row: tl.tensor,
    rows: tl.tensor,
    channel: tl.tensor,
    strides: tl.tuple,
    phase: tl.tuple,
    Y: tl.constexpr,
    X: tl.constexpr,
    EVEN: tl.constexpr,
    READ: tl.constexpr,
) -> tuple:
    """The offsets of rows × channels in x or dL/dx, and which rows exist, or else are `READ`.

    With `EVEN`, each example begins one pixel's stride after the end of the one before.
    """
    HEIGHT: tl.constexpr = Y.reach if READ else Y.size
    WIDTH: tl.constexpr = X.reach if READ else X.size
    example, y, x = _place_of(row, Y, X)
    y, x = y * Y.stride + phase[0], x * X.stride + phase[1]
    inside = row < rows
    if Y.phase_size * Y.stride > HEIGHT or X.phase_size * X.stride > WIDTH:
        inside &= (y < HEIGHT) & (x < WIDTH)
    # The forms without y and x let the compiler see that neighbouring rows are so in memory.
    if EVEN:
        pixel = row if Y.stride * X.stride == 1 else (example * Y.size + y) * X.size + x
        example = tl.zeros_like(row)
    else:
        pixel = row % (Y.size * X.size) if Y.stride * X.stride == 1 else y * X.size + x
        example = row // (Y.phase_size * X.phase_size)
    return offsets(strides, example[:, None], channel[None, :], pixel[:, None]), inside[:, None]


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
    # Rows and columns each get their own share of the offset, so a tile costs only additions.
    down = (phase[0] + Y.padding - tap_y * Y.dilation) // Y.stride
    right = (phase[1] + X.padding - tap_x * X.dilation) // X.stride
    shift = (down * X.outputs + right).to(tl.int64) * PITCH + slot
    example, y, x = _place_of(row, Y, X)
    if Y.phase_size == Y.outputs and X.phase_size == X.outputs:
        origin = row.to(tl.int64) * PITCH
    else:
        origin = ((example.to(tl.int64) * Y.outputs + y) * X.outputs + x) * PITCH
    # Without its sign, what lies before the start is past the end.
    inside = (y[:, None] + down[None, :]).to(tl.uint32) < Y.outputs
    inside &= (x[:, None] + right[None, :]).to(tl.uint32) < X.outputs
    mask = inside & (row < rows)[:, None] & exists[None, :]
    return tl.load(packed + origin[:, None] + shift[None, :], mask, 0)
