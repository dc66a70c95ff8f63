"""Large tensors of zeros: writing those can take longer than a sparse backward pass.

The C++ asks for huge pages too, but for tensors that it fills. This leaves pages unwritten, and
serves `function`, which must work without a compiler.
"""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_ALWAYS_FRESH = 2**25  # bytes from which malloc takes every block anew from the system


def zeros_like(tensor: Tensor) -> Tensor:
    """`torch.zeros_like`. On Linux, the system zeroes each huge page when it is first written."""
    zeros = torch.empty_like(tensor)
    plain = zeros.is_cpu and type(zeros) is Tensor
    if not (hasattr(mmap, "MADV_HUGEPAGE") and plain and zeros.nbytes >= _ALWAYS_FRESH):
        return zeros.zero_()
    memory = zeros.as_strided((zeros.numel(),), (1,)).view(torch.uint8)
    start = -zeros.data_ptr() % _HUGE_PAGE
    end = start + (zeros.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    pages = memory[start:end]
    pages[0] = 1  # to see that they were dropped: an emulator may only say so
    if not _advise(pages, mmap.MADV_DONTNEED) or pages[0]:
        return zeros.zero_()
    _advise(pages, mmap.MADV_HUGEPAGE)
    memory[:start] = memory[end:] = 0
    return zeros


def _advise(memory: Tensor, advice: int) -> bool:
    address, length = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(memory.nbytes)
    return ctypes.CDLL(None).madvise(address, length, advice) == 0
