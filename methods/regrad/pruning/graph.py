"""Which channels must go together, according to Torch-Pruning's dependency graph."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch_pruning
from torch import nn

from regrad.core.layers import label
from regrad.errors import Unsupported
from regrad.pruning.cuts import Side, is_resizable, mixes_channels, width
from regrad.pruning.dependency_groups import DependencyGroup, Member
from regrad.pruning.stand_in import Inputs
from regrad.pruning.trace import Boundary, Trace

# Where it misreads a reshape, the graph can walk in circles, with ever larger indices. A sound
# walk crosses each edge about once, and stays within the widest layer.
_SLACK = 16
_LOST = "the dependency graph loses track of its channels, as it does in some reshapes and splits"


class Graph:
    """The model's dependencies, on all examples and in eval and training mode together."""

    def __init__(self, model: nn.Module, examples: Sequence[Inputs]) -> None:
        trace = Trace(model, examples)
        self.runs, self.unreached, self._called = trace.runs, trace.unreached, trace.called
        self._graph = trace.graph
        self._layers = dict(model.named_modules())
        self._twins = dict(trace.twin.named_modules())
        self._names = {module: name for name, module in self._twins.items()}
        self._widest = max(
            max(width(layer, "inputs"), width(layer, "outputs"))
            for layer in model.modules()
            if is_resizable(layer)
        )
        self._steps_left = 0
        self._edges = 0
        for node in self._graph.module2node.values():
            if node.module not in self._names:
                # Or each query works out all index maps anew, which takes a DenseNet many seconds.
                node.type = torch_pruning.ops.OPTYPE.ELEMENTWISE
            for dependency in node.dependencies:
                dependency.index_mapping.append(self._within_limits)
                self._edges += 1

    def dependency_groups(self, names: Iterable[str]) -> list[DependencyGroup]:
        """They hold each filter of these layers once. Raises at the first obstacle."""
        groups = []
        seen: dict[str, set[int]] = {name: set() for name in names}
        # Narrow layers first: a wide one may be added to a concatenation of several.
        for name in sorted(seen, key=lambda name: width(self._layers[name], "outputs")):
            filters = range(width(self._layers[name], "outputs"))
            if rest := [index for index in filters if index not in seen[name]]:
                groups.append(group := self._group_of(name, rest))
                if group.obstacle and not group.fixed:
                    raise Unsupported(
                        f"the filters of layer {label(name)!r} cannot be removed: "
                        f"{group.obstacle}. Choose other layers with layers="
                    )
                for member in group.members:
                    if member.side == "outputs" and member.name in seen:
                        seen[member.name].update(member.indices.tolist())
        order = list(self._layers)
        return sorted(groups, key=lambda group: order.index(group.name))

    def _group_of(self, name: str, filters: list[int]) -> DependencyGroup:
        root = Member(
            name, self._layers[name], "outputs", torch.tensor(filters), torch.arange(len(filters))
        )
        group = DependencyGroup(name, len(filters), [root])
        twin = self._twins[name]
        if width(twin, "outputs") == 1:
            group.fixed = "it would be left with no filter"
        elif name not in self._called:
            group.fixed = "it is not called on the example"
        elif twin not in self._graph.module2node:
            group.obstacle = "no gradient leads from the output to it, so it cannot be traced"
        else:
            self._steps_left = _SLACK * self._edges
            prune = self._graph.get_pruner_of_module(twin).prune_out_channels
            try:
                _, *items = self._graph.get_pruning_group(twin, prune, filters)
            except (ArithmeticError, LookupError, TypeError):  # from its index maps, or our limits
                group.obstacle = _LOST
                return group
            channels = {index: channel for channel, index in enumerate(filters)}
            for item in items:
                self._add(group, item, channels)
        return group

    def _add(self, group: DependencyGroup, item: Any, channels: dict[int, int]) -> None:
        twin = item.dep.target.module
        if isinstance(twin, Boundary) and not twin.broadcast:
            group.fixed = f"its filters are tied to the model's {twin.end}, whose shape stays"
        if (name := self._names.get(twin)) is None:
            return
        layer = self._layers[name]
        if not is_resizable(layer):
            group.obstacle = (
                f"its channels pass through {name!r}, a {type(layer).__name__}, which would "
                "compute something else without them"
            )
            return
        reads = mixes_channels(layer) and not self._graph.is_out_channel_pruning_fn(
            item.dep.handler
        )
        side: Side = "inputs" if reads else "outputs"
        size = width(layer, side)
        if size == 1:  # broadcast over all channels, as a spatial gate is
            return
        if not (
            min(item.idxs) >= 0 and max(item.idxs) < size and set(item.root_idxs) <= channels.keys()
        ):
            group.obstacle = group.obstacle or _LOST
            return
        owners = torch.tensor([channels[index] for index in item.root_idxs])
        group.members.append(Member(name, layer, side, torch.tensor(item.idxs), owners))

    def _within_limits(self, indices: list[Any]) -> list[Any]:
        self._steps_left -= 1
        if self._steps_left < 0 or (indices and max(indices)[0] >= _SLACK * self._widest):
            raise OverflowError(_LOST)
        return indices
