"""Where the channels are in each tensor of autograd's graph, and what each op asks of them.

A tensor's labels are integers that broadcast to its shape. They give each entry's index in the
node that made the tensor, and so vary along the dimensions that hold channels.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regrad._torch.autograd import output_shapes
from regrad.core.tensors import TensorEdge
from regrad.pruning.channels import Side


class Site(NamedTuple):
    """Indices of a node."""

    node: Any
    labels: Tensor
    side: Side = "outputs"


class OpInput(NamedTuple):
    edge: TensorEdge
    shape: torch.Size
    labels: Tensor | None  # None if no layer's channels are in it


@dataclass
class Flow:
    """All that the ops have asked for."""

    labels: dict[TensorEdge, Tensor] = field(default_factory=dict)
    links: list[tuple[Site, Site]] = field(default_factory=list)  # the same channels, in order
    ties: list[tuple[Site, int]] = field(default_factory=list)  # those along a dim go together
    heads: list[Site] = field(default_factory=list)  # tied by attention
    grids: list[Site] = field(default_factory=list)  # they can shrink along one dim only
    balances: list[list[Site]] = field(default_factory=list)  # parts that lose equal fractions
    obstacles: list[tuple[Site, str]] = field(default_factory=list)
    # Operands without labels, as the labels broadcast to them: a layer scale, say, or an input.
    followers: list[tuple[Site, OpInput]] = field(default_factory=list)

    def operands(self, node: Any) -> list[OpInput | None]:
        """None stands for one outside the graph."""
        return [
            source and OpInput((source, n), output_shapes(source)[n], self.labels.get((source, n)))
            for source, n in node.next_functions
        ]

    def link(self, operand: OpInput | None, site: Site) -> None:
        """The operand holds these channels, with labels that broadcast against theirs."""
        if operand is not None and operand.labels is not None:
            self.links.append((site_of(operand), site))
        elif operand is not None:
            self.followers.append((site, operand))

    def block(self, operand: OpInput | None, reason: str) -> None:
        if operand is not None and operand.labels is not None:
            self.obstacles.append((site_of(operand), reason))

    def collapsed(self, operand: OpInput, dim: int) -> OpInput:
        """With the channels along `dim` tied, and the first standing for them all."""
        if operand.labels is None or operand.labels.shape[dim] == 1:
            return operand
        self.ties.append((site_of(operand), dim))
        return operand._replace(labels=operand.labels.narrow(dim, 0, 1))


def site_of(operand: OpInput) -> Site:
    assert operand.labels is not None
    return Site(operand.edge[0], operand.labels)


def varying(labels: Tensor) -> list[int]:
    """The dimensions that hold channels, counted from the end."""
    return [dim for dim in range(-labels.dim(), 0) if labels.shape[dim] > 1]


def compact(labels: Tensor) -> Tensor:
    """With a size of 1 along each dimension in which nothing changes."""
    for dim in sorted(varying(labels), key=lambda dim: labels.stride(dim) != 0):
        first = labels.narrow(dim, 0, 1)
        if labels.stride(dim) == 0 or torch.equal(labels, first.expand_as(labels)):
            labels = first
    return labels.clone()


def along(dim: int, size: int, rank: int) -> Tensor:
    """The labels of `size` channels in one dimension."""
    shape = [1] * rank
    shape[dim] = size
    return torch.arange(size, dtype=torch.int32).view(shape)
