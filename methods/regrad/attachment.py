"""The rules on one layer, and the wrapper around its `forward` that applies them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from regrad.errors import Unsupported
from regrad.intercept import Caught, intercept
from regrad.layers import LINEAR_LAYERS, is_stock, label
from regrad.methods import METHODS
from regrad.methods.auto import Choice, choose
from regrad.methods.base import Call, Job, Observer, masked
from regrad.methods.hooks import hook_output
from regrad.ops import as_op
from regrad.reach import block_fast_path, refuse_tracing, warn_if_bypassed
from regrad.rules.base import GradientRule, Rule, WeightRule


@dataclass(frozen=True)
class Request:
    """What one handle asks of one layer."""

    name: str
    rule: Rule
    method: str
    paused: bool
    weight_mask: Callable[[Tensor], Tensor | None] | None = None


class Attachment:
    """Stands in for one layer's `forward`, as an attribute of the instance, and calls it.

    Unlike a pair of module hooks, a wrapper also sees `layer.forward(x)`, cleans up after a
    KeyboardInterrupt, and makes `torch.compile` notice the change.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.requests: dict[object, Request] = {}
        self.observer: Observer | None = None
        self.choice: Choice | None = None
        self._inner = vars(layer).get("forward")
        if self._inner == MethodType(type(layer).forward, layer):  # as left in a copy
            self._inner = None
        self.called = False
        self._tripwire: RemovableHandle | None = None
        self._slow_path: RemovableHandle | None = None
        self._chosen_for: tuple[object, ...] = ()

    @staticmethod
    def of(layer: nn.Module) -> "Attachment":
        """The layer's attachment, or a new one that changes nothing until it gets a request."""
        found = vars(layer).get("forward")
        return (
            found if isinstance(found, Attachment) and found.layer is layer else Attachment(layer)
        )

    def check(self, owner: object, request: Request) -> Choice:
        """The method that the layer would get with this request; raises if there is none."""
        requests = list((self.requests | {owner: request}).values())
        parameter = next(self.layer.parameters(), torch.empty(0))
        return choose(request.name, *self._job(requests, parameter, None))

    def set(self, owner: object, request: Request, choice: Choice | None = None) -> None:
        if not self.requests:
            vars(self.layer)["forward"] = self
            self._tripwire = warn_if_bypassed(request.name, self.layer)
        self.requests[owner] = request
        self.choice, self._chosen_for = choice or self.choice, ()
        self._fit_hooks()

    def drop(self, owner: object) -> None:
        del self.requests[owner]
        self._chosen_for = ()
        self._fit_hooks()
        # Under a later wrapper, which still calls this one, it stays and does nothing.
        if not self.requests and vars(self.layer).get("forward") is self:
            del vars(self.layer)["forward"]
            if self._inner is not None:
                vars(self.layer)["forward"] = self._inner

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle gets the plain forward: the copy has no attributes yet when this runs.
        if self._inner is None:
            return getattr, (self.layer, "forward")
        return partial, (self._inner,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for request in self.requests.values():
            if not request.paused:
                refuse_tracing(request.name)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(*args, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self._tripwire and not self.called:
            self._tripwire.remove()
        self.called = True
        forward = self._inner or MethodType(type(self.layer).forward, self.layer)
        # Weight rules run under no_grad too: they may change the output, and checkpointing needs
        # its two forward passes to draw the same random numbers.
        active = [
            request
            for request in self.requests.values()
            if not request.paused and (request.weight_mask or torch.is_grad_enabled())
        ]
        if not active:
            return forward(*args, **kwargs)
        name = active[0].name
        on_output = None if self._stock else _only(active, GradientRule)
        if on_output and len(active) == 1:
            output = forward(*args, **kwargs)
        else:
            with intercept(self.layer, partial(self._linear_map, active)) as interceptor:
                output = forward(*args, **kwargs)
            if not interceptor.calls:
                raise Unsupported(
                    f"layer {label(name)!r} does not pass its own weight to F.linear or a "
                    "convolution, so the rule cannot reach it. Leave it out of layers="
                )
        if on_output:
            return hook_output(name, self.layer, output, on_output, self.observer)
        return output

    def _linear_map(self, active: list[Request], caught: Caught) -> Tensor:
        x, weight, bias = caught.input, caught.weight, caught.bias
        mask = next((r.weight_mask(weight) for r in active if r.weight_mask), None)
        weight_rule = _only(active, WeightRule)
        if weight_rule and weight_rule.changes_forward:
            weight, mask = masked(weight, mask), None
        if not torch.is_grad_enabled():
            return caught.function(x, weight, bias, **caught.settings)

        x, weight, bias = _autocast(x), _autocast(weight), bias if bias is None else _autocast(bias)
        name = active[0].name
        op, batch, restore = as_op(caught.settings, x, weight)
        if self._chosen_for != (seen := (weight.dtype, weight.device, batch.shape)):
            shape = op.rough_output_shape(batch, weight)
            self.choice, self._chosen_for = choose(name, *self._job(active, weight, shape)), seen
        assert self.choice
        rule = _only(active, GradientRule) if self._stock else None
        by_name = any(request.method != "auto" for request in active)
        call = Call(label(name), op, batch, weight, bias, rule, mask, self.observer, by_name)
        return restore(METHODS[self.choice.method].run(call))

    @property
    def _stock(self) -> bool:
        return self._inner is None and is_stock(self.layer)

    def _job(
        self, requests: list[Request], weight: Tensor, shape: torch.Size | None
    ) -> tuple[Job, str]:
        """The requests as one job for one method, and the name of that method."""
        where = f"layer {label(requests[-1].name)!r}"
        gradient_rule, weight_rule = _only(requests, GradientRule), _only(requests, WeightRule)
        if len(requests) > bool(gradient_rule) + bool(weight_rule):
            raise Unsupported(
                f"{where} already has a rule of the same kind as {requests[-1].rule}. A layer "
                "takes one rule on dL/dy and one on its weight; swap a rule with handle.rule = ..."
            )
        if weight_rule and not isinstance(self.layer, LINEAR_LAYERS):
            raise Unsupported(
                f"{where} is a {type(self.layer).__name__}, and {type(weight_rule).__name__} takes "
                "Linear layers and convolutions"
            )
        named = sorted({request.method for request in requests} - {"auto"})
        if len(named) > 1:
            raise Unsupported(
                f"{where} cannot run both {' and '.join(named)}: the rules on a layer share one "
                "method. Name the same one, or use 'auto'"
            )
        job = Job(
            self.layer, self._stock, gradient_rule, weight_rule, weight.dtype, weight.device, shape
        )
        return job, named[0] if named else "auto"

    def _fit_hooks(self) -> None:
        weight_rule = _only(list(self.requests.values()), WeightRule)
        if self._slow_path:
            self._slow_path.remove()
        changes_forward = weight_rule and weight_rule.changes_forward
        self._slow_path = block_fast_path(self.layer) if changes_forward else None
        if self._tripwire and not self.requests:
            self._tripwire.remove()


def _only(requests: list[Request], kind: Any) -> Any:
    return next((request.rule for request in requests if isinstance(request.rule, kind)), None)


def _autocast(tensor: Tensor) -> Tensor:
    """The cast that autocast would make inside the op, made first so that methods see one dtype."""
    device = tensor.device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return tensor
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if eligible else tensor
