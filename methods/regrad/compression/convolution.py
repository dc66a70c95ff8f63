"""A convolution's backward pass, without all of its input at once."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from regrad.compression import pointwise
from regrad.compression.layout import working_dtype
from regrad.compression.lazy_gradient import LazyGradient
from regrad.compression.packed import Packed, slice_rows

_MANY = 4


class DeferredGradient(LazyGradient):
    """dL/dx of one of two convolutions on the same x, kept as their smaller dL/dy until added.

    At the start of a ResNet's stage the two would otherwise both be whole, at the step's peak.
    """

    empty: Callable[[], Tensor]
    fill: Callable[[Tensor, bool], Tensor]  # a tensor, and whether to add to it

    def write_out(self) -> Tensor:
        return self.fill(self.empty(), False)

    @classmethod
    def shortcut(cls, op: Any, *args: Any) -> Tensor | None:
        if op is not torch.ops.aten.add.Tensor or not all(isinstance(x, cls) for x in args):
            return None
        first, second = args
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return None
        return second.fill(first.write_out(), True)


def convolution_backward(
    op: Any, grad: Tensor, x: Packed, weight: Tensor, *rest: Any, has_sibling: bool = False
) -> Any:
    *settings, needs = rest
    is_pointwise, stride = pointwise.suits(grad, x, weight, settings), settings[1]
    rows, step = _rows_at_a_time(grad, x, weight)
    is_lopsided = rows > x.rows or grad.numel() > _MANY * x.shape.numel()
    is_small = len(grad) < 2 * step if is_lopsided else len(grad) <= (_MANY - 1) * step
    # Half precision would round each slice's sum.
    if not is_pointwise and (is_small or x.dtype != working_dtype(x.dtype)):
        return None
    defers = needs[0] and has_sibling and grad.numel() < x.shape.numel() and not is_small
    needs = [needs[0] and not defers, *needs[1:]]
    if is_pointwise:
        found = pointwise.backward(grad, x, weight, stride, needs)
    else:
        found = _in_steps(op, grad, x, weight, settings, needs)
    if not defers:
        return found
    # An optimizer may step as soon as it has dL/dW. An alias keeps autograd from reusing dL/dy.
    weight, grad = weight.clone(), grad.detach()

    def fill(whole: Tensor, adds: bool) -> Tensor:
        combine = Tensor.add_ if adds else Tensor.copy_
        for incoming, out in zip(grad.split(step), whole.split(step), strict=True):
            # Of its input, the op reads only the shape.
            combine(out, op(incoming, out, weight, *settings, [True, False, False])[0])
        return whole

    lazy = DeferredGradient.like(x)
    lazy.empty = replace(x, parts=[]).empty
    lazy.fill = partial(pointwise.input_grad, grad, weight, stride) if is_pointwise else fill
    return lazy, *found[1:]


def _rows_at_a_time(grad: Tensor, x: Packed, weight: Tensor) -> tuple[int, int]:
    """How many examples to decode, and how many of them to give the stock op.

    Each call reads the weight, so it gets enough not to mind that. Unless channels are innermost,
    it also copies dL/dy, which may be many times x.
    """
    enough = 2 * weight.numel()
    rows = -(-enough // (x.rows * x.shape[1:].numel())) * x.rows
    if x.order[-1] == 1:
        return rows, rows
    return rows, min(rows, max(slice_rows(grad), -(-enough // grad.shape[1:].numel())))


def _in_steps(
    op: Any, grad: Tensor, x: Packed, weight: Tensor, settings: list[Any], needs: list[bool]
) -> tuple[Tensor | None, ...]:
    rows, step = _rows_at_a_time(grad, x, weight)
    room = x.empty(None if needs[0] else rows)  # dL/dx holds x, until the op has read it
    totals: list[Any] = [None, None]
    for start in range(0, len(grad), rows):
        some = grad[start : start + rows]
        decoded = room[start if needs[0] else 0 :][: len(some)]
        x.decode_into(decoded, first=start // x.rows)
        for incoming, values in zip(some.split(step), decoded.split(step), strict=True):
            found = list(op(incoming, values, weight, *settings, needs))
            if needs[0]:
                values.copy_(found[0])
            for i, needed in enumerate(needs[1:]):
                if needed:
                    totals[i] = found[i + 1] if totals[i] is None else totals[i].add_(found[i + 1])
            found.clear()
    return room if needs[0] else None, *totals
