"""Work that a selective checkpoint must not see."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    """For ops that a recomputation may not repeat, or whose results are written in place.

    A selective checkpoint caches the results of ops, and hands them back in the same order.
    """
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
