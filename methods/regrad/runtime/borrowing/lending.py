"""Notice that a pass reads a layer's weight or bias from outside the layer."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from regrad._torch.stack import read_as_attribute
from regrad.runtime.patch import Patch

# Given a parameter, returns what the reader is to get.
Lend = Callable[[Tensor], Tensor]


class WatchedParameters(dict[str, Any]):
    """Stands in for a module's `_parameters`, which is where `layer.weight` looks."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        super().__init__(parameters)
        self.lenders: dict[str, Lend] = {}
        self.stays_in_graph: dict[str, Callable[[], bool]] = {}

    def __getitem__(self, key: str) -> Any:
        parameter = self.get(key, self)
        if parameter is self:
            raise KeyError(key)
        if parameter is None or key not in self.lenders:
            return parameter
        if not torch.compiler.is_compiling():
            return _lend_to_attribute(self.lenders[key], parameter)
        if self.stays_in_graph[key]():
            return parameter
        return torch.compiler.disable(_lend_to_attribute)(self.lenders[key], parameter)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


def watch(
    module: nn.Module, lenders: Mapping[str, Lend], stays_in_graph: Callable[[], bool]
) -> Callable[[], None]:
    """Pass these attributes through their lenders, until the returned function is called."""
    remove = Patch.of(module).set("_parameters", WatchedParameters(module._parameters))
    watched = getattr(module._parameters, "lenders", {})
    watched.update(lenders)
    getattr(module._parameters, "stays_in_graph", {}).update(dict.fromkeys(lenders, stays_in_graph))

    def end() -> None:
        for name, lend in lenders.items():
            if watched.get(name) is lend:
                del watched[name]
        remove()

    return end


def _lend_to_attribute(lend: Lend, parameter: Tensor) -> Tensor:
    """Code that looks into `_parameters` itself manages the module, and gets the parameter."""
    return lend(parameter) if read_as_attribute("__getattr__") else parameter


def after_parametrization(lend: Lend, chain: nn.Module, args: object, tensor: Tensor) -> Tensor:
    """A forward hook on what computes a parametrised weight."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_lend_computed)(lend, tensor)
    return _lend_computed(lend, tensor)


def _lend_computed(lend: Lend, tensor: Tensor) -> Tensor:
    return lend(tensor) if read_as_attribute("get_parametrized") else tensor


def watch_replica(replica: nn.Module, lenders: Mapping[str, Lend]) -> None:
    """A replica's parameters are plain attributes. It lasts one pass, so its class can change."""
    vars(replica).setdefault("_lenders", {}).update(lenders)
    kind: Any = type(replica)
    replica.__class__ = _replica_class(kind, tuple(lenders))


@cache
def _replica_class(kind: Any, names: tuple[str, ...]) -> type[nn.Module]:
    def watched(name: str) -> property:
        def read(replica: nn.Module) -> Any:
            value = vars(replica).get(name)
            lends = value is not None and read_as_attribute("read")
            return vars(replica)["_lenders"][name](value) if lends else value

        return property(read, lambda replica, value: vars(replica).update({name: value}))

    own = {name: watched(name) for name in names if not hasattr(kind, name)}
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **own})
