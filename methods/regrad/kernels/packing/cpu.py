"""Packing of float32, and 1×1 convolutions' gradients, in a threaded C++ library of their own."""

import ctypes
from ctypes import c_int64, c_void_p
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from regrad.kernels.cpu import abi, build
from regrad.kernels.packing import (
    FLAT_BITS,
    GROUP,
    PLAIN,
    SHORTEST_RUN,
    Affine,
    Finish,
    column_sizes,
    groups,
    words,
)

MAIN = Path(__file__).parent / "src" / "packing.cpp"
_call = partial(abi.call, main=MAIN)


class _Affine(ctypes.Structure):
    _fields_ = (("scale", c_void_p), ("shift", c_void_p), ("count", c_int64), ("run", c_int64))


class _Finish(ctypes.Structure):
    _fields_ = (("affine", _Affine), ("addend", c_void_p), ("gain", c_void_p), ("bitmap", c_void_p))


class _Pointwise(ctypes.Structure):
    _fields_ = (
        ("grad", c_void_p),
        *((name, c_int64) for name in ("examples", "outputs", "inputs", "pixels")),
    )


def build_error() -> build.BuildError | None:
    """Why the library could not be built, if it could not. Builds it."""
    found = build.library(MAIN)
    return found if isinstance(found, build.BuildError) else None


def quantize(
    values: Tensor, bits: int, seed: int, affine: Affine | None = None
) -> tuple[Tensor, Tensor]:
    count = groups(values.numel())
    codes = values.new_empty(count * GROUP * bits // 32, dtype=torch.int32)
    ranges = codes.new_empty(count)
    source = _floats(values), values.numel(), _affine(affine)
    _call("regrad_quantize", *source, _known(bits), seed, codes, ranges)
    return codes, ranges


def dequantize(
    codes: Tensor, ranges: Tensor, bits: int, out: Tensor, finish: Finish = PLAIN
) -> None:
    count = groups(out.numel())
    codes = _checked(codes, torch.int32, count * GROUP * _known(bits) // 32)
    ranges = _checked(ranges, torch.int32, count)
    _call("regrad_dequantize", codes, ranges, bits, _floats(out), out.numel(), _finish(finish, out))


def quantize_columns(
    values: Tensor, width: int, bits: int, seed: int, affine: Affine | None = None
) -> tuple[Tensor, Tensor]:
    sizes, rows = column_sizes(values.numel(), width, bits), values.numel() // width
    codes, ranges = (values.new_empty(size, dtype=torch.int32) for size in sizes)
    matrix = _floats(values), rows, width
    _call("regrad_quantize_columns", *matrix, _affine(affine, width), bits, seed, codes, ranges)
    return codes, ranges


def dequantize_columns(
    codes: Tensor, ranges: Tensor, width: int, bits: int, out: Tensor, finish: Finish = PLAIN
) -> None:
    sizes, rows = column_sizes(out.numel(), width, bits), out.numel() // width
    codes, ranges = _checked(codes, torch.int32, sizes[0]), _checked(ranges, torch.int32, sizes[1])
    matrix = _floats(out), rows, width
    _call("regrad_dequantize_columns", codes, ranges, bits, *matrix, _finish(finish, out, width))


def mark(values: Tensor, low: float, high: float) -> Tensor:
    bitmap = values.new_empty(words(values.numel()), dtype=torch.int32)
    _call("regrad_mark", _floats(values), values.numel(), float(low), float(high), bitmap)
    return bitmap


def select(bitmap: Tensor, values: Tensor, out: Tensor) -> None:
    _call(
        "regrad_select",
        _bitmap(bitmap, out),
        _floats(values, out.numel()),
        _floats(out),
        out.numel(),
    )


def prune(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if not 1 <= k <= values.numel():
        raise ValueError(f"k must be from 1 to {values.numel()}, not {k}")
    bitmap = values.new_empty(words(values.numel()), dtype=torch.int32)
    count = values.new_empty((), dtype=torch.int64)
    _call("regrad_mark_largest", _floats(values), values.numel(), k, bitmap, count)
    kept = values.new_empty(int(count))
    _call("regrad_gather", bitmap, values, values.numel(), kept)
    return bitmap, kept


def restore(bitmap: Tensor, kept: Tensor, out: Tensor) -> None:
    _call(
        "regrad_scatter",
        _bitmap(bitmap, out),
        _floats(kept),
        kept.numel(),
        _floats(out),
        out.numel(),
    )


def pointwise_input_grad(grad: Tensor, transposed: Tensor, out: Tensor, adds: bool) -> None:
    """Of a 1×1 convolution, whose weight comes as (inputs, outputs)."""
    op = _pointwise(grad, out)
    weight = _floats(transposed, op.inputs * op.outputs)
    _call("regrad_pointwise_input_grad", op, weight, out, int(adds))


def pointwise_weight_grad(grad: Tensor, x: Tensor, sums: Tensor) -> None:
    """Add dL/dW, in any number of shares, to `sums`: (shares, outputs, inputs)."""
    op, shares = _pointwise(grad, x), len(sums)
    _call(
        "regrad_pointwise_weight_grad",
        op,
        x,
        _floats(sums, shares * op.outputs * op.inputs),
        shares,
    )


def _pointwise(grad: Tensor, x: Tensor) -> _Pointwise:
    examples, outputs, inputs, pixels = *grad.shape[:2], x.shape[1], grad.shape[2:].numel()
    _floats(x, examples * inputs * pixels)
    return _Pointwise(_floats(grad).data_ptr(), examples, outputs, inputs, pixels)


def prepare(fresh: Tensor) -> None:
    _call("regrad_prefer_huge_pages", fresh, fresh.nbytes)


def _known(bits: int) -> int:
    if bits not in FLAT_BITS:
        raise ValueError(f"bits must be 2, 4 or 8, not {bits}")
    return bits


def _floats(tensor: Tensor, count: int | None = None) -> Tensor:
    return _checked(tensor, torch.float32, tensor.numel() if count is None else count)


def _affine(affine: Affine | None, width: int = 0) -> _Affine:
    if affine is None:
        return _Affine(None, None, width or 1, 1)
    scale, shift, run = affine
    if run != 1 if width else run < SHORTEST_RUN:
        raise ValueError(f"the kernel cannot apply one scale to runs of {run} values")
    count = width or scale.numel()
    return _Affine(_floats(scale, count).data_ptr(), _floats(shift, count).data_ptr(), count, run)


def _finish(finish: Finish, out: Tensor, width: int = 0) -> _Finish:
    affine, addend, gain, bitmap = (
        _affine(finish.affine, width),
        finish.addend,
        finish.gain,
        finish.bitmap,
    )
    return _Finish(
        affine,
        None if addend is None else _floats(addend, out.numel()).data_ptr(),
        None if gain is None else _floats(gain, affine.count).data_ptr(),
        None if bitmap is None else _bitmap(bitmap, out).data_ptr(),
    )


def _bitmap(bitmap: Tensor, of: Tensor) -> Tensor:
    return _checked(bitmap, torch.int32, words(of.numel()))


def _checked(tensor: Tensor, dtype: torch.dtype, count: int) -> Tensor:
    if not (tensor.is_cpu and tensor.is_contiguous()) or (
        (tensor.dtype, tensor.numel()) != (dtype, count)
    ):
        raise ValueError(
            f"the kernel needs {count} contiguous values of {dtype} on the CPU, not "
            f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
    return tensor
