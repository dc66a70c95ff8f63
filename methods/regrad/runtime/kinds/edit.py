"""Edit rules on one call of a layer: which of its tensors get a hook."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from regrad.core.containers import swapped, tensors_in
from regrad.core.layers import label
from regrad.core.tensors import version_counter
from regrad.errors import Unsupported
from regrad.methods.gradient_hooks import hook_in_place
from regrad.rules.base import EditRule
from regrad.runtime.invocation import Invocation, StockInvocation
from regrad.runtime.kind import KINDS, LayerKind, Request, RuleCall
from regrad.runtime.kinds.edited_call import EarlierCalls, EditedCall, Edits


class Editing(LayerKind):
    depth = 30
    stacks = True

    def needs_only_parameters(self, rule: EditRule) -> bool:
        return rule.on in ("weight_grad", "bias_grad")

    def snapshot(self, request: Request) -> Request:
        rule = request.rule.snapshot(request.name)
        return request if rule is request.rule else replace(request, rule=rule)

    def run(self, requests: Sequence[Request], call: RuleCall, inner: Callable[[], Any]) -> Any:
        if not torch.is_grad_enabled():  # SkipBackward has turned it off
            return inner()
        edits = [(request.name, request.rule.snapshot(request.name)) for request in requests]
        if not call.stock and any(r.on == "grad_output" or r.reads_context for _, r in edits):
            call.invocation.copy_if_in_place(new_values=False)
        earlier = call.memory.get(self) or call.memory.setdefault(self, EarlierCalls())
        return _run_edited(edits, call, inner, earlier)


KINDS.register(EditRule)(Editing())


def _run_edited(edits: Edits, call: RuleCall, run: Callable[[], Any], earlier: EarlierCalls) -> Any:
    """`run()` between hooks."""
    invocation, method, stock_backward = call.invocation, call.method, call.stock_backward
    targets = {rule.on for _, rule in edits}
    needs_ctx = {rule.on for _, rule in edits if rule.reads_context}
    stock = isinstance(invocation, StockInvocation)
    state = EditedCall(edits, invocation, earlier, stock_backward and "grad_output" not in targets)

    if "grad_input" in targets:
        invocation.refuse_hidden()
    inputs = invocation.inputs()
    x = _the_one(invocation, "grad_input" in targets, "takes", inputs)
    x = inputs[0] if x is None and inputs else x
    if needs_ctx:
        state.describe(call.module, invocation, x)
    kept = x.detach() if needs_ctx and x is not None and not x.is_inference() else None
    if kept is not None:
        state.input_changed = _watch_for_changes(kept)

    def hook(on: str, tensor: Tensor, edges: Sequence[GradientEdge] = ()) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        state.hooks += 1
        in_place = on == "grad_output" and invocation.wrote(tensor)
        how = hook_in_place if in_place else method.hook_gradient
        return how(tensor, partial(state.change, on, edges), kept if on in needs_ctx else None)

    # Autograd runs the newest node first, so dL/dx is known by the time that dL/dW is edited.
    for on, name in ("weight_grad", "weight"), ("bias_grad", "bias"):
        if on in targets:
            invocation.replace_parameter(name, partial(hook, on))
    edges = []
    watch_input = needs_ctx - {"grad_output"} if stock else needs_ctx
    if x is not None and x.requires_grad and ("grad_input" in targets or watch_input):
        x = invocation.replace_input(x, partial(hook, "grad_input"))
        edges = [get_gradient_edge(x)] if stock_backward and not stock else []

    output = run()
    if "grad_output" in targets:
        invocation.refuse_hidden(output)
    y = _the_one(invocation, "grad_output" in targets, "returns", tensors_in(output))
    if y is None or not (needs_ctx or "grad_output" in targets):
        return output
    # Only this last hook holds the edges. One further up the graph would close a cycle.
    hooked = hook("grad_output", y, edges and [get_gradient_edge(y), *edges])
    return output if hooked is y else swapped(output, y, invocation.safe_in_place(hooked))


def _watch_for_changes(tensor: Tensor) -> Callable[[], bool]:
    """Autograd's own check of in-place changes is off under checkpointing and in a hook."""
    counter, before = version_counter(tensor), tensor._version
    return lambda: counter._version != before


def _the_one(
    invocation: Invocation, required: bool, verb: str, tensors: list[Tensor]
) -> Tensor | None:
    """The one tensor that needs a gradient, if there is exactly one."""
    found = [tensor for tensor in tensors if tensor.requires_grad]
    if required and (len(found) > 1 or not tensors):
        raise Unsupported(
            f"layer {label(invocation.name)!r} {verb} {len(found)} tensors that need a gradient, "
            "and the rule changes the gradient of one. Choose a layer inside it"
        )
    return found[0] if len(found) == 1 else None
