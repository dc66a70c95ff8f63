"""Edit rules on one call of a layer: which of its tensors get a tap."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from regrad.runtime.kinds.edited_call import CallCounter, EditedCall, Edits
from regrad.errors import Unsupported
from regrad.runtime.invocation import Invocation, StockInvocation
from regrad.core.layers import label
from regrad.methods.base import Method
from regrad.methods.gradient_hooks import tap_in_place
from regrad.core.containers import swapped, tensors_in
from regrad.rules.base import EditRule
from regrad.core.tensors import version_counter


def run_edited(
    edits: Edits,
    call: Invocation,
    run: Callable[[], Any],
    method: Method,
    counter: CallCounter,
    stock_backward: bool,
) -> Any:
    """`run()` between taps. `stock_backward` says that no other rule changes what lies between."""
    edits = [(name, cast(EditRule, rule.snapshot(name))) for name, rule in edits]
    targets = {rule.on for _, rule in edits}
    curious = {rule.on for _, rule in edits if rule.reads_context}
    stock = isinstance(call, StockInvocation)
    state = EditedCall(edits, call, counter, stock_backward and "grad_output" not in targets)

    if "grad_input" in targets:
        call.refuse_hidden()
    inputs = call.inputs()
    x = _the_one(call, "grad_input" in targets, "takes", inputs)
    x = inputs[0] if x is None and inputs else x
    kept = x.detach() if curious and x is not None and not x.is_inference() else None
    if kept is not None:
        state.input_changed = _watch_for_changes(kept)

    def tap(on: str, tensor: Tensor, edges: Sequence[GradientEdge] = ()) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        state.taps += 1
        how = tap_in_place if on == "grad_output" and call.wrote(tensor) else method.tap
        return how(tensor, partial(state.change, on, edges), kept if on in curious else None)

    # Autograd runs the newest node first, so dL/dx is known by the time that dL/dW is edited.
    for on, name in ("weight_grad", "weight"), ("bias_grad", "bias"):
        if on in targets:
            call.replace_parameter(name, partial(tap, on))
    edges = []
    watch_input = curious - {"grad_output"} if stock else curious
    if x is not None and x.requires_grad and ("grad_input" in targets or watch_input):
        x = call.replace_input(x, partial(tap, "grad_input"))
        edges = [get_gradient_edge(x)] if stock_backward and not stock else []

    output = run()
    if "grad_output" in targets:
        call.refuse_hidden(output)
    y = _the_one(call, "grad_output" in targets, "returns", tensors_in(output))
    if y is None or not (curious or "grad_output" in targets):
        return output
    # Only this last tap holds the edges. One further up the graph would close a cycle.
    tapped = tap("grad_output", y, edges and [get_gradient_edge(y), *edges])
    return output if tapped is y else swapped(output, y, call.safe_in_place(tapped))


def _watch_for_changes(tensor: Tensor) -> Callable[[], bool]:
    """Autograd's own check of in-place changes is off under checkpointing and in a hook."""
    counter, before = version_counter(tensor), tensor._version
    return lambda: counter._version != before


def _the_one(call: Invocation, required: bool, verb: str, tensors: list[Tensor]) -> Tensor | None:
    """The one tensor that needs a gradient, if there is exactly one."""
    found = [tensor for tensor in tensors if tensor.requires_grad]
    if required and (len(found) > 1 or not tensors):
        raise Unsupported(
            f"layer {label(call.name)!r} {verb} {len(found)} tensors that need a gradient, and "
            "the rule changes the gradient of one. Choose a layer inside it"
        )
    return found[0] if len(found) == 1 else None
