"""Scale and round a tensor for both of its products, in one visit.

Tensor cores want both 8-bit operands contiguous along the sum, so codes are (steps, lines, depth)
and scales are (steps, lines). A line is a row or a column of the product, a step is up to GROUP
terms of its sum under one scale, and zeros fill up the last. A product's tile is then one stretch
of memory.

Along channels, the lines are the rows (examples × pixels). Along examples, the lines are the
channels, and a step holds one block of examples at a few pixels.
"""

# Triton reads annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels import int8
from regrad.kernels.cuda.replay import launch
from regrad.kernels.cuda.tensors import offsets, pixels_of, positions_of, strided
from regrad.kernels.cuda.tiles import cdiv, fitted
from regrad.kernels.int8 import GROUP, Rounded, examples_and_pixels
from regrad.kernels.int8.cuda.graphs import replay_count
from regrad.kernels.int8.stock import Scaling
from regrad.kernels.packing.cuda import FACTOR_1, FACTOR_2, GOLDEN, LARGEST, SHIFT_1, SHIFT_2

TOP, ONE, FLOOR = (tl.constexpr(n) for n in (int8.TOP, int8.ONE, int8.FLOOR))
FRACTION_BITS = tl.constexpr(int8.ONE.bit_length() - 1)
_SHALLOWEST = 32  # sum that a tensor core takes in 8 bits


class Rounding(NamedTuple):
    scaling: Scaling
    seed: int | None  # None rounds to nearest


class SumSteps(NamedTuple):
    """How a sum over examples and pixels is cut up. In a step, the examples count fastest."""

    examples: int
    pixels: int
    block: int

    @staticmethod
    def of(shape: torch.Size, scaling: Scaling) -> "SumSteps":
        examples, pixels = examples_and_pixels(shape, scaling.pointwise)
        return SumSteps(examples, pixels, fitted(examples, scaling.run, 2))

    @property
    def depth(self) -> int:
        return fitted(self.block * self.pixels, GROUP, _SHALLOWEST)

    @property
    def blocks(self) -> int:
        return cdiv(self.examples, self.block)

    @property
    def per_block(self) -> int:
        return cdiv(self.block * self.pixels, self.depth)

    def shape(self, channels: int) -> tuple[int, int, int]:
        return self.blocks * self.per_block, channels, self.depth


def quantize(
    tensor: Tensor,
    along_channels: Rounding | None = None,
    along_examples: Rounding | None = None,
    summed: bool = False,
) -> tuple[Any, Any, Tensor | None]:
    """The `Rounded` for each that is given and, if `summed`, each channel's sum in float32."""
    rows, channels = positions_of(tensor), tensor.shape[1]
    steps = SumSteps(rows, 1, fitted(rows, GROUP))
    if along_examples:
        steps = SumSteps.of(tensor.shape, along_examples.scaling)
    count, breadth = steps.blocks * steps.per_block, fitted(channels, GROUP, _SHALLOWEST)
    groups = cdiv(channels, breadth)
    floats = partial(tensor.new_empty, dtype=torch.float32)
    source = *strided(tensor), steps.examples, channels
    tile = {
        "MAP": pixels_of(tensor),
        "PIXELS": steps.pixels,
        "BLOCK": steps.block,
        "ROWS": steps.depth,
        "COLUMNS": breadth,
        "num_warps": 8,
    }

    def empty(*shape: int) -> Rounded:
        return Rounded(tensor.new_empty(shape, dtype=torch.int8), floats(shape[:2]))

    by_row = empty(groups, rows, breadth) if along_channels else None
    by_channel = empty(*steps.shape(channels)) if along_examples else None
    sums, peaks = floats((count, channels)) if summed else None, None
    if along_examples and steps.per_block > 1:  # no one program sees all that a scale serves
        peaks = tensor.new_zeros((steps.blocks, channels), dtype=torch.int32)
        launch(_block_peaks, count * groups)(
            *source, peaks, PAIRED=along_examples.scaling.paired, **tile
        )
    launch(_quantize, count * groups)(
        *source,
        replay_count(tensor.device),
        *(by_row or (None, None)),
        along_channels and along_channels.seed,
        *(by_channel or (None, None)),
        along_examples and along_examples.seed,
        peaks,
        sums,
        PAIRED_CHANNELS=bool(along_channels and along_channels.scaling.paired),
        PAIRED_EXAMPLES=bool(along_examples and along_examples.scaling.paired),
        **tile,
    )
    return by_row, by_channel, None if sums is None else sums.sum(0)


@triton.jit
def _tile(
    source,
    strides,
    examples,
    channels,
    MAP: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One step of one group of channels. MAP is the tensor's pixels, even if PIXELS is 1."""
    groups = (channels + COLUMNS - 1) // COLUMNS
    step, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    per_block = (BLOCK * PIXELS + ROWS - 1) // ROWS
    block, slot = step // per_block, tl.arange(0, ROWS)
    if PIXELS == 1 and BLOCK == ROWS:  # the same, in a form that Triton knows to be contiguous
        row = block * ROWS + slot
        inside = row < examples
    else:
        example = block * BLOCK + slot % BLOCK
        pixel = step % per_block * (ROWS // BLOCK) + slot // BLOCK
        row, inside = example * PIXELS + pixel, (example < examples) & (pixel < PIXELS)
    channel = group * COLUMNS + tl.arange(0, COLUMNS)
    where = offsets(strides, row[:, None] // MAP, channel[None, :], row[:, None] % MAP)
    values = tl.load(source + where, inside[:, None] & (channel < channels)[None, :], 0)
    return values.to(tl.float32), row, inside, channel, block, step, group


@triton.jit
def _magnitudes(values):
    """As integers, among which NaN is the largest. A maximum of floats would pass over it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _peaks(values, AXIS: tl.constexpr, PAIRED: tl.constexpr):
    peaks = tl.max(_magnitudes(values), AXIS)
    if PAIRED:
        if AXIS == 0:
            pairs = tl.reshape(values, (values.shape[0] // 2, 2, values.shape[1]))
        else:
            pairs = tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2))
        peaks = tl.maximum(peaks, tl.max(_magnitudes(tl.sum(pairs, AXIS + 1)), AXIS))
    return peaks


@triton.jit
def _scales_and_factors(magnitudes):
    peaks = magnitudes.to(tl.float32, bitcast=True)
    peaks = tl.where(peaks <= LARGEST, tl.maximum(peaks, FLOOR), float("nan"))
    top = tl.full(peaks.shape, TOP, tl.float32)
    return tl.div_rn(peaks, top), tl.div_rn(top * ONE, peaks)  # `/` is approximate on a GPU


@triton.jit
def _mix(counters, seed):
    hashed = counters * GOLDEN + seed
    hashed = (hashed ^ (hashed >> SHIFT_1)) * FACTOR_1
    hashed = (hashed ^ (hashed >> SHIFT_2)) * FACTOR_2
    return (hashed >> (32 - FRACTION_BITS)).to(tl.int32)


@triton.jit
def _codes(scaled, row, channel, seed, replays):
    if seed is None:
        noise = ONE // 2
    else:
        moved = seed.to(tl.uint32) + tl.load(replays).to(tl.uint32)
        of_row = _mix(2 * row.to(tl.uint32), moved)
        noise = of_row[:, None] ^ _mix(2 * channel.to(tl.uint32) + 1, moved)[None, :]
    return ((scaled.to(tl.int32) + noise) >> FRACTION_BITS).to(tl.int8)


@triton.jit
def _block_peaks(
    source,
    strides,
    examples,
    channels,
    peaks,
    PAIRED: tl.constexpr,
    MAP: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    values, _, _, channel, block, _, _ = _tile(
        source, strides, examples, channels, MAP, PIXELS, BLOCK, ROWS, COLUMNS
    )
    place = block.to(tl.int64) * channels + channel
    tl.atomic_max(peaks + place, _peaks(values, 0, PAIRED), channel < channels, sem="relaxed")


@triton.jit(do_not_specialize=["row_seed", "channel_seed"])
def _quantize(
    source,
    strides,
    examples,
    channels,
    replays,
    row_codes,
    row_scales,
    row_seed,
    channel_codes,
    channel_scales,
    channel_seed,
    block_peaks,
    sums,
    PAIRED_CHANNELS: tl.constexpr,
    PAIRED_EXAMPLES: tl.constexpr,
    MAP: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    values, row, inside, channel, block, step, group = _tile(
        source, strides, examples, channels, MAP, PIXELS, BLOCK, ROWS, COLUMNS
    )
    present, channel_line = channel < channels, step.to(tl.int64) * channels + channel
    if sums is not None:
        tl.store(sums + channel_line, tl.sum(values, 0), present)
    if row_codes is not None:
        scales, factors = _scales_and_factors(_peaks(values, 1, PAIRED_CHANNELS))
        codes = _codes(values * factors[:, None], row, channel, row_seed, replays)
        line = group.to(tl.int64) * examples * PIXELS + row
        tl.store(row_scales + line, scales, inside)
        place = line[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(row_codes + place, codes, inside[:, None])
    if channel_codes is not None:
        if block_peaks is None:
            peaks = _peaks(values, 0, PAIRED_EXAMPLES)
        else:
            peaks = tl.load(block_peaks + block.to(tl.int64) * channels + channel, present, 0)
        scales, factors = _scales_and_factors(peaks)
        codes = _codes(values * factors[None, :], row, channel, channel_seed, replays)
        tl.store(channel_scales + channel_line, scales, present)
        place = channel_line[None, :] * ROWS + tl.arange(0, ROWS)[:, None]
        tl.store(channel_codes + place, codes, present[None, :])
