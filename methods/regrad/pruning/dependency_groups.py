"""Channels that can only be removed together."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regrad.core.layers import is_linear_layer
from regrad.pruning.cuts import Cut, Side, groups, width


class Member(NamedTuple):
    """One side of a layer. Its `indices[i]` goes when the group's channel `channels[i]` does."""

    name: str
    layer: nn.Module
    side: Side
    indices: Tensor
    channels: Tensor

    @property
    def has_filters(self) -> bool:
        return self.side == "outputs" and is_linear_layer(self.layer)


@dataclass(eq=False)
class DependencyGroup:
    """Filters of the layer `name`, and all that is added to them, scales them or reads them."""

    name: str
    size: int
    members: list[Member]
    fixed: str | None = None  # why there is nothing to remove, as at the model's output
    obstacle: str | None = None  # why removing would go wrong

    def strata(self) -> list[Tensor]:
        """The channels, parted so that no part crosses a group of a grouped convolution."""
        places = torch.zeros(self.size, len(self.members), dtype=torch.long)
        for column, member in enumerate(self.members):
            if (count := groups(member.layer)) > 1:
                block = width(member.layer, member.side) // count
                places[member.channels, column] = 1 + member.indices // block
        _, stratum = places.unique(dim=0, return_inverse=True)
        return [(stratum == number).nonzero()[:, 0] for number in range(int(stratum.max()) + 1)]


Removal = dict[DependencyGroup, Tensor]
"""The channels that each group loses."""


def cuts_for(removal: Removal) -> dict[str, Cut]:
    """The same by layer."""
    lost: dict[str, dict[Side, set[int]]] = defaultdict(lambda: {"inputs": set(), "outputs": set()})
    for group, channels in removal.items():
        for member in group.members:
            if indices := member.indices[torch.isin(member.channels, channels)].tolist():
                lost[member.name][member.side].update(indices)
    return {
        name: Cut(tuple(sorted(sides["outputs"])), tuple(sorted(sides["inputs"])))
        for name, sides in lost.items()
    }
