"""Which of a module's floating-point inputs are masks, and no activations."""

from typing import Any

import torch
from torch import Tensor, nn

from regrad._torch.dispatch import uncached
from regrad.core.containers import tensors_in
from regrad.core.layers import argument_names

_BIASES = ("attn_bias", "attention_bias")


def masks_among(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[int]:
    """The ids of those that are named so, or that block a position by the lowest value there is.

    The first tensor is what the module works on, whatever its name.
    """
    tensors = tensors_in((args, kwargs))
    if len(tensors) < 2:
        return set()
    others = [tensor for tensor in tensors[1:] if tensor.is_floating_point()]
    named = [*zip(argument_names(layer), args, strict=False), *kwargs.items()]
    by_name = tensors_in([value for name, value in named if _names_a_mask(name)])
    found = set(map(id, by_name)) - set(map(id, tensors_in(args)[:1]))
    return found | {id(tensor) for tensor in others if id(tensor) not in found and _blocks(tensor)}


def _names_a_mask(name: str) -> bool:
    return name.endswith(("mask", "masks")) or name in _BIASES


def _blocks(tensor: Tensor) -> bool:
    if tensor.is_nested or tensor.layout != torch.strided or tensor.is_meta:
        return False
    with uncached():
        return bool((tensor <= torch.finfo(tensor.dtype).min).any())
