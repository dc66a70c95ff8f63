"""Make backward repeat a checkpointed region inside a context manager."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakSet

from torch.autograd import Function

from regrad._torch.checkpointing import is_non_reentrant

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
