"""What saved-tensor hooks must see to themselves."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from regrad._torch.dispatch import uncached


def outer_hooks() -> Any:
    """The (pack, unpack) hooks in force, or None. Autograd calls only the innermost pair."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler may skip a frame, yet trace what that calls. Importing it takes seconds."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


@contextmanager
def own_hooks(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Iterator[None]:
    """Marked as checkpointing marks its own, so that its selective cache passes them by."""
    marked = partial(uncompiled(pack))
    vars(marked).update(_checkpoint_internal=True, _user_hooks=outer_hooks())
    try:
        with saved_tensors_hooks(marked, unpack):
            yield
    finally:
        del vars(marked)["_user_hooks"]  # the graph holds `marked`


@contextmanager
def own_ops() -> Iterator[None]:
    """A block whose ops neither a tensor's subclass nor a selective checkpoint sees."""
    with uncached(), torch._C.DisableTorchFunctionSubclass():
        yield


def check_version(layer: str, tensor: Tensor, saved_at: int) -> None:
    if tensor._version != saved_at:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor saved by layer {layer!r} is at version {tensor._version}; "
            f"expected version {saved_at} instead"
        )
