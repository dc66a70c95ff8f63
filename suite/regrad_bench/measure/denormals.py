"""Adam's moments of a dead unit decay into denormals, which slow a CPU down many times."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@contextmanager
def denormals_flushed() -> Iterator[None]:
    _set_on_every_thread(True)
    try:
        yield
    finally:
        _set_on_every_thread(False)


def _set_on_every_thread(flush: bool) -> None:
    """torch sets only the calling thread's mode, so each thread of its pool makes the call."""
    torch.set_flush_denormal(flush)
    # GNU's, LLVM's and Intel's OpenMP all have this entry. Threads started later inherit the mode.
    if parallel := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
        parallel.restype = None
        parallel(_Body(lambda _: torch.set_flush_denormal(flush)), None, torch.get_num_threads(), 0)
