"""The wrapper around one layer's `forward`, which applies the layer's rules."""

from functools import partial
from threading import RLock
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from regrad.compression.hooks import uncompiled
from regrad.edited_call import CallCounter
from regrad.editing import run_edited
from regrad.errors import Unsupported
from regrad.intercept import Caught, stock_call
from regrad.invocation import Invocation, StockInvocation
from regrad.layers import is_stock, label
from regrad.methods import METHODS
from regrad.methods.auto import Choice
from regrad.methods.base import Call, Observer, masked
from regrad.methods.hooks import hook_output
from regrad.ops import as_op, autocast_dtype, cast_operand
from regrad.plan import Plan, Request
from regrad.reach import block_fast_path, refuse_tracing, warn_if_bypassed
from regrad.substitution import substitute_operands, substitute_output


class Attachment:
    """Stands in for one layer's `forward`, as an attribute of the instance.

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
        self._plan: Plan | None = None
        self._no_grad_plan: Plan | None = None
        self._compressing: Request | None = None
        self._chosen_for: tuple[object, ...] | None = None
        self._counter, self._lock = CallCounter(), RLock()

    @staticmethod
    def of(layer: nn.Module) -> "Attachment":
        """The layer's attachment, or a new one that changes nothing until it gets a request."""
        found = vars(layer).get("forward")
        return (
            found if isinstance(found, Attachment) and found.layer is layer else Attachment(layer)
        )

    def check(self, owner: object, request: Request) -> Choice | None:
        """The method that the layer's plan would get with this request; raises if there is none."""
        requests = list((self.requests | {owner: request}).values())
        if sum(bool(each.compressor) for each in requests) > 1:
            raise Unsupported(
                f"layer {label(request.name)!r} already has a CompressSaved; swap it with "
                "handle.rule = ..."
            )
        planned = [each for each in requests if not each.compressor]
        return None if request.compressor else Plan(planned).choose(self.layer, self._stock)

    def set(self, owner: object, request: Request, choice: Choice | None = None) -> None:
        if not self.requests:
            vars(self.layer)["forward"] = self
            self._tripwire = warn_if_bypassed(request.name, self.layer, lambda: self.called)
        self.requests[owner] = request
        self.choice = choice or self.choice
        self._replan()

    def drop(self, owner: object) -> None:
        del self.requests[owner]
        self._replan()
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
        if (active := self._plan or self._compressing) is not None:
            refuse_tracing(active.name)
        if not torch.compiler.is_compiling():
            return self._run(*args, **kwargs)
        _note_call(self)
        if active is None:
            return self._forward(*args, **kwargs)
        if self._plan and not self._compressing and self._fits_a_graph(self._plan, args, kwargs):
            caught = stock_call(self.layer, args[0], self.layer.weight, self.layer.bias)  # type: ignore[arg-type]
            return self._linear_map(self._plan, True, None, caught)
        return torch.compiler.disable(self._run)(*args, **kwargs)

    def _fits_a_graph(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Never under `auto`, which chooses by shape and must be ready for create_graph."""
        return (
            plan.method != "auto"
            and not (plan.substitutes or plan.edits or plan.weight_rule or self.observer)
            and self._stock
            and self._is_plain_call(args, kwargs)
            and METHODS[plan.method].can_be_traced(args[0])
        )

    def _is_plain_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a stock layer's settings alone say what it will do with these arguments."""
        one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        return one_tensor and "_conv_forward" not in vars(self.layer)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._inner is not None:
            return self._inner(*args, **kwargs)
        return type(self.layer).forward(self.layer, *args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self._tripwire:
            self._tripwire.remove()
            self._tripwire = None
        self.called = True
        if (request := self._compressing) and request.compressor:
            run = uncompiled(request.compressor.run)
            return run(request.name, partial(self._run_plan, *args, **kwargs))
        return self._run_plan(*args, **kwargs)

    def _run_plan(self, /, *args: Any, **kwargs: Any) -> Any:
        plan = self._plan if torch.is_grad_enabled() else self._no_grad_plan
        if plan is None:
            return self._forward(*args, **kwargs)

        stock = self._stock
        kind = StockInvocation if stock and self._is_plain_call(args, kwargs) else Invocation
        call = kind(plan.name, self.layer, self._forward, args, kwargs, self._lock)
        mask = None
        if plan.weight_mask and (weight := call.parameter("weight")) is not None:
            mask = plan.weight_mask(weight)
        if self._chosen_for is None and plan is self._plan:
            self.choice, self._chosen_for = plan.choose(self.layer, stock), ()

        if not stock:
            call.copy_if_in_place(new_values=any(rule.on == "output" for rule in plan.substitutes))
        substitute_operands(plan.substitutes, call)
        if plan.edits:
            assert self.choice
            run = partial(self._inside, plan, call, stock, mask)
            untouched = not (plan.gradient_rule or plan.weight_rule)
            method = METHODS[self.choice.method]
            output = run_edited(plan.edits, call, run, method, self._counter, untouched)
        else:
            output = self._inside(plan, call, stock, mask)
        output = substitute_output(plan.substitutes, call, output)
        call.write_back(output)
        return output

    def _inside(self, plan: Plan, call: Invocation, stock: bool, mask: Tensor | None) -> Any:
        """The layer's own work, under the rules that a method computes."""
        rule = plan.gradient_rule
        by_method = plan.weight_rule or (rule and stock)
        output = call.run(partial(self._linear_map, plan, stock, mask) if by_method else None)
        if rule and not stock:
            return hook_output(
                plan.name, self.layer, output, rule, self.observer, call.wrote(output)
            )
        return output

    def _linear_map(self, plan: Plan, stock: bool, mask: Tensor | None, caught: Caught) -> Tensor:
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
        op, batch, restore = as_op(settings, x, weight)
        seen = weight.dtype, weight.device, weight.shape, batch.shape
        if not torch.compiler.is_compiling() and self._chosen_for != seen:
            shape = op.rough_output_shape(batch, weight)
            self.choice, self._chosen_for = plan.choose(self.layer, stock, weight, shape), seen
        assert self.choice
        rule = plan.gradient_rule if stock else None
        by_name = plan.method != "auto"
        call = Call(label(plan.name), op, batch, weight, bias, rule, mask, self.observer, by_name)
        return restore(METHODS[self.choice.method].run(call))

    @property
    def _stock(self) -> bool:
        return self._inner is None and is_stock(self.layer)

    def _replan(self) -> None:
        active = [request for request in self.requests.values() if not request.paused]
        self._compressing = next((request for request in active if request.compressor), None)
        active = [request for request in active if not request.compressor]
        # Weight rules run under no_grad whether or not they change the output: checkpointing needs
        # its two forward passes to draw the same random numbers.
        always = [r for r in active if r.weight_mask or r.rule.changes_forward]
        self._plan = Plan(active) if active else None
        self._no_grad_plan = Plan(always) if always else None
        self._chosen_for = None
        if self._plan and self._plan.method != "auto":  # a compiled call does not choose again
            self.choice = Choice.by_name(self._plan.method)

        if self._slow_path:
            self._slow_path.remove()
        changes_forward = any(request.rule.changes_forward for request in active)
        self._slow_path = block_fast_path(self.layer) if changes_forward else None
        if self._tripwire and not self.requests:
            self._tripwire.remove()


def _note_call(attachment: Attachment) -> None:
    attachment.called = True


# What `torch.compiler.assume_constant_result` does, without importing the compiler: the call runs
# while tracing, since a checkpoint in a graph may have no side effect.
vars(_note_call)["_dynamo_marked_constant"] = True
