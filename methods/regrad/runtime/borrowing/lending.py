"""Notice that a pass reads a layer's weight or bias from outside the layer."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from regrad.core.containers import tensors_by_path
from regrad.runtime.patch import Patch

# Given a parameter, returns what the reader is to get.
Lend = Callable[[Tensor], Tensor]

_NOT_READERS = ("regrad.", "torch._dynamo.", "torch.nn.utils.parametrize")


class WatchedParameters(dict[str, Any]):
    """Stands in for a module's `_parameters`, which is where `layer.weight` looks."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        super().__init__(parameters)
        self.lenders: dict[str, Lend] = {}

    def __getitem__(self, key: str) -> Any:
        parameter = self.get(key, self)
        if parameter is self:
            raise KeyError(key)
        if parameter is None or key not in self.lenders:
            return parameter
        if torch.compiler.is_compiling():
            return torch.compiler.disable(_lend_to_attribute)(self.lenders[key], parameter)
        return _lend_to_attribute(self.lenders[key], parameter)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


def watch(module: nn.Module, lenders: Mapping[str, Lend]) -> Callable[[], None]:
    """Pass these attributes through their lenders, until the returned function is called."""
    remove = Patch.of(module).set("_parameters", WatchedParameters(module._parameters))
    watched = getattr(module._parameters, "lenders", {})
    watched.update(lenders)

    def end() -> None:
        for name, lend in lenders.items():
            if watched.get(name) is lend:
                del watched[name]
        remove()

    return end


def _lend_to_attribute(lend: Lend, parameter: Tensor) -> Tensor:
    """Code that looks into `_parameters` itself manages the module, and gets the parameter."""
    frame = _first_outside(sys._getframe(1), (__name__, "torch._dynamo."))
    if frame and frame.f_code.co_name == "__getattr__" and _is_reader(frame.f_back):
        return lend(parameter)
    return parameter


def _is_reader(frame: FrameType | None) -> bool:
    return frame is not None and not frame.f_globals.get("__name__", "").startswith(_NOT_READERS)


def after_parametrization(lend: Lend, chain: nn.Module, args: object, tensor: Tensor) -> Tensor:
    """A forward hook on what computes a parametrised weight."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_lend_computed)(lend, tensor)
    return _lend_computed(lend, tensor)


def _lend_computed(lend: Lend, tensor: Tensor) -> Tensor:
    frame = _first_outside(
        sys._getframe(1), (__name__, "torch._dynamo.", "torch.nn.modules.module")
    )
    if frame and frame.f_code.co_name == "get_parametrized" and _is_reader(frame.f_back):
        return lend(tensor)
    return tensor  # also under parametrize.cached(), where the layer's own call would get it


def in_anothers_pass(layer: nn.Module) -> bool:
    """Whether the running code is a module's forward pass, outside any call of `layer`.

    A method that is given a tensor counts as a pass too, as `training_step` must.
    """
    methods: list[FrameType] = []
    in_forward = False
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_name in ("_call_impl", "call_own_forward"):
            module = frame.f_locals.get("self")
            if module is layer:
                return False
            in_forward |= not isinstance(module, ParametrizationList)
        elif not in_forward and code.co_varnames[:1] == ("self",):
            methods.append(frame)
        frame = frame.f_back
    return in_forward or any(map(_is_pass, methods))


def _is_pass(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__", "").startswith(("regrad.", "torch.nn.modules.module")):
        return False
    given, code = frame.f_locals, frame.f_code
    if not isinstance(given.get("self"), nn.Module) or code.co_name == "__init__":
        return False
    names, *starred = inspect.getargs(code)
    arguments = [given.get(name) for name in (*names, *starred) if name]
    return code.co_name == "forward" or any(True for _ in tensors_by_path(arguments, ""))


def _first_outside(frame: FrameType | None, modules: tuple[str, ...]) -> FrameType | None:
    while frame and frame.f_globals.get("__name__", "").startswith(modules):
        frame = frame.f_back
    return frame


def watch_replica(replica: nn.Module, lenders: Mapping[str, Lend]) -> None:
    """A replica's parameters are plain attributes. It lasts one pass, so its class can change."""
    vars(replica).setdefault("_lenders", {}).update(lenders)
    kind: Any = type(replica)
    replica.__class__ = _replica_class(kind, tuple(lenders))


@cache
def _replica_class(kind: Any, names: tuple[str, ...]) -> type[nn.Module]:
    def watched(name: str) -> property:
        def get(replica: nn.Module) -> Any:
            value = vars(replica).get(name)
            lends = value is not None and _is_reader(sys._getframe(1))
            return vars(replica)["_lenders"][name](value) if lends else value

        return property(get, lambda replica, value: vars(replica).update({name: value}))

    own = {name: watched(name) for name in names if not hasattr(kind, name)}
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **own})
