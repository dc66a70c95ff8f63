"""Packing of float32 in Triton. With TRITON_INTERPRET=1 it takes CPU tensors."""

# Triton reads annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrad.kernels import packing
from regrad.kernels.packing import PLAIN, Affine, Finish, column_sizes, fields, groups, stock, words
from regrad.kernels.packing.stock import prepare as prepare

GROUP = tl.constexpr(packing.GROUP)
ROWS, COLUMNS = tl.constexpr(packing.ROWS), tl.constexpr(32)  # of a matrix, for each program
GOLDEN = tl.constexpr(packing.GOLDEN)
SHIFT_1, FACTOR_1, SHIFT_2, FACTOR_2 = (tl.constexpr(n) for pair in packing.ROUNDS for n in pair)
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
WORDS = tl.constexpr(32)  # of a bitmap, for each program; codes take a group each


@triton.jit
def _places_in_group(BITS: tl.constexpr):
    """This program's words, its values as (field, word), and each field's shift."""
    group = tl.program_id(0).to(tl.int64)
    word, field = tl.arange(0, GROUP * BITS // 32), tl.arange(0, 32 // BITS)[:, None]
    places = group * GROUP + field * (GROUP * BITS // 32) + word[None, :]
    return group * (GROUP * BITS // 32) + word, places, field * BITS


@triton.jit
def _range(lowest, highest, finite, BITS: tl.constexpr):
    upper = (lowest.to(tl.int32, bitcast=True) + tl.where(lowest < 0, 0xFFFF, 0)) & -0x10000
    step = tl.abs(highest - upper.to(tl.float32, bitcast=True)) / ((1 << BITS) - 1)
    lower = (step.to(tl.int32, bitcast=True) + 0xFFFF) >> 16
    return tl.where(finite, upper | lower, 0x7FC07FC0)  # NaN twice


@triton.jit
def _low_and_step(halves):
    low = (halves & -0x10000).to(tl.float32, bitcast=True)
    return low, (halves << 16).to(tl.float32, bitcast=True)


@triton.jit
def _code(x, halves, places, seed, BITS: tl.constexpr):
    low, step = _low_and_step(halves)
    hashed = places.to(tl.uint32) * GOLDEN + seed.to(tl.uint32) + x.to(tl.uint32, bitcast=True)
    hashed = (hashed ^ (hashed >> SHIFT_1)) * FACTOR_1
    hashed = (hashed ^ (hashed >> SHIFT_2)) * FACTOR_2
    level = (x - low) * tl.minimum(1.0 / step, LARGEST) + (hashed >> 16).to(tl.float32) / 65536
    return tl.minimum(tl.where(step <= LARGEST, level, 0.0).to(tl.int32), (1 << BITS) - 1)


@triton.jit(do_not_specialize=["count", "seed"])
def quantize_kernel(values, codes, ranges, count, seed, BITS: tl.constexpr):
    word, places, shift = _places_in_group(BITS)
    x = tl.load(values + tl.minimum(places, count - 1))
    finite = tl.min(tl.where(tl.abs(x) <= LARGEST, 1, 0)) == 1
    x = tl.where(finite, x, 0.0)
    halves = _range(tl.min(x), tl.max(x), finite, BITS)
    tl.store(codes + word, tl.sum(_code(x, halves, places, seed, BITS) << shift, 0))
    tl.store(ranges + tl.program_id(0), halves)


@triton.jit(do_not_specialize=["count"])
def dequantize_kernel(codes, ranges, out, count, BITS: tl.constexpr):
    word, places, shift = _places_in_group(BITS)
    code = (tl.load(codes + word)[None, :] >> shift) & ((1 << BITS) - 1)
    low, step = _low_and_step(tl.load(ranges + tl.program_id(0)))
    tl.store(out + places, low + code.to(tl.float32) * step, places < count)


@triton.jit
def _tile(width):
    """This program's group of rows, and its columns."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    return program // tiles, program % tiles * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit(do_not_specialize=["rows", "seed"])
def quantize_columns_kernel(
    values, codes, ranges, rows, width, seed, BITS: tl.constexpr, FIELDS: tl.constexpr
):
    group, column = _tile(width)
    end, inside = tl.minimum(rows, (group + 1) * ROWS), column[None, :] < width
    row = tl.minimum(group * ROWS + tl.arange(0, 128), end - 1)[:, None]
    x = tl.load(values + row * width + column[None, :], inside, 0.0)
    finite = tl.min(tl.where(tl.abs(x) <= LARGEST, 1, 0), 0) == 1
    x = tl.where(finite[None, :], x, 0.0)
    halves = _range(tl.min(x, 0), tl.max(x, 0), finite, BITS)
    tl.store(ranges + group * width + column, halves, column < width)

    word = group * (ROWS // FIELDS) + tl.arange(0, 32)[:, None]
    packed = tl.zeros((32, COLUMNS), tl.int32)
    for field in tl.static_range(FIELDS):
        places = tl.minimum(word * FIELDS + field, end - 1) * width + column[None, :]
        code = _code(tl.load(values + places, inside, 0.0), halves[None, :], places, seed, BITS)
        packed |= code << (field * BITS)
    tl.store(codes + word * width + column[None, :], packed, inside & (word * FIELDS < end))


@triton.jit(do_not_specialize=["rows"])
def dequantize_columns_kernel(
    codes, ranges, out, rows, width, BITS: tl.constexpr, FIELDS: tl.constexpr
):
    group, column = _tile(width)
    row = group * ROWS + tl.arange(0, 128)[:, None]
    inside = (row < tl.minimum(rows, (group + 1) * ROWS)) & (column[None, :] < width)
    word = tl.load(codes + row // FIELDS * width + column[None, :], inside, 0)
    code = (word >> (row % FIELDS * BITS).to(tl.int32)) & ((1 << BITS) - 1)
    low, step = _low_and_step(tl.load(ranges + group * width + column, column < width, 0)[None, :])
    tl.store(out + row * width + column[None, :], low + code.to(tl.float32) * step, inside)


@triton.jit
def _places_in_bitmap():
    """This program's words, its values as (word, bit), and each bit's number."""
    word = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    bit = tl.arange(0, 32)[None, :]
    return word, word[:, None] * 32 + bit, bit


@triton.jit
def _flags(bitmap, count):
    word, places, bit = _places_in_bitmap()
    return places, (tl.load(bitmap + word, word * 32 < count, 0)[:, None] >> bit) & 1


@triton.jit
def _ranks(flags, ends):
    """Each marked value's place in the list. `ends` counts the marks up to each program's end."""
    in_word = tl.sum(flags, 1)
    before = tl.load(ends + tl.program_id(0)) - tl.sum(in_word) + tl.cumsum(in_word, 0) - in_word
    return before[:, None] + tl.cumsum(flags, 1) - 1


@triton.jit(do_not_specialize=["count"])
def mark_kernel(values, bitmap, count, low, high):
    word, places, bit = _places_in_bitmap()
    x = tl.load(values + places, places < count, 0.0)
    flags = tl.where((x <= low) | (x >= high) | (places >= count), 0, 1)
    tl.store(bitmap + word, tl.sum(flags << bit, 1), word * 32 < count)


@triton.jit(do_not_specialize=["count"])
def select_kernel(bitmap, values, out, count):
    places, flags = _flags(bitmap, count)
    inside = places < count
    tl.store(out + places, tl.load(values + places, inside & (flags != 0), 0.0), inside)


@triton.jit(do_not_specialize=["count"])
def mark_largest_kernel(values, cut, bitmap, marked, count):
    word, places, bit = _places_in_bitmap()
    size = tl.abs(tl.load(values + places, places < count, 0.0))
    flags = tl.where((size < tl.load(cut)) | (size == 0), 0, 1)
    tl.store(bitmap + word, tl.sum(flags << bit, 1), word * 32 < count)
    tl.store(marked + tl.program_id(0), tl.sum(flags))


@triton.jit(do_not_specialize=["count"])
def gather_kernel(bitmap, ends, values, kept, count):
    places, flags = _flags(bitmap, count)
    tl.store(kept + _ranks(flags, ends), tl.load(values + places, flags != 0), flags != 0)


@triton.jit(do_not_specialize=["count"])
def count_kernel(bitmap, marked, count):
    _, flags = _flags(bitmap, count)
    tl.store(marked + tl.program_id(0), tl.sum(flags))


@triton.jit(do_not_specialize=["count"])
def scatter_kernel(bitmap, ends, kept, out, count):
    places, flags = _flags(bitmap, count)
    tl.store(out + places, tl.load(kept + _ranks(flags, ends), flags != 0, 0.0), places < count)


def quantize(
    values: Tensor, bits: int, seed: int, affine: Affine | None = None
) -> tuple[Tensor, Tensor]:
    values, count = stock.before(values, affine), groups(len(values))
    codes = values.new_empty(count * packing.GROUP * bits // 32, dtype=torch.int32)
    ranges = codes.new_empty(count)
    _launch(quantize_kernel, count, values, codes, ranges, len(values), seed, bits)
    return codes, ranges


def dequantize(
    codes: Tensor, ranges: Tensor, bits: int, out: Tensor, finish: Finish = PLAIN
) -> None:
    values = out if finish.addend is None else torch.empty_like(out)
    _launch(dequantize_kernel, groups(len(out)), codes, ranges, values, len(out), bits)
    stock.after(values, finish, out)


def quantize_columns(
    values: Tensor, width: int, bits: int, seed: int, affine: Affine | None = None
) -> tuple[Tensor, Tensor]:
    sizes, rows = column_sizes(len(values), width, bits), len(values) // width
    codes, ranges = (values.new_empty(size, dtype=torch.int32) for size in sizes)
    arguments = stock.before(values, affine), codes, ranges, rows, width, seed, bits, fields(bits)
    _launch(quantize_columns_kernel, _tiles(rows, width), *arguments)
    return codes, ranges


def dequantize_columns(
    codes: Tensor, ranges: Tensor, width: int, bits: int, out: Tensor, finish: Finish = PLAIN
) -> None:
    values, rows = out if finish.addend is None else torch.empty_like(out), len(out) // width
    arguments = codes, ranges, values, rows, width, bits, fields(bits)
    _launch(dequantize_columns_kernel, _tiles(rows, width), *arguments)
    stock.after(values, finish, out)


def mark(values: Tensor, low: float, high: float) -> Tensor:
    bitmap = values.new_empty(words(len(values)), dtype=torch.int32)
    _launch(mark_kernel, _programs(values), values, bitmap, len(values), float(low), float(high))
    return bitmap


def select(bitmap: Tensor, values: Tensor, out: Tensor) -> None:
    _launch(select_kernel, _programs(out), bitmap, values, out, len(out))


def prune(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    cut = stock.kth_largest(stock.magnitudes(values), k)
    bitmap = values.new_empty(words(len(values)), dtype=torch.int32)
    marked = bitmap.new_empty(_programs(values))
    _launch(mark_largest_kernel, len(marked), values, cut, bitmap, marked, len(values))
    ends = marked.cumsum(0)
    kept = values.new_empty(int(ends[-1]))
    _launch(gather_kernel, len(ends), bitmap, ends, values, kept, len(values))
    return bitmap, kept


def restore(bitmap: Tensor, kept: Tensor, out: Tensor) -> None:
    marked = bitmap.new_empty(_programs(out))
    _launch(count_kernel, len(marked), bitmap, marked, len(out))
    _launch(scatter_kernel, len(marked), bitmap, marked.cumsum(0), kept, out, len(out))


def _tiles(rows: int, width: int) -> int:
    return triton.cdiv(rows, ROWS.value) * triton.cdiv(width, COLUMNS.value)


def _programs(values: Tensor) -> int:
    return triton.cdiv(words(len(values)), WORDS.value)


def _launch(kernel: Any, programs: int, first: Tensor, *rest: object) -> None:
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        kernel[(programs,)](first, *rest)
