"""The model's dependency groups, from its trace."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from regrad.core.layers import is_linear_layer
from regrad.core.tensors import edge_of
from regrad.pruning.bare_tensors import along_one_dim, leaves_behind, origins
from regrad.pruning.channels import Side, groups, is_attention, mixes_channels, width
from regrad.pruning.dependency_groups import Balance, DependencyGroup, Member, Slot, SlotMember
from regrad.pruning.flow import Site, compact
from regrad.pruning.ops import follow
from regrad.pruning.size_attributes import SizeUse
from regrad.pruning.stand_in import Inputs
from regrad.pruning.trace import Trace
from regrad.pruning.walk import STAYS, Channels, components

_UNREAD_SIZES = ("num_channels", "num_features")  # of norms, whose `forward` does without them
_TIED = "its filters are tied to the model's {}, whose shape stays"


class Graph:
    """The model's dependencies, on all examples and in eval and training mode together.

    Attributes:
        groups: In the order of their first layers. Every Linear layer and convolution is in one.
    """

    def __init__(self, model: nn.Module, examples: Sequence[Inputs]) -> None:
        self._trace = trace = Trace(model, examples)
        self.runs, self.unreached, self.idle = trace.runs, trace.unreached, trace.idle
        self._flow = flow = follow(trace.outputs)
        self._channels = Channels(trace, flow)
        sides = list(self._sides())
        balances = [[self._at(part).flatten() for part in parts] for parts in flow.balances]
        balances += [list(x.chunk(groups(layer))) for _, layer, _, x in sides if groups(layer) > 1]
        self._number(balances)
        for name, layer, side, channels in sides:
            for group, indices, own in self._by_group(channels):
                group.members.append(Member(name, layer, side, indices, own))
        for parts in balances:
            self._add_balance(parts)
        self._add_followers()
        self._add_limits()
        self._pair_heads()
        order = {name: number for number, (name, _) in enumerate(model.named_modules())}
        found = [*self._groups.values(), *self._untraced()]
        for group in found:
            group.name = group.layers[0]
        self.groups = sorted(found, key=lambda group: order[group.name])
        del self._trace, self._flow, self._channels  # a copy of the model, and its activations

    def _at(self, site: Site) -> Tensor:
        return self._channels.at(site)

    def _sides(self) -> Iterator[tuple[str, nn.Module, Side, Tensor]]:
        for name, marker in self._trace.markers.items():
            layer = marker.layer
            sides: list[Side] = ["outputs", "inputs"] if mixes_channels(layer) else ["outputs"]
            for side in sides:
                site = Site(marker, torch.arange(width(layer, side)), side)
                yield name, layer, side, self._at(site)

    def _number(self, balances: list[list[Tensor]]) -> None:
        """A group is a walk's channels, with those that they are tied to or balanced against."""
        channels, walks = self._channels.of_filter, self._channels.walks
        free = channels != STAYS
        walk_of = torch.zeros(int(channels.max()) + 1, dtype=torch.long)
        walk_of[channels[free]] = walks[free]
        count = int(walks[-1]) + 1
        group_of = components(count, torch.stack([walks, walk_of[channels]], 1)[free])[walk_of]
        pairs = [torch.zeros(0, 2, dtype=torch.long)]
        for parts in balances:
            fractions = torch.stack([group_of[x].bincount(minlength=count) / len(x) for x in parts])
            uneven = (fractions != fractions[0]).any(0)[1:].nonzero()[:, 0] + 1
            pairs.append(torch.stack([uneven[:-1], uneven[1:]], 1))
        self._group_of = components(count, torch.cat(pairs))[group_of]
        self._local = torch.zeros_like(group_of)  # each channel's number in its group
        self._groups = {}
        for number in self._group_of[1:].unique().tolist():
            own = (self._group_of == number).nonzero()[:, 0]
            self._local[own] = torch.arange(len(own))
            self._groups[number] = DependencyGroup("", len(own))

    def _by_group(self, channels: Tensor) -> Iterator[tuple[DependencyGroup, Tensor, Tensor]]:
        """Each group among them, with its indices there and its own numbers for them."""
        numbers = self._group_of[channels := channels.flatten()]
        for number in numbers[channels != STAYS].unique().tolist():
            indices = (numbers == number).nonzero()[:, 0]
            yield self._groups[number], indices, self._local[channels[indices]]

    def _add_balance(self, parts: list[Tensor]) -> None:
        sizes = torch.tensor([len(part) for part in parts])
        part_of = torch.arange(len(parts)).repeat_interleave(sizes)
        for group, indices, own in self._by_group(torch.cat(parts)):
            cells = (part_of[indices] * group.size + own).bincount(
                minlength=len(parts) * group.size
            )
            group.balances.append(Balance(cells.view(len(parts), -1), sizes))

    def _add_followers(self) -> None:
        trace, slots, bare = self._trace, {}, {}
        for site, operand in self._flow.followers:
            for leaf, channels in origins(self._flow, operand, compact(self._at(site))):
                if leaf in trace.inputs:
                    for group, *_ in self._by_group(channels.unique()):
                        group.fixed = _TIED.format("input")
                elif leaf in trace.holders and (found := along_one_dim(channels)):
                    dim, bare[leaf] = found
                    for name, module, attribute in trace.holders[leaf]:
                        slots[Slot(name, module, attribute, dim)] = bare[leaf]
                        for size in _UNREAD_SIZES if attribute == "weight" else ():
                            if leaf.dim() == 1 and vars(module).get(size) == len(leaf):
                                slots[Slot(name, module, size, 0)] = bare[leaf]
        for use in trace.sizes:
            if use.slot not in slots and (counted := self._counted_by(use, bare)) is not None:
                slots[use.slot] = counted.repeat(use.parts)
        for slot, channels in slots.items():
            for group, indices, own in self._by_group(channels):
                group.followers.append(SlotMember(slot, indices, own))

    def _counted_by(self, use: SizeUse, bare: dict[Tensor, Tensor]) -> Tensor | None:
        """The channels that a size counts, of a layer's or in a view of a bare tensor."""
        if (labels := self._flow.labels.get(use.edge)) is None:
            behind = (bare[leaf] for leaf in leaves_behind(self._flow, use.edge) if leaf in bare)
            return next((channels for channels in behind if len(channels) == use.length), None)
        channels = compact(self._at(Site(use.edge[0], labels)))
        counts = 1 < channels.shape[use.dim] == channels.numel()
        return channels.flatten()[: use.length] if counts else None

    def _add_limits(self) -> None:
        for edge in map(edge_of, self._trace.outputs):
            if (labels := self._flow.labels.get(edge)) is not None:
                for group, *_ in self._by_group(self._at(Site(edge[0], labels))):
                    group.fixed = _TIED.format("output")
        for site, reason in self._flow.obstacles:
            for group, *_ in self._by_group(self._at(site)):
                group.obstacle = group.obstacle or reason
        for group in self._groups.values():
            if group.size == 1 and all(len(member.indices) == 1 for member in group.members):
                group.fixed = group.fixed or "it would be left with no filter"
            elif group.size == 1:
                group.obstacle = group.obstacle or "they can only go all together, as a lone head's"

    def _pair_heads(self) -> None:
        read = {
            member.name: (group, len(member.indices))
            for group in self._groups.values()
            for member in group.members
            if member.side == "inputs" and len(member.indices) == width(member.layer, "inputs")
        }
        heads = {x for site in self._flow.heads for x, *_ in self._by_group(self._at(site))}
        for group in heads:
            widths = {size for reader, size in read.values() if reader is group}
            sources = [read[name] for name in group.layers if name in read]
            group.width = next(
                (x for x, size in sources if size in widths and x not in heads), None
            )

    def _untraced(self) -> Iterator[DependencyGroup]:
        traced = {name for group in self._groups.values() for name in group.layers}
        for name, marker in self._trace.markers.items():
            if name in traced or not (is_linear_layer(marker.layer) or is_attention(marker.layer)):
                continue
            filters = torch.arange(width(marker.layer, "outputs"))
            member = Member(name, marker.layer, "outputs", filters, filters)
            group = DependencyGroup(name, len(filters), [member])
            if name not in self._trace.called:
                group.fixed = "it is not called on the example"
            elif marker in self._trace.graph.module2node:
                group.obstacle = "they are tied to channels that no layer makes"
            else:
                group.obstacle = "no gradient leads from the output to it, so it cannot be traced"
            yield group
