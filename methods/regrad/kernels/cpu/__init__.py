"""The C++ kernel for x86-64 and Arm CPUs."""

import ctypes

from regrad.kernels.cpu.backward import ConvSettings, sparse_backward
from regrad.kernels.cpu.build import BuildError, library
from regrad.kernels.cpu.custom_ops import SelectionArgs, select, select_and_backward
from regrad.kernels.cpu.selection import Entries, sample, top_k

__all__ = [
    "BuildError",
    "ConvSettings",
    "Entries",
    "SelectionArgs",
    "cpu_kernel_isa",
    "library",
    "sample",
    "select",
    "select_and_backward",
    "sparse_backward",
    "top_k",
]


def cpu_kernel_isa() -> str | None:
    """Name the CPU kernel's instruction set. The first call builds the kernel if need be.

    Returns:
        "AVX-512", "AVX2", "NEON" or "generic"; None if it cannot be built, as without a compiler.

    Examples:
        >>> regrad.cpu_kernel_isa() in ("AVX-512", "AVX2", "NEON", "generic")
        True
    """
    kernel = library()
    if isinstance(kernel, BuildError):
        return None
    kernel.regrad_isa.restype = ctypes.c_char_p
    return kernel.regrad_isa().decode()
