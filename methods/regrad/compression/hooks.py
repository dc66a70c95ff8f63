"""What autograd leaves undone once saved-tensor hooks are set."""

from typing import Any

import torch
from torch import Tensor


def outer_hooks() -> Any:
    """The (pack, unpack) hooks in force, or None. Autograd calls only the innermost pair."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def check_version(layer: str, tensor: Tensor, saved_at: int) -> None:
    if tensor._version != saved_at:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor saved by layer {layer!r} is at version {tensor._version}; "
            f"expected version {saved_at} instead"
        )
