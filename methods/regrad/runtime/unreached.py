"""The last check that no chosen layer works without its rule."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regrad._torch.autograd import in_backward
from regrad._torch.compiler import at_trace_time
from regrad.core.containers import tensors_by_path
from regrad.core.layers import host_of, label
from regrad.errors import Unsupported
from regrad.runtime.attachment import Attachment
from regrad.runtime.borrowing.borrowed import plain
from regrad.runtime.patch import Patch


class UseCheck:
    """A forward hook on the model, which raises if a layer's weight was used without its rule."""

    def __init__(self, model: nn.Module, attachments: Sequence[Attachment]) -> None:
        self._attachments, self._first_graph = attachments, True
        self._end_pass = at_trace_time(self._end_lenders_pass)
        self.remove = Patch.of(model).add_hook(model.register_forward_hook(self._after_pass))

    def _after_pass(self, model: nn.Module, args: Any, output: Any) -> None:
        self._end_pass()
        if self._first_graph and not torch.compiler.is_compiling():
            self._check_graph(model, output)

    def _end_lenders_pass(self) -> None:
        for attachment in self._attachments:
            attachment.lender.end_pass()

    def _check_graph(self, model: nn.Module, output: Any) -> None:
        """A parent may get the weight from `parameters()`, or keep a reference of its own."""
        if not torch.is_grad_enabled() or in_backward():
            return
        idle = {each.name: each.layer for each in self._attachments if not each.called}
        if used := used_without_call(model, idle, output):
            raise Unsupported(
                f"layer {label(used[0])!r}: the model uses its weight without calling it, in a way "
                "that the rule cannot follow. Call the layer or read its attribute `weight`, or "
                "leave it out of layers="
            )
        self._first_graph = False


def used_without_call(model: nn.Module, idle: Mapping[str, nn.Module], output: Any) -> list[str]:
    """Those of the idle layers whose own weight is in the graph. A tied one is another layer's."""
    if not idle:
        return []
    leaves = set(map(id, _leaves([plain(x) for _, x in tensors_by_path(output, "")])))
    owners: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(id(parameter), []).append(module)

    def is_used(layer: nn.Module) -> bool:
        host = host_of(layer)[0]
        return any(
            id(parameter) in leaves and all(_related(x, host) for x in owners[id(parameter)])
            for name, parameter in layer.named_parameters()
            if name.startswith(("weight", "parametrizations.weight."))
        )

    return [name for name, layer in idle.items() if is_used(layer)]


def _related(one: nn.Module, other: nn.Module) -> bool:
    return other in one.modules() or one in other.modules()


def _leaves(outputs: list[Tensor]) -> Iterator[Tensor]:
    seen: set[Any] = {None}
    stack = [output.grad_fn for output in outputs]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf
