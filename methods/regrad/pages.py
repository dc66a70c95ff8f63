"""Large tensors of zeros: their small pages can take longer than a sparse backward pass."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2**21
_ALWAYS_FRESH = 2**25  # bytes from which malloc takes every block anew from the system


def zeros_like(tensor: Tensor) -> Tensor:
    """`torch.zeros_like`, on huge pages where Linux offers them."""
    zeros = torch.empty_like(tensor)
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice and zeros.is_cpu and type(zeros) is Tensor and zeros.nbytes >= _ALWAYS_FRESH:
        first = zeros.data_ptr() + -zeros.data_ptr() % _HUGE_PAGE
        length = (zeros.data_ptr() + zeros.nbytes - first) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), advice)
    return zeros.zero_()
