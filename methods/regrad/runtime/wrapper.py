"""The method that stands in for one layer's `forward`, and the check that it still does."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from regrad._torch.compiler import at_trace_time
from regrad._torch.stack import called_by_fx
from regrad.core.layers import label
from regrad.errors import Unsupported
from regrad.runtime.patch import Patch
from regrad.runtime.tracing import refuse_tracing


class Wrapper:
    """Unlike a pair of module hooks, it also sees `layer.forward(x)`, cleans up after a
    KeyboardInterrupt, and makes `torch.compile` notice the change.

    It is a bound method with the signature of the original, since other libraries read both.
    """

    def __init__(self, layer: nn.Module, run: Callable[..., Any]) -> None:
        self._layer, self._run = layer, run
        self.inner: Callable[..., Any] | None = None  # another tool's forward, under ours
        self._method: object = None
        self._outer: object = None  # the layer's forward when ours was last reached
        self._guard: list[Callable[[], None]] = []
        self._name = ""
        self._check_reached = at_trace_time(self._refuse_if_bypassed)

    def install(self) -> None:
        if self._method is not None:
            return
        layer, found = self._layer, vars(self._layer).get("forward")
        patch = Patch.of(layer)
        if self._is_plain(found):
            self.inner = None
            vars(layer).pop("forward", None)
        else:
            self.inner = found
        self._method = self._outer = MethodType(_forward_of(self, layer, self._run), layer)
        self._remove = patch.set("forward", self._method)

    def uninstall(self) -> None:
        """Under a later wrapper, which still calls it, the method stays and does nothing."""
        if self._method is not None:
            self._method = self._outer = None
            self._remove()

    def repair(self) -> None:
        """Go back on top of a forward that was put back as it was before ours."""
        found = vars(self._layer).get("forward")
        if found is self._outer or found is self._method or self._method is None:
            return
        if self._is_plain(found) or found is self.inner:
            self.uninstall()
            self.install()

    def note_call(self) -> None:
        self._outer = vars(self._layer).get("forward")

    def guard(self, name: str | None) -> None:
        """Raise whenever the layer runs without this wrapper. None ends that."""
        if name is None:
            while self._guard:
                self._guard.pop()()
            return
        self._name = name
        if not self._guard:
            patch = Patch.of(self._layer)
            self._guard.append(patch.add_hook(self._layer.register_forward_hook(self._after_call)))
            self._guard.append(patch.set("__prepare_scriptable__", self._refuse_script))
            if not name:  # torch.fx takes the root's forward from its class, and calls no hook
                self._guard.append(patch.set("named_modules", self._named_modules))

    def _is_plain(self, forward: object) -> bool:
        return forward is None or forward == MethodType(type(self._layer).forward, self._layer)

    def _after_call(self, layer: nn.Module, args: object, output: object) -> None:
        self._check_reached()

    def _refuse_if_bypassed(self) -> None:
        found = vars(self._layer).get("forward")
        if found is not self._outer and found is not self._method:
            raise Unsupported(
                f"layer {label(self._name)!r} has been given a forward that goes around its rule. "
                "Remove the handle, and call regrad.apply again after that change"
            )

    def _refuse_script(self) -> None:
        refuse_tracing(self._name, always=True)

    def _named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if called_by_fx():
            refuse_tracing(self._name, always=True)
        return type(self._layer).named_modules(self._layer, *args, **kwargs)


def call_own_forward(self: nn.Module, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`_torch/stack.py` knows a layer's own call by this function's name and first argument."""
    return type(self).forward(self, *args, **kwargs) if inner is None else inner(*args, **kwargs)


def _forward_of(wrapper: Wrapper, layer: nn.Module, run: Callable[..., Any]) -> Callable[..., Any]:
    """With the signature on a twin: a wrapper over this one would copy an attribute of its own.

    The twin runs the rule too, since accelerate follows `__wrapped__` to take its wrappers off.
    """
    forward, twin = (_bound_to(layer, wrapper.inner, run) for _ in range(2))
    signature = inspect.signature(wrapper.inner or MethodType(type(layer).forward, layer))
    first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = first, *signature.parameters.values()
    vars(twin)["__signature__"] = signature.replace(parameters=parameters)
    vars(forward)["__wrapped__"] = twin
    return forward


def _bound_to(layer: nn.Module, inner: object, run: Callable[..., Any]) -> Callable[..., Any]:
    # A method is pickled by its name, so a saved model gets the class's own.
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self is layer:
            return run(*args, **kwargs)
        # Another tool keeps this method, and it has been copied with that tool's attributes.
        if inner is not None:
            raise Unsupported(
                "this layer was copied while a rule lay between two other wrappers of its forward. "
                "Remove the rule first, or apply it after the others"
            )
        return call_own_forward(self, None, *args, **kwargs)

    forward.__doc__ = type(layer).forward.__doc__
    return forward
