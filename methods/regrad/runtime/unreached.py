"""The last check that no chosen layer works without its rule: a look at the first graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regrad.runtime.attachment import Attachment
from regrad.runtime.borrowing.borrowed import plain
from regrad.errors import Unsupported
from regrad.core.layers import host_of, label
from regrad.core.containers import tensors_by_path
from regrad.runtime.patch import Patch


def check_first_graph(model: nn.Module, attachments: Sequence[Attachment]) -> Callable[[], None]:
    """Raise if the model's output depends on the weight of a layer that has never run.

    That happens where a parent gets it from `parameters()`, or keeps a reference of its own.
    Returns the function that calls the check off.
    """
    undo: list[Callable[[], None]] = []

    def after_pass(module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if torch._C._current_graph_task_id() != -1:  # it repeats a pass from before the rule
            return
        idle = {each.name: each.layer for each in attachments if not each.called}
        if used := used_without_call(model, idle, output):
            raise Unsupported(
                f"layer {label(used[0])!r}: the model uses its weight without calling it, in a way "
                "that the rule cannot follow. Call the layer or read its attribute `weight`, or "
                "leave it out of layers="
            )
        end()

    def end() -> None:
        while undo:
            undo.pop()()

    undo.append(Patch.of(model).add_hook(model.register_forward_hook(after_pass)))
    return end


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
