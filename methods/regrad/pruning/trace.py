"""Building Torch-Pruning's graph on a stand-in, clear of what its tracer gets wrong."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn
from torch_pruning.dependency import index_mapping

from regrad._torch.pytree import tree_map_only
from regrad.core.containers import map_tensors, tensors_in
from regrad.core.layers import is_transposed_linear
from regrad.errors import Unsupported
from regrad.pruning.cuts import Convolution, has_shared_slope, is_resizable, mixes_channels
from regrad.pruning.stand_in import Inputs, Steady, run, stand_in

_IN_A_LIST = "example {} of the list (an input that is itself a list goes in a tuple)"


class Boundary(nn.Module):
    """Marks an input or output, which the graph would otherwise not see, or give no width."""

    def __init__(self, end: str, tensor: Tensor) -> None:
        super().__init__()
        self.end = end
        self.width = tensor.shape[1] if tensor.dim() > 1 else 1
        self.broadcast = end == "input" and self.width == 1

    def forward(self, tensor: Tensor) -> Tensor:
        return tensor.clone()


class _BoundaryPruner(torch_pruning.ops.DummyPruner):
    def get_out_channels(self, layer: Boundary) -> int:
        return layer.width

    get_in_channels = get_out_channels


class _Graph(torch_pruning.DependencyGraph):
    """Knows the widths on both sides of a flatten, and so the offsets of a concatenation nearby."""

    def get_in_channels(self, node: Any) -> int | None:
        return widths[0] if (widths := _flattened(node)) else super().get_in_channels(node)

    def get_out_channels(self, node: Any) -> int | None:
        return widths[1] if (widths := _flattened(node)) else super().get_out_channels(node)


def _flattened(node: Any) -> tuple[int, int] | None:
    if getattr(node, "type", None) != torch_pruning.ops.OPTYPE.RESHAPE:
        return None
    before: Any = getattr(node.grad_fn, "_saved_self_sym_sizes", ())
    after = node.grad_fn._input_metadata[0].shape
    flattens = len(before) > len(after) == 2 and before[0] == after[0] and before[1] > 1
    return (before[1], after[1]) if flattens else None


class Trace:
    """The graph of a stand-in, the layers that it called, and the runs that the graph is made of.

    Each example has a run in eval mode, and one in training mode if that differs.
    """

    def __init__(self, model: nn.Module, examples: Sequence[Inputs]) -> None:
        self.twin = stand_in(model)
        self.called: set[str] = set()
        for name, layer in self.twin.named_modules():
            if is_transposed_linear(layer) and "weight" in layer._parameters:
                _turn_into_linear(layer)
            if is_resizable(layer):
                layer.register_forward_hook(partial(self._after, name))
            elif model.get_submodule(name)._forward_pre_hooks and not layer._modules:
                # A hook, which the stand-in lacks, may make its weight of other parameters.
                layer.register_forward_pre_hook(lambda *_, name=name: self.called.add(name))
        self.runs: list[tuple[Inputs, bool]] = []
        self._boundaries: list[tuple[list[Boundary], list[Boundary]]] = []
        used: set[int] = set()
        for number, inputs in enumerate(examples):
            which = "the example" if len(examples) == 1 else _IN_A_LIST.format(number)
            starts, functions = [Boundary("input", x) for x in tensors_in(inputs)], None
            for training in (False, True):
                outputs, steady = self._try(inputs, training, which)
                used |= steady.argument_ids
                if steady.functions != functions:
                    self.runs.append((inputs, training))
                    self._boundaries.append((starts, [Boundary("output", y) for y in outputs]))
                functions = steady.functions
        self.unreached = self._unreached(used)
        boundaries = [each for starts, ends in self._boundaries for each in (*starts, *ends)]
        self.graph = _Graph()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Maximum recursive depth")  # the proof will tell
            try:
                self.graph.build_dependency(
                    nn.ModuleList([self.twin, *boundaries]),
                    (),
                    forward_fn=self._forward,
                    customized_pruners={Boundary: _BoundaryPruner()},
                    ignored_layers=list(filter(has_shared_slope, self.twin.modules())),
                    verbose=False,
                )
            except Exception as error:
                if not hasattr(self.graph, "module2node"):
                    raise Unsupported(f"the model cannot be traced: {error!r}") from error
                self._map_what_can_be()
        self._map_flattens()

    def _unreached(self, used: set[int]) -> list[str]:
        """The layers and bare parameters that took no part. Attention uses some without a call."""
        names = []
        for name, layer in self.twin.named_modules():
            own = dict(layer.named_parameters(name, recurse=False))
            idle = [key for key, x in own.items() if id(x) not in used and x.numel() > 1]
            if name in self.called:
                continue
            if not is_resizable(layer):
                names += idle
            elif used.isdisjoint(map(id, layer.parameters())) and not has_shared_slope(layer):
                names.append(name)
        return names

    def _map_what_can_be(self) -> None:
        """One op whose widths it cannot work out stops the graph. Layers far from it are fine."""
        single = copy.copy(self.graph)
        for module, node in self.graph.module2node.items():
            single.module2node = {module: node}
            with suppress(ArithmeticError, LookupError, TypeError):
                index_mapping.update_index_mapping(single)

    def _map_flattens(self) -> None:
        """The graph guesses a channel's length from the next layer, which may read more."""
        for node in self.graph.module2node.values():
            for edge in node.dependencies:
                backward = edge.target in node.inputs
                if widths := _flattened(node if backward else edge.target):
                    length = widths[1] // widths[0]
                    edge.index_mapping[0] = index_mapping._FlattenIndexMapping(length, backward)

    def _after(self, name: str, layer: nn.Module, args: object, output: object) -> object:
        self.called.add(name)
        # The tracer knows a layer by its output's node, which an in-place op on a view replaces.
        return tree_map_only(Tensor, torch.clone, output)

    @torch.no_grad()
    def _try(self, inputs: Inputs, training: bool, which: str) -> tuple[list[Tensor], Steady]:
        try:
            outputs, steady = run(self.twin, inputs, training)
        except Unsupported:
            raise
        except Exception as error:
            raise ValueError(
                f"the model fails on {which} in {'training' if training else 'eval'} mode, "
                f"run without its hooks: {type(error).__name__}: {error}"
            ) from error
        if not outputs:
            raise ValueError("no tensor found in the model's output, so it cannot be traced")
        return outputs, steady

    def _forward(self, *_: object) -> list[Tensor]:
        outputs = []
        for (inputs, training), (starts, ends) in zip(self.runs, self._boundaries, strict=True):
            found, _steady = run(
                self.twin, map_tensors(partial(_mark, iter(starts)), inputs), training
            )
            outputs += [end(y) for end, y in zip(ends, found, strict=True) if y.requires_grad]
        # The graph takes any convolution with one filter to a group for a depthwise one.
        for layer in self.twin.modules():
            if isinstance(layer, Convolution) and mixes_channels(layer):
                layer.groups = 1
        return outputs


def _mark(starts: Iterator[Boundary], tensor: Tensor) -> Tensor:
    return next(starts)(tensor.detach().clone().requires_grad_(tensor.is_floating_point()))


def _turn_into_linear(layer: Any) -> None:
    """Torch-Pruning does not know GPT-2's `Conv1D`."""
    layer.__class__ = nn.Linear
    layer.in_features, layer.out_features = layer.weight.shape
    layer.weight = nn.Parameter(layer.weight.detach().T)
