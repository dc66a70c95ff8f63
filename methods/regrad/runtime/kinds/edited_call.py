"""The backward pass through one call that has edit rules: what `ctx` holds, and when."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from regrad._torch.autograd import at_end_of_pass, retains_graph
from regrad._torch.dispatch import is_vectorized
from regrad.core.context import Context
from regrad.core.layers import label
from regrad.core.linear_map import stock_call
from regrad.core.loss_scale import LossScale, PromoteFloat16, watch_scalers
from regrad.core.ops import LinearOp, Needs, as_op, without_autocast
from regrad.core.ownership import copy_if_shared, new_alias
from regrad.errors import BrokenRule, Unsupported
from regrad.methods.base import blank
from regrad.rules.base import EditRule, check_like
from regrad.runtime.invocation import Invocation, StockInvocation
from regrad.runtime.kinds.call_counter import CallCounter
from regrad.runtime.kinds.seen_parameters import ParameterKeeper, SeenParameter

Edits = Sequence[tuple[str, EditRule]]  # each with the name that its handle knows the layer by

# True during a pass that only fills `ctx.grad_input`, which a capture must not add to its records.
LOOKING_AHEAD = ContextVar("looking_ahead", default=False)

_MISSING = {
    "call": "use_reentrant=True checkpointing repeats calls out of order. Pass use_reentrant=False",
    "input": "the layer takes no tensor, or its input has been modified in place",
    "input_shape": "the layer takes no tensor, or a nested one",
    "batch_shape": "only a stock Linear layer or convolution has it",
    "op": "only a stock layer has it, whose op takes its input and weight as they are",
    "grad_output": "this backward pass has not come through exactly one output of the layer",
    "grad_input": (
        "a module other than a stock Linear layer or convolution has it only if its input needs "
        "a gradient and no other rule has changed its dL/dy or pruned its weight"
    ),
}


class EarlierCalls:
    """What an edited layer keeps from one call to the next."""

    def __init__(self) -> None:
        self.counter, self.parameters = CallCounter(), ParameterKeeper()


@dataclass
class _Arrived:
    """What one backward pass has brought to a call so far."""

    hooks_left: int
    grad_output: Tensor | None = None
    grad_input: Tensor | None = None


class EditedCall:
    """Shared by the hooks of one call. It holds nothing that leads back to the graph."""

    def __init__(self, edits: Edits, call: Invocation, earlier: EarlierCalls, plain: bool) -> None:
        self._edits, self._plain = edits, plain  # plain: the dL/dx that arrives is the stock one
        self._stock_layer = call.layer if isinstance(call, StockInvocation) else None
        self._pending, self._index = earlier.counter.count()
        self._keeper = earlier.parameters
        self._parameters: dict[str, SeenParameter] = {}
        if readers := [rule for _, rule in edits if rule.reads_context]:
            self._keeper.follow(readers)
        for name in "weight", "bias":
            if (parameter := call.parameter(name)) is not None:
                self._parameters[name] = (
                    self._keeper.keep(name, parameter)
                    if readers
                    else SeenParameter(parameter.detach())
                )
        if readers or any(rule.needs_unscaled_grad for _, rule in edits):
            watch_scalers()
        self._pass: _Arrived | None = None
        self._facts: dict[str, Any] = {}
        self.hooks = 0
        self.input_changed: Callable[[], bool] = lambda: False

    def describe(self, module: nn.Module, call: Invocation, x: Tensor | None) -> None:
        """Note the fields of `ctx` that are no tensors."""
        tensors = x, call.parameter("weight"), call.parameter("bias")
        self._facts = {
            "module": module,
            "needs": Needs(*(each is not None and each.requires_grad for each in tensors)),
            "input_shape": None if x is None or x.is_nested else x.shape,
        }

    def change(
        self, on: str, edges: Sequence[GradientEdge], grad: Tensor, x: Tensor | None
    ) -> Tensor:
        self._pending.end()
        now = self._pass
        if now is None or on == "grad_output":
            now = self._pass = _Arrived(self.hooks)
            if self.hooks > 1:  # autograd.grad may leave some out
                at_end_of_pass(self._end_pass)
        if on == "grad_output":
            now.grad_output = _constant(grad)
        elif on == "grad_input" and self._plain:
            now.grad_input = _constant(grad)
        read = partial(
            self._read, now, self._parameters, None if self.input_changed() else x, edges
        )
        now.hooks_left -= 1
        if not now.hooks_left:
            self._end_pass()
            if not retains_graph():
                self._parameters = {}  # as autograd frees what it saved
        for name, rule in self._edits:
            if rule.on == on:
                grad = _edit(name, rule, grad, read)
                self._keeper.note_read()
        return grad

    def _end_pass(self) -> None:
        self._pass = None

    def _read(
        self,
        now: _Arrived,
        parameters: dict[str, SeenParameter],
        x: Tensor | None,
        edges: Sequence[GradientEdge],
        field: str,
    ) -> Any:
        if field in ("weight", "bias"):
            return self._parameter(parameters, field)
        if field in ("op", "batch_shape"):
            shape, weight = self._facts.get("input_shape"), self._parameter(parameters, "weight")
            known = self._stock_layer is not None and shape is not None and weight is not None
            return _stock_op(self._stock_layer, shape, weight)[field] if known else None  # type: ignore[arg-type]
        if field == "grad_input" and now.grad_input is None and now.grad_output is not None:
            if self._stock_layer is not None and x is not None:
                weight = self._parameter(parameters, "weight")
                assert weight is not None
                now.grad_input = _stock_grad_input(self._stock_layer, x, weight, now.grad_output)
            elif edges:
                now.grad_input = _look_ahead(edges, now.grad_output)
        return {"call": self._index, "input": x, **self._facts, **vars(now)}.get(field)

    def _parameter(self, parameters: dict[str, SeenParameter], name: str) -> Tensor | None:
        self._keeper.note_read(name)
        if name not in parameters:
            return None
        if (value := parameters[name].value()) is None:
            raise Unsupported(
                f"layer {label(self._edits[0][0])!r}: ctx.{name} is not known, because it has "
                "been modified in place since the forward pass. Run backward first"
            )
        return value


def _constant(grad: Tensor) -> Tensor:
    return grad.detach() if grad.requires_grad else grad  # a vectorized one cannot be detached


def _edit(name: str, rule: EditRule, grad: Tensor, read: Callable[[str], Any]) -> Tensor:
    where = f"layer {label(name)!r}"
    probes: list[Tensor] = []
    scale = LossScale.of(grad) if rule.reads_context or rule.needs_unscaled_grad else None

    def checked(field: str) -> Any:
        value = read(field)
        if value is None and field in _MISSING:
            raise Unsupported(f"{where}: ctx.{field} is not known, because {_MISSING[field]}")
        if scale and field in ("grad_output", "grad_input"):
            value = scale.remove(value)
        if torch.is_grad_enabled() and isinstance(value, Tensor) and value.is_floating_point():
            probes.append(value := value.detach().requires_grad_())
        return value

    given = scale.remove(grad) if scale and rule.needs_unscaled_grad else grad
    before = given._version
    try:
        with PromoteFloat16() if scale else nullcontext():
            changed = rule.change(given, Context(name, checked))
    except RuntimeError as error:
        if isinstance(error, Unsupported) or not is_vectorized(grad):
            raise
        raise Unsupported(
            f"{where}: {type(rule).__name__} fails on a batch of gradients, as vectorize=True "
            f"and is_grads_batched=True make one ({error}). Take one gradient at a time"
        ) from error
    if given is not grad and isinstance(changed, Tensor) and changed.dtype == grad.dtype:
        changed = changed.to(given.dtype)
    try:
        check_like(f"the {rule.on} that {type(rule).__name__} returned", changed, given)
    except ValueError as misfit:
        raise BrokenRule(name, str(misfit)) from None
    except TypeError as misfit:
        raise TypeError(f"{where}: {misfit}") from None
    if scale and given is not grad:
        changed = grad if changed is given else scale.restore(changed, grad)
    elif changed is not given:
        changed = new_alias(changed)
        changed = copy_if_shared(changed)
    grad = changed
    if given._version != before:
        raise BrokenRule(
            name,
            f"{type(rule).__name__} modified {rule.on} in place, and other layers may share that "
            "tensor. Return a new one, or work on grad.clone()",
        )
    # Under create_graph, ctx is cut off from the graph. That matters only if a derivative of it
    # would be needed, which it is not for a comparison.
    if probes and grad.requires_grad:
        found = torch.autograd.grad(grad.sum(), probes, retain_graph=True, allow_unused=True)
        if any(each is not None for each in found):
            raise Unsupported(
                f"{where}: the tensors in ctx cannot be differentiated, as create_graph=True "
                "asks. Compare them, or detach them to treat them as constants"
            )
    return grad


def _look_ahead(edges: Sequence[GradientEdge], grad: Tensor) -> Tensor | None:
    """An extra backward pass through the module, from its output's edge to its input's."""
    token = LOOKING_AHEAD.set(True)
    try:
        return torch.autograd.grad(
            edges[:1], edges[1:], grad, retain_graph=True, allow_unused=True
        )[0]
    finally:
        LOOKING_AHEAD.reset(token)


def _stock_grad_input(layer: nn.Module, x: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
    with torch.enable_grad(), without_autocast(grad):
        x = x.detach().requires_grad_()
        output = stock_call(layer, x.to(grad.dtype), weight.to(grad.dtype), None).run()
    return torch.autograd.grad(output, x, grad)[0]


def _stock_op(layer: nn.Module, shape: torch.Size, weight: Tensor) -> dict[str, Any]:
    caught = stock_call(layer, x := blank(weight, shape), weight, None)
    op, batch, _ = as_op("", caught.settings, caught.input, caught.weight)
    fits = caught.weight is weight and (batch is x or isinstance(op, LinearOp))
    return {"op": op if fits else None, "batch_shape": batch.shape}
