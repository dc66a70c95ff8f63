"""Read the gradients that enter and leave one call, with hooks on the graph that it built.

Nothing is put between the call and its inputs, so autograd does the same sums in the same order.
dL/dx is what the call's own nodes send to x, which leaves out x's other users.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from regrad._torch.autograd import next_node_number
from regrad._torch.pytree import tree_map_only
from regrad.core.containers import tensors_by_path
from regrad.core.tensors import TensorEdge, base_of, edge_of, version_counter

Sink = Callable[[str, Tensor], None]


@dataclass(frozen=True)
class _Window:
    """Where a tensor lies in its base. After a write to a view, autograd knows only the base."""

    base: tuple[torch.Size, tuple[int, ...]]
    view: tuple[torch.Size, tuple[int, ...], int]

    @staticmethod
    def of(tensor: Tensor) -> "_Window":
        base = base_of(tensor)
        offset = int(tensor.storage_offset() - base.storage_offset())
        return _Window((base.shape, base.stride()), (tensor.shape, tensor.stride(), offset))

    def read(self, whole: Tensor) -> Tensor:
        return whole.new_empty_strided(*self.base).copy_(whole).as_strided(*self.view)

    def spread(self, part: Tensor) -> Tensor:
        whole = part.new_empty_strided(*self.base).zero_()
        whole.as_strided(*self.view).copy_(part)
        return whole


class _Input:
    """An input as it was before the call, which may write to it."""

    def __init__(self, path: str, tensor: Tensor) -> None:
        self.path, self.tensor, self.version = path, tensor, tensor._version
        self.edge = edge_of(tensor)
        self.base_edge = edge_of(base_of(tensor)) if _is_writable_view(tensor) else None


class GradientHooks:
    """Made just before a call. It holds the call's graph, so drop it after `attach`."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        self._inputs = [_Input(path, x) for path, x in inputs.items() if x.requires_grad]
        self._first_node = next_node_number()

    def passes_through(self, tensor: Tensor) -> bool:
        """Whether the call returned a tensor that it did not make, and others may be using."""
        return tensor.requires_grad and not self._made(tensor.grad_fn)

    def own_outputs(self, output: Any) -> Any:
        """The output, with a view in place of each tensor that was only passed through."""
        if not any(self.passes_through(y) for _, y in tensors_by_path(output, "")):
            return output
        # `view_as` would change the stride of a dimension of size 1, which batch norm misreads.
        return tree_map_only(
            Tensor, lambda y: torch.ops.aten.alias(y) if self.passes_through(y) else y, output
        )

    def attach(
        self, outputs: dict[str, Tensor], to_outputs: Sink, to_inputs: Sink
    ) -> Iterator[RemovableHandle]:
        outputs = {path: y for path, y in outputs.items() if y.requires_grad}
        for path, y in outputs.items():
            yield from self._on_output(y, partial(to_outputs, path), to_inputs)
        yield from self._on_inputs([y.grad_fn for y in outputs.values()], to_inputs)

    def _on_output(
        self, y: Tensor, record: Callable[[Tensor], None], to_inputs: Sink
    ) -> Iterator[RemovableHandle]:
        # Hooks on a tensor run before those on its node, where a rule may change the gradient.
        if not _is_writable_view(y):
            yield y.register_hook(lambda grad: None if grad is None else record(grad))
            return

        # A later write to the view sends the gradient past the view's node, straight to the base.
        base, window, version = base_of(y), _Window.of(y), y._version
        counter = version_counter(y)
        viewed = [] if self._made(base.grad_fn) else self._inputs
        sources = [(x.path, _Window.of(x.tensor)) for x in viewed if base_of(x.tensor) is base]
        arrived: list[Tensor] = []

        def at_view(grad: Tensor | None) -> None:
            if grad is not None:
                record(grad)
                if counter._version != version:
                    arrived[:] = [grad.detach().clone()]

        def at_base(grad: Tensor | None) -> None:
            if grad is not None and counter._version != version:
                missed = window.read(grad.detach()) - (arrived.pop() if arrived else 0)
                record(missed)
                for path, source in sources:
                    to_inputs(path, source.read(window.spread(missed)))

        yield y.register_hook(at_view)
        yield base.register_hook(at_base)

    def _on_inputs(self, nodes: list[Any], record: Sink) -> Iterator[RemovableHandle]:
        readers: dict[TensorEdge, list[Callable[[Tensor], None]]] = {}
        for x in self._inputs:
            reader = partial(_record_as, record, x.path, x.tensor.dtype, x.tensor.device)
            readers.setdefault(x.edge, []).append(partial(reader, None))
            if x.base_edge and x.tensor._version != x.version:
                readers.setdefault(x.base_edge, []).append(partial(reader, _Window.of(x.tensor)))
        seen, roots = set(), set(nodes)
        while readers and nodes:
            node = nodes.pop()
            if node in seen or not self._made(node):
                continue
            seen.add(node)
            found = []
            for index, edge in enumerate(node.next_functions):
                source = edge if edge[0] in roots else _behind_cached_cast(edge)
                if reached := readers.get(edge) or readers.get(source):
                    found += [(index, read) for read in reached]
                else:
                    nodes.append(edge[0])
            if found:
                yield node.register_hook(partial(_read_all, found))

    def _made(self, node: Any) -> bool:
        # A leaf's accumulator has the highest number of all.
        now = next_node_number()
        return node is not None and self._first_node <= node._sequence_nr() < now


def _read_all(readers: list[tuple[int, Callable[[Tensor], None]]], sent: Any, _: Any) -> None:
    for index, read in readers:
        if sent[index] is not None:
            read(sent[index])


def _record_as(
    record: Sink,
    path: str,
    dtype: torch.dtype,
    device: torch.device,
    window: _Window | None,
    grad: Tensor,
) -> None:
    grad = grad.detach().to(device, dtype)
    record(path, window.read(grad) if window else grad)


def _behind_cached_cast(edge: TensorEdge) -> TensorEdge:
    """Autocast casts a leaf once for all its users, so that node belongs to no one call."""
    node = edge[0]
    if type(node).__name__ == "ToCopyBackward0":
        source = node.next_functions[0]
        if hasattr(source[0], "variable") and source[0].variable.dtype == torch.float32:
            return source
    return edge


def _is_writable_view(tensor: Tensor) -> bool:
    """Autograd allows no write to a view of a leaf, or to entries that share their memory."""
    base = tensor._base
    return (
        base is not None
        and base.grad_fn is not None
        and base.dtype == tensor.dtype
        and base.layout == tensor.layout == torch.strided
        and not tensor.is_nested
        and all(step or size <= 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    )
