"""Make a region's recomputation, in backward, run under the overrides of its forward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakSet, ref

from torch import Tensor
from torch.autograd import Function

from regrad._torch.checkpointing import WithoutCtx, is_non_reentrant
from regrad.core.containers import tensors_in

Scope: TypeAlias = Callable[[], AbstractContextManager[Any]]

_FOLLOWED: WeakSet[Any] = WeakSet()


def follow(region: Any, scope: Scope) -> None:
    if region in _FOLLOWED:
        return
    _FOLLOWED.add(region)
    if is_non_reentrant(region):
        region.recompute_fn = _InScope(scope, region.recompute_fn)
    else:
        region._forward_cls = _FollowedFunction(region._forward_cls, scope)


@dataclass(frozen=True)
class _InScope:
    scope: Scope
    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.scope():
            return self.function(*args, **kwargs)


class _FollowedFunction:
    """Stands for a Function's class on one ctx, which is where autograd looks for `backward`."""

    def __init__(self, function: Any, scope: Scope) -> None:
        self._function = function
        name = "backward" if function.vjp is Function.vjp else "vjp"
        setattr(self, name, _InScope(scope, getattr(function, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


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
