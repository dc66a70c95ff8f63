"""Find the node of a Function that takes no ctx, so that its backward runs under the overrides."""

from typing import Any
from weakref import ref

from torch import Tensor

from regrad._torch.checkpointing import WithoutCtx
from regrad._torch.recomputation_scope import Scope, follow
from regrad.core.containers import tensors_in


class AwaitedNodes:
    """Functions whose `forward` has no ctx. It turns up afterwards, as the node of an output."""

    def __init__(self) -> None:
        self.scopes: dict[WithoutCtx, Scope] = {}
        self._results: list[ref[Tensor]] = []

    def note(self, result: Any) -> None:
        """Any tensor that such a `forward` makes may become its output."""
        self._results += map(ref, tensors_in(result))

    def settle(self, running: list[Any]) -> None:
        """Follow the Functions that have returned."""
        if not (returned := [region for region in self.scopes if region not in running]):
            return
        alive = [tensor for result in self._results if (tensor := result()) is not None]
        for region in returned:
            scope = self.scopes.pop(region)
            for tensor in alive:
                if region.made(tensor.grad_fn):
                    follow(tensor.grad_fn, scope)
        self._results = list(map(ref, alive)) if self.scopes else []
