"""One call of a layer under its plan: the rules in their order, around the layer's own work."""

from collections.abc import Callable
from functools import partial
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn

from regrad.runtime.kinds.edited_call import CallCounter
from regrad.runtime.kinds.edit import run_edited
from regrad.core.linear_map import Caught, stock_call, stock_mask
from regrad.runtime.invocation import Invocation, StockInvocation
from regrad.core.layers import label
from regrad.methods import METHODS
from regrad.methods.auto import Choice
from regrad.methods.base import Call, Observer, masked
from regrad.methods.hooks import hook_output
from regrad.core.ops import as_op, autocast_dtype, cast_operand
from regrad.runtime.plan import Plan
from regrad.runtime.kinds.substitute import substitute_operands, substitute_output

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Runner:
    """What lasts between a layer's calls. `layer` may be a stand-in for a use of its weight."""

    def __init__(self) -> None:
        self.observer: Observer | None = None
        self.choice: Choice | None = None
        self._counter, self._lock = CallCounter(), RLock()

    def run(
        self,
        plan: Plan,
        layer: nn.Module,
        forward: Callable[..., Any],
        stock: bool,
        arguments: Arguments,
    ) -> Any:
        known = stock and is_plain_call(layer, arguments)
        kind = StockInvocation if known else Invocation
        call = kind(plan.name, layer, forward, *arguments, self._lock)
        mask = None
        if plan.weight_mask and (weight := call.parameter("weight")) is not None:
            mask = plan.weight_mask(weight)
            if mask is not None:
                mask = mask.to(weight.device)  # a replica's is another
                mask = stock_mask(layer, mask) if known else mask
        around = plan.choice_for(layer, stock)
        if not (plan.weight_rule or (plan.gradient_rule and stock)) and torch.is_grad_enabled():
            self.choice = around

        if not stock and plan.changes_output:
            call.copy_if_in_place(new_values=any(rule.on == "output" for rule in plan.substitutes))
        substitute_operands(plan.substitutes, call)
        if plan.edits:
            run = partial(self._inside, plan, call, stock, mask)
            untouched = not (plan.gradient_rule or plan.weight_rule)
            method = METHODS[around.method]
            output = run_edited(plan.edits, call, run, method, self._counter, untouched)
        else:
            output = self._inside(plan, call, stock, mask)
        output = substitute_output(plan.substitutes, call, output)
        call.write_back(output)
        return output

    def fits_a_graph(self, plan: Plan, layer: nn.Module, arguments: Arguments) -> bool:
        """Never under `auto`, which chooses by shape and must be ready for create_graph."""
        return (
            plan.method != "auto"
            and not (plan.substitutes or plan.edits or plan.weight_rule or self.observer)
            and is_plain_call(layer, arguments)
            and METHODS[plan.method].can_be_traced(arguments[0][0])
        )

    def run_in_graph(self, plan: Plan, layer: nn.Module, x: Tensor) -> Tensor:
        own = layer._parameters  # `get` is not watched
        weight, bias = (own.get(n) if n in own else getattr(layer, n) for n in ("weight", "bias"))
        return self._linear_map(plan, layer, True, None, stock_call(layer, x, weight, bias))  # type: ignore[arg-type]

    def _inside(self, plan: Plan, call: Invocation, stock: bool, mask: Tensor | None) -> Any:
        """The layer's own work, under the rules that a method computes."""
        rule, layer = plan.gradient_rule, call.layer
        by_method = plan.weight_rule or (rule and stock)
        linear_map = partial(self._linear_map, plan, layer, stock, mask)
        output = call.run(linear_map if by_method else None)
        if rule and not stock:
            return hook_output(plan.name, layer, output, rule, self.observer, call.wrote(output))
        return output

    def _linear_map(
        self, plan: Plan, layer: nn.Module, stock: bool, mask: Tensor | None, caught: Caught
    ) -> Tensor:
        _, x, weight, bias, settings = caught
        if plan.weight_rule and plan.weight_rule.changes_forward:
            weight, mask = masked(weight, mask), None
        if not torch.is_grad_enabled():
            return caught._replace(weight=weight).run()

        # The casts that autocast would make inside the op come first, so methods see one dtype.
        if dtype := autocast_dtype(weight):
            sparse = bool(plan.gradient_rule and plan.gradient_rule.gives_sparse_rows)
            x, weight = cast_operand(x, dtype), cast_operand(weight, dtype, sparse)
            bias = bias if bias is None else cast_operand(bias, dtype)
        name = label(plan.name)
        op, batch, restore = as_op(name, settings, x, weight)
        method = plan.method
        if not torch.compiler.is_compiling():
            self.choice = plan.choice_for(layer, stock, (op, batch, weight))
            method = self.choice.method
        rule = plan.gradient_rule if stock else None
        call = Call(name, op, batch, weight, bias, rule, mask, self.observer, plan.method != "auto")
        return restore(METHODS[method].run(call))


def is_plain_call(layer: nn.Module, arguments: Arguments) -> bool:
    """Whether a stock layer's settings alone say what it will do with these arguments."""
    args, kwargs = arguments
    one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
    return one_tensor and "_conv_forward" not in vars(layer)
