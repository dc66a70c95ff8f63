"""Facts about a tensor that torch has no call for."""

import torch
from torch import Tensor


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_counter(tensor: Tensor) -> Tensor:
    """An alias whose `_version` follows the tensor's. A plain tensor's keeps no memory alive."""
    alias = tensor.detach()
    if type(alias) is Tensor and alias.layout == torch.strided and not alias.is_nested:
        alias.data = alias.new_empty(0)
    return alias


def expands(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)
