"""An autograd Function built from stock ops. It skips the work of dropped channels and rows."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from regrad.core.huge_pages import zeros_like
from regrad.core.ops import ConvOp, Gradients, LinearOp, Needs
from regrad.methods.base import OWN_CODE, Call, Job
from regrad.methods.own_backward import OwnBackward, gradients_by_pick
from regrad.rules.base import Pick


class Function(OwnBackward):
    gives_sparse_rows = True

    def refusal(self, job: Job) -> str | None:
        if job.sparse_rows:
            return _refusal_of_sparse_rows(job)
        return OWN_CODE if job.gradient_rule and not job.stock else None

    def backward(self, call: Call, grad: Tensor, needs: Needs) -> Gradients:
        if call.rule is None:
            return call.op.backward(grad, call.input, call.weight, needs)
        selection = call.select(grad)
        return gradients_by_pick(call, grad, needs, selection, partial(_on_pick, call, grad))


def _refusal_of_sparse_rows(job: Job) -> str | None:
    if not (isinstance(job.layer, nn.Linear) and job.stock) or getattr(job.layer, "derived", False):
        return "row_sparse takes only a stock Linear layer"
    if len(job.rules) > 1 or "weight" not in job.layer._parameters:
        return "row_sparse must reach the weight itself, with no other rule or parametrisation"
    return None


def _on_pick(call: Call, grad: Tensor, pick: Pick, needs: Needs) -> Gradients:
    mask = pick.mask
    if call.rule and call.rule.gives_sparse_rows:
        return _on_touched_units(call, grad, pick, needs)
    if pick.probability is None and mask.numel() == mask.shape[1] == grad.shape[1]:
        return _on_channels(call, grad, mask.flatten(), needs)
    if isinstance(call.op, LinearOp) and mask.shape == (len(grad), 1):
        return _on_rows(call, grad, pick, needs)
    return call.op.backward(pick.of(grad), call.input, call.weight, needs)


def _on_touched_units(call: Call, grad: Tensor, pick: Pick, needs: Needs) -> Gradients:
    """A Linear layer's backward pass on the units that any example keeps, with a sparse dL/dW."""
    units = pick.mask.any(0).nonzero()[:, 0]
    kept = Pick(pick.mask[:, units]).of(grad[:, units])
    dx, dw, db = call.op.backward(kept, call.input, call.weight[units], needs)
    if dw is not None:
        dw = torch.sparse_coo_tensor(
            units[None], dw, call.weight.shape, is_coalesced=True, check_invariants=False
        )
    if db is not None:
        db = db.new_zeros(grad.shape[1]).index_copy_(0, units, db)
    return Gradients(dx, dw, db)


def _on_rows(call: Call, grad: Tensor, pick: Pick, needs: Needs) -> Gradients:
    """The stock backward pass of a Linear layer on the kept rows alone."""
    rows = pick.mask.nonzero()[:, 0]
    pick = Pick(pick.mask[rows], None if pick.probability is None else pick.probability[rows])
    x = call.input[rows] if needs.weight else call.input
    dx, dw, db = call.op.backward(pick.of(grad[rows]), x, call.weight, needs)
    if dx is not None:
        dx = dx.new_zeros(call.input.shape).index_copy_(0, rows, dx)
    return Gradients(dx, dw, db)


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
        dw = zeros_like(filters).index_copy_(0, outputs, dw)
        dw = _swap_channels(dw, groups) if transposed else dw
    if db is not None:
        db = db.new_zeros(len(kept)).index_copy_(0, outputs, db)
    return Gradients(dx, dw, db)


def _take_channels(batch: Tensor, channels: Tensor) -> Tensor:
    if batch.stride(1) != 1:
        return batch.index_select(1, channels)
    # Stay in channels-last order. There, `gather` is several times as fast as indexing.
    last = batch.movedim(1, -1)
    return last.gather(-1, channels.expand(*last.shape[:-1], -1)).movedim(-1, 1)


def _swap_channels(weight: Tensor, groups: int) -> Tensor:
    """Between a transposed convolution's (in, out/groups, ...) and (out, in/groups, ...)."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
