"""A `BackwardRule`, which takes the layer's linear map for itself.

A request's state is None, or else a key by which `save` draws numbers aside, as `verify` needs.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regrad._torch.autograd import in_function_forward
from regrad.core.layers import Layers, label, select_layers
from regrad.core.linear_map import Caught
from regrad.core.loss_scale import watch_scalers
from regrad.core.ops import Needs, as_op, autocast_dtype, cast_operand
from regrad.core.randomness import RandomState, drawing_aside
from regrad.methods.backward_rule import BackwardRuleCall
from regrad.methods.lean_padding import lean_pad
from regrad.rules import BackwardRule
from regrad.rules.base import check_linear
from regrad.runtime.invocation import StockInvocation
from regrad.runtime.kind import KINDS, Group, LayerKind, Request, RuleCall, with_projections
from regrad.runtime.kinds.call_counter import CallCounter, PendingCalls
from regrad.runtime.kinds.skip import SKIPPED
from regrad.runtime.recomputation import Pins, may_be_repeated


class OwningBackward(LayerKind):
    depth = 70
    replaces_backward = True

    def select_layers(self, rule: Any, model: nn.Module, layers: Layers) -> dict[str, nn.Module]:
        return with_projections(model, select_layers(model, layers))

    def bind(self, group: Group) -> None:
        """Not in `check_layer`, which is the user's to override."""
        for name, layer in group.layers.items():
            check_linear(group.rule, name, layer)
        watch_scalers()

    def runs_without_grad(self, rule: Any) -> bool:
        return True  # a reentrant checkpoint's first pass must draw what its second will

    def run(self, requests: Sequence[Request], call: RuleCall, inner: Callable[[], Any]) -> Any:
        if torch.is_grad_enabled() or may_be_repeated():
            calls = call.memory.get(self) or call.memory.setdefault(self, _Calls())
            given = call.invocation.inputs()[0].shape if call.stock else None
            if isinstance(call.invocation, StockInvocation):
                call.invocation.pad = lean_pad
            call.linear_map = partial(calls.linear_map, requests[0], call.module, given)
        return inner()


KINDS.register(BackwardRule)(OwningBackward())


class _FirstPass(NamedTuple):
    """Of a call that checkpointing may repeat."""

    place: tuple[PendingCalls, int | None]
    before_save: RandomState
    after_save: RandomState


class _Calls:
    """Those of one layer."""

    def __init__(self) -> None:
        self._counter = CallCounter()
        self._pins: Pins[_FirstPass | None] = Pins(None, on_release=lambda: None)

    def linear_map(
        self, request: Request, module: nn.Module, given: torch.Size | None, caught: Caught
    ) -> Tensor:
        _, x, weight, bias, settings = caught
        needs, repeats = _needs(caught, module), may_be_repeated()
        if not x.numel() or not (any(needs) or repeats):
            return caught.run()
        if dtype := autocast_dtype(weight):
            x, weight = cast_operand(x, dtype), cast_operand(weight, dtype)
            bias = bias if bias is None else cast_operand(bias, dtype)
        name = request.name
        op, batch, restore = as_op(label(name), settings, x, weight)
        first = self._pins.recall(None) if repeats else None
        if first:
            place = first.place
        else:
            place = self._counter.count() if any(needs) else (PendingCalls(), None)
        pending, index = place
        shapes = given or x.shape, batch.shape
        rule = request.rule.snapshot(name)
        call = BackwardRuleCall(
            rule, name, module, op, needs, *shapes, index, bool(dtype), pending.end
        )

        before = RandomState.now(x.device) if repeats else None
        aside = request.state is not None
        with drawing_aside(x.device, (name, index, request.state)) if aside else nullcontext():
            saved = call.save(batch, weight, bias) if any(needs) else None
        if before:
            # The first pass had to guess the needs. Dropout further on must not notice.
            if first and first.before_save.as_bytes() == before.as_bytes():
                first.after_save.restore()
            self._pins.pin(_FirstPass(place, before, RandomState.now(x.device)), lambda same: same)
        if any(needs) and torch.is_grad_enabled():
            return restore(call.run(batch, weight, bias, saved))
        return restore(op.forward(batch, weight, bias))


def _needs(caught: Caught, module: nn.Module) -> Needs:
    if torch.is_grad_enabled():
        bias = caught.bias is not None and caught.bias.requires_grad
        return Needs(caught.input.requires_grad, caught.weight.requires_grad, bias)
    if SKIPPED.get() or not in_function_forward():
        return Needs()
    # What a recomputation will likely need.
    learns = any(parameter.requires_grad for parameter in module.parameters())
    return Needs(True, learns, learns and caught.bias is not None)
