"""An autograd Function built from stock ops. It skips the work of dropped channels."""

from dataclasses import replace

import torch
from torch import Tensor

from regrad.methods.base import OWN_CODE, Call, Job, select
from regrad.methods.own_backward import OwnBackward
from regrad.ops import ConvOp, Gradients, Needs, sum_by_channel


class Function(OwnBackward):
    def refusal(self, job: Job) -> str | None:
        return OWN_CODE if job.gradient_rule and not job.stock else None

    def backward(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        rule = call.rule
        if rule is None:
            return call.op.backward(grad, call.input, call.weight, needs)
        kept = select(rule, grad, call.observer)
        exact_bias = needs.bias and rule.treats_bias_apart
        sparse_needs = needs._replace(bias=needs.bias and not exact_bias)
        if kept.numel() == kept.shape[1] == grad.shape[1]:  # one verdict for each whole channel
            found = _on_channels(call, grad, kept.flatten(), sparse_needs)
        else:
            sparse = rule.incoming(grad, kept).input
            found = call.op.backward(sparse, call.input, call.weight, sparse_needs)
        return found._replace(bias=sum_by_channel(grad)) if exact_bias else found


def _on_channels(call: Call, grad: Tensor, kept: Tensor, needs: Needs) -> Gradients:
    """The stock backward pass of a narrower layer that has only the kept output channels."""
    op, x = call.op, call.input
    groups = op.groups if isinstance(op, ConvOp) else 1
    transposed = isinstance(op, ConvOp) and op.transposed

    # Groups must be equally wide: leave out the empty ones, and fill up the rest with zeros.
    by_group = kept.view(groups, -1)
    counts = by_group.sum(1)
    live = counts.nonzero()
    places = by_group[live[:, 0]].byte().argsort(dim=1, descending=True, stable=True)
    outputs = (live * by_group.shape[1] + places[:, : int(counts.max())]).flatten()
    grad = _take_channels(grad, outputs)
    if groups > 1:
        grad = grad.where(kept[outputs].view(-1, *[1] * (grad.dim() - 2)), 0)

    inputs = None
    if isinstance(op, ConvOp) and len(live) < groups:
        width = x.shape[1] // groups
        inputs = (live * width + torch.arange(width, device=x.device)).flatten()
        op, x = replace(op, groups=len(live)), _take_channels(x, inputs)

    filters = _swap_channels(call.weight, groups) if transposed else call.weight
    weight = _swap_channels(filters[outputs], len(live)) if transposed else filters[outputs]
    dx, dw, db = op.backward(grad, x, weight, needs)

    if dx is not None and inputs is not None:
        dx = torch.zeros_like(call.input).index_copy_(1, inputs, dx)
    if dw is not None:
        dw = _swap_channels(dw, len(live)) if transposed else dw
        dw = torch.zeros_like(filters).index_copy_(0, outputs, dw)
        dw = _swap_channels(dw, groups) if transposed else dw
    if db is not None:
        db = db.new_zeros(len(kept)).index_copy_(0, outputs, db)
    return Gradients(dx, dw, db)


def _take_channels(batch: Tensor, channels: Tensor) -> Tensor:
    if batch.stride(1) == 1:  # stay in channels-last order, which index_select would leave
        return batch.movedim(1, -1)[..., channels].movedim(-1, 1)
    return batch.index_select(1, channels)


def _swap_channels(weight: Tensor, groups: int) -> Tensor:
    """Between a transposed convolution's (in, out/groups, ...) and (out, in/groups, ...)."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
