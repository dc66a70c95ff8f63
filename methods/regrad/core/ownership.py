"""Make a gradient that a user's code returns autograd's own.

Autograd keeps it until it has summed all parts, and may make it a `.grad` that is added to in
place. So one that lies in a rule's state or a method's workspace must be copied. Put `new_alias`
in its place, so that your own reference is gone, and then call `copy_if_shared`.
"""

from typing import TypeGuard, TypeVar

import torch
from torch import Tensor

from regrad._torch.dispatch import has_storage, is_vectorized
from regrad._torch.storage import shares_storage
from regrad.core.tensors import is_plain

T = TypeVar("T", Tensor, Tensor | None)


def new_alias(grad: T) -> T:
    return grad.detach() if _can_tell(grad) else grad


def copy_if_shared(alias: T) -> T:
    return alias.clone() if _can_tell(alias) and shares_storage(alias) else alias


def _can_tell(grad: Tensor | None) -> TypeGuard[Tensor]:
    if grad is None or torch.compiler.is_compiling() or grad.requires_grad:
        return False
    return is_plain(grad) and not is_vectorized(grad) and has_storage(grad)
