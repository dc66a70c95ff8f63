"""One call of a layer under its plan: the rules in their order, around the layer's own work."""

from collections.abc import Callable
from functools import partial
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn

from regrad.core.layers import label
from regrad.core.linear_map import Caught, stock_call
from regrad.core.ops import as_op, autocast_dtype, cast_operand
from regrad.methods.auto import Choice
from regrad.methods.base import Call, Observer, masked
from regrad.runtime.invocation import Invocation, StockInvocation
from regrad.runtime.kind import RuleCall
from regrad.runtime.plan import Plan

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Runner:
    """What lasts between a layer's calls. `layer` may be a stand-in for a use of its weight."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.observer: Observer | None = None
        self.choice: Choice | None = None
        self._memory: dict[object, Any] = {}
        self._lock = RLock()

    def run(
        self,
        plan: Plan,
        layer: nn.Module,
        forward: Callable[..., Any],
        stock: bool,
        arguments: Arguments,
    ) -> Any:
        known = stock and is_plain_call(layer, arguments)
        invocation = (StockInvocation if known else Invocation)(
            plan.name, layer, forward, *arguments, self._lock
        )
        choice = plan.choice_for(layer, stock)
        if torch.is_grad_enabled():
            self.choice = choice  # until the linear map has its own, by its shapes
        call = RuleCall(
            invocation,
            self._module,
            stock,
            plan.stock_backward,
            plan.methods[choice.method],
            self.observer,
            self._memory,
            partial(self._linear_map, plan, layer, stock),
        )

        def own_work() -> Any:
            return invocation.run(call.linear_map)

        run: Callable[[], Any] = own_work
        for kind, requests in reversed(plan.stages):
            run = partial(kind.run, requests, call, run)
        output = run()
        invocation.write_back(output)
        return output

    def fits_a_graph(self, plan: Plan, layer: nn.Module, arguments: Arguments) -> bool:
        return (
            plan.fits_a_graph
            and not self.observer
            and is_plain_call(layer, arguments)
            and plan.methods[plan.method].can_be_traced(arguments[0][0])
        )

    def run_in_graph(self, plan: Plan, layer: nn.Module, x: Tensor) -> Tensor:
        own = layer._parameters  # `get` is not watched
        weight, bias = (own.get(n) if n in own else getattr(layer, n) for n in ("weight", "bias"))
        return self._linear_map(plan, layer, True, None, stock_call(layer, x, weight, bias))  # type: ignore[arg-type]

    def _linear_map(
        self, plan: Plan, layer: nn.Module, stock: bool, mask: Tensor | None, caught: Caught
    ) -> Tensor:
        _, x, weight, bias, settings = caught
        if plan.weight_rule and plan.weight_rule.changes_forward:
            weight, mask = masked(weight, mask), None
        if plan.is_off_in_eval(layer) or not (torch.is_grad_enabled() or plan.rounds_output):
            return caught._replace(weight=weight).run()

        uncast = weight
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
        by_name = plan.method != "auto"
        for_int8 = plan.rounds_output, uncast
        call = Call(name, op, batch, weight, bias, rule, mask, self.observer, by_name, *for_int8)
        return restore(plan.methods[method].run(call))


def is_plain_call(layer: nn.Module, arguments: Arguments) -> bool:
    """Whether a stock layer's settings alone say what it will do with these arguments."""
    args, kwargs = arguments
    one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
    return one_tensor and "_conv_forward" not in vars(layer)
