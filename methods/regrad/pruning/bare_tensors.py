"""Which entries of a parameter or buffer outside any layer belong to which channel.

A backward pass tells, whatever ops lie between: a NaN reaches every entry that a channel was made
of, also through zeros. One pass for each bit of the channels' numbers spells them out.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from regrad.core.tensors import TensorEdge
from regrad.pruning.flow import Flow, OpInput, varying


def origins(flow: Flow, operand: OpInput, channels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The leaves that the operand takes channels from, each with the channel of every entry.

    `channels` broadcasts to the operand. An entry that belongs to none has 0.
    """
    shape, dims = operand.shape, varying(channels)
    if not dims or any(-dim > len(shape) or shape[dim] != channels.shape[dim] for dim in dims):
        return
    if not (leaves := leaves_behind(flow, operand.edge)):
        return
    known, codes = channels.unique(return_inverse=True)
    codes = (codes + 1).reshape((*[1] * len(shape), *codes.shape)[codes.dim() :]).expand(shape)
    found = [torch.zeros(leaf.shape, dtype=torch.long) for leaf in leaves]
    for bit in range(len(known).bit_length()):
        probe = torch.where(codes >> bit & 1 == 1, torch.nan, 0.0).to(leaves[0])
        try:
            grads = torch.autograd.grad(
                [GradientEdge(*operand.edge)], leaves, [probe], retain_graph=True, allow_unused=True
            )
        except RuntimeError:  # a tensor that it saved has changed since; the proof will tell
            return
        for code, grad in zip(found, grads, strict=True):
            if grad is not None:
                code |= grad.to_dense().isnan().cpu().long() << bit
    for leaf, code in zip(leaves, found, strict=True):
        if 0 <= code.min() < code.max() <= len(known):  # else it serves all channels alike
            yield leaf, torch.cat([known.new_zeros(1), known])[code]


def along_one_dim(channels: Tensor) -> tuple[int, Tensor] | None:
    """The dimension that alone tells an entry's channel, with each index's."""
    for dim in reversed(varying(channels)):
        rows = channels.movedim(dim, 0).reshape(channels.shape[dim], -1)
        by_index = rows.amax(1)
        if ((rows == by_index[:, None]) | (rows == 0)).all() and len(by_index.unique()) > 1:
            return dim % channels.dim(), by_index
    return None


def leaves_behind(flow: Flow, start: TensorEdge) -> list[Tensor]:
    """The parameters, buffers and inputs that a tensor is made of without any layer."""
    seen: dict[Any, None] = {}
    stack = [start]
    while stack:
        node, _ = edge = stack.pop()
        if not (node is None or node in seen or edge in flow.labels or hasattr(node, "marker")):
            seen[node] = None
            stack += node.next_functions
    return [node.variable for node in seen if hasattr(node, "variable")]
