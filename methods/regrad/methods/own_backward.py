"""The autograd Function shared by the methods that bring their own backward pass."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from regrad._torch.autograd import node_name
from regrad.core.ops import Gradients, LinearOp, Needs, sum_by_channel, without_autocast
from regrad.core.tensors import with_usual_strides
from regrad.methods.base import Call, Method, blank, masked, refuse_second_order

T = TypeVar("T")


class OwnBackward(Method):
    @abstractmethod
    def backward(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        """`call.weight` is already masked. A tensor that `needs` leaves unread is a blank."""

    def run(self, call: Call) -> Tensor:
        output = _Replaced.apply(call.input, call.weight, call.bias, call, self)
        if torch.compiler.is_compiling():
            return torch.ops.regrad.first_order_only(output, call.name)
        return output


def gradients_by_pick(
    call: Call, grad: Tensor, needs: Needs, picks: Sequence[T], run: Callable[[T, Needs], Gradients]
) -> Gradients:
    """Run once for the picks for dL/dx and dL/dW if they are one, else once for each."""
    assert call.rule is not None
    exact_bias = needs.bias and call.exact_bias
    if exact_bias:
        needs = Needs(needs.input, needs.weight, False)
    if not call.rule.separate_weight_grad and picks[0] is picks[1]:
        found = run(picks[0], needs)
    else:
        dx = run(picks[0], Needs(input=True)).input if needs.input else None
        found = run(picks[1], needs._replace(input=False))._replace(input=dx)
    return found._replace(bias=sum_by_channel(grad)) if exact_bias else found


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: Call, method: OwnBackward
    ) -> Tensor:
        # Tensors go through save_for_backward alone, which frees them and checks their versions.
        ctx.call = call.on(_NOTHING, _NOTHING)
        ctx.method = method
        ctx.set_materialize_grads(False)
        needs = Needs(*ctx.needs_input_grad[:3])
        lean = isinstance(call.op, LinearOp)  # like stock Linear, save only what will be read
        ctx.save_for_backward(
            blank(x, x.shape) if lean and not needs.weight else x,
            blank(weight, weight.shape) if lean and not needs.input else weight,
            call.weight_mask if needs.input else None,
        )
        # Autograd forbids in-place ops on a view that a Function made; some back ends return one.
        return call.op.forward(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None, None
        x, weight, mask = ctx.saved_tensors
        call = ctx.call.on(x, masked(weight, mask))
        needs = Needs(*ctx.needs_input_grad[:3])
        with without_autocast(grad):
            if grad.numel() == 0:
                dx, dw, db = call.op.backward(grad, x, weight, needs)
                if dw is not None and call.rule and call.rule.gives_sparse_rows:
                    dw = dw.to_sparse(1)
                return dx, dw, db, None, None
            dx, dw, db = ctx.method.backward(call, grad, needs)
        return dx if dx is None else with_usual_strides(dx), dw, db, None, None


NODE_NAME = node_name(_Replaced)  # by which CompressSaved knows a layer that has a rule


def _first_order_only(output: Tensor, name: str) -> Tensor:
    """The compiler traces `backward` once, without gradients, so it cannot see create_graph."""
    if output.grad_fn is not None:
        output.grad_fn.register_prehook(lambda _: refuse_second_order(name, "a compiled kernel"))
    return output


_NOTHING = torch.empty(0)
_LIBRARY = torch.library.Library("regrad", "FRAGMENT")
_LIBRARY.define("first_order_only(Tensor(a) output, str name) -> Tensor(a)")
_LIBRARY.impl("first_order_only", _first_order_only, "CompositeImplicitAutograd")
