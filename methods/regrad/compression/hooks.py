"""What saved-tensor hooks must see to themselves."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def outer_hooks() -> Any:
    """The (pack, unpack) hooks in force, or None. Autograd calls only the innermost pair."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler may skip a frame, yet trace what that calls. Importing it takes seconds."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def check_version(layer: str, tensor: Tensor, saved_at: int) -> None:
    if tensor._version != saved_at:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor saved by layer {layer!r} is at version {tensor._version}; "
            f"expected version {saved_at} instead"
        )
