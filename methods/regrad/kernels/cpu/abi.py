"""The C structs of src/, and a call into the kernel with torch's threads and allocator."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from regrad._torch.native import thread_pool
from regrad.kernels.cpu.build import BuildError, library

_Allocator = ctypes.CFUNCTYPE(None, c_int64, ctypes.POINTER(c_void_p))
_OUT_OF_MEMORY, _TOO_LARGE = 1, 2


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Runtime(ctypes.Structure):
    _fields_ = (("parallel", c_void_p), ("allocator", _Allocator), ("threads", c_int64))


class CEntries(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "examples channels pixels channels_last in_memory_order room"),
        *_fields(c_void_p, "start count index value"),
    )


class CBudget(ctypes.Structure):
    _fields_ = _fields(c_double, "keep variance cut expected")


class CDraw(ctypes.Structure):
    _fields_ = (
        ("cut", c_double),
        ("run_examples", c_int64),
        ("starts", c_void_p),
        ("total", c_int64),
    )


class CAxis(ctypes.Structure):
    _fields_ = _fields(c_int64, "input output kernel stride padding dilation")


class CConvolution(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "in_channels groups"),
        *_fields(CAxis, "rows columns"),
        *_fields(c_int64, "input_channels_last weight_channels_last"),
        *_fields(c_void_p, "input weight input_grad weight_grad bias_grad"),
    )


_Argument = ctypes.Structure | torch.Tensor | int | float | None


def call(function: str, *arguments: _Argument, main: Path | None = None) -> None:
    kernel = library(main) if main else library()
    if isinstance(kernel, BuildError):
        raise BuildError(*kernel.args)
    scratch: list[torch.Tensor] = []
    failures: list[BaseException] = []

    # The address goes through a pointer: what an interrupted callback returns is undefined.
    def allocate(size: int, address: Any) -> None:
        try:
            scratch.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
            address[0] = scratch[-1].data_ptr()
        except BaseException as failure:  # ctypes would swallow it
            failures.append(failure)

    runtime = _Runtime(thread_pool(), _Allocator(allocate), torch.get_num_threads())
    status = getattr(kernel, function)(*map(_to_c, (runtime, *arguments)))
    scratch.clear()
    if status == _OUT_OF_MEMORY:
        # Only a signal, handled as the callback starts, can fail outside its `try`.
        raise failures[0] if failures else KeyboardInterrupt
    if status == _TOO_LARGE:
        raise ValueError("the rows of this image are too long for the CPU kernel; use 'function'")


def _to_c(argument: _Argument) -> object:
    if argument is None:
        return c_void_p()
    if isinstance(argument, ctypes.Structure):
        return ctypes.byref(argument)
    if isinstance(argument, float):
        return c_double(argument)
    return c_int64(argument) if isinstance(argument, int) else c_void_p(argument.data_ptr())
