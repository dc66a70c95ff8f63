"""Facts about a tensor that torch has no call for."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

TensorEdge = tuple[Any, int]  # a tensor in autograd's graph: its node, and which of its outputs


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def edge_of(tensor: Tensor) -> TensorEdge:
    """In the form that `node.next_functions` has."""
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie in its own memory, where its strides say."""
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (tensor.is_nested or wrapper)


def version_counter(tensor: Tensor) -> Tensor:
    """An alias whose `_version` follows the tensor's. A plain tensor's keeps no memory alive."""
    alias = tensor.detach()
    if type(alias) is Tensor and alias.layout == torch.strided and not alias.is_nested:
        alias.data = alias.new_empty(0)
    return alias


def expands(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def alias(tensor: Tensor) -> Tensor:
    """A view with a node of its own. `view_as` would change the stride of a dimension of size 1."""
    return tensor.clone() if tensor.is_nested else torch.ops.aten.alias.default(tensor)


def with_usual_strides(tensor: Tensor) -> Tensor:
    """A channels-last batch whose dimensions of size 1 say so too, since batch norm trusts them."""
    if tensor.dim() not in (4, 5) or tensor.is_nested or 1 not in tensor.shape:
        return tensor
    if torch.compiler.is_compiling() or tensor.layout != torch.strided or tensor.is_contiguous():
        return tensor
    last = tensor.movedim(1, -1)
    return last.view(-1).view(last.shape).movedim(-1, 1) if last.is_contiguous() else tensor


def check_version(layer: str, tensor: Tensor, saved_at: int) -> None:
    """Autograd's own check, which is off for what a saved-tensor hook has packed."""
    if tensor._version != saved_at:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor saved by layer {layer!r} is at version {tensor._version}; "
            f"expected version {saved_at} instead"
        )
