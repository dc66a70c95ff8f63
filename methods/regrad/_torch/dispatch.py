"""Work that a selective checkpoint must not see."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode


def uncached() -> AbstractContextManager[Any]:
    """For ops that a recomputation may not repeat, or whose results are written in place.

    A selective checkpoint caches the results of ops, and hands them back in the same order.
    """
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    caches = _CachingTorchDispatchMode | _CachedTorchDispatchMode
    caching = any(isinstance(mode, caches) for mode in _get_current_dispatch_mode_stack())
    return _disable_current_modes() if caching else nullcontext()
